"""The threads of samples and workers: how many may start, and how they end with the program."""

import math
import threading
import time
import weakref
from collections.abc import Iterable

from lazyres._os.limits import spare_threads
from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._runtime.scopes import process_local

# Other workers grow at the same time, so a pool takes only this share of the room before it looks
# at the limits again.
_SHARE_OF_ROOM = 1 / 16
# At exit, a process that uses less CPU than this in a second has only threads that wait.
_IDLE_CPU_SECONDS = 0.02


class ThreadAllowance:
    """Lets one pool of threads grow for as long as the system has twice as many left.

    The limit is shared with other workers and ranks, whose number is unknown here. By this rule n
    pools settle at 1 / (n + 2) of it each, and the rest stays free for queues and new processes.
    """

    def __init__(self) -> None:
        self._granted = 1.0

    def allows_more_than(self, threads: int) -> bool:
        if threads >= self._granted:
            room = spare_threads() - 2 * threads
            self._granted = threads + room * _SHARE_OF_ROOM
        return threads < self._granted


def join_busy_threads(threads: Iterable[threading.Thread], limit: float = math.inf) -> None:
    """Wait at exit for threads that compute, but only a second for those that may wait for good.

    Python ends a daemon thread by unwinding it, which aborts the process inside torch's C++.
    """
    deadline = time.monotonic() + limit
    for thread in threads:
        while thread.is_alive():
            cpu_before = time.process_time()
            thread.join(1)
            is_idle = time.process_time() - cpu_before < _IDLE_CPU_SECONDS
            if thread.is_alive() and (is_idle or time.monotonic() > deadline):
                return


class CancelledThreads:
    """The threads of closed schedulers. None of them may be running when Python shuts down.

    Even freeing a tensor enters torch's C++, so unwinding a cancelled sample is enough to abort.
    """

    # Another thread of the program may keep the CPU busy while a sample is blocked for good.
    _LONGEST_JOIN_SECONDS = 10.0

    def __init__(self) -> None:
        self._all: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        #: Those that have come back from a wait.
        self._resumed: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._may_resume = True
        self._lock = threading.RLock()  # the garbage collector may close a scheduler anywhere
        call_at_exit(self._end, priority=-1)  # after the release of the fields closed schedulers

    def add(self, threads: Iterable[threading.Thread]) -> None:
        with self._lock:
            self._all.update(threads)

    def resume(self) -> None:
        """Let a cancelled sample go on after a wait. Never returns if the program has ended."""
        thread = threading.current_thread()
        with self._lock:
            if self._may_resume or thread not in self._all:
                self._resumed.add(thread)
                return
        threading.Event().wait()

    def _end(self) -> None:
        with self._lock:
            threads = list(self._all)
        join_busy_threads(threads, self._LONGEST_JOIN_SECONDS)
        with self._lock:
            self._may_resume = False
            threads = list(self._resumed & self._all)
        join_busy_threads(threads, self._LONGEST_JOIN_SECONDS)


cancelled_threads = process_local(CancelledThreads)
