"""Running a few reads side by side, from inside a sample or outside any."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lazyres.core.worker import current_process
from lazyres.scheduling.waits import waiting
from lazyres.system.limits import descriptor_limit

T = TypeVar("T")

# With the 32 samples of a default batch, which read on their own threads, that is 256 reads.
_MAX_THREADS = 224
_IDLE_SECONDS = 2.0


def gather(reads: Sequence[Callable[[], T]], width: int = 32) -> list[T]:
    """The results of `reads` in order, with up to `width` running at once. It counts as one wait.

    After a failure no further read starts. The error of the earliest failed read is raised once
    the running ones have ended, but Ctrl-C does not wait for them.
    """
    with waiting():
        if len(reads) < 2:
            return [read() for read in reads]
        shared = current_process().shared
        threads = shared.get(_Threads) or shared.setdefault(_Threads, _Threads())
        work = _Work(reads)
        try:
            for _ in range(min(width, len(reads)) - 1):
                threads.offer(functools.partial(contextvars.copy_context().run, work.run))
            work.run(Exception)  # so the work goes on even when every other thread is busy
            return work.results()
        finally:
            work.stop()


class _Work:
    """The reads of one `gather`. Any number of threads may `run` it."""

    def __init__(self, reads: Sequence[Callable[[], Any]]) -> None:
        self._left = list(enumerate(reads))[::-1]
        self._results: list[Any] = [None] * len(reads)
        self._errors: dict[int, BaseException] = {}
        self._running = 0
        self._changed = threading.Condition()

    def run(self, caught: type[BaseException] = BaseException) -> None:
        while True:
            with self._changed:
                if not self._left:
                    return
                position, read = self._left.pop()
                self._running += 1
            try:
                self._results[position] = read()
            except caught as error:
                self._errors[position] = error
                self.stop()
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._left.clear()

    def results(self) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        if self._errors:
            raise self._errors.pop(min(self._errors))
        return self._results


class _Threads:
    """One process's helpers. They are daemons, because Python's exit waits for an executor's."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []
        # Each read holds a connection, and so a descriptor.
        self._room = threading.Semaphore(min(_MAX_THREADS, descriptor_limit() // 4))

    def offer(self, task: Callable[[], None]) -> None:
        """Run `task` on another thread, if one is idle or may be started."""
        with contextlib.suppress(IndexError):
            return self._idle.pop().put(task)
        if self._room.acquire(blocking=False):
            inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            inbox.put(task)
            thread = threading.Thread(None, self._serve, "lazyres-gather", (inbox,), daemon=True)
            try:
                contextvars.Context().run(thread.start)  # or it may keep this sample for good
            except RuntimeError:  # the system has no more threads
                self._room.release()
        return None

    def _serve(self, inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
                self._idle.append(inbox)
            except queue.Empty:
                with contextlib.suppress(ValueError):  # `offer` has just picked this thread
                    self._idle.remove(inbox)
                    return self._room.release()
