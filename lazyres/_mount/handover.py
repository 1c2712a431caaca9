"""The ways in which a library gets a mounted file. `libraries.py` says which function takes which.

A file object fetches only what is read. But C calls it back, and may swallow its errors or hold a
lock meanwhile. A copy has neither trap, and costs the whole file.
"""

import contextlib
import dataclasses
import errno
import functools
import inspect
import io
import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from lazyres._mount import sidecars
from lazyres._mount.calls import isdir, isfile
from lazyres._mount.folder import MountedPath, locate
from lazyres._mount.local import COPIES_AT_ONCE, copy_of, copy_with, local, paths_from
from lazyres._mount.patching import Function
from lazyres._runtime.sample import current_sample
from lazyres._runtime.waits import gather, no_yield
from lazyres._storage.copies import MODERATE, local_copy, temporary_copy
from lazyres._storage.file import OpenFile
from lazyres._storage.object_file import ObjectFile

# These arguments of `h5py.File` say how HDF5 should get at a local file.
_LOCAL_H5PY_OPTIONS = ("driver", "backing_store", "swmr")
# The arguments of `lmdb.open` that follow its path, as far as `subdir` and `lock`.
_LMDB_PARAMETERS = (
    *("map_size", "subdir", "readonly", "metasync", "sync", "map_async", "mode", "create"),
    *("readahead", "writemap", "meminit", "max_readers", "max_dbs", "max_spare_txns", "lock"),
)

#: The copy that each open object of a library has been given, which lasts as long as the object.
_held_copies: weakref.WeakKeyDictionary[object, OpenFile[str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Call:
    """A call of a library's function, whose path lies in a mount."""

    #: For messages, such as "cv2.VideoCapture".
    name: str
    function: Function
    #: The object whose method is called, or None.
    owner: Any
    mounted: MountedPath
    #: The arguments after the path.
    args: tuple[Any, ...]
    options: dict[str, Any]

    def run(self, source: object) -> Any:
        """Make the call, with `source` in the place of the path."""
        first = () if self.owner is None else (self.owner,)
        return self.function(*first, source, *self.args, **self.options)

    def run_unchanged(self) -> Any:
        """For a path that is no file. The library gives its own answer, as None from `imread`."""
        return self.run(self.mounted.given)

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.options.get(name, default)

    def open(self) -> ObjectFile:
        return ObjectFile(self.mounted.content(), self.mounted.given)


# A file object


def file_object(call: Call) -> Any:
    """For a library that passes on the errors of a read, and holds no lock of its own around it."""
    return call.run(call.open() if isfile(call.mounted) else call.mounted.given)


def file_object_for_parquet(call: Call) -> Any:
    """Arrow reads on its own threads, where a sample cannot wait. So it fetches what it may now."""
    if not isfile(call.mounted):
        return call.run_unchanged()
    if type(call.options.get("filesystem")).__name__ == "LocalFileSystem":
        del call.options["filesystem"]  # which Arrow refuses beside a file object
    content = call.mounted.content()
    if current_sample() is not None and not isinstance(content, bytes) and content.size <= MODERATE:
        content = content.read(0, content.size)
    return call.run(ObjectFile(content, call.mounted.given))


def file_object_for_soundfile(call: Call) -> None:
    if not isfile(call.mounted):
        call.run_unchanged()
        return
    guard = _ReadGuard(call.open())
    file = guard.open()
    with guard.opening():
        call.run(file)
    guard.watch(call.owner, "read", "buffer_read", "buffer_read_into", "seek")
    for name, value in vars(call.owner).items():
        if value is file:  # so that `name` is the path
            vars(call.owner)[name] = call.mounted.given


def file_object_for_torchcodec(call: Call) -> None:
    """It would turn an outage into a `RuntimeError`, which passes for a bad sample."""
    if not isfile(call.mounted):
        call.run_unchanged()
        return
    guard = _ReadGuard(call.open())
    with guard.raising():
        call.run(guard.open())
    readers = [name for name in dir(type(call.owner)) if name.startswith(("get_", "__getitem__"))]
    guard.watch(call.owner, *readers)


def file_object_for_h5py(call: Call) -> None:
    """Make `h5py.File(path)` give what an `h5_file` field gives."""
    import h5py

    from lazyres._formats.hdf5.objects import RemoteH5File

    parameters = list(inspect.signature(call.function).parameters)[2:]  # after `self` and `name`
    options = call.options | dict(zip(parameters, call.args, strict=False))
    for name in ("mode", *_LOCAL_H5PY_OPTIONS):
        options.pop(name, None)
    opened = RemoteH5File(call.mounted.file(), **options)
    # `__init__` cannot return `opened`, so the new object takes its state, and keeps it alive.
    new = call.owner
    vars(new).update(vars(opened))
    new._lazyres_opened = opened
    new._lazyres_mounted_path = os.fsdecode(call.mounted.given)
    if type(new) is h5py.File:  # a subclass keeps its methods, and its reads keep the turn
        new.__class__ = type(opened)


class _ReadGuard:
    """Keeps the error of a read that C has called for, and raises it once the library returns.

    Such a library would print the error and go on, so an outage would pass for a shorter file.
    """

    def __init__(self, file: ObjectFile) -> None:
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        self._lock = threading.Lock()  # the library may read on threads of its own
        self._error: BaseException | None = None

    def open(self) -> "_GuardedFile":
        return _GuardedFile(self, self._file.name, self._size)

    def read(self, start: int, count: int) -> bytes:
        try:
            if self._error is None:  # the library may try again, with all retries each time
                with self._lock:
                    self._file.seek(start)
                    return self._file.read(count)
        except BaseException as error:
            self._error = error
        return b""

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        try:
            yield
        finally:
            error = self._error
            self._error = None
            if error is not None:
                raise error

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Libraries open files under one lock, which the next sample would block on for good.

        So the block keeps the turn, and the start of the file is fetched before it.
        """
        self._file.seek(0)
        self._file.peek()
        with no_yield(), self.raising():
            yield

    def watch(self, reader: Any, *methods: str) -> None:
        """Have these methods of the library's object raise the errors of their reads."""
        vars(reader)["_lazyres_guard"] = self
        kind: type = type(reader)
        reader.__class__ = _watched_class(kind, methods)


@functools.cache
def _watched_class(kind: type, methods: tuple[str, ...]) -> type:
    def watched(method: Function) -> Function:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **options: Any) -> Any:
            with self._lazyres_guard.raising():
                return method(self, *args, **options)

        return call

    namespace = {name: watched(getattr(kind, name)) for name in methods}
    return type(kind.__name__, (kind,), {**namespace, "__module__": kind.__module__})


class _GuardedFile(io.RawIOBase):
    """One opening of a guard's file, with a position of its own. It raises nothing."""

    def __init__(self, guard: _ReadGuard, name: str | bytes, size: int) -> None:
        self.name = name
        self._guard = guard
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = (0, self._position, self._size)
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        data = self._guard.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


# A copy


def copy(call: Call) -> Any:
    """For a function that reads the whole file, and is then done with it."""
    if not isfile(call.mounted):
        return call.run_unchanged()
    # A dataset may have millions of pictures, which the cache holds better as reads than as copies.
    content = call.mounted.content()
    if isinstance(content, bytes):
        copying = temporary_copy(call.mounted.rest, [content])
    elif content.size <= MODERATE:
        copying = temporary_copy(call.mounted.rest, content.pieces())
    else:
        copying = local_copy(content)
    with copying as path:
        return call.run(path)


def copy_of_table(call: Call) -> Any:
    """A table may be a folder of files, whose names hold the values of some columns."""
    if not isdir(call.mounted):
        return copy(call)
    with local(call.mounted.given) as folder:
        return call.run(folder)


def open_copy(call: Call) -> Any:
    """For an object that keeps its file open, and may read only a little of it."""
    if not isfile(call.mounted):
        return call.run_unchanged()
    return _run_holding(call, OpenFile(lambda: copy_of(call.mounted, call.name)))


def open_copy_for_rasterio(call: Call) -> Any:
    """After a failed read of a file object, GDAL gives zeros for that tile without an error."""
    if not isfile(call.mounted) or call.options.get("opener"):
        return call.run_unchanged()
    beside = sidecars.of_raster(call.mounted)
    return _run_holding(call, OpenFile(lambda: copy_with(call.mounted, beside, call.name)))


def open_copy_for_video_capture(call: Call) -> Any:
    if not isfile(call.mounted) and re.search(r"%\d*d", call.mounted.rest):
        problem = "OpenCV would find no frames for a pattern. Copy their folder with lazyres.local"
        raise call.mounted.error(errno.ENOTSUP, problem)
    return open_copy(call)


def open_copy_for_lmdb(call: Call) -> Any:
    """Only the data file is copied. Nobody writes to it, so it needs no table of readers."""
    options = call.options | dict(zip(_LMDB_PARAMETERS, call.args, strict=False))
    if not options.get("readonly"):
        raise call.mounted.error(errno.EROFS, "Read-only file system. Give lmdb readonly=True")
    data = call.mounted
    if options.get("subdir", True):
        data = data._replace(rest=f"{data.rest}/data.mdb")
    if not isfile(data):
        return call.run_unchanged()
    options.update(subdir=False, lock=False)
    # lmdb refuses to open a file twice. With a wait, each sample in flight would get past the
    # usual `if self.env is None`.
    with no_yield():
        return open_copy(dataclasses.replace(call, mounted=data, args=(), options=options))


def _run_holding(call: Call, held: OpenFile[str]) -> Any:
    """Make the call on a copy that lasts as long as the new object, which may open it again."""
    result = call.run(held.value)
    # An object that takes no weak reference has its descriptor, which outlasts the file's name.
    with contextlib.suppress(TypeError):
        _held_copies[result if call.owner is None else call.owner] = held
    return result


def copy_of_dicoms(call: Call) -> Any:
    """For SimpleITK's searches of a folder. The paths that they find are the mount's again."""
    mounted = call.mounted
    if not isdir(mounted):
        return call.run_unchanged()
    folder, _ = mounted.find()
    if call.argument(2, "recursive"):
        paths = list(paths_from(mounted.mount, f"{folder}/"))
    else:
        children = mounted.mount.tree.children(folder)
        paths = [f"{folder}/{name}" for name, listed in children if listed is not None]
    with copy_with(mounted, paths) as copy:
        given = os.fsdecode(mounted.given).rstrip("/")
        return tuple(text.replace(copy, given, 1) for text in call.run(copy))


def copies_for_image_reader(original: Function, name: str) -> Function:
    """A patch for a method of SimpleITK's readers, which have been told their paths before."""

    @functools.wraps(original)
    def patch(reader: Any) -> Any:
        is_series = hasattr(reader, "GetFileNames")
        paths = reader.GetFileNames() if is_series else [reader.GetFileName()]
        if not any(map(locate, paths)):
            return original(reader)

        def set_paths(paths: list[str]) -> None:
            if is_series:
                reader.SetFileNames(paths)
            else:
                reader.SetFileName(paths[0])

        # A header or a region is a part of the file, so a large copy for it is announced.
        reads_all = original.__name__ == "Execute" and (is_series or not reader.GetExtractSize())
        copying = functools.partial(_medical_image_copy, "" if reads_all else name)
        openers = [functools.partial(OpenFile, functools.partial(copying, path)) for path in paths]
        copies = gather(openers, COPIES_AT_ONCE) if is_series else [openers[0]()]
        set_paths([copy.value for copy in copies])
        try:
            return original(reader)
        finally:
            set_paths(paths)

    return patch


def _medical_image_copy(needed_by: str, path: str) -> AbstractContextManager[str]:
    mounted = locate(path)
    if mounted is None or not isfile(mounted):
        return contextlib.nullcontext(path)
    return copy_with(mounted, sidecars.of_medical_image(mounted), needed_by)


# Neither


def comparison_of_content(call: Call) -> Any:
    """`filecmp` takes files of one size and time for equal, and mounted ones have one time."""
    return call.function(call.mounted.given, call.argument(0, "f2"), shallow=False)


def path_unless_mapped(call: Call) -> Any:
    """On Windows, torch may crash when it maps a file that it cannot find."""
    if call.options.get("mmap"):
        problem = "torch cannot map a file of lazyres.mount. Omit mmap, or use lazyres.local"
        raise call.mounted.error(errno.ENOTSUP, problem)
    return call.run_unchanged()
