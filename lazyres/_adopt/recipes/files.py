"""Recipes for file objects, zip and npz archives, and memory maps."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import sys
from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyres._adopt.recipes import (
    LOST,
    REMOTE,
    SUBCLASS,
    WRITABLE,
    FileIdentity,
    HandleInfo,
    Recipe,
    call,
    changed_after_opening,
    file_by_address,
    file_by_descriptor,
    shown_path,
)
from lazyres._os.private.python import buffer_size
from lazyres._storage.backend import Version
from lazyres._storage.object_file import ObjectFile
from lazyres._stored import stored

if TYPE_CHECKING:
    from zipfile import ZipExtFile, ZipFile

    from numpy.typing import NDArray

_STANDARD_STREAMS = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")
_COMPRESSION_MODULES = {"GzipFile": "gzip", "BZ2File": "bz2", "LZMAFile": "lzma"}
_NPZ_OPTIONS = ("allow_pickle", "pickle_kwargs", "max_header_size")
_MEMMAP = "a NumPy memmap"


@stored
class MountedIdentity(NamedTuple):
    """One version of one file in a mount, as `FileIdentity` is of a local one."""

    path: str
    #: The fields of a `Version`.
    version: tuple[Any, ...]

    @classmethod
    def of(cls, file: object) -> MountedIdentity | None:
        """None for a store's file, and for a text file or a decompressor on top of a file."""
        if type(file) is not ObjectFile:
            return None
        from lazyres._mount.folder import locate  # which imports NumPy

        if locate(file.name) is None:
            return None
        return cls(os.fsdecode(file.name), tuple(file.version))

    @contextlib.contextmanager
    def opening(self) -> Iterator[str]:
        """Yield the path, and raise if it leads to another version."""
        from lazyres._mount.folder import locate

        mounted = locate(self.path)
        if mounted is None:
            problem = "Call lazyres.mount in this process before the dataset reads this file"
            raise FileNotFoundError(errno.ENOENT, problem, self.path)
        with ObjectFile(mounted.content(), self.path) as file:
            if not file.is_version(Version(*self.version)):
                raise changed_after_opening(self.path)
        yield self.path


def _describe_file(file: Any) -> HandleInfo | None:
    """Only a read-only binary file is reopened: at its position, and with its buffer's size."""
    if any(file is getattr(sys, name, None) for name in _STANDARD_STREAMS):
        return None
    remote = _remote_file_in(file)
    if remote is not None:  # its `fileno` would fetch the whole file
        opener = "gzip.open" if type(file).__name__ == "GzipFile" else "open"
        source = _open_call(opener, _mounted_path(remote), "r", file)
        if file.closed:
            return None
        handle = HandleInfo("a remote file", source, shared=False, seeks=True)
        mounted_id = MountedIdentity.of(file)
        if mounted_id is None:
            return handle.refused(REMOTE)
        return handle.reopened_by(reopen_mounted_file, mounted_id, file.tell())
    try:
        descriptor = file.fileno()
        is_writable = file.writable()
    except (OSError, ValueError, AttributeError):  # closed, or in memory
        return None
    if descriptor <= 2:  # another object around a standard stream
        return None

    file_id = file_by_descriptor(descriptor, _peek(file, "name"))
    path = shown_path(file_id)
    compression = _COMPRESSION_MODULES.get(type(file).__name__)
    if compression:
        source = call(f"{compression}.open", path, "ab" if is_writable else "rb")
        why = WRITABLE if is_writable else "its decompressor's state cannot be copied"
        return HandleInfo("a compressed file", source, why)
    if is_writable:
        source = _open_call("open", path, _non_truncating_mode(file), file)
        return HandleInfo("a writable file", source, "workers would write over each other")
    source = _open_call("open", path, "r", file)
    if issubclass(type(file), io.TextIOBase):
        return HandleInfo("a text file", source, "Python does not tell how it translates newlines")

    handle = HandleInfo("an open file", source, seeks=True)
    raw = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is not io.FileIO:
        return handle.refused("it reads through another object")
    if file_id is None:
        return handle.refused(LOST)
    buffering = 0 if file is raw else buffer_size(file)
    if buffering is None:
        return handle.refused("this Python does not tell its buffer's size")
    return handle.reopened_by(reopen_file, file_id, buffering, file.tell())


@stored
def reopen_file(file_id: FileIdentity, buffering: int, position: int) -> io.IOBase:
    with file_id.opening() as path:
        raw = io.FileIO(path)
    raw.seek(position)
    return io.BufferedReader(raw, buffering) if buffering else raw


@stored
def reopen_mounted_file(file_id: MountedIdentity, position: int) -> io.IOBase:
    with file_id.opening() as path:
        file = open(path, "rb")  # noqa: SIM115
    file.seek(position)
    return file


def _open_call(opener: str, path: str | EllipsisType, mode: str, file: Any) -> str:
    """Return the source text that opens `path` as text or as bytes, whichever `file` gives."""
    if issubclass(type(file), io.TextIOBase):
        return call(opener, path, mode, encoding=file.encoding)
    return call(opener, path, mode + "b")


def _non_truncating_mode(file: object) -> str:
    """Return a mode like the file's that does not empty it each time that a worker opens it."""
    mode = str(_peek(file, "mode"))
    if "+" not in mode:
        return "a"
    return "a+" if "a" in mode else "r+"


def _remote_file_in(file: Any) -> ObjectFile | None:
    """Return the store's or mount's file that `file` is or reads. A forked child can use those."""
    while file is not None and type(file) is not ObjectFile:
        file = _peek(file, "buffer") or _peek(file, "fileobj")
    return file


def _mounted_path(file: ObjectFile) -> str | EllipsisType:
    return os.fsdecode(file.name) if os.path.isfile(file.name) else ...


def _peek(file: object, name: str) -> object:
    """Return an attribute or None, without running a `__getattr__`."""
    try:
        return object.__getattribute__(file, name)
    except AttributeError:
        return None


def _describe_zip(archive: ZipFile) -> HandleInfo | None:
    if not _has_open_file(archive):
        return None
    encoding = vars(archive).get("metadata_encoding")  # from Python 3.11
    options = {"metadata_encoding": encoding} if encoding else {}
    handle, file_id = _inspect_archive(archive, "a zip file", "zipfile.ZipFile", options)
    if handle.why:
        return handle
    if not type(archive).__module__.startswith("zipfile"):
        return handle.refused(SUBCLASS)
    options["password"] = archive.pwd  # among options, an ordinary pickle leaves it out
    return handle.reopened_by(reopen_zip, type(archive), file_id, options)


@stored
def reopen_zip(
    kind: type[ZipFile],
    file_id: FileIdentity | MountedIdentity,
    options: dict[str, Any],
    password: bytes | None = None,  # where the pickles of lazyres 0.1.0 have it
) -> ZipFile:
    options = dict(options)
    password = options.pop("password", password)
    with file_id.opening() as path:
        archive = kind(path, **options)
    if password is not None:
        archive.setpassword(password)
    return archive


def _describe_npz(npz: Any) -> HandleInfo | None:
    if npz.zip is None or not _has_open_file(npz.zip):
        return None
    shown = {"allow_pickle": True} if npz.allow_pickle else {}
    handle, file_id = _inspect_archive(npz.zip, "an npz file", "numpy.load", shown)
    if handle.why:
        return handle
    if not type(npz).__module__.startswith("numpy"):
        return handle.refused(SUBCLASS)
    options = {name: getattr(npz, name) for name in _NPZ_OPTIONS}
    return handle.reopened_by(reopen_npz, type(npz), file_id, options)


@stored
def reopen_npz(
    kind: type, file_id: FileIdentity | MountedIdentity, options: dict[str, object]
) -> object:
    with file_id.opening() as path:
        return kind(open(path, "rb"), own_fid=True, **options)


def _has_open_file(archive: ZipFile) -> bool:
    file = vars(archive).get("fp")
    return file is not None and type(file) is not io.BytesIO and not getattr(file, "closed", False)


def _inspect_archive(
    archive: ZipFile, kind: str, opener: str, options: Mapping[str, object]
) -> tuple[HandleInfo, FileIdentity | MountedIdentity | None]:
    """Return a description with any obstacle that lies in the archive's file, and that file."""
    file: Any = archive.fp
    remote = _remote_file_in(file)
    if remote is not None:
        source = call(opener, _mounted_path(remote), **options)
        mounted_id = MountedIdentity.of(file)
        return HandleInfo(kind, source, "" if mounted_id else REMOTE, shared=False), mounted_id
    if type(getattr(file, "raw", file)) is not io.FileIO:
        why = "it reads from a file object that is not a local file"
        return HandleInfo(kind, call(opener, ..., **options), why), None
    file_id = file_by_descriptor(file.fileno(), archive.filename)
    handle = HandleInfo(kind, call(opener, shown_path(file_id), **options))
    if archive.mode != "r":
        handle = handle.refused(WRITABLE)
    elif file_id is None:
        handle = handle.refused(LOST)
    return handle, file_id


def _describe_zip_member(member: ZipExtFile) -> HandleInfo | None:
    if member.closed:
        return None
    source = f"zipfile.ZipFile(...).{call('open', member.name)}"
    return HandleInfo("a file inside a zip file", source, "it does not tell which archive it is in")


def _describe_array(array: NDArray[Any]) -> HandleInfo | None:
    """An array is a handle if it is a memmap or a view of one."""
    whole = _memmap_under(array)
    if whole is None or whole.base.closed:
        return None
    import numpy as np

    mapping = whole.base
    start = _address(np.frombuffer(mapping, np.uint8))
    file_id = file_by_address(start, whole.filename, len(mapping))
    order = "C" if whole.flags.c_contiguous else "F"
    layout = {"offset": whole.offset, "shape": whole.shape, "order": order}
    mode = "c" if whole.mode == "c" else "r"
    source = call("numpy.memmap", shown_path(file_id), _dtype_literal(whole), mode, **layout)
    # A view keeps the whole map's `offset`. Its own place shows only in its address.
    offset = _address(array) - _address(whole)
    if array is not whole:
        dtype = _dtype_literal(array)
        source = f"numpy.ndarray({array.shape}, {dtype!r}, {source}, {offset}, {array.strides})"

    handle = HandleInfo(_MEMMAP, source, shared=False)
    if whole.mode != "r":
        return handle.refused(f"{WRITABLE} (mode {whole.mode!r}; give it mode 'r')")
    if file_id is None:
        return handle.refused(LOST)
    if type(whole) is not np.memmap or type(array) not in (np.memmap, np.ndarray, np.recarray):
        return handle.refused(SUBCLASS)
    if array is whole:
        return handle.reopened_by(reopen_memmap, file_id, whole.dtype, layout)
    return handle.reopened_by(
        reopen_memmap_view, whole, type(array), array.dtype, array.shape, offset, array.strides
    )


@stored
def reopen_memmap(file_id: FileIdentity, dtype: Any, layout: dict[str, Any]) -> object:
    import numpy as np

    with file_id.opening() as path:
        return np.memmap(path, dtype, "r", **layout)


@stored
def reopen_memmap_view(
    whole: NDArray[Any],
    kind: type[NDArray[Any]],
    dtype: Any,
    shape: tuple[int, ...],
    offset: int,
    strides: tuple[int, ...],
) -> NDArray[Any]:
    import numpy as np

    view = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:
        view.__array_finalize__(whole)  # which copies `filename` and `mode`
    return view


def _memmap_under(array: Any) -> Any:
    """Return the memmap that `array` is or is a view of, or None."""
    np = sys.modules["numpy"]  # quicker than an import, and a dataset may hold many arrays
    base = _viewed_object(array.base)
    while issubclass(type(base), np.ndarray):
        array = base
        base = _viewed_object(array.base)
    is_mapped = issubclass(type(array), np.memmap) and type(array.base) is mmap.mmap
    return array if is_mapped else None


def _viewed_object(value: Any) -> Any:
    """Return the object behind a memoryview, and any other value as it is."""
    if type(value) is not memoryview:
        return value
    try:
        return value.obj
    except ValueError:  # released
        return None


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _dtype_literal(array: NDArray[Any]) -> object:
    return array.dtype.descr if array.dtype.names else array.dtype.str


def _describe_memoryview(view: memoryview) -> HandleInfo | None:
    """Indexed token files are usually read through a memoryview of a memmap."""
    np = sys.modules.get("numpy")
    array = _viewed_object(view)
    if np is None or not issubclass(type(array), np.ndarray):
        return None
    base = _describe_array(array)
    if base is None:
        return None
    with memoryview(array) as whole:
        if (view.format, view.shape, view.strides) != (whole.format, whole.shape, whole.strides):
            return HandleInfo(_MEMMAP, "...", "a memoryview has cut or cast it", shared=False)
    handle = HandleInfo(_MEMMAP, f"memoryview({base.source})", base.why, shared=False)
    return handle.reopened_by(memoryview, array)


def _describe_mmap(mapping: mmap.mmap) -> HandleInfo | None:
    if mapping.closed:
        return None
    source = "mmap.mmap(..., 0, access=mmap.ACCESS_READ)"
    return HandleInfo("a memory map", source, "it does not tell which file it maps", shared=False)


RECIPES: dict[str, Recipe] = {
    "_io._IOBase": _describe_file,
    "zipfile.ZipFile": _describe_zip,
    "zipfile.ZipExtFile": _describe_zip_member,
    "numpy.NpzFile": _describe_npz,
    "numpy.ndarray": _describe_array,
    "builtins.memoryview": _describe_memoryview,
    "mmap.mmap": _describe_mmap,
}
