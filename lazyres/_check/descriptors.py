"""Cut a child loose from what it still shares with the caller.

The files and sockets that a forked child shares with the caller. It needs Linux's /proc.
"""

import contextlib
import fcntl
import os
import select
import socket
import stat
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from lazyres._check.events import EventLog, Touched
from lazyres._os import gevent
from lazyres._os.private.multiprocessing import start_afresh

assert sys.platform != "win32"


def numbers() -> list[int]:
    try:
        return [number for number in map(int, os.listdir("/proc/self/fd")) if number > 2]
    except FileNotFoundError:
        return []


def _flags(number: int) -> int:
    return fcntl.fcntl(number, fcntl.F_GETFL)


def _name(number: int) -> str:
    return os.readlink(f"/proc/self/fd/{number}")


def _replace(number: int, new: int) -> None:
    os.dup2(new, number, os.get_inheritable(number))
    os.close(new)


def _files() -> Iterator[tuple[int, int]]:
    """Each open regular file, with its mode."""
    for number in numbers():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(number).st_mode):
                yield number, _flags(number) & (os.O_ACCMODE | os.O_APPEND)


def _reopen(number: int, flags: int) -> int:
    """Give this process a position of its own in the file, and return it."""
    position = os.lseek(number, 0, os.SEEK_CUR)
    own = os.open(f"/proc/self/fd/{number}", flags)
    os.lseek(own, position, os.SEEK_SET)
    _replace(number, own)
    return position


def own_positions() -> None:
    """A read through an inherited descriptor would move the caller's position in the file."""
    for number, flags in _files():
        with contextlib.suppress(OSError):
            if not flags & os.O_WRONLY:
                _reopen(number, flags)


def _divert_sockets(unnamed: bool) -> dict[socket.socket, Touched]:
    """Connect each socket to this process instead of its peer. Returns the new far ends.

    An unnamed one is from `socketpair`, as multiprocessing's pipes are, and made to be inherited.
    """
    ends = {}
    for number in numbers():
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            is_blocking = os.get_blocking(number)
            with socket.socket(fileno=os.dup(number)) as original:
                # With a default timeout set, wrapping it has just changed this for the caller too.
                os.set_blocking(number, is_blocking)
                peer, is_stream = original.getpeername(), original.type == socket.SOCK_STREAM
            if is_stream and (peer or unnamed):
                near, far = socket.socketpair()
                near.setblocking(is_blocking)
                _replace(number, near.detach())
                name = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else str(peer)
                ends[far] = Touched(number, name, True)
    return ends


def hang_up() -> None:
    """Say nothing on the caller's connections. A pool takes them for closed, and connects anew."""
    for far in _divert_sockets(unnamed=False):
        far.close()


def detach(logs: Path) -> None:
    """Before the caller's handles are used: only the files in `logs` can still be written to."""
    for far in _divert_sockets(unnamed=True):
        far.close()
    for number, flags in _files():
        with contextlib.suppress(OSError):
            if Path(_name(number)).parent == logs.resolve():
                continue
            if flags & os.O_WRONLY:
                _replace(number, os.open(os.devnull, os.O_WRONLY))
            else:
                _reopen(number, os.O_RDONLY)


class Watch:
    """Notices when this process moves an inherited file's position, or sends on a socket.

    That is what goes wrong among forked workers, whichever library does it. `pread`, as HDF5 and
    sqlite use it, and maps do neither.
    """

    def __init__(self) -> None:
        self.touched: list[Touched] = []
        self._files: dict[int, tuple[int, int]] = {}
        for number, flags in _files():
            with contextlib.suppress(OSError):
                if not flags & (os.O_WRONLY | os.O_APPEND):
                    # O_NONBLOCK means nothing for a file. It marks this opening, since the worker
                    # may close it and get the same number for one of its own.
                    position = _reopen(number, flags | os.O_NONBLOCK)
                    self._files[number] = position, os.fstat(number).st_size
        if ends := _divert_sockets(unnamed=False):
            threading.Thread(target=self._listen, args=(ends,), daemon=True).start()

    def _listen(self, ends: dict[socket.socket, Touched]) -> None:
        by_number, poll = {far.fileno(): far for far in ends}, select.poll()
        for number in by_number:
            poll.register(number, select.POLLIN)
        while True:
            for number, _ in poll.poll():
                poll.unregister(number)
                with by_number[number] as far:  # closing it ends the wait for an answer
                    if far.recv(1):
                        self.touched.append(ends[far])

    def look(self) -> None:
        for number, (position, size) in list(self._files.items()):
            with contextlib.suppress(OSError):
                has_moved = os.lseek(number, 0, os.SEEK_CUR) != position
                # A file that has grown is a log, and no source of samples.
                if has_moved and self._is_inherited(number) and os.fstat(number).st_size == size:
                    self.touched.append(Touched(number, _name(number), False))
                    del self._files[number]

    def displace(self) -> None:
        """`seek(0)` and `read()` end where the caller's own read did. From elsewhere they show."""
        for number, (position, size) in self._files.items():
            with contextlib.suppress(OSError):
                if self._is_inherited(number) and _flags(number) & os.O_ACCMODE == os.O_RDONLY:
                    self._files[number] = os.lseek(number, position + 1, os.SEEK_SET), size

    def _is_inherited(self, number: int) -> bool:
        return bool(_flags(number) & os.O_NONBLOCK)


#: Set in every process that a check starts.
INSIDE_CHECK = "LAZYRES_INSIDE_CHECK"

#: The caller's `sys.stdout` and the like. If freed, they would write its buffers a second time.
callers_stdio: list[object] = []


def is_under_gevent() -> bool:
    return gevent.is_patched("socket", "threading", "time")


def isolate(log: EventLog, deadline: float | None = None) -> None:
    os.environ[INSIDE_CHECK] = "1"
    _silence()
    log.watch(deadline)
    start_afresh(log.path.with_suffix(".tracked"))
    warnings.simplefilter("ignore")  # a test runner may have made them errors


def _silence() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    callers_stdio.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", errors="replace", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, errors="replace", closefd=False)
