"""Why a file cannot be converted, and what to do instead."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from lazyres.core.errors import ResourceError
from lazyres.storage.file import File
from lazyres.system.limits import shortage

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
