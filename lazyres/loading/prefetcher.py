"""A worker's side of overlap across batches: the samples that are in flight between two requests.

They are suspended in the middle of the user's code, so they are run to their end when the epoch
breaks off, before a fork, and at exit. An exception thrown into one might be caught and its
fallback cached, and a lock that one holds would stay locked in a forked child.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

from lazyres.core.errors import ResourceError
from lazyres.core.worker import current_process, in_thread_worker, worker_info
from lazyres.loading.lookahead import BatchRequest, SeededIndices
from lazyres.loading.rng import GlobalRngState, Seed
from lazyres.scheduling.sample import Batch, context_sample
from lazyres.scheduling.scheduler import Scheduler, lenders
from lazyres.system.private.h5py import without_global_lock
from lazyres.system.private.multiprocessing import call_at_exit

# After a `break`, or Ctrl-C in the loop's body.
PATIENCE_SECONDS = 5.0
# torch kills a worker process that takes 5 s to end, and its fields must be released before that.
_EXIT_SECONDS = 3.0

Loads = Callable[[list[Any]], Sequence[Callable[[], Any]]]


class Prefetcher:
    """Starts the batches that a request lists, and finishes one batch for each request."""

    def __init__(self, new_scheduler: Callable[[], Scheduler]) -> None:
        self._new_scheduler = new_scheduler
        self._scheduler = new_scheduler()
        self._rng = cast(GlobalRngState, self._scheduler.rng)
        #: Each with its loads. They keep the dataset alive, whose end would close this prefetcher.
        self._batches: deque[tuple[Batch, Sequence[Any]]] = deque()
        self._draw: Callable[[int], list[Seed]] | None = None
        self._is_thread_worker = in_thread_worker()
        #: Held by whichever thread lends out the turn.
        self._lock = threading.Lock()
        self._thread = threading.get_ident()

    def fetch(self, request: BatchRequest, loads: Loads, as_one: bool) -> list[Any]:
        """`loads(indices)` gives a function for each index, or with `as_one` one for them all."""
        self._thread = threading.get_ident()
        registry = _registry()
        while registry.abandoned and not self._is_thread_worker:
            registry.abandoned.pop().abandon()
        if request.starts_epoch:
            registry.add(self)
            self._start_epoch()
        if self._draw is None or self._scheduler.closed:
            raise ResourceError(
                "This epoch was interrupted, or its dataset closed. Start a new one."
            )
        with self._lock:
            for indices in request.prefetch:
                some = loads(indices)
                if type(indices) is not SeededIndices:
                    seeds = self._draw(len(some))
                else:
                    seeds = [indices.batch_seed] if as_one else indices.seeds
                self._batches.append((self._scheduler.submit(some, seeds), some))
            due, its_loads = self._batches.popleft()
            if type(request.indices) is not SeededIndices:
                self._rng.draw(len(its_loads))  # as under the stock loader, so that epochs differ
            return self._scheduler.finish(due)

    def _start_epoch(self) -> None:
        self.end_epoch()
        if self._scheduler.closed:
            self._scheduler = self._new_scheduler()
        # Seeds come from a copy of the generators. Drawn from the generators themselves, they would
        # shift `collate_fn`'s numbers by how far ahead we read. Only a worker process has them to
        # itself: in the main process, a second loader would go on to draw the very same seeds.
        self._draw = self._rng.drawing_ahead(branch=worker_info() is None)

    def end_epoch(self, limit: float = math.inf) -> None:
        """Drop what was read ahead."""
        if self._batches:
            with self._lock:
                self._scheduler.finish_started(PATIENCE_SECONDS, limit)
                self._scheduler.drop_unstarted()
                self._batches.clear()

    def abandon(self) -> None:
        """End the epoch and the threads; later, if the garbage collector calls this elsewhere."""
        if self._batches and not self._may_lend_here():
            _registry().abandoned.append(self)
        else:
            self.end_epoch()
            self.close()

    def close(self) -> None:
        self._scheduler.close()
        self._batches.clear()

    def _may_lend_here(self) -> bool:
        """Whether samples can run now without changing the global generators under other code."""
        here = threading.get_ident()
        is_busy = here in lenders or context_sample.get() is not None
        return not is_busy and (here == self._thread or self._is_thread_worker)


class _Registry:
    """The prefetchers of one process."""

    def __init__(self) -> None:
        self.all: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self.abandoned: list[Prefetcher] = []
        self.paused: dict[int, list[Prefetcher]] = {}
        self._will_end: Callable[[], bool] = lambda: False

    def add(self, prefetcher: Prefetcher) -> None:
        with current_process().lock:
            self.all.add(prefetcher)
            if not self._will_end():  # before the fields are released, which samples still use
                self._will_end = call_at_exit(self._end_all, priority=1)

    def _here(self) -> list[Prefetcher]:
        with current_process().lock:
            return [prefetcher for prefetcher in self.all if prefetcher._may_lend_here()]

    def _end_all(self) -> None:
        for prefetcher in self._here():
            if not prefetcher._is_thread_worker:  # that one ends its own
                prefetcher.end_epoch(_EXIT_SECONDS)

    def pause(self) -> None:
        paused = self.paused[threading.get_ident()] = []
        for prefetcher in sorted(self._here(), key=id):
            # h5py's own hook may have taken its lock for this fork, and the samples may need it.
            with without_global_lock():
                prefetcher._lock.acquire()
                paused.append(prefetcher)
                prefetcher._scheduler.finish_started()

    def resume(self) -> None:
        for prefetcher in self.paused.pop(threading.get_ident(), []):
            prefetcher._lock.release()


def _registry() -> _Registry:
    shared = current_process().shared
    registry: _Registry = shared.get(_Registry) or shared.setdefault(_Registry, _Registry())
    return registry


def end_thread_workers_epoch() -> None:
    """For a thread worker that is about to end."""
    for prefetcher in _registry()._here():
        if prefetcher._thread == threading.get_ident():
            prefetcher.end_epoch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _registry().pause(), after_in_parent=lambda: _registry().resume()
    )
