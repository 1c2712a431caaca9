"""Running a conversion in the process that asked for it, where no child can."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from lazyres.system.collector import collector_paused
from lazyres.system.gevent import unpatched

T = TypeVar("T")

# Dumping a value recurses where loading it did not. Windows takes no stack of 256 MB or more.
STACK_BYTES, RECURSION_LIMIT = 255 << 20, 100_000

_one_at_a_time = threading.Lock()


def run_here(job: Callable[[], None]) -> None:
    with collector_paused():  # it slows unpickling severalfold
        job()


def on_deep_stack(function: Callable[[], T]) -> T:
    """Call it on a thread that can recurse far. The limit is every thread's, so it is put back."""

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            running.release()

    outcome: Future[T] = Future()
    running, stack_size = (
        unpatched("_thread", "allocate_lock")(),
        unpatched("_thread", "stack_size"),
    )
    with _one_at_a_time:
        limit, size = sys.getrecursionlimit(), stack_size(STACK_BYTES)
        sys.setrecursionlimit(max(limit, RECURSION_LIMIT))
        try:
            running.acquire()
            unpatched("_thread", "start_new_thread")(run, ())
            running.acquire()
        finally:
            stack_size(size)
            sys.setrecursionlimit(limit)
    return outcome.result()
