"""Loading a saved object, whichever way it was saved. Only the content tells: suffixes lie.

What can be told about a pickle without loading it.
"""

import contextlib
import functools
import importlib
import io
import os
import pickle
import pickletools
import re
import types
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from lazyres._formats.dicts.trust import SEVERAL_PICKLES, Find, Guard, Unusable
from lazyres._os.files import shortage
from lazyres._os.private import data_libraries as joblib

# A protocol number. Before protocol 2: a dict, or else a list or a class with its memo entry.
_START = re.compile(rb"\x80[\x02-\x05](?!\0)|\}\S|(\([dl]|\]|c[\w.]+\n\w+\n)[pq]")
_ARGUMENTS = {opcode.code.encode("latin1"): opcode.arg for opcode in pickletools.opcodes}
_LENGTH_BYTES = {pickletools.TAKEN_FROM_ARGUMENT4U: 4, pickletools.TAKEN_FROM_ARGUMENT8U: 8}
_MAX_STEPS = 200_000  # a fifth of a second. From protocol 4 on, a step covers a frame of 64 KiB.


def starts_like_pickle(data: bytes) -> bool:
    """Stricter than parsing: nearly every letter is an opcode, so much text parses for a while."""
    return bool(_START.match(data))


def skip_pickle(file: Any) -> bool:
    """Move to the end of the file's first pickle. False if it has none that is quickly found."""
    file.seek(0)
    with contextlib.suppress(KeyError, ValueError, OverflowError, OSError, EOFError):
        for _ in range(_MAX_STEPS):
            code = file.read(1)
            if code == pickle.STOP:
                return True
            if code == pickle.FRAME:
                file.seek(int.from_bytes(file.read(8), "little") - 1, os.SEEK_CUR)
                last, following = file.read(1), file.read(1)
                file.seek(-len(following), os.SEEK_CUR)
                if last == pickle.STOP and following in (b"", pickle.PROTO):
                    return True
            elif (argument := _ARGUMENTS[code]) and argument.n in _LENGTH_BYTES:
                length = file.read(_LENGTH_BYTES[argument.n])
                file.seek(int.from_bytes(length, "little"), os.SEEK_CUR)
            elif argument:
                argument.reader(file)
    return False


_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in torch.save's older format
_PADDING = b"\0 \r\n"
_ZIP, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22
_ZIP_TAIL_BYTES = 1 << 17  # zipfile looks for the end within half of this
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"]\x00": "lzma",
    b"\x04\x22\x4d\x18": "lz4.frame",
}
_ZLIB = (b"x\x01", b"x^", b"x\x9c", b"x\xda")
_SAVE_A_DICT = "Load it with its own library, and save a dict with pickle.dump"
# Only the kinds of file for which there is better advice than that.
_OTHER_KINDS = {
    b"\x93NUMPY": 'a NumPy .npy file. Open it in a field, with np.load(path, mmap_mode="r")',
    b"\x89HDF": "an HDF5 file. Use h5_array or h5_file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it first",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"{": f"JSON, by the look of it. {_SAVE_A_DICT}",
    b"<": "HTML or XML, by the look of it. Check that the URL leads to the file, not to a page",
}
# Python 2's strings are bytes. Latin-1 decodes them all, and NumPy needs it for its arrays.
_ENCODING = "latin1"


class _SavedByJoblib(Exception):
    """joblib puts arrays between the pickle's opcodes, so only its own unpickler can go on."""


def load_dict(file: Any, guard: Guard) -> Mapping[Any, Any]:
    """The dict that is all of a seekable binary file."""
    data = _load(file, guard)
    if not isinstance(data, Mapping):
        raise Unusable(
            f"it holds an object of type {type(data).__name__}, not a dict. Save one dict "
            "instead, such as dict(enumerate(rows))"
        )
    return data


def load_pickle(file: Any, guard: Guard) -> Any:
    """The plain pickle at the file's position."""
    return _unpickler_class(guard)(file, encoding=_ENCODING).load()


def is_plain_pickle(file: Any) -> bool:
    file.seek(0)
    head = _head(file)
    return starts_like_pickle(head) and _TORCH_MAGIC.to_bytes(10, "little") not in head


def may_hold_several(file: Any) -> bool:
    """Whether a second pickle can be seen without loading or decompressing the first."""
    file.seek(0)
    is_old_torch = _TORCH_MAGIC.to_bytes(10, "little") in _head(file)  # always several pickles
    return not is_old_torch and skip_pickle(file) and starts_like_pickle(file.read(256))


def _load(file: Any, guard: Guard) -> Any:
    head = _head(file)
    if not head:
        raise Unusable("it is empty. Copy or save it again")
    if head.startswith(_ZLIB):  # joblib's default, which has no file class
        decompressor = zlib.decompressobj()
        inner = io.BytesIO(decompressor.decompress(file.read()))
        if not decompressor.eof:
            raise EOFError("the compressed data ends too early")
        _require_end(io.BytesIO(decompressor.unused_data))
        return _load(inner, guard)
    for magic, module in _COMPRESSIONS.items():
        if head.startswith(magic):
            with importlib.import_module(module).open(file) as inner:
                # A zip is read back and forth, and each step back decompresses from the start.
                if _head(inner).startswith(_ZIP):
                    return _load(io.BytesIO(inner.read()), guard)
                return _load(inner, guard)
    if head.startswith(_ZIP):
        return _load_zip(file, guard)
    for magic, what in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise Unusable(f"it is {what}")
    loaded = _load_stream(file, head, guard)
    _require_end(file)
    return loaded


def _require_end(file: Any) -> None:
    """It reads to the very end, where a compressed file's checksum is tested."""
    while rest := file.read(1 << 20):
        if rest.strip(_PADDING):
            raise Unusable(SEVERAL_PICKLES)


def _load_zip(file: Any, guard: Guard) -> Any:
    is_from_torch = b"/data.pkl" in _head(file)
    file.seek(max(file.seek(0, io.SEEK_END) - _ZIP_TAIL_BYTES, 0))
    _, end, after_end = file.read().rpartition(_ZIP_END)
    rest_of_end = _ZIP_END_BYTES - len(_ZIP_END)
    has_torchs_end = is_from_torch and bool(end) and len(after_end) >= rest_of_end
    if has_torchs_end:
        _require_end(io.BytesIO(after_end[rest_of_end:]))
    try:
        members = zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile:
        if has_torchs_end:  # newer Pythons refuse several of torch's archives in a row
            raise Unusable(SEVERAL_PICKLES) from None
        raise
    names = {member.filename.rpartition("/")[2] for member in members}
    if {"data.pkl", "version"} <= names:
        # zipfile lists the last of several archives, which then does not start the file.
        if min(member.header_offset for member in members) > 0:
            raise Unusable(SEVERAL_PICKLES)
        if "constants.pkl" in names:  # torch.load would run it, past the guard
            raise Unusable("it is a TorchScript program, not a dict. Use torch.jit.load")
        guard.applies = True
        return _load_torch(file, guard)
    if all(name.endswith(".npy") for name in names):
        raise Unusable("it is a NumPy .npz file. Open it in a field, with np.load(path)")
    raise Unusable(
        "it is a zip archive that torch.save did not make. Unpack it, or name a pickle in it, as "
        f'in "zip://{members[-1].filename}::archive.zip"'
    )


def _load_stream(file: Any, head: bytes, guard: Guard) -> Any:
    try:
        loaded = load_pickle(file, guard)
    except _SavedByJoblib:
        return _load_joblib(file, guard)
    except Unusable:
        raise
    except Exception as error:
        if not starts_like_pickle(head):
            raise Unusable(
                f"it is not a pickle, joblib or torch.save file: it starts with {head[:16]!r}. "
                f"{_SAVE_A_DICT}, or unpack it if it is an archive"
            ) from error
        speaks_for_itself = isinstance(error, ImportError | AttributeError | OSError | EOFError)
        if speaks_for_itself or shortage(error) or not skip_pickle(file):
            raise
        raise Unusable(
            f"it is a whole pickle, but loading it raised {type(error).__name__}: {error}. Check "
            "that pickle.load reads it here, with the packages' versions that saved it"
        ) from error
    if type(loaded) is int and loaded == _TORCH_MAGIC:
        guard.applies = True
        return _load_torch(file, guard)
    return loaded


def _head(file: Any) -> bytes:
    head: bytes = file.read(256)
    file.seek(0)
    return head


def _unpickler_class(guard: Guard) -> type[pickle.Unpickler]:
    """A class, because torch makes the instances itself."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if joblib.is_array_wrapper(module):
                raise _SavedByJoblib
            return _find(super().find_class, module, name, guard)

    return Unpickler


def _find(find: Find, module: str, name: str, guard: Guard) -> Any:
    # A tensor in a plain pickle holds a torch.save file. Its own loader would put it on its old
    # device, and run any code in it.
    if module == "torch.storage":
        from lazyres._os.private.torch import STORAGE_LOADER

        if name == STORAGE_LOADER:
            return lambda data: _load_storage(io.BytesIO(data), guard)
    return guard.find(find, module, name)


def _load_storage(file: Any, guard: Guard) -> Any:
    # torch writes its older format here, but would also run a TorchScript zip.
    if _head(file).startswith(_ZIP):
        return _load_zip(file, guard)
    return _load_torch(file, guard)


def _load_torch(file: Any, guard: Guard) -> Any:
    """Not with `weights_only`, which refuses NumPy's arrays and the newer pickle protocols."""
    import torch

    guarded_pickle = types.SimpleNamespace(
        __name__="pickle",
        Unpickler=_unpickler_class(guard),
        load=lambda file, **options: load_pickle(file, guard),
    )
    file.seek(0)
    return torch.load(file, "cpu", guarded_pickle, weights_only=False, encoding=_ENCODING)


def _load_joblib(file: Any, guard: Guard) -> Any:
    @functools.cache
    def find_class(module: str, name: str) -> Any:
        if joblib.is_array_wrapper(module):
            wrapper = joblib.array_wrapper(name, lambda file: load_pickle(file, guard))
            if wrapper:
                return wrapper
        return _find(find, module, name, guard)

    file.seek(0)
    unpickler = joblib.unpickler_for(file)
    find = unpickler.find_class
    unpickler.encoding = _ENCODING
    unpickler.find_class = find_class
    return unpickler.load()
