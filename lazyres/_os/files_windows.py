"""The calls of `files`, made to behave on Windows as they do on POSIX."""

import contextlib
import ctypes
import errno
import msvcrt
import os
import sys
import threading
import time
from ctypes.wintypes import DWORD, HANDLE
from typing import Any

from lazyres._os.gevent import unpatched

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = ctypes.c_ssize_t
_READ, _WRITE, _DELETE, _READ_ATTRIBUTES, _SHARE_ALL = 1 << 31, 1 << 30, 1 << 16, 1 << 7, 7
_OPEN_EXISTING, _OPEN_ALWAYS, _DELETE_ON_CLOSE, _EXCLUSIVE_AT_ONCE = 3, 4, 1 << 26, 3
_LOCK_VIOLATION, _END_OF_FILE, _NOT_SUPPORTED = 33, 38, (1, 50)
# A locked byte cannot be read or written by others, so locks lie far beyond any content.
_LOCKS, _APPEND_LOCK, _APPEND_SECONDS = 1 << 62, -1, 1
_TICKS_TO_1970 = 116_444_736_000_000_000  # of 100 ns, from 1601

_appending, _appended = threading.Lock(), [0.0]  # the latter is the time of the last success


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


def _call(function: Any, descriptor: int, *arguments: object, unless: int = 0) -> bool:
    """False for the error `unless`. Any other is raised."""
    if function(HANDLE(msvcrt.get_osfhandle(descriptor)), *arguments):
        return True
    if (code := ctypes.get_last_error()) != unless:
        raise ctypes.WinError(code)
    return False


def _at(offset: int) -> object:
    return ctypes.byref(_Overlapped(offset=offset))


def _open(path: str | os.PathLike[str], access: int, how: int, flags: int = 0) -> int:
    if "\0" in (name := os.fspath(path)):
        raise ValueError("embedded null character")
    handle = _kernel.CreateFileW(name, DWORD(access), _SHARE_ALL, None, how, flags, None)
    if handle == -1:
        code = ctypes.get_last_error()
        if os.path.isdir(name):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        raise OSError(None, ctypes.FormatError(code), name, code)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def open_descriptor(path: str | os.PathLike[str], flags: int = os.O_RDONLY) -> int:
    """Unlike `os.open`, this lets others remove the file, and translates no line breaks."""
    access = _WRITE | _READ if flags & (os.O_WRONLY | os.O_RDWR) else _READ
    return _open(path, access, _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING)


def pread(descriptor: int, length: int, offset: int) -> bytes:
    buffer, count = bytearray(length + 1), DWORD()  # an empty one would have no address
    arguments = (
        ctypes.byref(ctypes.c_char.from_buffer(buffer)),
        length,
        ctypes.byref(count),
        _at(offset),
    )
    _call(_kernel.ReadFile, descriptor, *arguments, unless=_END_OF_FILE)
    return bytes(memoryview(buffer)[: count.value])


def pwrite(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    data, count = bytes(data), DWORD()
    _call(_kernel.WriteFile, descriptor, data, len(data), ctypes.byref(count), _at(offset))
    return count.value


def append(descriptor: int, *parts: bytes | memoryview) -> int:
    """The C runtime seeks and then writes, so writers must take turns, unless one is stopped."""
    data, asked = b"".join(parts), time.monotonic()
    with _appending:  # of many threads that all poll, some would never get the file's lock
        deadline = max(asked, _appended[0]) + _APPEND_SECONDS
        while not try_lock(descriptor, _APPEND_LOCK):
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "Another process keeps a file locked")
            unpatched("time", "sleep")(0.0005)  # another greenlet would wait here for ever
        try:
            pwrite(descriptor, data, offset := os.lseek(descriptor, 0, os.SEEK_END))
        finally:
            unlock(descriptor, _APPEND_LOCK)
        _appended[0] = time.monotonic()
    return offset


def try_lock(descriptor: int, position: int = 0) -> bool:
    arguments = _EXCLUSIVE_AT_ONCE, 0, 1, 0, _at(_LOCKS + position)
    try:
        return _call(_kernel.LockFileEx, descriptor, *arguments, unless=_LOCK_VIOLATION)
    except OSError as error:
        if error.winerror in _NOT_SUPPORTED:
            raise OSError(errno.ENOLCK, "This drive has no locks") from error
        raise


def unlock(descriptor: int, position: int = 0) -> None:
    _call(_kernel.UnlockFileEx, descriptor, 0, 1, 0, _at(_LOCKS + position))


def fstat(descriptor: int) -> os.stat_result:
    """With the time of change in `st_ctime_ns`, where Python gives the time of creation."""
    times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
    _call(_kernel.GetFileInformationByHandleEx, descriptor, 0, times, ctypes.sizeof(times))
    changed = ((times[3] or times[2]) - _TICKS_TO_1970) * 100  # FAT has only the time of writing
    state: Any = os.fstat(descriptor).__reduce__()[1]
    return os.stat_result(state[0], {**state[1], "st_ctime_ns": changed})


def stat(path: str | os.PathLike[str]) -> os.stat_result:
    """It asks for no content, which would start a virus scan."""
    descriptor = _open(path, _READ_ATTRIBUTES, _OPEN_EXISTING)
    try:
        return fstat(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str | os.PathLike[str]) -> None:
    """`os.unlink` refuses a mapped file, and may leave an open one's name taken until it closes.

    So the file is renamed first. It may be listed as NAME.*.removed for as long as it is open.
    """
    os.rename(path, aside := f"{os.fspath(path)}.{os.urandom(4).hex()}.removed")
    os.close(_open(aside, _DELETE, _OPEN_EXISTING, _DELETE_ON_CLOSE))


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """If `target` is open, it is missing for a moment."""
    for pause in (0, 0.1, 1):  # another process may make it anew, or a virus scanner hold `source`
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            os.close(_open(source, _DELETE, _OPEN_EXISTING))  # or it is not the target's fault
            if os.path.isfile(target):
                remove(target)
    return os.replace(source, target)


def disk_space(status: os.stat_result) -> int:
    return status.st_size


def user() -> int:
    return 0


def only_user_writes(status: os.stat_result) -> bool:
    """Mode bits say nothing here, and access control lists are not read."""
    return True
