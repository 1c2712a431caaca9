"""The cache folder, and files in it that are made once and then shared by every worker and rank.

Look for the file. If it is missing, take its `file_lock`, look again, and fill an `atomic_write`.
"""

import contextlib
import errno
import glob
import os
import re
import socket
import stat
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lazyres._os import files
from lazyres._runtime.scopes import current_process, process_local

# A waiter polls, since a blocking call would stop gevent's other greenlets too.
_POLL_SECONDS = 0.02
# How file systems without locks refuse one.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# Some cluster file systems lock within one machine only, so another machine's unfinished file may
# still be in use. No conversion is silent for this long.
_ABANDONED_SECONDS = 6 * 3600
# What Kubernetes adds to each folder of a volume with `fsGroup`, whenever a pod starts: g+rwxs.
_FS_GROUP_BITS = stat.S_IRWXG | stat.S_ISGID
# What lazyres makes in a cache folder: subfolders, and files that are named after a digest. NFS
# renames a removed file that is still open.
_OWN_NAME = re.compile(r"(reads|archives|lazyres)-\d+|([\w-]+-)?[0-9a-f]{32}(\..+)?|\.nfs\w+")


class CacheSettings(NamedTuple):
    """A field's `cache` and `cache_dir`."""

    size: int
    folder: str
    #: The identity of the source that is cached, which an open reader adds.
    source: str = ""


def named_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    """The folder that the argument or the environment names, whether or not it exists."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = "~/.cache"
    named = cache_dir or os.environ.get("LAZYRES_CACHE_DIR") or os.path.join(base, "lazyres")
    return Path(os.path.abspath(os.path.expanduser(named)))


def cache_folder(cache_dir: str | os.PathLike[str] | None = None) -> Path:
    """The folder for cached files, made if need be. No other user can write to it.

    That matters because a cached pickle runs code. The permissions of a folder that has other uses
    are left alone: inside a shared one, such as /tmp, each user gets a subfolder.
    """
    folder = named_folder(cache_dir)
    setting = "cache_dir=" if cache_dir else "LAZYRES_CACHE_DIR"  # the first overrides the second
    advice = f"Choose another cache folder with {setting}."
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if _is_my_folder(status):
            return folder
        if _has_fs_group_bits(status) and _is_only_a_cache(folder) and _undo_fs_group(folder):
            return folder
        folder /= f"lazyres-{files.user()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()  # not through a link, which another user may have planted
        if _is_my_folder(status):
            return folder
        if _has_fs_group_bits(status) and _undo_fs_group(folder):
            return folder
    except OSError as error:
        message = f"Cannot use {folder} as the cache folder: {error.strerror}. {advice}"
        raise OSError(error.errno, message) from None
    raise PermissionError(
        errno.EACCES, f"Other users can change the cache folder {folder}, so it is unsafe. {advice}"
    )


def private_subfolder(folder: Path, name: str) -> Path:
    """A folder inside a `cache_folder`, made if need be, that other users cannot even list."""
    subfolder = folder / name
    subfolder.mkdir(mode=0o700, exist_ok=True)
    status = subfolder.stat()
    if _has_fs_group_bits(status) and _undo_fs_group(subfolder):
        return subfolder
    if not _is_my_folder(status):
        raise PermissionError(errno.EACCES, "Other users can change this folder", str(subfolder))
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        subfolder.chmod(0o700)
    return subfolder


def _is_my_folder(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and files.only_user_writes(status)


def _has_fs_group_bits(status: os.stat_result) -> bool:
    """Whether this is the user's folder, opened to its group as by Kubernetes, and to no others."""
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != files.user():
        return False
    return status.st_mode & (_FS_GROUP_BITS | stat.S_IWOTH) == _FS_GROUP_BITS


def _is_only_a_cache(folder: Path) -> bool:
    """Whether lazyres has used the folder as a private one, and nobody has put anything else there.

    A folder that is empty, or has only users' subfolders, may be meant for the group.
    """
    was_private = False
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _OWN_NAME.fullmatch(entry.name):
                return False
            if not entry.name.startswith("lazyres-"):
                was_private = True
    return was_private


def _undo_fs_group(folder: Path) -> bool:
    """Make a folder and all in it private again. False if it holds something that is not ours.

    The content stays trusted, the pickles in converted dicts too. Only the owner or root can have
    given the group its rights, and on Kubernetes that group is the pod's own containers, which
    can change the code and data on the volume as well. An edit by one of them cannot be seen.
    But a link, or a file that another user owns or anyone may write, is no work of Kubernetes.
    """
    modes = _private_modes(folder)
    if modes is None:
        return False
    for path, mode in modes.items():
        with contextlib.suppress(FileNotFoundError):
            path.chmod(mode)
    return _is_my_folder(folder.stat())  # some file systems ignore `chmod`


def _private_modes(folder: Path) -> dict[Path, int] | None:
    """The mode for each path. A folder follows its content, so a killed repair is begun again."""
    modes = {}
    for path in folder.iterdir():
        try:
            status = path.lstat()
        except FileNotFoundError:  # a running job has removed it
            continue
        if status.st_uid != files.user() or status.st_mode & stat.S_IWOTH:
            return None
        if stat.S_ISREG(status.st_mode):
            modes[path] = 0o600
            continue
        inner_modes = _private_modes(path) if stat.S_ISDIR(status.st_mode) else None
        if inner_modes is None:
            return None
        modes.update(inner_modes)
    modes[folder] = 0o700
    return modes


@contextlib.contextmanager
def file_lock(path: str | os.PathLike[str]) -> Iterator[None]:
    """Be the only thread, of any process, that works on `path`. Not reentrant.

    The lock is a file beside `path`. Taking it removes what a killed `atomic_write` left. On a
    file system without locks only threads exclude each other, and processes repeat the work.

    This is a POSIX lock, which no child inherits. The filelock package uses `flock`, which a child
    forked from C keeps after its parent is killed. On a file system without locks, filelock either
    raises or falls back to a marker file, which blocks other machines once its holder is killed.
    """
    path = Path(os.path.realpath(path))
    lock_path = path.with_name(f"{path.name}.lock")
    process = current_process()
    with _exclude_other_threads(path):  # a POSIX lock belongs to the whole process
        descriptor, is_exclusive = _exclude_other_processes(lock_path)
        try:
            _remove_unfinished(path, is_exclusive)
            yield
        finally:
            if process is current_process():  # a child that was forked in the block has no lock
                with contextlib.suppress(OSError):
                    files.remove(lock_path)
                os.close(descriptor)


@contextlib.contextmanager
def _exclude_other_threads(path: Path) -> Iterator[None]:
    holders = _lock_holders()
    me = object()
    while holders.setdefault(path, me) is not me:
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        del holders[path]


@process_local
def _lock_holders() -> dict[Path, object]:
    """For each path that a thread of this process works on, a token of that thread."""
    return {}


def _exclude_other_processes(lock_path: Path) -> tuple[int, bool]:
    """Wait for the lock. Give the open lock file, and whether the file system could lock it."""
    while True:
        descriptor = files.open_descriptor(lock_path, os.O_RDWR | os.O_CREAT)
        try:
            if _try_lock(descriptor, lock_path):
                return descriptor, True
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in _NO_LOCKS:
                return descriptor, False
            os.close(descriptor)
            raise
        os.close(descriptor)
        time.sleep(_POLL_SECONDS)


def _try_lock(descriptor: int, lock_path: Path) -> bool:
    """False if the file is locked, or if its last holder has removed it since it was opened."""
    try:
        if not files.try_lock(descriptor):
            return False
        return os.path.samestat(os.fstat(descriptor), files.stat(lock_path))
    except OSError as error:
        # A removed file is not found, is stale on NFS, or is denied on Windows.
        if isinstance(error, FileNotFoundError | PermissionError) or error.errno == errno.ESTALE:
            return False
        raise


def _remove_unfinished(path: Path, has_exclusive_lock: bool) -> None:
    for file in path.parent.glob(f"{glob.escape(path.name)}.*.unfinished"):
        # A living writer on this machine would hold the lock.
        writer_is_dead = has_exclusive_lock and f".{_machine_tag()}-" in file.name
        with contextlib.suppress(OSError):
            if writer_is_dead or time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                file.unlink()


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give an empty private file to fill. It replaces `path` if the block ends without an error.

    Readers see the old file or the whole new one, and keep the one that they have open.
    """
    path = Path(path)
    temporary = path.with_name(f"{path.name}.{_machine_tag()}-{os.urandom(8).hex()}.unfinished")
    temporary.touch(mode=0o600, exist_ok=False)
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could leave the new name on missing contents
        files.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _machine_tag() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
