"""Loading a saved object, whichever way it was saved. Only the content tells: suffixes lie."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in torch.save's older format
_ZIP = b"PK\x03\x04"
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"]\x00": "lzma",
    b"\x04\x22\x4d\x18": "lz4.frame",
}
_MISTAKES = {
    b"\x93NUMPY": "a NumPy .npy file",
    b"\x89HDF": "an HDF5 file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; decompress it first",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"{": "JSON, by the look of it",
    b"<": "HTML or XML, by the look of it",
}
# Python 2's strings are bytes. Latin-1 decodes them all, and NumPy needs it for its arrays.
_ENCODING = "latin1"


class Unusable(Exception):
    """The file cannot be converted. The text ends a sentence that says why."""


class _SavedByJoblib(Exception):
    """joblib puts arrays between the pickle's opcodes, so only its own unpickler can go on."""


def load(file: Any) -> Any:
    """The object in a seekable binary file."""
    head = _head(file)
    if not head:
        raise Unusable("it is empty")
    if head.startswith(b"x"):  # zlib, which joblib uses by default and which has no file class
        return load(io.BytesIO(zlib.decompress(file.read())))
    for magic, module in _COMPRESSIONS.items():
        if head.startswith(magic):
            with importlib.import_module(module).open(file) as inner:
                # A zip is read back and forth, and each step back decompresses from the start.
                loaded = load(io.BytesIO(inner.read()) if _head(inner).startswith(_ZIP) else inner)
                while inner.read(1 << 20):  # the checksum is tested only at the end
                    pass
                return loaded
    for magic, what in _MISTAKES.items():
        if head.startswith(magic):
            raise Unusable(f"it is {what}")
    if head.startswith(_ZIP):
        if _is_npz(file):
            raise Unusable("it is a NumPy .npz file")
        return _load_torch(file)
    with contextlib.suppress(_SavedByJoblib):
        loaded = _Unpickler(file, encoding=_ENCODING).load()
        return _load_torch(file) if type(loaded) is int and loaded == _TORCH_MAGIC else loaded
    return _load_joblib(file)


def _head(file: Any) -> bytes:
    head: bytes = file.read(32)
    file.seek(0)
    return head


def _is_npz(file: Any) -> bool:
    return all(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.endswith("joblib.numpy_pickle"):
            raise _SavedByJoblib
        return _find_for_cpu(super().find_class, module, name)


def _find_for_cpu(find: Callable[[str, str], Any], module: str, name: str) -> Any:
    # A tensor in a plain pickle holds a torch.save file, which would be loaded onto its old device.
    if (module, name) == ("torch.storage", "_load_from_bytes"):
        return lambda data: _load_torch(io.BytesIO(data))
    return find(module, name)


def _load_torch(file: Any) -> Any:
    import torch

    file.seek(0)
    return torch.load(file, "cpu", weights_only=False, encoding=_ENCODING)


def _load_joblib(file: Any) -> Any:
    from joblib.numpy_pickle import NumpyUnpickler

    file.seek(0)
    # As `joblib.load` does it, which has no way to choose the device or the encoding.
    option = "ensure_native_byte_order"  # since joblib 1.5
    options = {option: True} if option in inspect.signature(NumpyUnpickler).parameters else {}
    unpickler = NumpyUnpickler("", file, **options)
    unpickler.encoding = _ENCODING
    unpickler.find_class = functools.partial(_find_for_cpu, unpickler.find_class)
    return unpickler.load()
