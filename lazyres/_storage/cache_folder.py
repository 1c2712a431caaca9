"""Files that are made once and then shared by every worker and rank.

Look for the file. If it is missing, take its `file_lock`, look again, and fill an `atomic_write`.
"""

import contextlib
import errno
import glob
import os
import socket
import stat
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from lazyres._os import files
from lazyres._runtime.scopes import current_process

_POLL_SECONDS = 0.02
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# Some cluster file systems lock within one machine only, so another machine's unfinished file may
# still be in use. No conversion is silent for this long.
_ABANDONED_SECONDS = 6 * 3600


def cache_folder(cache_dir: str | os.PathLike[str] | None = None) -> Path:
    """The folder for cached files, made if need be. No other user can write to it.

    That matters because a cached pickle runs code. An existing folder's permissions are left
    alone: inside a shared one, such as /tmp, each user gets a subfolder.
    """
    folder = named_folder(cache_dir)
    setting = "cache_dir=" if cache_dir else "LAZYRES_CACHE_DIR"  # the first overrides the second
    advice = f"Choose another cache folder with {setting}."
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_mine(folder.stat()):
            return folder
        folder /= f"lazyres-{files.user()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        if _is_mine(folder.lstat()):  # not through a link, which another user may have planted
            return folder
    except OSError as error:
        message = f"Cannot use {folder} as the cache folder: {error.strerror}. {advice}"
        raise OSError(error.errno, message) from None
    raise PermissionError(
        errno.EACCES, f"Other users can change the cache folder {folder}, so it is unsafe. {advice}"
    )


def named_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    """The folder that the settings name, whether or not it exists."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    default = os.path.join(base if os.path.isabs(base) else "~/.cache", "lazyres")
    named = cache_dir or os.environ.get("LAZYRES_CACHE_DIR") or default
    return Path(os.path.abspath(os.path.expanduser(named)))


def private_subfolder(folder: Path, name: str) -> Path:
    """A folder inside a `cache_folder`, made if need be, that other users cannot even list."""
    folder /= name
    folder.mkdir(mode=0o700, exist_ok=True)
    if not _is_mine(status := folder.stat()):
        raise PermissionError(errno.EACCES, "Other users can change this folder", str(folder))
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def _is_mine(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and files.only_user_writes(status)


@contextlib.contextmanager
def file_lock(path: str | os.PathLike[str]) -> Iterator[None]:
    """Be the only thread, of any process, that works on `path`. Not reentrant.

    The lock is a file beside `path`. Taking it removes what a killed `atomic_write` left. On a
    file system without locks only threads exclude each other, and processes repeat the work.
    """
    path = Path(os.path.realpath(path))
    process, key, me = current_process(), (file_lock, path), object()
    # A POSIX lock is not inherited by a forked child, as flock's is. But it belongs to the whole
    # process, so threads take turns first. Both waits poll, which also lets gevent run.
    while process.shared.setdefault(key, me) is not me:
        time.sleep(_POLL_SECONDS)
    try:
        lock = path.with_name(f"{path.name}.lock")
        descriptor, exclusive = _take(lock)
        try:
            _remove_unfinished(path, exclusive)
            yield
        finally:
            if process is current_process():
                with contextlib.suppress(OSError):
                    files.remove(lock)
                os.close(descriptor)
    finally:
        del process.shared[key]


def _take(lock: Path) -> tuple[int, bool]:
    """The open lock file, and whether the file system could lock it."""
    while True:
        descriptor = files.open_descriptor(lock, os.O_RDWR | os.O_CREAT)
        try:
            # The last holder unlinks the file, perhaps after we opened it.
            if files.try_lock(descriptor) and os.path.samestat(
                os.fstat(descriptor), files.stat(lock)
            ):
                return descriptor, True
        except (PermissionError, FileNotFoundError):
            pass
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in _NO_LOCKS:
                return descriptor, False
            if not isinstance(error, OSError) or error.errno != errno.ESTALE:
                os.close(descriptor)
                raise
        os.close(descriptor)
        time.sleep(_POLL_SECONDS)


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _remove_unfinished(path: Path, exclusive: bool) -> None:
    for file in path.parent.glob(f"{glob.escape(path.name)}.*.unfinished"):
        with contextlib.suppress(OSError):
            writer_is_dead = exclusive and f".{_machine()}-" in file.name
            if writer_is_dead or time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                file.unlink()


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty private file to fill. It replaces `path` if the block ends without an error.

    Readers see the old file or the whole new one, and keep the one that they have open.
    """
    path = Path(path)
    temporary = path.with_name(f"{path.name}.{_machine()}-{os.urandom(8).hex()}.unfinished")
    temporary.touch(mode=0o600, exist_ok=False)
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could leave the new name on missing contents
        files.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
