"""Loading a saved object, whichever way it was saved. Only the content tells: suffixes lie."""

import functools
import importlib
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from lazyres.fields.pickles.opcodes import skip_pickle, starts_like_pickle
from lazyres.fields.pickles.refusals import Unusable
from lazyres.system.limits import shortage
from lazyres.system.private import joblib

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in torch.save's older format
_PADDING = b"\0 \r\n"
_ZIP, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22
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


def load_dict(file: Any) -> tuple[Mapping[Any, Any], bool]:
    """The dict in a seekable binary file, and whether the file goes on after it."""
    data, has_more = _load(file)
    if not isinstance(data, Mapping):
        what = "starts with" if has_more else "holds"
        raise Unusable(
            f"it {what} an object of type {type(data).__name__}, not a dict. Save one dict "
            "instead, such as dict(enumerate(rows))"
        )
    return data, has_more


def may_hold_several(file: Any) -> bool:
    """Whether a second pickle can be seen without loading or decompressing the first."""
    file.seek(0)
    is_old_torch = _TORCH_MAGIC.to_bytes(10, "little") in _head(file)  # always several pickles
    return not is_old_torch and skip_pickle(file) and starts_like_pickle(file.read(256))


def _load(file: Any) -> tuple[Any, bool]:
    head = _head(file)
    if not head:
        raise Unusable("it is empty. Copy or save it again")
    if head.startswith(_ZLIB):  # joblib's default, which has no file class
        decompressor = zlib.decompressobj()
        inner = io.BytesIO(decompressor.decompress(file.read()))
        if not decompressor.eof:
            raise EOFError("the compressed data ends too early")
        loaded, has_more = _load(inner)
        return loaded, has_more or bool(decompressor.unused_data.strip(_PADDING))
    for magic, module in _COMPRESSIONS.items():
        if head.startswith(magic):
            with importlib.import_module(module).open(file) as inner:
                # A zip is read back and forth, and each step back decompresses from the start.
                result = _load(io.BytesIO(inner.read()) if _head(inner).startswith(_ZIP) else inner)
                while inner.read(1 << 20):  # the checksum is tested only at the end
                    pass
                return result
    if head.startswith(_ZIP):
        return _load_zip(file)
    for magic, what in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise Unusable(f"it is {what}")
    return _load_pickle(file, head), bool(file.read(4096).strip(_PADDING))


def _load_zip(file: Any) -> tuple[Any, bool]:
    is_from_torch = b"/data.pkl" in _head(file)
    try:
        members = zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile:
        file.seek(max(file.seek(0, io.SEEK_END) - _ZIP_END_BYTES, 0))
        if not (is_from_torch and file.read().startswith(_ZIP_END)):
            raise
        return _load_torch(file), True  # newer Pythons refuse several of torch's archives in a row
    names = {member.filename.rpartition("/")[2] for member in members}
    if {"data.pkl", "version"} <= names:
        # zipfile lists the last of several archives, which then does not start the file.
        return _load_torch(file), min(member.header_offset for member in members) > 0
    if all(name.endswith(".npy") for name in names):
        raise Unusable("it is a NumPy .npz file. Open it in a field, with np.load(path)")
    raise Unusable(
        "it is a zip archive that torch.save did not make. Unpack it, or name a pickle in it, as "
        f'in "zip://{members[-1].filename}::archive.zip"'
    )


def _load_pickle(file: Any, head: bytes) -> Any:
    try:
        loaded = _Unpickler(file, encoding=_ENCODING).load()
    except _SavedByJoblib:
        return _load_joblib(file)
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
    return _load_torch(file) if type(loaded) is int and loaded == _TORCH_MAGIC else loaded


def _head(file: Any) -> bytes:
    head: bytes = file.read(256)
    file.seek(0)
    return head


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if joblib.is_array_wrapper(module):
            raise _SavedByJoblib
        return _find_for_cpu(super().find_class, module, name)


def _find_for_cpu(find: Callable[[str, str], Any], module: str, name: str) -> Any:
    # A tensor in a plain pickle holds a torch.save file, which would be loaded onto its old device.
    if module == "torch.storage":
        from lazyres.system.private.torch import STORAGE_LOADER

        if name == STORAGE_LOADER:
            return lambda data: _load_torch(io.BytesIO(data))
    return find(module, name)


def _load_torch(file: Any) -> Any:
    import torch

    file.seek(0)
    return torch.load(file, "cpu", weights_only=False, encoding=_ENCODING)


def _load_joblib(file: Any) -> Any:
    file.seek(0)
    unpickler = joblib.unpickler_for(file)
    unpickler.encoding = _ENCODING
    unpickler.find_class = functools.partial(_find_for_cpu, unpickler.find_class)
    return unpickler.load()
