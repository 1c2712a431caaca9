"""The standard library's file functions, for a path in a mount.

Each has the arguments of its original, with a `MountedPath` in the place of the path.

Only reading a file makes a request. So an outage cannot pass for a missing file or an empty folder,
although `os.path.exists` and `os.walk` swallow any `OSError`.
"""

from __future__ import annotations

import errno
import functools
import io
import itertools
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from stat import FILE_ATTRIBUTE_DIRECTORY, S_IFDIR, S_IFREG
from typing import Any, NamedTuple, NoReturn

from xxhash import xxh3_64_intdigest, xxh32_intdigest

from lazyres._mount.folder import Mount, MountedPath
from lazyres._storage.object_file import ObjectFile
from lazyres._storage.tree import Tree, listed_version

# The modes are those of a disk that is mounted read-only. `shutil.copy` copies them, so without
# the owner's write bit a copy could not be changed.
_FILE_MODE = S_IFREG | 0o644
_FOLDER_MODE = S_IFDIR | 0o755
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
if sys.platform == "win32":
    _USER_AND_GROUP = (0, 0)
else:
    _USER_AND_GROUP = (os.getuid(), os.getgid())


class _OpenedFile(NamedTuple):
    #: The listing in which the file was found.
    tree: Tree
    file: weakref.ref[ObjectFile]


#: The file that this sample or thread opened last.
_last_opened: ContextVar[_OpenedFile | None] = ContextVar("lazyres_last_opened", default=None)


def open_file(
    mounted: MountedPath,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: object = None,
) -> ObjectFile | io.TextIOWrapper:
    """As `open`."""
    if mode in ("rb", "br"):
        if (encoding, errors, newline) != (None, None, None):
            raise ValueError("binary mode doesn't take an encoding, errors or newline argument")
        file = _open_binary(mounted)
        file.is_unbuffered = buffering == 0
        return file
    if not set(mode).isdisjoint("wax+"):
        refuse_writing(mounted)
    if mode not in ("r", "rt", "tr"):
        raise ValueError(f"invalid mode: {mode!r}")
    binary: Any = _open_binary(mounted)
    text = io.TextIOWrapper(binary, encoding, errors, newline)
    text.mode = mode  # type: ignore[misc]
    return text


def _open_binary(mounted: MountedPath) -> ObjectFile:
    # PIL and `np.load` open a file a second time to map it. The second open shares what the first
    # has fetched.
    last = _last_opened.get()
    if last is not None and last.tree is mounted.mount.tree:
        earlier = last.file()
        if earlier is not None and earlier.name == mounted.given and not earlier.closed:
            return ObjectFile(earlier, mounted.given)
    file = ObjectFile(mounted.content(), mounted.given)
    _last_opened.set(_OpenedFile(mounted.mount.tree, weakref.ref(file)))
    return file


def open_descriptor(mounted: MountedPath, flags: int, *args: object, **kwargs: object) -> int:
    """As `os.open`. The descriptor is that of a temporary copy."""
    if flags & _WRITE_FLAGS:
        refuse_writing(mounted)
    _, listed = mounted.find()
    if listed is None:
        raise mounted.error(errno.ENOTSUP, "A folder of lazyres.mount has no descriptor")
    if flags & getattr(os, "O_DIRECTORY", 0):
        raise mounted.error(errno.ENOTDIR)
    with ObjectFile(mounted.content(), mounted.given) as file:
        return os.dup(file.fileno())


def copyfile(mounted: MountedPath, dst: Any, *_: object, follow_symlinks: bool = True) -> Any:
    """As `shutil.copyfile`, which would ask for a descriptor and so for a temporary copy."""
    pieces = mounted.pieces()
    with open(dst, "wb") as file:
        file.writelines(pieces)
    return dst


def stat(
    mounted: MountedPath, *, dir_fd: object = None, follow_symlinks: bool = True
) -> os.stat_result | _LazyStatus:
    path, listed = mounted.find()
    return _status(mounted.mount, path, listed)


def _status(mount: Mount, path: str, listed: str | None) -> os.stat_result | _LazyStatus:
    if listed is None:
        return _stat_result(mount, path, _FOLDER_MODE, size=0)
    version = listed_version(listed)
    if version is None:
        return _LazyStatus(mount, path, listed)
    return _stat_result(mount, path, _FILE_MODE, version.size)


def _stat_result(mount: Mount, path: str, mode: int, size: int) -> os.stat_result:
    # All times are that of the listing. It is never older than the file, so a program that
    # compares times never takes something it has made from the file for up to date.
    nanoseconds = mount.tree.listed_at
    seconds = nanoseconds // 10**9
    inode = xxh3_64_intdigest(path.encode(errors="surrogatepass")) >> 1
    device = xxh32_intdigest(mount.root.encode())
    links = 1
    by_position = (mode, inode, device, links, *_USER_AND_GROUP, size, seconds, seconds, seconds)
    by_name = _fields_by_name(nanoseconds, mode)
    if "st_blocks" in by_name:
        by_name = by_name | {"st_blksize": 4096, "st_blocks": math.ceil(size / 512)}
    return os.stat_result(by_position, by_name)


@functools.lru_cache(64)
def _fields_by_name(nanoseconds: int, mode: int) -> dict[str, float]:
    """The fields that this system's `stat_result` has beyond its first ten. `shutil` needs them."""
    # They differ between systems, and only a `stat_result`'s pickle lists them.
    names = os.stat_result([0] * 10).__reduce__()[1][1]
    fields: dict[str, float] = dict.fromkeys(names, 0)
    for name in names:
        if "time" in name:
            fields[name] = nanoseconds if name.endswith("_ns") else nanoseconds / 1e9
    if "st_file_attributes" in fields and mode == _FOLDER_MODE:
        fields["st_file_attributes"] = FILE_ATTRIBUTE_DIRECTORY
    return fields


class _LazyStatus:
    """The status of a file whose size the listing has not told, as on a web server.

    `os.path.isfile` reads only the mode, and must make no request. So the size is asked for only
    when it is read.
    """

    st_mode = _FILE_MODE

    def __init__(self, mount: Mount, path: str, listed: str) -> None:
        self._mount = mount
        self._path = path
        self._listed = listed

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("st_"):
            raise AttributeError(name)
        return getattr(self._result(with_size=name in ("st_size", "st_blocks")), name)

    def __getitem__(self, index: int) -> Any:
        return self._result(with_size=True)[index]

    def __reduce__(self) -> Any:
        return self._result(with_size=True).__reduce__()

    def _result(self, with_size: bool) -> os.stat_result:
        size = self._mount.version(self._path, self._listed).size if with_size else 0
        return _stat_result(self._mount, self._path, _FILE_MODE, size)


def _mode_of(mounted: MountedPath) -> int | None:
    """The mode of a file or of a folder, or None if the path leads nowhere."""
    try:
        _, listed = mounted.find()
    except OSError:
        return None
    return _FOLDER_MODE if listed is None else _FILE_MODE


def exists(mounted: MountedPath) -> bool:
    return _mode_of(mounted) is not None


def isfile(mounted: MountedPath) -> bool:
    return _mode_of(mounted) == _FILE_MODE


def isdir(mounted: MountedPath) -> bool:
    return _mode_of(mounted) == _FOLDER_MODE


def access(mounted: MountedPath, mode: int, **_: object) -> bool:
    if isdir(mounted):
        return not mode & os.W_OK
    return isfile(mounted) and not mode & (os.W_OK | os.X_OK)


def realpath(mounted: MountedPath, *, strict: object = False) -> str | bytes:
    if strict is True:
        mounted.find()  # raises if the path leads nowhere
    return os.path.abspath(mounted.given)


def listdir(mounted: MountedPath) -> list[str | bytes]:
    return [entry.name for entry in scandir(mounted)]


def scandir(mounted: MountedPath) -> _DirEntries:
    folder, listed = mounted.find()
    if listed is not None:
        raise mounted.error(errno.ENOTDIR)
    children: Iterator[tuple[str | bytes, str | None]] = mounted.mount.tree.children(folder)
    if isinstance(mounted.given, bytes):
        children = ((os.fsencode(name), listed) for name, listed in children)
    return _DirEntries(functools.partial(_DirEntry, mounted, folder), children)


class _DirEntries(itertools.starmap):  # type: ignore[type-arg]
    """What `scandir` returns. `os.walk` calls `__next__` for each file, and a starmap's is in C."""

    def close(self) -> None:
        """Nothing is open."""

    def __enter__(self) -> _DirEntries:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class _DirEntry:
    """As `os.DirEntry`, which cannot be subclassed."""

    __slots__ = ("_folder", "_listed", "_parent", "name")

    def __init__(self, parent: MountedPath, folder: str, name: Any, listed: str | None) -> None:
        self._parent = parent
        self._folder = folder
        self.name = name
        self._listed = listed

    def __fspath__(self) -> Any:
        return os.path.join(self._parent.given, self.name)

    path = property(__fspath__)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._listed is None

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._listed is not None

    def is_symlink(self) -> bool:
        return False

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result | _LazyStatus:
        path = f"{self._folder}/{os.fsdecode(self.name)}"
        return _status(self._parent.mount, path, self._listed)

    def inode(self) -> int:
        return self.stat().st_ino

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


def readlink(mounted: MountedPath, **_: object) -> NoReturn:
    mounted.find()  # raises if the path leads nowhere
    raise mounted.error(errno.EINVAL)


def listxattr(mounted: MountedPath, **_: object) -> list[str]:
    mounted.find()  # raises if the path leads nowhere
    return []


def mkdir(mounted: MountedPath, *_: object, **__: object) -> NoReturn:
    raise mounted.error(errno.EEXIST if exists(mounted) else errno.EROFS)


def refuse_writing(mounted: MountedPath, *_: object, **__: object) -> NoReturn:
    raise mounted.error(errno.EROFS)


def refuse_system_call(mounted: MountedPath, *_: object, **__: object) -> NoReturn:
    problem = "The system does not know the folders of lazyres.mount, so use the path itself"
    raise mounted.error(errno.ENOTSUP, problem)


#: The functions of `os` that take one `path`, each with what answers for it in a mount.
OS_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "open": open_descriptor,
    "stat": stat,
    "lstat": stat,
    "access": access,
    "mkdir": mkdir,
    "listdir": listdir,
    "scandir": scandir,
    "readlink": readlink,
    "listxattr": listxattr,
    "chdir": refuse_system_call,
    **dict.fromkeys(["remove", "unlink", "rmdir", "truncate", "utime"], refuse_writing),
    **dict.fromkeys(["chmod", "chown", "lchown", "setxattr", "mkfifo"], refuse_writing),
}
#: The functions of `os` that take `src` and `dst`, with what answers for a mounted `src`. A mounted
#: `dst` is always refused.
OS_FUNCTIONS_OF_TWO_PATHS: dict[str, Callable[..., Any]] = {
    "rename": refuse_writing,
    "replace": refuse_writing,
    "link": refuse_system_call,
    "symlink": refuse_system_call,
}
#: The functions of `os.path` that on Windows may ask the system directly, and not through `os`.
OS_PATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "realpath": realpath,
    "isdir": isdir,
    "isfile": isfile,
    "exists": exists,
    "lexists": exists,
}
