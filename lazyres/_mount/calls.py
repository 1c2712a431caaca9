"""The standard library's file functions, for a path in a mount. Each takes a `Place` for the path.

Only reading a file makes a request. So an outage cannot pass for a missing file or an empty folder,
although `os.path.exists` and `os.walk` swallow any `OSError`.
"""

from __future__ import annotations

import errno
import functools
import io
import itertools
import os
import stat as modes
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from xxhash import xxh3_64_intdigest, xxh32_intdigest

from lazyres._mount.folder import Mount, Place
from lazyres._mount.tree import Tree, parse_version
from lazyres._storage.object_file import ObjectFile

# As on a disk that is mounted read-only. Without the owner's bit, copies could not be changed.
_FILE, _FOLDER = modes.S_IFREG | 0o644, modes.S_IFDIR | 0o755
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
if sys.platform == "win32":
    _OWNER = 0, 0
else:
    _OWNER = os.getuid(), os.getgid()
# With the listing that it was found in. Each sample and each thread has its own.
_last_opened: ContextVar[tuple[Tree, weakref.ref[ObjectFile]] | None]
_last_opened = ContextVar("lazyres_last_opened", default=None)


def open_file(
    place: Place,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: object = None,
) -> Any:
    if mode in ("rb", "br"):
        if (encoding, errors, newline) != (None, None, None):
            raise ValueError("binary mode doesn't take an encoding, errors or newline argument")
        return _open_binary(place)
    if not set(mode).isdisjoint("wax+"):
        refuse_writing(place)
    if mode not in ("r", "rt", "tr"):
        raise ValueError(f"invalid mode: {mode!r}")
    binary: Any = _open_binary(place)
    text: Any = io.TextIOWrapper(binary, encoding, errors, newline)
    text.mode = mode
    return text


def _open_binary(place: Place) -> ObjectFile:
    """PIL and `np.load` open a file a second time to map it, which must not fetch it again."""
    last = _last_opened.get()
    twin = last[1]() if last and last[0] is place.mount.tree else None
    if twin is not None and twin.name == place.given and not twin.closed:
        return ObjectFile(twin, place.given)
    file = ObjectFile(place.content(), place.given)
    _last_opened.set((place.mount.tree, weakref.ref(file)))
    return file


def open_descriptor(place: Place, flags: int, *_: object, **__: object) -> int:
    if flags & _WRITING:
        refuse_writing(place)
    if place.find()[1] is None:
        raise place.error(errno.ENOTSUP, "A folder of lazyres.mount has no descriptor")
    if flags & getattr(os, "O_DIRECTORY", 0):
        raise place.error(errno.ENOTDIR)
    with ObjectFile(place.content(), place.given) as file:
        return os.dup(file.fileno())


def copyfile(place: Place, dst: Any, *_: object, follow_symlinks: bool = True) -> Any:
    """`shutil`'s own asks for a descriptor, and so for a second copy in the temporary folder."""
    pieces = place.pieces()
    with open(dst, "wb") as file:
        file.writelines(pieces)
    return dst


def stat(place: Place, *, dir_fd: object = None, follow_symlinks: bool = True) -> Any:
    return _status(place.mount, *place.find())


def _status(mount: Mount, path: str, listed: str | None) -> Any:
    if listed is None:
        return _stat_result(mount, path, _FOLDER, 0)
    version = parse_version(listed)
    if version is None:
        return _LazyStatus(mount, path, listed)
    return _stat_result(mount, path, _FILE, version.size)


def _stat_result(mount: Mount, path: str, mode: int, size: int) -> os.stat_result:
    # The time of the listing is never older than the file, so nothing made of it seems up to date.
    ns = mount.tree.listed_at
    more = _other_fields(ns, mode)
    if "st_blocks" in more:
        more = more | {"st_blksize": 4096, "st_blocks": -(-size // 512)}
    numbers = mode, _inode(path), xxh32_intdigest(mount.root.encode()), 1, *_OWNER
    return os.stat_result((*numbers, size, *[ns // 10**9] * 3), more)


@functools.lru_cache(64)
def _other_fields(ns: int, mode: int) -> dict[str, float]:
    """Those that this system's `stat_result` has by name only. `shutil` needs them all."""
    fields: dict[str, float] = dict.fromkeys(os.stat_result([0] * 10).__reduce__()[1][1], 0)
    fields |= {name: ns if name.endswith("_ns") else ns / 1e9 for name in fields if "time" in name}
    if "st_file_attributes" in fields and mode == _FOLDER:
        fields["st_file_attributes"] = modes.FILE_ATTRIBUTE_DIRECTORY
    return fields


def _inode(path: str) -> int:
    return xxh3_64_intdigest(path.encode(errors="surrogatepass")) >> 1


class _LazyStatus:
    """Of a file whose size the listing has not told. `os.path.isfile` must not ask for it."""

    st_mode = _FILE

    def __init__(self, mount: Mount, path: str, listed: str) -> None:
        self._result = functools.partial(_ask_status, mount, path, listed)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("st_"):
            raise AttributeError(name)
        return getattr(self._result(name in ("st_size", "st_blocks")), name)

    def __getitem__(self, index: Any) -> Any:
        return self._result(True)[index]

    def __reduce__(self) -> Any:
        return self._result(True).__reduce__()


def _ask_status(mount: Mount, path: str, listed: str, with_size: bool) -> os.stat_result:
    return _stat_result(mount, path, _FILE, mount.version(path, listed).size if with_size else 0)


def access(place: Place, mode: int, **_: object) -> bool:
    try:
        is_folder = place.find()[1] is None
    except OSError:
        return False
    return not mode & (os.W_OK if is_folder else os.W_OK | os.X_OK)


def realpath(place: Place, *, strict: object = False) -> Any:
    if strict is True:
        place.find()
    return os.path.abspath(place.given)


def _is_one_of(kinds: tuple[int, ...], place: Place) -> bool:
    try:
        return (_FOLDER if place.find()[1] is None else _FILE) in kinds
    except OSError:
        return False


def listdir(place: Place) -> list[Any]:
    return [entry.name for entry in scandir(place)]


def scandir(place: Place) -> _Entries:
    folder, listed = place.find()
    if listed is not None:
        raise place.error(errno.ENOTDIR)
    children: Iterator[tuple[Any, str | None]] = place.mount.tree.children(folder)
    if isinstance(place.given, bytes):
        children = ((os.fsencode(name), listed) for name, listed in children)
    return _Entries(functools.partial(_Entry, (place, folder)), children)


class _Entries(itertools.starmap):  # type: ignore[type-arg]
    """Its `__next__` is written in C, and `os.walk` calls that for each file."""

    def close(self) -> None:
        """It holds nothing open."""

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class _Entry:
    """As `os.DirEntry`, which cannot be subclassed."""

    __slots__ = ("_listed", "_parent", "name")

    def __init__(self, parent: tuple[Place, str], name: Any, listed: str | None) -> None:
        self._parent, self.name, self._listed = parent, name, listed

    def __fspath__(self) -> Any:
        return os.path.join(self._parent[0].given, self.name)

    path = property(__fspath__)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._listed is None

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._listed is not None

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        place, folder = self._parent
        return _status(place.mount, f"{folder}/{os.fsdecode(self.name)}", self._listed)

    def inode(self) -> int:
        return int(self.stat().st_ino)

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


def readlink(place: Place, **_: object) -> NoReturn:
    place.find()
    raise place.error(errno.EINVAL)


def listxattr(place: Place, **_: object) -> list[str]:
    place.find()
    return []


def mkdir(place: Place, *_: object, **__: object) -> NoReturn:
    raise place.error(errno.EEXIST if access(place, os.F_OK) else errno.EROFS)


def refuse_writing(place: Place, *_: object, **__: object) -> NoReturn:
    raise place.error(errno.EROFS)


def refuse_entering(place: Place, *_: object, **__: object) -> NoReturn:
    problem = "The system does not know the folders of lazyres.mount, so use the path itself"
    raise place.error(errno.ENOTSUP, problem)


#: By name in `os`: what answers for a mount.
OF_ONE_PATH: dict[str, Callable[..., Any]] = {
    "open": open_descriptor,
    "stat": stat,
    "lstat": stat,
    "access": access,
    "mkdir": mkdir,
    "listdir": listdir,
    "scandir": scandir,
    "readlink": readlink,
    "listxattr": listxattr,
    "chdir": refuse_entering,
    **dict.fromkeys(["remove", "unlink", "rmdir", "truncate", "utime"], refuse_writing),
    **dict.fromkeys(["chmod", "chown", "lchown", "setxattr", "mkfifo"], refuse_writing),
}
#: By name in `os.path`. On Windows these may ask the system, and not the functions above.
OF_OS_PATH: dict[str, Callable[..., Any]] = {
    "realpath": realpath,
    "isdir": functools.partial(_is_one_of, (_FOLDER,)),
    "isfile": functools.partial(_is_one_of, (_FILE,)),
    **dict.fromkeys(["exists", "lexists"], functools.partial(_is_one_of, (_FILE, _FOLDER))),
}
#: By name in `os`, those that take `src` and `dst`. A `dst` in a mount is always refused.
OF_TWO_PATHS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["rename", "replace"], refuse_writing),
    **dict.fromkeys(["link", "symlink"], refuse_entering),
}
