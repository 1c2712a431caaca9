"""Overlap across batches: each request for a batch tells its worker which batches come next.

The worker could peek at its queue instead, but that holds only `prefetch_factor` batches.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazyres.loading.rng import Seed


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
