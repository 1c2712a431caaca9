"""Cut a forked child loose from what it still shares with the caller."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import re
import signal
import stat
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from lazyres.diagnose.sandbox.journal import Journal

#: Set in every process that a check starts.
INSIDE_CHECK = "LAZYRES_INSIDE_CHECK"

#: Kept, because their finalizers would write what the caller has buffered a second time.
callers_streams: list[object] = []


def unpatched(module: str, name: str) -> Any:
    """A function as it was before gevent, whose version would let other greenlets run."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


def is_gevent_patched(modules: Iterable[str] = ("socket", "threading", "time")) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and any(map(monkey.is_module_patched, modules))


def run_without_other_greenlets(function: Callable[[], None]) -> None:
    """A fork copies greenlets: at its first wait the child would start serving requests.

    They belong to this thread's hub, so under gevent `function` gets a new thread and this one
    blocks for good. `function` must end the process.
    """
    if not is_gevent_patched():
        return function()
    unpatched("_thread", "start_new_thread")(function, ())
    while True:
        unpatched("time", "sleep")(3600)


def reset_signals() -> None:
    """The caller's handlers may save a checkpoint or requeue a job. None of that is for a child."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if number == signal.SIGCHLD or callable(signal.getsignal(number)):
            unpatched("signal", "signal")(number, signal.SIG_DFL)


def isolate(journal: Journal) -> None:
    import torch

    os.environ[INSIDE_CHECK] = "1"
    _own_file_positions()
    _silence()
    journal.watch()
    _reset_multiprocessing(journal)
    warnings.simplefilter("ignore")  # a test runner may have made them errors
    torch.set_num_threads(1)  # as a worker does: OpenMP's threads are gone after a fork


def _own_file_positions() -> None:
    """A read through an inherited descriptor would move the caller's position in the file."""
    import fcntl

    for number in map(int, os.listdir("/proc/self/fd") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if not flags & os.O_WRONLY and stat.S_ISREG(os.fstat(number).st_mode):
                position = os.lseek(number, 0, os.SEEK_CUR)
                own = os.open(f"/proc/self/fd/{number}", flags)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, number, os.get_inheritable(number))
                os.close(own)


def _silence() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    callers_streams.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", errors="replace", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, errors="replace", closefd=False)


def _reset_multiprocessing(journal: Journal) -> None:
    process: Any = multiprocessing.current_process()
    process._config.update(daemon=False, tempdir=str(journal.path.parent))
    internal: Any = {
        name: importlib.import_module(f"multiprocessing.{name}")
        for name in ("forkserver", "process", "resource_tracker", "util")
    }
    internal["process"]._children = set()
    internal["forkserver"]._forkserver.__init__()  # the caller's server is not our child
    # A tracker of our own would, as it ends, unlink shared memory that a worker merely attached
    # to. So a file takes its messages, and the keeper unlinks only semaphores.
    tracker = internal["resource_tracker"]._resource_tracker
    tracker.__init__()
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    tracker._fd = os.open(journal.path.with_suffix(".tracked"), flags)
    internal["util"]._run_after_forkers()  # a Manager's proxy drops the caller's connection


def unlink_semaphores(journal: Journal) -> None:
    with contextlib.suppress(OSError):
        messages = journal.path.with_suffix(".tracked").read_text(errors="replace")
        for name in re.findall(r"^REGISTER:(.+):semaphore$", messages, re.MULTILINE):
            with contextlib.suppress(OSError):
                importlib.import_module("_multiprocessing").sem_unlink(name)
