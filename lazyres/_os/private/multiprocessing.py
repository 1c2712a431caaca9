"""The undocumented parts of multiprocessing that lazyres uses. Each is imported at its use.

After an upgrade of Python, `tests/system/test_private_multiprocessing.py` names the one that has
changed.
"""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


def submodule(name: str) -> Any:
    """Import a module of multiprocessing, untyped because its stubs lack the private names."""
    return importlib.import_module(f"multiprocessing.{name}")


def is_pickling_for_worker() -> bool:
    """Whether this thread is pickling the arguments of a spawned or forkserver process."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None


def is_worker_starting() -> bool:
    """Whether this is a spawned process that still imports its script or loads its arguments."""
    from multiprocessing import current_process

    return bool(getattr(current_process(), "_inheriting", False))


class PassedToChildren(Generic[T]):
    """A value that every later child of multiprocessing starts with, by any start method.

    It goes the way that multiprocessing's own secret key does: not into the environment, which
    other programs would inherit, and not into a pickle of anything that the user holds.

    Every spawned child unpickles the value, and imports what it names. So prefer plain data.
    """

    def __init__(self, key: Hashable) -> None:
        self._key = key

    def get(self) -> T | None:
        value: T | None = _passed_values().get(self._key)
        return value

    def set(self, value: T) -> None:
        _passed_values()[self._key] = value

    def setdefault(self, value: T) -> T:
        first: T = _passed_values().setdefault(self._key, value)
        return first


def _passed_values() -> dict[Hashable, Any]:
    from multiprocessing import current_process

    passed: dict[Hashable, Any] = vars(current_process())["_config"].setdefault("lazyres", {})
    return passed


def take_passed_values(process: object) -> dict[Hashable, Any]:
    """Keep the values of `PassedToChildren` out of a process's pickle, to send them another way."""
    passed: dict[Hashable, Any] = vars(process)["_config"].pop("lazyres", {})
    return passed


def restore_passed_values(passed: dict[Hashable, Any]) -> None:
    _passed_values().update(passed)


def extra_reducers() -> dict[type, Any]:
    """Return the live table by which multiprocessing pickles connections, and torch its tensors."""
    reducers: dict[type, Any] = submodule("reduction").ForkingPickler._extra_reducers
    return reducers


def call_at_exit(function: Callable[[], object], priority: int = 0) -> Callable[[], bool]:
    """Like `atexit.register`, which a forked worker ignores. A lower priority runs later.

    Returns a test of whether the call is still due: a child forgets all such calls as it starts.
    """
    from multiprocessing.util import Finalize

    return Finalize(None, function, exitpriority=priority).still_active


def run_exit_calls() -> None:
    """Make the calls of `call_at_exit` at once, in a process that will end by `os._exit`."""
    submodule("util")._run_finalizers(0)


class PassedDescriptor(Protocol):
    """An open file in the pickle for a worker."""

    def detach(self) -> int:
        """Return the file's descriptor in the worker."""


def descriptor_for_worker(descriptor: int) -> PassedDescriptor:
    """Pass an open file to the worker that this thread is pickling for."""
    launch = submodule("context").get_spawning_popen()
    # Spawn refuses to pass one descriptor twice, which two pickles inside the worker's may ask for.
    passed: dict[int, PassedDescriptor] = vars(launch).setdefault("lazyres_descriptors", {})
    if descriptor not in passed:
        if sys.platform == "win32":
            handle = importlib.import_module("msvcrt").get_osfhandle(descriptor)
            passed[descriptor] = _PassedWindowsHandle(launch.duplicate_for_child(handle))
        else:
            passed[descriptor] = submodule("reduction").DupFd(descriptor)
    return passed[descriptor]


def handle_classes() -> tuple[type, ...]:
    """Return the classes inside locks, queues and `Value`s that hand something to one process."""
    import socket

    classes = [socket.socket, submodule("connection")._ConnectionBase, submodule("heap").Arena]
    with contextlib.suppress(ImportError):  # the system has no semaphores
        classes.append(submodule("synchronize").SemLock)
    return tuple(classes)


@contextlib.contextmanager
def watch_passed_handles() -> Iterator[list[int]]:
    """Yield the descriptors that the block passes to the worker that this thread pickles for."""
    launch = submodule("context").get_spawning_popen()
    duplicate = launch.duplicate_for_child
    passed: list[int] = []

    def record(handle: int) -> Any:
        passed.append(handle)
        return duplicate(handle)

    launch.duplicate_for_child = record
    try:
        yield passed
    finally:
        del launch.duplicate_for_child


class _PassedWindowsHandle(NamedTuple):
    """Does on Windows what `DupFd` does on POSIX, for a file that is only read."""

    number: int

    def detach(self) -> int:
        descriptor: int = importlib.import_module("msvcrt").open_osfhandle(self.number, os.O_RDONLY)
        return descriptor


@contextlib.contextmanager
def as_if_spawning() -> Iterator[set[int]]:
    """Have objects pickle in this block as they do for a spawned process.

    Yields the descriptors, or on Windows the handles, that the process which loads them must have.
    """
    launch = _PretendedLaunch()
    submodule("context").set_spawning_popen(launch)
    try:
        yield launch.passed
    finally:
        submodule("context").set_spawning_popen(None)


class _PretendedLaunch:
    """Takes the place of multiprocessing's `Popen`. Locks and queues need one to pickle."""

    class DupFd(NamedTuple):
        fd: int

        def detach(self) -> int:
            return os.dup(self.fd)

    def __init__(self) -> None:
        self.passed: set[int] = set()

    def duplicate_for_child(self, fd: int) -> int:
        self.passed.add(fd)
        return fd


def spawned_interpreter() -> list[str]:
    """Return the command with which a spawned process starts, up to its `-c`."""
    *interpreter, _dash_c, _program, _flag = submodule("spawn").get_command_line()
    return [os.fsdecode(word) for word in interpreter]


def spawn_preparation(imports_main: bool) -> dict[str, Any]:
    """Return the first of the two objects that a spawned process loads. Its `Process` is next."""
    import multiprocessing

    start_method = multiprocessing.get_start_method(allow_none=True)
    data: dict[str, Any] = submodule("spawn").get_preparation_data("SpawnProcess")
    # That call fixes the default start method, after which the user could not set another.
    multiprocessing.set_start_method(start_method, force=True)
    data["start_method"] = "spawn"
    if imports_main:
        return data
    return {key: value for key, value in data.items() if "init_main" not in key}


def run_as_spawned(descriptor: int) -> None:
    """Do all that a spawned process does, with the two pickles in this file."""
    submodule("spawn")._main(descriptor, None)


def start_afresh(tracked: Path) -> None:
    """Let a child of a plain fork start processes of its own, with their files beside `tracked`."""
    submodule("process").current_process()._config.update(daemon=False, tempdir=str(tracked.parent))
    submodule("process")._children = set()
    submodule("forkserver")._forkserver.__init__()  # the parent's server is not this one's child
    # A new resource tracker would, as it ends, unlink shared memory that a worker merely attached
    # to. So the file `tracked` takes its messages, and `unlink_semaphores` reads them afterwards.
    tracker = submodule("resource_tracker")._resource_tracker
    tracker.__init__()
    tracker._fd = os.open(tracked, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    submodule("util")._run_after_forkers()  # a Manager's proxy drops the parent's connection


def unlink_semaphores(tracked: Path) -> None:
    """Remove the named semaphores that a process has made since its `start_afresh(tracked)`."""
    try:
        messages = tracked.read_text(errors="replace")
    except OSError:
        return
    for name in re.findall(r"^REGISTER:(.+):semaphore$", messages, re.MULTILINE):
        with contextlib.suppress(OSError):  # the process has removed it already
            importlib.import_module("_multiprocessing").sem_unlink(name)
