"""NumPy memmaps, and views of them.

Zip files, and NumPy's npz files, which hold one open.

File objects. Only a read-only binary one is reopened: at its position, with its buffer size.
"""

import contextlib
import io
import mmap
import os
import sys
from typing import Any

from lazyres._adopt.recipes.base import (
    LOST,
    REMOTE,
    SUBCLASS,
    WRITABLE,
    FileIdentity,
    HandleInfo,
    by_address,
    by_descriptor,
    call,
)
from lazyres._os.private.python import buffer_size
from lazyres._storage.object_file import ObjectFile
from lazyres._storage.urls import without_secrets
from lazyres._stored import stored

_STANDARD = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")
_COMPRESSED = {"GzipFile": "gzip", "BZ2File": "bz2", "LZMAFile": "lzma"}


def _describe_file(file: Any) -> HandleInfo | None:
    if any(file is getattr(sys, name, None) for name in _STANDARD):
        return None
    if remote := remote_file_in(file):  # whose `fileno` would fetch all of it
        opener = "gzip.open" if type(file).__name__ == "GzipFile" else "open"
        options = {"encoding": file.encoding} if issubclass(type(file), io.TextIOBase) else {}
        source = call(opener, mounted_path(remote), "r" if options else "rb", **options)
        return None if file.closed else HandleInfo("a remote file", source, REMOTE, shared=False)
    try:
        descriptor = file.fileno()
        writable = file.writable()
    except (OSError, ValueError, AttributeError):  # closed, or in memory
        return None
    if descriptor <= 2:
        return None
    file_id = by_descriptor(descriptor, _peek(file, "name"))
    path = file_id.path if file_id else ...
    if module := _COMPRESSED.get(type(file).__name__):
        source = call(f"{module}.open", path, "ab" if writable else "rb")
        why = WRITABLE if writable else "its decompressor's state cannot be copied"
        return HandleInfo("a compressed file", source, why)
    text = issubclass(type(file), io.TextIOBase)
    options = {"encoding": file.encoding} if text else {}
    mode = _safe_mode(str(_peek(file, "mode"))) if writable else "r"
    source = call("open", path, mode + ("" if text else "b"), **options)
    if writable:
        return HandleInfo("a writable file", source, "workers would write over each other")
    if text:
        return HandleInfo("a text file", source, "Python does not tell how it translates newlines")
    if type(file.raw if type(file) is io.BufferedReader else file) is not io.FileIO:
        return HandleInfo("an open file", source, "it reads through another object")
    if file_id is None:
        return HandleInfo("an open file", source, LOST)
    if (buffering := 0 if type(file) is io.FileIO else buffer_size(file)) is None:
        return HandleInfo("an open file", source, "this Python does not tell its buffer's size")
    args = (file_id, buffering, file.tell())
    return HandleInfo("an open file", source, reopen=reopen_file, args=args, seeks=True)


def remote_file_in(file: Any) -> ObjectFile | None:
    """The file of a store or a mount that this is, or reads. It is safe in a forked child."""
    while file is not None and type(file) is not ObjectFile:
        file = _peek(file, "buffer") or _peek(file, "fileobj")
    return file


def mounted_path(file: ObjectFile) -> Any:
    return os.fsdecode(file.name) if os.path.isfile(file.name) else ...


def _safe_mode(mode: str) -> str:
    """A mode that does not truncate the file each time that a worker opens it."""
    return "r+" if "+" in mode and "a" not in mode else "a+" if "+" in mode else "a"


def _peek(file: object, name: str) -> Any:
    try:
        return object.__getattribute__(file, name)
    except AttributeError:
        return None


@stored
def reopen_file(file_id: FileIdentity, buffering: int, position: int) -> Any:
    with file_id.opening() as path:
        raw = io.FileIO(path)
    raw.seek(position)
    return io.BufferedReader(raw, buffering) if buffering else raw


def _describe_remote(file: Any) -> HandleInfo | None:
    if file.closed:
        return None
    protocol = file.fs.protocol if isinstance(file.fs.protocol, str) else file.fs.protocol[0]
    url = file.path if "://" in str(file.path) else f"{protocol}://{file.path}"
    opened = call("fsspec.open", without_secrets(url), file.mode, skip_instance_cache=True)
    return HandleInfo("an fsspec file", f"{opened}.open()", REMOTE)


FILE_RECIPES = {"_io._IOBase": _describe_file, "fsspec.AbstractBufferedFile": _describe_remote}


def _locate(archive: Any) -> tuple[FileIdentity | None, str]:
    """The archive's file, and what stands in the way of reopening it."""
    if type(getattr(archive.fp, "raw", archive.fp)) is not io.FileIO:
        return None, "it reads from a file object that is not a local file"
    file_id = by_descriptor(archive.fp.fileno(), archive.filename)
    return file_id, WRITABLE if archive.mode != "r" else "" if file_id else LOST


def _is_open(archive: Any) -> bool:
    file = vars(archive).get("fp")
    return file is not None and type(file) is not io.BytesIO and not getattr(file, "closed", False)


def _describe_zip(archive: Any) -> HandleInfo | None:
    if not _is_open(archive):
        return None
    file_id, why = _locate(archive)
    encoding = vars(archive).get("metadata_encoding")  # from Python 3.11
    options = {"metadata_encoding": encoding} if encoding else {}
    if remote := remote_file_in(archive.fp):
        source = call("zipfile.ZipFile", mounted_path(remote), **options)
        return HandleInfo("a zip file", source, REMOTE, shared=False)
    source = call("zipfile.ZipFile", file_id.path if file_id else ..., **options)
    if why or not type(archive).__module__.startswith("zipfile"):
        return HandleInfo("a zip file", source, why or SUBCLASS)
    args = (type(archive), file_id, {**options, "password": archive.pwd})
    return HandleInfo("a zip file", source, reopen=reopen_zip, args=args)


@stored
def reopen_zip(
    kind: Any, file_id: FileIdentity, options: dict[str, Any], password: bytes | None = None
) -> Any:
    # Among the options, an ordinary pickle leaves the password out. Earlier releases had it apart.
    options = dict(options)
    password = options.pop("password", password)
    with file_id.opening() as path:
        archive = kind(path, **options)
    archive.setpassword(password)
    return archive


def _describe_npz(npz: Any) -> HandleInfo | None:
    if npz.zip is None or not _is_open(npz.zip):
        return None
    file_id, why = _locate(npz.zip)
    shown = {"allow_pickle": True} if npz.allow_pickle else {}
    if remote := remote_file_in(npz.zip.fp):
        source = call("numpy.load", mounted_path(remote), **shown)
        return HandleInfo("an npz file", source, REMOTE, shared=False)
    source = call("numpy.load", file_id.path if file_id else ..., **shown)
    if why or not type(npz).__module__.startswith("numpy"):
        return HandleInfo("an npz file", source, why or SUBCLASS)
    options = {name: getattr(npz, name) for name in _NPZ_OPTIONS}
    return HandleInfo("an npz file", source, reopen=reopen_npz, args=(type(npz), file_id, options))


_NPZ_OPTIONS = ("allow_pickle", "pickle_kwargs", "max_header_size")


@stored
def reopen_npz(kind: Any, file_id: FileIdentity, options: dict[str, Any]) -> Any:
    with file_id.opening() as path:
        return kind(open(path, "rb"), own_fid=True, **options)


def _describe_member(member: Any) -> HandleInfo | None:
    if member.closed:
        return None
    source = f"zipfile.ZipFile(...).{call('open', member.name)}"
    return HandleInfo("a file inside a zip file", source, "it does not tell which archive it is in")


ARCHIVE_RECIPES = {
    "zipfile.ZipFile": _describe_zip,
    "zipfile.ZipExtFile": _describe_member,
    "numpy.NpzFile": _describe_npz,
}


_KIND = "a NumPy memmap"


def _whole_map(array: Any) -> Any:
    """The memmap that `array` is or is a view of, else None."""
    np = sys.modules["numpy"]
    while issubclass(type(base := _exporter(array.base)), np.ndarray):
        array = base
    return array if issubclass(type(array), np.memmap) and type(array.base) is mmap.mmap else None


def _exporter(value: Any) -> Any:
    """What a memoryview looks at. Any other value is itself."""
    with contextlib.suppress(ValueError):  # released
        return value.obj if type(value) is memoryview else value
    return None


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _describe_memmap(array: Any) -> HandleInfo | None:
    whole = _whole_map(array)
    if whole is None or whole.base.closed:
        return None
    np, mapping = sys.modules["numpy"], whole.base
    file_id = by_address(_address(np.frombuffer(mapping, np.uint8)), whole.filename, len(mapping))
    order = "C" if whole.flags.c_contiguous else "F"
    layout = {"offset": whole.offset, "shape": whole.shape, "order": order}
    # A view keeps the whole map's `offset`. Its own place shows only in its address.
    view = (array.shape, _address(array) - _address(whole), array.strides)
    mode = "c" if whole.mode == "c" else "r"
    source = call(
        "numpy.memmap", file_id.path if file_id else ..., _name(whole.dtype), mode, **layout
    )
    if array is not whole:
        source = f"numpy.ndarray({view[0]}, {_name(array.dtype)!r}, {source}, {view[1]}, {view[2]})"
    why = ""
    if whole.mode != "r":
        why = f"{WRITABLE} (mode {whole.mode!r}; give it mode 'r')"
    elif file_id is None:
        why = LOST
    elif type(whole) is not np.memmap or type(array) not in (np.memmap, np.ndarray, np.recarray):
        why = SUBCLASS
    if why:
        return HandleInfo(_KIND, source, why, shared=False)
    if array is whole:
        args: tuple[Any, ...] = (file_id, whole.dtype, layout)
        return HandleInfo(_KIND, source, shared=False, reopen=reopen_memmap, args=args)
    args = (whole, type(array), array.dtype, *view)
    return HandleInfo(_KIND, source, shared=False, reopen=reopen_memmap_view, args=args)


def _name(dtype: Any) -> Any:
    return dtype.descr if dtype.names else dtype.str


@stored
def reopen_memmap(file_id: FileIdentity, dtype: Any, layout: dict[str, Any]) -> Any:
    import numpy as np

    with file_id.opening() as path:
        return np.memmap(path, dtype, "r", **layout)


@stored
def reopen_memmap_view(
    whole: Any, kind: Any, dtype: Any, shape: Any, offset: int, strides: Any
) -> Any:
    np = sys.modules["numpy"]
    view = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:
        view.__array_finalize__(whole)  # its `filename` and `mode`
    return view


def _describe_mmap(mapping: mmap.mmap) -> HandleInfo | None:
    if mapping.closed:
        return None
    source = "mmap.mmap(..., 0, access=mmap.ACCESS_READ)"
    return HandleInfo("a memory map", source, "it does not tell which file it maps", shared=False)


def _describe_memoryview(view: memoryview) -> HandleInfo | None:
    """`np.frombuffer(self.buffer, offset=...)` is how indexed token files are usually read."""
    np, array = sys.modules.get("numpy"), _exporter(view)
    if (
        np is None
        or not issubclass(type(array), np.ndarray)
        or not (base := _describe_memmap(array))
    ):
        return None
    with memoryview(array) as whole:
        if (view.format, view.shape, view.strides) != (whole.format, whole.shape, whole.strides):
            return HandleInfo(_KIND, "...", "a memoryview has cut or cast it", shared=False)
    source = f"memoryview({base.source})"
    return HandleInfo(_KIND, source, base.why, shared=False, reopen=memoryview, args=(array,))


MEMMAP_RECIPES = {
    "numpy.ndarray": _describe_memmap,
    "mmap.mmap": _describe_mmap,
    "builtins.memoryview": _describe_memoryview,
}
