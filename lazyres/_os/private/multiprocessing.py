"""The undocumented parts of multiprocessing that lazyres uses. Each is imported at its use."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


def is_pickling_for_worker() -> bool:
    """Whether this thread is pickling the arguments of a spawned or forkserver process."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None


def is_worker_starting() -> bool:
    """Whether this is a spawned process that still imports its script or loads its arguments."""
    from multiprocessing import current_process

    return bool(getattr(current_process(), "_inheriting", False))


def descriptor_for_worker(descriptor: int) -> Any:
    """While pickling for a worker: an object whose `detach()` there gives the same open file."""
    launch = _module("context").get_spawning_popen()
    # spawn refuses to pass one descriptor twice, as two pickles inside the worker's would have it.
    passed = vars(launch).setdefault("lazyres_descriptors", {})
    if descriptor not in passed:
        if sys.platform == "win32":
            handle = importlib.import_module("msvcrt").get_osfhandle(descriptor)
            passed[descriptor] = _Handle(launch.duplicate_for_child(handle))
        else:
            passed[descriptor] = _module("reduction").DupFd(descriptor)
    return passed[descriptor]


class _Handle(NamedTuple):
    """What `DupFd` is on POSIX, for a file that is only read."""

    number: int

    def detach(self) -> int:
        descriptor: int = importlib.import_module("msvcrt").open_osfhandle(self.number, os.O_RDONLY)
        return descriptor


def call_at_exit(function: Callable[[], object], priority: int = 0) -> Callable[[], bool]:
    """Like `atexit.register`, which a forked worker ignores. A lower priority runs later.

    Returns a test of whether the call is still due: a child forgets all such calls as it starts.
    """
    from multiprocessing.util import Finalize

    return Finalize(None, function, exitpriority=priority).still_active


def extra_reducers() -> dict[type, Any]:
    """The live table by which multiprocessing pickles connections, and torch its tensors."""
    from multiprocessing.reduction import ForkingPickler

    reducers: dict[type, Any] = vars(ForkingPickler)["_extra_reducers"]
    return reducers


def passed_to_children() -> dict[Any, Any]:
    """A dict that every later child of multiprocessing starts with, under any start method.

    It goes the way that multiprocessing's own secret key does: not into the environment, which
    other programs would inherit, and not into a pickle of anything that the user holds.
    """
    from multiprocessing import current_process

    passed: dict[Any, Any] = vars(current_process())["_config"].setdefault("lazyres", {})
    return passed


def run_exit_calls() -> None:
    """Make the calls of `call_at_exit` now, in a process that will end by `os._exit`."""
    _module("util")._run_finalizers(0)


class _Launch:
    """Stands in for the process being started. Locks and queues pickle only while there is one."""

    class DupFd(NamedTuple):
        fd: int

        def detach(self) -> int:
            return os.dup(self.fd)

    def __init__(self) -> None:
        self.passed: set[int] = set()

    def duplicate_for_child(self, fd: int) -> int:
        self.passed.add(fd)
        return fd


@contextlib.contextmanager
def as_if_spawning() -> Iterator[set[int]]:
    """Objects pickle in this block as for a spawned process.

    Yields the descriptors, or on Windows the handles, that the process which loads them must have.
    """
    _module("context").set_spawning_popen(launch := _Launch())
    try:
        yield launch.passed
    finally:
        _module("context").set_spawning_popen(None)


def spawned_interpreter() -> list[str]:
    """The command with which a spawned process starts, up to its `-c`."""
    return list(map(os.fsdecode, _module("spawn").get_command_line()[:-3]))


def spawn_preparation(imports_main: bool) -> dict[str, Any]:
    """The first of the two pickles that a spawned process loads. The second is its `Process`."""
    context = importlib.import_module("multiprocessing")
    method = context.get_start_method(allow_none=True)
    data = _module("spawn").get_preparation_data("SpawnProcess") | {"start_method": "spawn"}
    context.set_start_method(method, force=True)  # that call has fixed the default
    return {key: value for key, value in data.items() if imports_main or "init_main" not in key}


def run_as_spawned(descriptor: int) -> None:
    """Do all that a spawned process does, with the two pickles in this file."""
    _module("spawn")._main(descriptor, None)


def start_afresh(tracked: Path) -> None:
    """Let a bare child start processes of its own, with their files beside `tracked`."""
    _module("process").current_process()._config.update(daemon=False, tempdir=str(tracked.parent))
    _module("process")._children = set()
    _module("forkserver")._forkserver.__init__()  # the parent's server is not our child
    # A resource tracker of our own would, as it ends, unlink shared memory that a worker merely
    # attached to. So the file takes its messages, and `unlink_semaphores` reads them afterwards.
    tracker = _module("resource_tracker")._resource_tracker
    tracker.__init__()
    tracker._fd = os.open(tracked, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    _module("util")._run_after_forkers()  # a Manager's proxy drops the parent's connection


def unlink_semaphores(tracked: Path) -> None:
    with contextlib.suppress(OSError):
        messages = tracked.read_text(errors="replace")
        for name in re.findall(r"^REGISTER:(.+):semaphore$", messages, re.MULTILINE):
            with contextlib.suppress(OSError):
                importlib.import_module("_multiprocessing").sem_unlink(name)


def _module(name: str) -> Any:
    return importlib.import_module(f"multiprocessing.{name}")
