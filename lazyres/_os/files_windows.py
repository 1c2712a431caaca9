"""The calls of `files.py`, made to behave on Windows as they do on POSIX."""

import contextlib
import ctypes
import errno
import msvcrt
import os
import sys
import threading
import time
from collections.abc import Callable
from ctypes.wintypes import DWORD, HANDLE
from typing import Any

from lazyres._os.gevent import unpatched

assert sys.platform == "win32"  # makes mypy skip this file on other systems

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = ctypes.c_ssize_t

# From the headers of the Win32 API.
_GENERIC_READ = 1 << 31
_GENERIC_WRITE = 1 << 30
_DELETE = 1 << 16
_FILE_READ_ATTRIBUTES = 1 << 7
_FILE_SHARE_READ_WRITE_DELETE = 7
_OPEN_EXISTING = 3
_OPEN_ALWAYS = 4
_FILE_FLAG_DELETE_ON_CLOSE = 1 << 26
_LOCKFILE_EXCLUSIVE_FAIL_IMMEDIATELY = 3
_FILE_BASIC_INFO = 0
_ERROR_INVALID_FUNCTION = 1
_ERROR_LOCK_VIOLATION = 33
_ERROR_HANDLE_EOF = 38
_ERROR_NOT_SUPPORTED = 50

# Windows counts time in ticks of 100 ns from 1601.
_TICKS_TO_1970 = 116_444_736_000_000_000
# Others can neither read nor write a locked byte, so locks lie this far beyond their position.
_LOCK_OFFSET = 1 << 62
# The position of the lock that appends take. No caller's lock has a negative one.
_APPEND_POSITION = -1
# A process that holds that lock for longer has been stopped, and must not hold up the others.
_MAX_APPEND_WAIT_SECONDS = 1

# Of many threads that all poll for the file's lock, some would never get it. So they queue here.
_append_queue = threading.Lock()
_last_append_time = 0.0


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


class _FileBasicInfo(ctypes.Structure):
    _fields_ = (
        ("creation_time", ctypes.c_int64),
        ("access_time", ctypes.c_int64),
        ("write_time", ctypes.c_int64),
        ("change_time", ctypes.c_int64),
        ("attributes", DWORD),
    )


def open_descriptor(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> int:
    """Unlike `os.open`, this lets others remove the file, and translates no line breaks."""
    access = _GENERIC_READ
    if flags & (os.O_WRONLY | os.O_RDWR):
        access |= _GENERIC_WRITE
    disposition = _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    return _open(path, access, disposition)


def pread(descriptor: int, length: int, offset: int) -> bytes:
    buffer = bytearray(length + 1)  # an empty one would have no address
    address = ctypes.byref(ctypes.c_char.from_buffer(buffer))
    count = DWORD()
    arguments = (address, length, ctypes.byref(count), _at(offset))
    _call(_kernel32.ReadFile, descriptor, *arguments, expected_error=_ERROR_HANDLE_EOF)
    return bytes(memoryview(buffer)[: count.value])


def pwrite(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    data = bytes(data)
    count = DWORD()
    _call(_kernel32.WriteFile, descriptor, data, len(data), ctypes.byref(count), _at(offset))
    return count.value


def append(descriptor: int, *parts: bytes | memoryview) -> int:
    """The C runtime appends by a seek and then a write, so writers take a lock around the two."""
    global _last_append_time
    data = b"".join(parts)
    started = time.monotonic()
    with _append_queue:
        # Time spent in the queue behind appends that succeeded does not count as waiting.
        deadline = max(started, _last_append_time) + _MAX_APPEND_WAIT_SECONDS
        while not try_lock(descriptor, _APPEND_POSITION):
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "Another process keeps a file locked")
            # gevent's sleep would run another greenlet, which could block on the queue for ever.
            unpatched("time", "sleep")(0.0005)
        try:
            offset = os.lseek(descriptor, 0, os.SEEK_END)
            pwrite(descriptor, data, offset)
        finally:
            unlock(descriptor, _APPEND_POSITION)
        _last_append_time = time.monotonic()
    return offset


def try_lock(descriptor: int, position: int = 0) -> bool:
    arguments = (_LOCKFILE_EXCLUSIVE_FAIL_IMMEDIATELY, 0, 1, 0, _at(_LOCK_OFFSET + position))
    try:
        return _call(
            _kernel32.LockFileEx, descriptor, *arguments, expected_error=_ERROR_LOCK_VIOLATION
        )
    except OSError as error:
        if error.winerror in (_ERROR_INVALID_FUNCTION, _ERROR_NOT_SUPPORTED):
            raise OSError(errno.ENOLCK, "This drive has no locks") from error
        raise


def unlock(descriptor: int, position: int = 0) -> None:
    _call(_kernel32.UnlockFileEx, descriptor, 0, 1, 0, _at(_LOCK_OFFSET + position))


def fstat(descriptor: int) -> os.stat_result:
    """Like `os.fstat`, but `st_ctime_ns` is the time of change, and not the time of creation."""
    info = _FileBasicInfo()
    arguments = (_FILE_BASIC_INFO, ctypes.byref(info), ctypes.sizeof(info))
    _call(_kernel32.GetFileInformationByHandleEx, descriptor, *arguments)
    ticks = info.change_time or info.write_time  # FAT has no time of change

    # A `stat_result` is immutable, so a new one is made from the arguments of its pickle.
    pickled_arguments: Any = os.fstat(descriptor).__reduce__()[1]
    fields, named_fields = pickled_arguments
    return os.stat_result(fields, {**named_fields, "st_ctime_ns": (ticks - _TICKS_TO_1970) * 100})


def stat(path: str | os.PathLike[str]) -> os.stat_result:
    # To ask for the right to read the content would start a virus scan.
    descriptor = _open(path, _FILE_READ_ATTRIBUTES)
    try:
        return fstat(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str | os.PathLike[str]) -> None:
    """`os.unlink` refuses a mapped file, and may leave an open one's name taken until it closes.

    So the file is renamed first. It may be listed as NAME.*.removed for as long as it is open.
    """
    renamed = f"{os.fspath(path)}.{os.urandom(4).hex()}.removed"
    os.rename(path, renamed)
    os.close(_open(renamed, _DELETE, flags=_FILE_FLAG_DELETE_ON_CLOSE))


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """`os.replace` refuses an open target, so this removes it. It is then missing for a moment."""
    # Several attempts: another process may make the target anew, or a virus scanner hold `source`.
    for pause in (0, 0.1, 1):
        with contextlib.suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(pause)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            # This raises if `source` is the one that is held. The target must then stay.
            os.close(_open(source, _DELETE))
            if os.path.isfile(target):
                remove(target)
    os.replace(source, target)


def disk_space(status: os.stat_result) -> int:
    return status.st_size


def user() -> int:
    """As `os.geteuid`. Windows reports the owner 0 for every file."""
    return 0


def only_user_writes(status: os.stat_result) -> bool:
    """Always true: mode bits say nothing on Windows, and access control lists are not read."""
    return True


def descriptor_limit() -> int:
    return 8192  # the C runtime's limit on files. Sockets have none.


def _open(
    path: str | os.PathLike[str], access: int, disposition: int = _OPEN_EXISTING, flags: int = 0
) -> int:
    name = os.fspath(path)
    if "\0" in name:
        raise ValueError("embedded null character")
    handle = _kernel32.CreateFileW(
        name, DWORD(access), _FILE_SHARE_READ_WRITE_DELETE, None, disposition, flags, None
    )
    if handle == -1:
        code = ctypes.get_last_error()
        if os.path.isdir(name):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        raise OSError(None, ctypes.FormatError(code), name, code)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _call(
    function: Callable[..., int], descriptor: int, *arguments: object, expected_error: int = 0
) -> bool:
    """Call a Win32 function on a file. Returns False for `expected_error`, and raises any other."""
    if function(HANDLE(msvcrt.get_osfhandle(descriptor)), *arguments):
        return True
    code = ctypes.get_last_error()
    if code != expected_error:
        raise ctypes.WinError(code)
    return False


def _at(offset: int) -> object:
    """The argument that tells a Win32 function where in the file to act."""
    return ctypes.byref(_Overlapped(offset=offset))
