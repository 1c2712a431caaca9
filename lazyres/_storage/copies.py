"""Local copies of remote files, for code that needs a real file.

With a cache, a copy lies in it, and is made once on a machine (`cache/copies.py`). Any other copy
lies in the system's temporary folder, and is named after its process, which keeps its last few.
The next process that makes one removes those that a killed one has left.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Protocol

from lazyres._os.files import remove
from lazyres._runtime.errors import warn_once
from lazyres._runtime.scopes import current_process, logger, process_local
from lazyres._runtime.sizes import format_size
from lazyres._runtime.waits import waiting
from lazyres._storage.backend import Version
from lazyres._storage.cache.copies import CachedCopy, is_sealed, seal
from lazyres._storage.cache.jobs import is_first_in_job, is_running, job_process, this_process
from lazyres._storage.cache.reader import tells_content
from lazyres._storage.cache_folder import CacheSettings
from lazyres._storage.file import OpenFile

# Its group is the process that made the copy.
_COPY_NAME = re.compile(r"lazyres-copy-(\w+-\d+-\d+)-")
# All of ".nii.gz", as far as Windows allows its characters in a name.
_SUFFIX = re.compile(r'\.[^/\\:*?"<>|\0-\x1f]{0,60}\Z')
# The temporary copies that a process keeps besides its newest one.
_KEPT_FILES = 64
_KEPT_BYTES = 2 << 30
# Copying a file of up to this size again costs one request, so its temporary copy is not kept.
_SMALL = 256 << 10
#: A larger file is always worth a copy in the cache, and a warning if it is copied again.
MODERATE = 16 << 20
# Copying a larger file for a library takes long enough that the user must be told.
_LARGE = 32 << 20
# Every scan of the cache folder looks at each copy. So a moderate file that is less than one part
# in so many of the cache is kept as cached reads, and a temporary copy is made from those.
_MAX_CACHED_COPIES = 4096
# How a cache folder refuses a copy: it is full, cannot be written to, or has just been cleared.
_CACHE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT)


class Content(Protocol):
    """What can be copied, such as a `File`."""

    @property
    def name(self) -> str: ...
    @property
    def identity(self) -> str: ...
    @property
    def version(self) -> Version: ...
    @property
    def cache(self) -> CacheSettings | None: ...
    @property
    def size(self) -> int | None: ...
    def pieces(self) -> Iterable[bytes]: ...


@contextlib.contextmanager
def local_copy(
    content: Content, *, cache_only: bool = False, needed_by: str = "", fetched: bytes | None = None
) -> Iterator[str]:
    """Give the path of a real file with the content and its suffix. Making it is one wait.

    A temporary copy lasts for the block at least, and one in the cache while the job runs.

    - With `cache_only`, no cache or too little room in it is an `OSError` with `ENOSPC`.
    - `needed_by` names what needs the copy, if the user has not asked for one. A large one warns.
    - `fetched` is all of the content, if the caller has read it, and so put it into any cache.
    """

    def pieces() -> Iterable[bytes]:
        if fetched is not None:
            return [fetched]
        if needed_by:
            _warn_if_large(content, needed_by)
        return content.pieces()

    temporary = _temporary_copies().get(content)  # which lasts while this variable refers to it
    path = None
    if cache_only:
        path = _copy_into_cache(content, pieces)
    elif fetched is None and temporary.file is None and _belongs_in_cache(content):
        with _unless_cache_fails():
            path = _copy_into_cache(content, pieces)
    yield path or _temporary_copies().fill(temporary, content, pieces)


def existing_copy(content: Content) -> str | None:
    """The path of a copy that has been made before. It may be removed at any time."""
    temporary = _temporary_copies().find(content)
    if temporary is not None:
        return temporary
    if _belongs_in_cache(content):
        with _unless_cache_fails():
            copy = _place_in_cache(content)
            if copy.find():
                return copy.path
    return None


def _warn_if_large(content: Content, needed_by: str) -> None:
    size = content.size or 0
    if size > _LARGE and is_first_in_job(f"a copy for {needed_by}"):
        logger.warning(
            "The whole file %s (%s) is copied to the local disk, because %s needs a real file. To "
            "fetch only the rows that you read of an array, tensors or tokens, use lazyres.array. "
            "With a `cache` that has room for it, a copy is made once, and not by each worker.",
            content.name,
            format_size(size),
            needed_by,
        )


def _suffix_of(name: str) -> str:
    found = _SUFFIX.search(name)
    return found[0] if found else ""


# Copies in the cache


def _belongs_in_cache(content: Content) -> bool:
    if content.cache is None or not _is_lasting(content.version):
        return False
    least = min(content.cache.size // _MAX_CACHED_COPIES, MODERATE)
    return content.size is None or content.size > least


def _is_lasting(version: Version) -> bool:
    """Whether a copy of this version can be told from any later content."""
    return tells_content(version, asked_at=time.time())


def _place_in_cache(content: Content) -> CachedCopy:
    if content.cache is None:
        raise OSError(errno.ENOSPC, f"There is no cache for {content.name}")
    identity = f"copy of {content.cache.source} {content.identity} {tuple(content.version)}"
    if not _is_lasting(content.version):
        identity += f" {job_process()}"
    url = content.name.partition("?")[0]
    return CachedCopy(content.cache, identity, url, _suffix_of(content.name), content.size)


def _copy_into_cache(content: Content, pieces: Callable[[], Iterable[bytes]]) -> str:
    copy = _place_in_cache(content)
    if not copy.find():
        with waiting():  # the lock's holder must not need the turn, which a waiter may keep
            copy.make(pieces)
    return copy.path


@contextlib.contextmanager
def _unless_cache_fails() -> Iterator[None]:
    """Leave the block quietly if the cache is full or unusable. Its reads warn of the latter."""
    try:
        yield
    except OSError as error:
        if error.errno not in _CACHE_FAULTS:
            raise


# Temporary copies


class _TemporaryCopy:
    """The file lasts as long as this object."""

    def __init__(self) -> None:
        #: Held while the file is made, since every sample in flight may want the same one.
        self.lock = threading.Lock()
        self.file: OpenFile[str] | None = None
        self.size = 0

    def path(self) -> str | None:
        """None if the file is not made yet, or if the user or a cleaner has spoilt it."""
        file = self.file
        return file.value if file is not None and is_sealed(file.value, self.size) else None


class _TemporaryCopies:
    """A process's copies. `np.load(path, mmap_mode="r")` may well run for each sample."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: By their contents' identities and versions: those that are in use, or kept.
        self._alive: weakref.WeakValueDictionary[Hashable, _TemporaryCopy] = (
            weakref.WeakValueDictionary()
        )
        #: From the longest unused to the newest.
        self._kept: dict[Hashable, _TemporaryCopy] = {}
        #: The larger contents whose copies were removed to make room.
        self._evicted: set[Hashable] = set()

    def get(self, content: Content) -> _TemporaryCopy:
        with self._lock:
            return self._alive.setdefault((content.identity, content.version), _TemporaryCopy())

    def find(self, content: Content) -> str | None:
        copy = self._alive.get((content.identity, content.version))
        return None if copy is None else copy.path()

    def fill(
        self, copy: _TemporaryCopy, content: Content, pieces: Callable[[], Iterable[bytes]]
    ) -> str:
        """Make the copy's file if need be, keep it for a while, and give its path."""
        key = (content.identity, content.version)
        is_worth_keeping = content.size is None or content.size > _SMALL
        path = copy.path()
        if path is None:
            with waiting(), copy.lock:
                path = copy.path()
                if path is None:
                    if is_worth_keeping:
                        self._make_room(key)
                    file = OpenFile(functools.partial(temporary_copy, content.name, pieces()))
                    path = file.value
                    copy.size = os.path.getsize(path)
                    copy.file = file
        if is_worth_keeping and _is_lasting(content.version):
            with self._lock:
                self._kept.pop(key, None)
                self._kept[key] = copy
        return path

    def _make_room(self, new_key: Hashable) -> None:
        if new_key in self._evicted:
            warn_once(
                "Large remote files are copied to the local disk again and again, because a "
                "library needs real files. Give them a `cache` with room for all. Or read arrays "
                "and tensors with lazyres.array, which fetches only the rows that you need."
            )
        kept = self._kept
        with self._lock:
            while len(kept) > _KEPT_FILES or sum(copy.size for copy in kept.values()) > _KEPT_BYTES:
                oldest = next(iter(kept))
                if kept.pop(oldest).size > MODERATE:
                    self._evicted.add(oldest)


@process_local
def _temporary_copies() -> _TemporaryCopies:
    return _TemporaryCopies()


@contextlib.contextmanager
def temporary_copy(name: str, pieces: Iterable[bytes]) -> Iterator[str]:
    """Give the path of a file that holds `pieces` and has the suffix of `name`, for the block."""
    process = current_process()
    descriptor, path = tempfile.mkstemp(_suffix_of(name), _start_copying())
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        seal(path)
        yield path
    finally:
        if process is current_process():  # a child that was forked in the block leaves the copy
            _remove_copy(path)


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """Give the path of an empty folder for copies, for the block."""
    process = current_process()
    path = tempfile.mkdtemp(prefix=_start_copying())
    try:
        yield path
    finally:
        if process is current_process():
            _remove_copy(path)


@process_local
def _start_copying() -> str:
    """Remove the copies of killed processes, and give the prefix for this process's copies."""
    with os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            found = _COPY_NAME.match(entry.name)
            if found:
                with contextlib.suppress(OSError):  # the copy is gone, or is another user's
                    if not is_running(found[1], entry.stat().st_mtime):
                        _remove(entry.path)
    return f"lazyres-copy-{this_process()}-"


def _remove_copy(newest: str) -> None:
    """Remove a copy, and try again to remove two that were in use, so that their list shrinks."""
    in_use = _copies_in_use()
    paths = [newest]
    with contextlib.suppress(IndexError):
        for _ in range(2):
            paths.append(in_use.pop(0))
    for path in paths:
        try:
            _remove(path)
        except FileNotFoundError:  # the user has moved it
            pass
        except PermissionError:
            in_use.append(path)


def _remove(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path)
    else:
        remove(path)


@process_local
def _copies_in_use() -> list[str]:
    """The copies that Windows would not remove, because the user's library still had them open."""
    return []
