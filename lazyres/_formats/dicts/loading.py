"""Loading a saved dict, and running only the code that its file is trusted with.

The content tells how the file was saved, since suffixes are often wrong.
"""

import contextlib
import functools
import importlib
import io
import os
import pickle
import pickletools
import re
import sys
import types
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import numpy as np

from lazyres._os.files import shortage
from lazyres._os.private.data_libraries import array_wrapper, is_array_wrapper, unpickler_for
from lazyres._os.private.multiprocessing import PassedToChildren

#: Which process has opened each converted file. A spawned worker lacks its parent's safe globals,
#: so it trusts the files that its parent has opened.
_opened_files = PassedToChildren[dict[str, int]](__name__)

SEVERAL_PICKLES = (
    "it goes on after its first pickle, and the rest would be lost. Load all its parts, as by "
    "calling pickle.load until EOFError, and save their entries as one dict"
)
_SAVE_A_DICT = "Load it with its own library, and save a dict with pickle.dump"

# Enough of a file's start to tell its kind.
_HEAD_BYTES = 256
# A pickle starts with its protocol. Before protocol 2 it starts with a dict, or else with a list or
# a class and its memo entry. Parsing would be too lax, since nearly every letter is an opcode.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05](?!\0)|\}\S|(\([dl]|\]|c[\w.]+\n\w+\n)[pq]")
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in torch.save's older format
_ZIP_START = b"PK\x03\x04"
_ZIP_END = b"PK\x05\x06"
_BYTES_AFTER_ZIP_END = 18  # the rest of the record that starts with `_ZIP_END`
_ZIP_TAIL_BYTES = 1 << 17  # zipfile looks for that record within half of this
_ZLIB_STARTS = (b"x\x01", b"x^", b"x\x9c", b"x\xda")
_COMPRESSION_MODULES = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"]\x00": "lzma",
    b"\x04\x22\x4d\x18": "lz4.frame",
}
# Only the kinds of file for which there is better advice than "it is not a pickle".
_OTHER_KINDS = {
    b"\x93NUMPY": "a NumPy .npy file. Use lazyres.array",
    b"\x89HDF": "an HDF5 file. Use h5_array or h5_file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it first",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"{": f"JSON, by the look of it. {_SAVE_A_DICT}",
    b"<": "HTML or XML, by the look of it. Check that the URL leads to the file, not to a page",
}
_PADDING = b"\0 \r\n"
# Python 2's strings are bytes. Latin-1 decodes them all, and NumPy needs it for its arrays.
_ENCODING = "latin1"

_OPCODE_ARGUMENTS = {opcode.code.encode("latin1"): opcode.arg for opcode in pickletools.opcodes}
# The arguments that may be large, by the size of the length that precedes them.
_LENGTH_BYTES = {pickletools.TAKEN_FROM_ARGUMENT4U: 4, pickletools.TAKEN_FROM_ARGUMENT8U: 8}
# Skipping these takes a fifth of a second. From protocol 4 on, each is a frame of 64 KiB.
_MAX_SKIPPED_OPCODES = 200_000

# What a restricted file may name, under all the names that Python 2 and other releases use. None of
# these reads an attribute, opens a file or loads a pickle, so none leads to anything else.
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

_FindClass = Callable[[str, str], Any]


class Unconvertible(Exception):
    """The file cannot be converted. The text says why, and then what to do."""


class _SavedByJoblib(Exception):
    """joblib puts arrays between the pickle's opcodes, so only its own unpickler can go on."""


class DictLoader:
    """Loads one file. A restricted file may name code only if it is trusted."""

    def __init__(self, is_trusted: bool, is_restricted: bool) -> None:
        self._is_trusted = is_trusted
        #: A file also becomes restricted when it turns out that torch has saved it.
        self._is_restricted = is_restricted
        #: The names beyond plain data that a restricted file has asked for.
        self.code_names: set[str] = set()

    def load_dict(self, file: IO[bytes]) -> Mapping[Any, Any]:
        """Load the dict that is all of a seekable file."""
        data = self._load(file)
        if not isinstance(data, Mapping):
            raise Unconvertible(
                f"it holds an object of type {type(data).__name__}, not a dict. Save one dict "
                "instead, such as dict(enumerate(rows))"
            )
        return data

    def load_pickle(self, file: IO[bytes]) -> object:
        """Load the plain pickle at the file's position."""
        return self._unpickler_class()(file, encoding=_ENCODING).load()

    def _load(self, file: IO[bytes]) -> object:
        head = _head(file)
        if not head:
            raise Unconvertible("it is empty. Copy or save it again")
        if head.startswith(_ZLIB_STARTS):
            return self._load(_decompress_zlib(file))
        for magic, module in _COMPRESSION_MODULES.items():
            if head.startswith(magic):
                with importlib.import_module(module).open(file) as inner:
                    # A zip is read back and forth, and each step back decompresses from the start.
                    if _head(inner).startswith(_ZIP_START):
                        return self._load(io.BytesIO(inner.read()))
                    return self._load(inner)
        if head.startswith(_ZIP_START):
            return self._load_zip(file)
        for magic, description in _OTHER_KINDS.items():
            if head.startswith(magic):
                raise Unconvertible(f"it is {description}")
        loaded = self._load_stream(file, head)
        _require_end(file)
        return loaded

    def _load_zip(self, file: IO[bytes]) -> object:
        _require_torch_archive(file)
        self._is_restricted = True
        return self._load_torch(file)

    def _load_stream(self, file: IO[bytes], head: bytes) -> object:
        """Load a file that starts as a plain pickle, as joblib's and torch's older ones also do."""
        try:
            loaded = self.load_pickle(file)
        except _SavedByJoblib:
            return self._load_joblib(file)
        except Unconvertible:
            raise
        except Exception as error:
            if not _PICKLE_START.match(head):
                raise Unconvertible(
                    f"it is not a pickle, joblib or torch.save file: it starts with {head[:16]!r}. "
                    f"{_SAVE_A_DICT}, or unpack it if it is an archive"
                ) from error
            has_clear_cause = isinstance(error, ImportError | AttributeError | OSError | EOFError)
            if has_clear_cause or shortage(error) or not _skip_first_pickle(file):
                raise
            raise Unconvertible(
                f"it is a whole pickle, but loading it raised {type(error).__name__}: {error}. "
                "Check that pickle.load reads it here, with the packages' versions that saved it"
            ) from error
        if type(loaded) is int and loaded == _OLD_TORCH_MAGIC:
            self._is_restricted = True
            return self._load_torch(file)
        return loaded

    def _load_torch(self, file: IO[bytes]) -> object:
        import torch

        # torch's own guard, `weights_only`, refuses NumPy's arrays and the newer pickle protocols.
        pickle_module = types.SimpleNamespace(
            __name__="pickle",
            Unpickler=self._unpickler_class(),
            load=lambda file, **options: self.load_pickle(file),
        )
        file.seek(0)
        return torch.load(file, "cpu", pickle_module, weights_only=False, encoding=_ENCODING)

    def _load_storage(self, data: bytes) -> object:
        """Load the `torch.save` file that a tensor in a plain pickle holds."""
        # torch writes its older format here, but would also run a TorchScript zip.
        if data.startswith(_ZIP_START):
            return self._load_zip(io.BytesIO(data))
        return self._load_torch(io.BytesIO(data))

    def _load_joblib(self, file: IO[bytes]) -> object:
        file.seek(0)
        unpickler = unpickler_for(file)
        find_unguarded = unpickler.find_class

        @functools.cache
        def find_class(module: str, name: str) -> object:
            if is_array_wrapper(module):
                wrapper = array_wrapper(name, self.load_pickle)
                if wrapper is not None:
                    return wrapper
            return self._find_class(find_unguarded, module, name)

        unpickler.encoding = _ENCODING
        unpickler.find_class = find_class
        return unpickler.load()

    def _unpickler_class(self) -> type[pickle.Unpickler]:
        """Return a class and no instance, because torch makes the instances itself."""
        find_guarded = self._find_class

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> object:
                if is_array_wrapper(module):
                    raise _SavedByJoblib
                return find_guarded(super().find_class, module, name)

        return Unpickler

    def _find_class(self, find_unguarded: _FindClass, module: str, name: str) -> object:
        if module == "torch.storage":
            from lazyres._os.private.torch import STORAGE_LOADER

            # torch's own function would put a tensor on its old device, and run any code in it.
            if name == STORAGE_LOADER:
                return lambda data: self._load_storage(data)
        full_name = f"{module}.{name}"
        if not self._is_restricted or _is_data(full_name):
            return find_unguarded(module, name)
        # A memmap's pickle has its values, but calling the class could write a file.
        if full_name == "numpy.memmap" and not self._is_trusted:
            return np.ndarray
        self.code_names.add(full_name)
        allowed = _safe_globals()
        if full_name in allowed:
            return allowed[full_name]
        if not self._is_trusted:
            raise Unconvertible(needs_trust(full_name))
        return find_unguarded(module, name)


class ConvertedValueLoader(DictLoader):
    """Loads the values of a converted file, whose pickles get `torch.from_numpy` with `getattr`."""

    def __init__(self) -> None:
        super().__init__(is_trusted=False, is_restricted=True)

    def _find_class(self, find_unguarded: _FindClass, module: str, name: str) -> object:
        def get_from_numpy(owner: object, attribute: object) -> object:
            if (owner, attribute) != ("torch", "from_numpy"):
                raise Unconvertible(needs_trust("builtins.getattr"))
            return find_unguarded("torch", "from_numpy")

        if (module, name) == ("builtins", "getattr"):
            return get_from_numpy
        if module.startswith("torch") and name == "_VariableFunctionsClass":
            return "torch"  # the owner of `from_numpy`, whose other functions must stay hidden
        return super()._find_class(find_unguarded, module, name)


def needs_trust(name: str) -> str:
    return (
        f"it needs {name}, which is not plain data and could run any code. If you trust the file, "
        "pass trusted=True to pickle_dict, or allow a harmless class with "
        "torch.serialization.add_safe_globals"
    )


def refused_names(code_names: Iterable[str], file_name: str) -> list[str]:
    """Return those names in a converted file that this process has not been allowed to load."""
    pid_by_file_name = _opened_files.get() or {}
    opened_by_parent = pid_by_file_name.get(file_name, os.getpid()) != os.getpid()
    if opened_by_parent:
        return []
    refused = sorted(set(code_names) - _safe_globals().keys())
    if not refused:
        _opened_files.set({**pid_by_file_name, file_name: os.getpid()})
    return refused


def _is_data(name: str) -> bool:
    if name.startswith("torch."):
        from lazyres._os.private.torch import data_globals

        return name in data_globals()
    return name in _DATA


def _safe_globals() -> dict[str, object]:
    if "torch" not in sys.modules:  # then nobody has added any
        return {}
    from lazyres._os.private.torch import safe_globals

    # A spawned worker knows the main script under another name.
    allowed = safe_globals().items()
    return {name.replace("__mp_main__.", "__main__."): value for name, value in allowed}


def is_plain_pickle(file: IO[bytes]) -> bool:
    head = _head(file)
    return bool(_PICKLE_START.match(head)) and not _is_old_torch(head)


def has_second_pickle(file: IO[bytes]) -> bool:
    """Whether a second pickle can be seen without loading or decompressing the first."""
    if _is_old_torch(_head(file)):  # several pickles make up one such file
        return False
    return _skip_first_pickle(file) and bool(_PICKLE_START.match(file.read(_HEAD_BYTES)))


def _head(file: IO[bytes]) -> bytes:
    """Return the file's first bytes, and leave it at its start."""
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return head


def _is_old_torch(head: bytes) -> bool:
    return _OLD_TORCH_MAGIC.to_bytes(10, "little") in head


def _skip_first_pickle(file: IO[bytes]) -> bool:
    """Move to the end of the file's first pickle. Return False if no end is found quickly."""
    file.seek(0)
    with contextlib.suppress(KeyError, ValueError, OverflowError, OSError, EOFError):
        for _ in range(_MAX_SKIPPED_OPCODES):
            opcode = file.read(1)
            if opcode == pickle.STOP:
                return True
            argument = _OPCODE_ARGUMENTS[opcode]
            if argument is None:
                continue
            if opcode == pickle.FRAME:
                length = int.from_bytes(file.read(8), "little")
                file.seek(length - 1, os.SEEK_CUR)
                last = file.read(1)
                following = file.read(1)
                file.seek(-len(following), os.SEEK_CUR)
                # A frame may end in a "." by chance, so the file must end or start anew there.
                if last == pickle.STOP and following in (b"", pickle.PROTO):
                    return True
            elif argument.n in _LENGTH_BYTES:
                length = int.from_bytes(file.read(_LENGTH_BYTES[argument.n]), "little")
                file.seek(length, os.SEEK_CUR)
            else:
                argument.reader(file)
    return False


def _decompress_zlib(file: IO[bytes]) -> IO[bytes]:
    """zlib is joblib's default compression, and has no file class."""
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(file.read())
    if not decompressor.eof:
        raise EOFError("the compressed data ends too early")
    _require_end(io.BytesIO(decompressor.unused_data))
    return io.BytesIO(data)


def _require_end(file: IO[bytes]) -> None:
    """Raise unless only padding is left. Reaching the end also tests a compressed file's CRC."""
    while rest := file.read(1 << 20):
        if rest.strip(_PADDING):
            raise Unconvertible(SEVERAL_PICKLES)


def _require_torch_archive(file: IO[bytes]) -> None:
    """Raise unless a zip file is exactly one archive of data that `torch.save` has made."""
    members = _zip_members(file)
    names = {member.filename.rpartition("/")[2] for member in members}
    if not {"data.pkl", "version"} <= names:
        if all(name.endswith(".npy") for name in names):
            raise Unconvertible("it is a NumPy .npz file. Use lazyres.array(path, name)")
        raise Unconvertible(
            "it is a zip archive that torch.save did not make. Unpack it, or name a pickle in it, "
            f'as in "zip://{members[-1].filename}::archive.zip"'
        )
    # zipfile lists the last of several archives, which then does not start the file.
    if min(member.header_offset for member in members) > 0:
        raise Unconvertible(SEVERAL_PICKLES)
    if "constants.pkl" in names:  # torch.load would run the program, past `_find_class`
        raise Unconvertible("it is a TorchScript program, not a dict. Use torch.jit.load")


def _zip_members(file: IO[bytes]) -> list[zipfile.ZipInfo]:
    """List a zip file's members. Raise if it is torch's, and something has been appended to it."""
    is_from_torch = b"/data.pkl" in _head(file)
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _ZIP_TAIL_BYTES, 0))
    _, end, after_end = file.read().rpartition(_ZIP_END)
    is_complete = bool(end) and len(after_end) >= _BYTES_AFTER_ZIP_END
    if is_from_torch and is_complete:
        _require_end(io.BytesIO(after_end[_BYTES_AFTER_ZIP_END:]))
    try:
        return zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile:
        if is_from_torch and is_complete:  # newer Pythons refuse several archives in a row
            raise Unconvertible(SEVERAL_PICKLES) from None
        raise
