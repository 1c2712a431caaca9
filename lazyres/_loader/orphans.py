"""Ending a worker process once the training process has died.

A thread looks at the trainer twice a second. A pipe would not tell, as any fork of the trainer
keeps it open, and Linux's own signal comes when the *thread* that started the worker ends.

1. The thread interrupts the worker's loop, so the worker exits as usual and releases its fields.
2. If a sample is stuck in a call that takes no interrupt, the thread ends the process.
3. If that call also holds the GIL, an alarm does, on Linux.
"""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from lazyres._os.children import alarm_after_forking_thread
from lazyres._os.processes import start_time
from lazyres._runtime.scopes import process_local

_POLL_SECONDS = 0.5
# Samples in flight get 3 s to end, and then the fields are released.
_EXIT_SECONDS = 6.0

# Not SIGINT, which many a `worker_init_fn` ignores. Nothing else sends these to a worker.
if sys.platform == "win32":
    _INTERRUPT = signal.SIGTERM
else:
    _INTERRUPT = signal.SIGIO


class Trainer(NamedTuple):
    pid: int
    started_at: str | None
    #: Whether the thread that forks the worker lasts for as long as the trainer does.
    has_lasting_parent: bool

    @classmethod
    def this_process(cls, uses_forkserver: bool) -> "Trainer":
        on_main_thread = threading.current_thread() is threading.main_thread()
        return cls(os.getpid(), start_time(os.getpid()), on_main_thread or uses_forkserver)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or the trainer's death, as opposed to a dataset's own `KeyboardInterrupt`."""


@process_local
def end_with(trainer: Trainer) -> None:
    """Call this on the worker's main thread. A second call does nothing."""
    if trainer.has_lasting_parent:
        alarm_after_forking_thread()
    arguments = trainer, os.getppid(), threading.get_ident()
    threading.Thread(target=_watch, args=arguments, name="lazyres-trainer", daemon=True).start()


def _watch(trainer: Trainer, parent: int, main_thread: int) -> None:
    # Without /proc, only the new parent shows the death of a trainer that nobody has reaped.
    while os.getppid() == parent and _is_alive(trainer):
        time.sleep(_POLL_SECONDS)
    try:
        with contextlib.suppress(OSError):  # whatever fails from now on is of no interest
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        if sys.platform == "win32":
            _thread.interrupt_main(_INTERRUPT)
        else:
            signal.pthread_kill(main_thread, _INTERRUPT)
        time.sleep(_EXIT_SECONDS)
    finally:
        os._exit(1)


def _is_alive(trainer: Trainer) -> bool:
    try:
        return start_time(trainer.pid) == trainer.started_at
    except OSError:  # the worker is out of descriptors
        return True


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C and the trainer's death end the block, but not the cleanup that follows it."""
    is_inside = True

    def interrupt(number: int, frame: object) -> None:
        if is_inside:
            raise Interrupted

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    signal.signal(_INTERRUPT, interrupt)
    try:
        with contextlib.suppress(Interrupted):
            yield
    finally:
        is_inside = False
