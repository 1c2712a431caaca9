"""Which classes and functions a pickle may name, if its file is not trusted.

Why a file cannot be converted, and what to do instead.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lazyres._os.files import shortage
from lazyres._os.private.multiprocessing import passed_to_children
from lazyres._runtime.errors import ResourceError
from lazyres._storage.file import File

_READERS = ("joblib", "lz4")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MUST_FIT = "The whole dict must fit in memory once. Split it, or convert it on a larger machine."

SEVERAL_PICKLES = (
    "it goes on after its first pickle, and the rest would be lost. Load all its parts, as by "
    "calling pickle.load until EOFError, and save their entries as one dict"
)


def needs_trust(name: str) -> str:
    return (
        f"it needs {name}, which is not plain data and could run any code. If you trust the file, "
        "pass trusted=True to pickle_dict, or allow a harmless class with "
        "torch.serialization.add_safe_globals"
    )


class ChildDied(Exception):
    """The converting child ended without a report. The text says how."""


class Unusable(Exception):
    """The file cannot be converted. The text says why, and then what to do."""


@contextlib.contextmanager
def explaining_loading(name: str) -> Iterator[None]:
    """In the child: turn any error into one that names the file, and that the parent can load."""
    start = f"Cannot convert {name}"
    try:
        yield
    except (ImportError, AttributeError) as error:
        package = (error.name or "").partition(".")[0]
        if isinstance(error, ModuleNotFoundError) and package in _READERS:
            raise ModuleNotFoundError(
                f"{start}: it was saved with {package}. Run: pip install {package}", name=package
            ) from error
        raise ResourceError(
            f"{start}: {type(error).__name__}: {error}. The packages and classes that it was "
            "saved with must be importable here."
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 report bad data without one
            raise OSError(error.errno, f"{start}: {error.strerror}", error.filename) from error
        if shortage(error):
            raise MemoryError(f"{start}: memory has run out. {_MUST_FIT}") from error
        if type(error) is Unusable:
            raise ValueError(f"{start}: {error}.") from error
        raise ValueError(
            f"{start}: it may be cut off or damaged, so copy or save it again. "
            f"Loading it raised {type(error).__name__}: {error}"
        ) from error


@contextlib.contextmanager
def explaining_machine(source: File, folder: Path) -> Iterator[None]:
    """In the parent: failures that are this machine's, and not the source's."""
    try:
        yield
    except ChildDied as death:
        raise ResourceError(
            f"The process that was converting {source.name} {death}. It may have run out of "
            f"memory. {_MUST_FIT}"
        ) from None
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        if advice := shortage(error):
            raise OSError(error.errno, f"Cannot open {source.name}: {reason}. {advice}.") from error
        in_folder = Path(str(error.filename)).parent in (folder, folder.resolve())
        if error.errno in _NO_ROOM or (in_folder and error.filename != source.name):
            raise OSError(
                error.errno,
                f"Cannot write the converted copy of {source.name} ({source.size:,} bytes) to "
                f"{folder}: {reason}. Choose another folder with cache_dir= or LAZYRES_CACHE_DIR.",
            ) from None
        raise


# Each with the names that Python 2 and other releases give it. None of them reads an attribute,
# opens a file or loads a pickle, so no file can get from them to anything else.
_DATA_BY_MODULES = {
    "builtins __builtin__": "bool bytearray bytes complex dict Ellipsis float frozenset int list "
    "long object range set slice str tuple unicode xrange",
    "copyreg copy_reg": "_reconstructor",
    "_codecs": "encode",
    "array": "array _array_reconstructor",
    "collections": "Counter defaultdict deque OrderedDict",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "uuid": "UUID",
    "pathlib pathlib._local": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "numpy numpy.rec": "dtype matrix ndarray recarray record",
    "numpy": " ".join(kind.__name__ for kind in np.sctypeDict.values()),
    "numpy.core.multiarray numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric numpy._core.numeric": "_frombuffer",
    "numpy._core._internal": "_convert_to_stringdtype_kwargs",
    "numpy.ma numpy.ma.core": "_mareconstruct MaskedArray MaskedConstant",
}
_DATA = {
    f"{module}.{name}"
    for modules, names in _DATA_BY_MODULES.items()
    for module in modules.split()
    for name in names.split()
}

#: An unpickler's `find_class`.
Find = Callable[[str, str], Any]


class Guard:
    """Sees each name that one file asks for."""

    def __init__(self, is_trusted: bool, is_remote: bool) -> None:
        self.is_trusted = is_trusted
        #: Whether the file is of a kind that may hold only data: remote, or saved by torch.
        self.applies = is_remote
        #: The names beyond data that it has asked for.
        self.code: set[str] = set()

    def find(self, find: Find, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if not self.applies or _is_data(full_name):
            return find(module, name)
        # A memmap's pickle has its values, but calling the class could write a file.
        if full_name == "numpy.memmap" and not self.is_trusted:
            return np.ndarray
        self.code.add(full_name)
        allowed = _safe_globals()
        if full_name in allowed:
            return allowed[full_name]
        if not self.is_trusted:
            raise Unusable(needs_trust(full_name))
        return find(module, name)


class ConvertedGuard(Guard):
    """For the values of a converted file, whose pickles get `torch.from_numpy` with `getattr`."""

    def __init__(self) -> None:
        super().__init__(is_trusted=False, is_remote=True)

    def find(self, find: Find, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return lambda owner, attribute: self._from_numpy(find, owner, attribute)
        if module.startswith("torch") and name == "_VariableFunctionsClass":
            return "torch"
        return super().find(find, module, name)

    def _from_numpy(self, find: Find, owner: object, attribute: object) -> Any:
        if (owner, attribute) != ("torch", "from_numpy"):
            raise Unusable(needs_trust("builtins.getattr"))
        return find("torch", "from_numpy")


def forbidden(code: Iterable[str], file_name: str) -> list[str]:
    """Those names of a finished conversion that this process has not been allowed to load."""
    # A spawned worker lacks its parent's safe globals, so the parent passes on what it has opened.
    opened_by = passed_to_children().get(__name__, {})
    if opened_by.get(file_name, os.getpid()) != os.getpid():
        return []
    names = sorted(set(code) - _safe_globals().keys())
    if not names:
        passed_to_children()[__name__] = {**opened_by, file_name: os.getpid()}
    return names


def _is_data(name: str) -> bool:
    if name.startswith("torch."):
        from lazyres._os.private.torch import data_globals

        return name in data_globals()
    return name in _DATA


def _safe_globals() -> dict[str, Any]:
    if "torch" not in sys.modules:  # then nobody has added any
        return {}
    from lazyres._os.private.torch import safe_globals

    # A spawned worker knows the main script under another name.
    return {name.replace("__mp_main__.", "__main__."): v for name, v in safe_globals().items()}
