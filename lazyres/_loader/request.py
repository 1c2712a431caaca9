"""A worker's side of overlap across batches: the samples that are in flight between two requests.

They are suspended in the middle of the user's code, so they are run to their end when the epoch
breaks off, before a fork, and at exit. An exception thrown into one might be caught and its
fallback cached, and a lock that one holds would stay locked in a forked child.

Overlap across batches: each request for a batch tells its worker which batches come next.

The worker could peek at its queue instead, but that holds only `prefetch_factor` batches.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch

from lazyres._loader.rng import GlobalRngState, Seed
from lazyres._os.private.data_libraries import without_global_lock
from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import Batch, context_sample
from lazyres._runtime.scheduler import Scheduler, lenders
from lazyres._runtime.scopes import current_process, in_thread_worker, worker_info


class SeededIndices(list[Any]):
    """A batch's indices, from a loader with a seed."""

    seeds: list[Seed]
    #: For a dataset's own `__getitems__`, and for `collate_fn`.
    batch_seed: Seed
    collate_seed: Seed
    #: The samples that the training loop will have taken with this batch.
    taken: int
    #: For `max_failures`: indices of the epoch that are the same wherever it was resumed.
    spares: Sequence[Any] = ()


class BatchRequest(list[Any]):
    """A batch's indices. torch passes the list on as it is, so `Concurrent` sees its attributes."""

    #: The same indices, as the sampler gave them.
    indices: Any
    starts_epoch: bool
    #: False for `batch_size=None`, where a request stands for one call of `__getitem__`.
    batched: bool
    #: The batches to start now, in order: this one too, unless an earlier request had it.
    prefetch: list[list[Any]]


class Lookahead:
    """Turns a batch sampler's batches into requests, for workers that take them in rotation.

    Each worker hears of at least `samples` samples beyond the batch that it is asked for.
    """

    def __init__(self, sampler: Any, batched: bool, workers: int, samples: int) -> None:
        self.sampler, self.batched = sampler, batched
        self.workers, self.samples = workers, samples

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[BatchRequest]:
        return self._requests(_SamplerReader(self.sampler, self.batched))

    def _requests(self, reader: _SamplerReader) -> Iterator[BatchRequest]:
        # For each worker: its batches that were read ahead, those of them that no request has
        # listed yet, and their number of samples. An empty batch counts 1, so reading ahead ends.
        queues: list[deque[list[Any]]] = [deque() for _ in range(self.workers)]
        unsent: list[list[list[Any]]] = [[] for _ in range(self.workers)]
        weights = [0] * self.workers
        read = number = 0

        def read_one() -> bool:
            nonlocal read
            if (batch := reader.read()) is None:
                return False
            worker, read = read % self.workers, read + 1
            queues[worker].append(batch)
            unsent[worker].append(batch)
            weights[worker] += len(batch) or 1
            return True

        while number < read or read_one():
            worker = number % self.workers
            request = BatchRequest(indices := queues[worker].popleft())
            request.indices = indices
            weights[worker] -= len(request) or 1
            while weights[worker] < self.samples and read_one():
                pass
            request.starts_epoch, request.batched = number < self.workers, self.batched
            request.prefetch, unsent[worker] = unsent[worker], []
            reader.catch_up()
            yield request
            number += 1
        reader.catch_up()


class _SamplerReader:
    """Reads a sampler ahead of time, but delays each read's side effects until its batch is due.

    Those are its error, and its draws from the sampler's `generator`: after a `break`, the next
    epoch's order would otherwise depend on how far ahead the last one had read.
    """

    def __init__(self, sampler: Any, batched: bool) -> None:
        self._source: Iterator[Any] | None = iter(sampler)
        self._batched = batched
        found = getattr(getattr(sampler, "sampler", sampler), "generator", None)
        self._generator = found if isinstance(found, torch.Generator) else torch.Generator()
        self._ahead: torch.Tensor | None = None
        self._effects: deque[tuple[torch.Tensor | None, Exception | None]] = deque()

    def read(self) -> list[Any] | None:
        if self._source is None:
            return None
        batch: list[Any] | None = None
        failure = None
        present = self._generator.get_state()
        before = self._ahead if self._effects and self._ahead is not None else present
        self._generator.set_state(before)
        try:
            indices = next(self._source)
            if type(indices) is SeededIndices:
                batch = indices
            else:
                batch = list(indices) if self._batched else [indices]
        except Exception as error:
            self._source, failure = None, None if isinstance(error, StopIteration) else error
        self._ahead = self._generator.get_state()
        self._generator.set_state(present)
        self._effects.append((None if torch.equal(before, self._ahead) else self._ahead, failure))
        return batch

    def catch_up(self) -> None:
        """Let the oldest read take effect."""
        state, failure = self._effects.popleft()
        if state is not None:
            self._generator.set_state(state)
        if failure is not None:
            raise failure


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
