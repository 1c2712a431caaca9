"""The files and sockets that a forked child shares with the caller.

A child must not disturb them, and a worker that does use one is a finding. Only a forked child runs
this code, which needs Linux's /proc. Other systems import it for its types.
"""

import contextlib
import os
import select
import socket
import stat
import sys
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lazyres._check import advice, graph
from lazyres._check.report import Advice
from lazyres._objects.code import own_bases, packages_of
from lazyres._objects.walk import Node, container_type, values

_ACCESS_MODE = os.O_WRONLY | os.O_RDWR
_NONBLOCKING = getattr(os, "O_NONBLOCK", 0)  # Windows has none
_NOT_ON_WINDOWS = "Only a forked child inherits descriptors, and Windows has no fork."
_READ_METHODS = ("__getitem__", "read", "fetch")
# The compiled classes of these packages read from memory, not from files.
_IN_MEMORY = {"builtins", "collections", "array", "mmap", "_io", "re", "numpy", "torch", "pandas"}


class DescriptorUse(NamedTuple):
    """An inherited descriptor that was used in a way that processes cannot share."""

    number: int
    #: The file's path, or the address of the socket's peer.
    name: str
    is_socket: bool


class DescriptorHolder(NamedTuple):
    """The event that says which of the dataset's objects is behind a `DescriptorUse`."""

    use: DescriptorUse
    path: str = "dataset"
    fix: Advice | None = None
    #: The holder is the descriptor's number, which means nothing in a spawned worker.
    is_number: bool = False


def unshare_file_positions() -> None:
    """Reopen each readable file, since a read would otherwise move the caller's position in it."""
    for number, flags in _open_files():
        with contextlib.suppress(OSError):
            if not flags & os.O_WRONLY:
                _reopen(number, flags)


def disconnect_sockets() -> None:
    """Make the caller's connections look closed here, so that a connection pool opens new ones."""
    for far_end in _divert_sockets(include_unnamed=False):
        far_end.close()


def forbid_writes(logs: Path) -> None:
    """Cut inherited stream sockets, and stop writes to inherited files outside `logs`."""
    for far_end in _divert_sockets(include_unnamed=True):
        far_end.close()
    for number, flags in _open_files():
        with contextlib.suppress(OSError):
            if Path(_path_of(number)).parent == logs.resolve():
                continue
            if flags & os.O_WRONLY:
                _replace(number, os.open(os.devnull, os.O_WRONLY))
            else:
                _reopen(number, os.O_RDONLY)


class DescriptorWatch:
    """Notices when this process moves an inherited file's position, or sends on a socket.

    That is what goes wrong among forked workers, whichever library does it. A memory map does
    neither, and nor does `pread`, which HDF5 and sqlite use.
    """

    def __init__(self) -> None:
        self.uses: list[DescriptorUse] = []
        #: By descriptor, the position and the size of each inherited file.
        self._files: dict[int, tuple[int, int]] = {}
        for number, flags in _open_files():
            with contextlib.suppress(OSError):
                if not flags & (os.O_WRONLY | os.O_APPEND):
                    # The worker may close the file, and get its number for a file of its own. So
                    # the inherited one is marked with O_NONBLOCK, which has no effect on a file.
                    position = _reopen(number, flags | _NONBLOCKING)
                    self._files[number] = position, os.fstat(number).st_size
        far_ends = _divert_sockets(include_unnamed=False)
        if far_ends:
            threading.Thread(target=self._listen, args=(far_ends,), daemon=True).start()

    def note_moved_files(self) -> None:
        for number, (position, size) in list(self._files.items()):
            with contextlib.suppress(OSError):
                has_moved = os.lseek(number, 0, os.SEEK_CUR) != position
                # A file that has grown is a log, and no source of samples.
                if has_moved and _is_inherited(number) and os.fstat(number).st_size == size:
                    self.uses.append(DescriptorUse(number, _path_of(number), is_socket=False))
                    del self._files[number]

    def shift_positions(self) -> None:
        """Move each read-only file's position on by a byte.

        A sample that calls `seek(0)` and `read()` ends where the caller's own read did, and so
        seems to move nothing. From the shifted position, it does.
        """
        for number, (position, size) in self._files.items():
            with contextlib.suppress(OSError):
                if _is_inherited(number) and _flags(number) & _ACCESS_MODE == os.O_RDONLY:
                    self._files[number] = os.lseek(number, position + 1, os.SEEK_SET), size

    def _listen(self, far_ends: dict[socket.socket, DescriptorUse]) -> None:
        if sys.platform == "win32":
            raise OSError(_NOT_ON_WINDOWS)
        poll = select.poll()  # an epoll would itself be a descriptor that the worker has opened
        by_number = {far_end.fileno(): far_end for far_end in far_ends}
        for number in by_number:
            poll.register(number, select.POLLIN)
        while True:
            for number, _ in poll.poll():
                poll.unregister(number)
                with by_number[number] as far_end:  # closing it ends the wait for an answer
                    if far_end.recv(1):
                        self.uses.append(far_ends[far_end])


def find_holder(use: DescriptorUse, nodes: list[Node]) -> DescriptorHolder:
    """Guess which of the dataset's objects is behind a descriptor.

    The best guess is an attribute that holds the number. The next is a library's object that names
    the file in a private attribute, and the last is any compiled object that has a method to read.
    Each match is traced up to the object that the user made, and all must lie under one attribute.
    """
    attributes = [attribute for node in nodes for attribute in graph.attribute_nodes(node)]
    by_number = [attribute for attribute in attributes if _is_number_of(use, attribute)]
    by_name = [
        node for node in nodes if graph.public_holder(node) is not node and _names_file(node, use)
    ]
    compiled = [node for node in nodes if not use.is_socket and _is_compiled_reader(node.value)]
    holders = [graph.made_by_user(node) for node in by_number or by_name or compiled]
    # With several candidates, a fix could replace the wrong one.
    if len({holder.anchor() for holder in holders}) != 1:
        return DescriptorHolder(use)
    fix = advice.per_worker_fix(holders[0])
    return DescriptorHolder(use, holders[0].path, fix, is_number=bool(by_number))


def _is_number_of(use: DescriptorUse, attribute: Node) -> bool:
    if type(attribute.value) is not int or attribute.value != use.number:
        return False
    return any(word in attribute.key.lower() for word in ("fd", "file", "desc", "handle"))


def _names_file(node: Node, use: DescriptorUse) -> bool:
    if container_type(node.value):
        held = list(values(node.value))
    else:
        held = list(graph.attributes(node.value).values())
    name = os.path.basename(use.name)
    return any(type(item) is str and os.path.basename(item) == name for item in held)


def _is_compiled_reader(value: object) -> bool:
    kind = type(value)
    packages = packages_of(kind)[:-1] or ["builtins"]  # the last is that of `object`
    if own_bases(kind) or not _IN_MEMORY.isdisjoint(packages):
        return False
    namespaces = map(vars, kind.__mro__)
    methods = [names[name] for names in namespaces for name in _READ_METHODS if name in names]
    return any(type(method) is not types.FunctionType for method in methods)


def _open_numbers() -> list[int]:
    """The open descriptors other than stdin, stdout and stderr."""
    try:
        return [number for number in map(int, os.listdir("/proc/self/fd")) if number > 2]
    except FileNotFoundError:
        return []


def _open_files() -> Iterator[tuple[int, int]]:
    """The descriptor of each regular file, with the flags that would open it alike."""
    for number in _open_numbers():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(number).st_mode):
                yield number, _flags(number) & (_ACCESS_MODE | os.O_APPEND)


def _divert_sockets(include_unnamed: bool) -> dict[socket.socket, DescriptorUse]:
    """Connect each stream socket to this process instead of its peer. Returns the new far ends.

    An unnamed socket is from `socketpair`, as multiprocessing's pipes are, and meant to be shared.
    """
    if sys.platform == "win32":
        raise OSError(_NOT_ON_WINDOWS)
    far_ends = {}
    for number in _open_numbers():
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            is_blocking = os.get_blocking(number)
            with socket.socket(fileno=os.dup(number)) as original:
                # With a default timeout, or in a patched `socket` module, the wrapper has just made
                # the socket non-blocking for the caller too.
                os.set_blocking(number, is_blocking)
                peer = original.getpeername()
                is_stream = original.type == socket.SOCK_STREAM
            if is_stream and (peer or include_unnamed):
                near_end, far_end = socket.socketpair()
                near_end.setblocking(is_blocking)
                _replace(number, near_end.detach())
                name = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else str(peer)
                far_ends[far_end] = DescriptorUse(number, name, is_socket=True)
    return far_ends


def _reopen(number: int, flags: int) -> int:
    """Give this process a position of its own in a file, and return that position."""
    position = os.lseek(number, 0, os.SEEK_CUR)
    own = os.open(f"/proc/self/fd/{number}", flags)
    os.lseek(own, position, os.SEEK_SET)
    _replace(number, own)
    return position


def _replace(number: int, new: int) -> None:
    os.dup2(new, number, os.get_inheritable(number))
    os.close(new)


def _path_of(number: int) -> str:
    return os.readlink(f"/proc/self/fd/{number}")


def _is_inherited(number: int) -> bool:
    """Whether a watched descriptor still has the mark that `DescriptorWatch` gave it."""
    return bool(_flags(number) & _NONBLOCKING)


def _flags(number: int) -> int:
    if sys.platform == "win32":
        raise OSError(_NOT_ON_WINDOWS)
    import fcntl

    return fcntl.fcntl(number, fcntl.F_GETFL)
