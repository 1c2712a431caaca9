"""What a worker is asked for: a batch's indices, their seeds, and the batches that come next.

A worker could peek at its queue for the next batches, but that holds only `prefetch_factor`.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazyres._loader.rng import Seed


class BatchRequest(list[Any]):
    """A batch's indices. torch passes the list to `__getitems__` as it is, with these attributes.

    The defaults describe a batch of the stock loader, which has no seeds and tells of no other.
    """

    # Set by a loader with a seed.

    #: One for each index.
    seeds: list[Seed] | None = None
    #: For a dataset's own `__getitems__`, which loads all the indices in one call.
    batch_seed: Seed
    collate_seed: Seed
    #: What the position's `taken` will be once the training loop has this batch.
    taken: int
    #: The indices that may replace a bad sample. If there are none, those of this batch may.
    spares: Sequence[Any] = ()

    # Set by `Lookahead`.

    #: False for `batch_size=None`, where the request stands for one call of `__getitem__`.
    is_batched = True
    #: Whether this is the worker's first request of an epoch. Each later one has been announced in
    #: the `prefetch` of an earlier one.
    starts_epoch = True
    #: Later batches of the same worker that it should start now, in order.
    prefetch: Sequence[BatchRequest] = ()


@dataclasses.dataclass
class Lookahead:
    """A batch sampler whose requests announce later batches to workers that take them in rotation.

    Each worker hears of at least `samples_ahead` samples beyond the batch that it is asked for.
    """

    sampler: Any
    is_batched: bool
    workers: int
    samples_ahead: int

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[BatchRequest]:
        # Not a generator itself: a sampler may draw its order in `iter`, which must not be delayed.
        return self._requests(_SamplerReader(self.sampler, self.is_batched))

    def _requests(self, reader: _SamplerReader) -> Iterator[BatchRequest]:
        backlogs = [_Backlog() for _ in range(self.workers)]
        rotation = itertools.cycle(backlogs)

        def read_until(backlog: _Backlog, samples: int) -> None:
            while backlog.samples < samples:
                batch = reader.read()
                if batch is None:
                    return
                next(rotation).append(batch)

        for number, backlog in enumerate(itertools.cycle(backlogs)):
            read_until(backlog, 1)
            if not backlog.batches:
                break
            batch = backlog.popleft()
            read_until(backlog, self.samples_ahead)

            # A copy, since an earlier request lists `batch`, and may not be pickled yet.
            request = BatchRequest(batch)
            vars(request).update(vars(batch))
            request.is_batched = self.is_batched
            request.starts_epoch = number < self.workers
            request.prefetch = backlog.take_unannounced()
            reader.apply_oldest_read()
            yield request
        reader.apply_oldest_read()  # the read that found the end, or raised


class _Backlog:
    """One worker's batches that were read from the sampler, and not yet requested."""

    def __init__(self) -> None:
        self.batches: deque[BatchRequest] = deque()
        #: An empty batch counts as one sample, or an endless run of them would be read for ever.
        self.samples = 0
        self._unannounced: list[BatchRequest] = []

    def append(self, batch: BatchRequest) -> None:
        self.batches.append(batch)
        self._unannounced.append(batch)
        self.samples += len(batch) or 1

    def popleft(self) -> BatchRequest:
        batch = self.batches.popleft()
        self.samples -= len(batch) or 1
        if self._unannounced and self._unannounced[0] is batch:  # the worker's first batch
            del self._unannounced[0]
        return batch

    def take_unannounced(self) -> list[BatchRequest]:
        batches = self._unannounced
        self._unannounced = []
        return batches


class _SamplerReader:
    """Reads a sampler ahead of time, but delays each read's effects until its batch is due.

    Otherwise an error would come before the batches that precede it. And after a `break`, the next
    epoch's order would depend on how far ahead this one had drawn from the sampler's `generator`.
    """

    def __init__(self, sampler: Any, is_batched: bool) -> None:
        #: None once the sampler has ended or raised.
        self._items: Iterator[Any] | None = iter(sampler)
        self._is_batched = is_batched
        inner_sampler = getattr(sampler, "sampler", sampler)
        generator = getattr(inner_sampler, "generator", None)
        self._generator = generator if isinstance(generator, torch.Generator) else torch.Generator()
        self._state_after_last_read = self._generator.get_state()
        #: For each read: the generator's state after it if it drew, and its error if it raised.
        self._delayed: deque[tuple[torch.Tensor | None, Exception | None]] = deque()

    def read(self) -> BatchRequest | None:
        """Return the next batch, or None if the sampler has ended or raised."""
        if self._items is None:
            return None
        visible_state = self._generator.get_state()
        state_before = self._state_after_last_read if self._delayed else visible_state
        self._generator.set_state(state_before)

        batch = None
        error = None
        try:
            batch = self._as_request(next(self._items))
        except StopIteration:
            self._items = None
        except Exception as raised:
            self._items = None
            error = raised

        state_after = self._generator.get_state()
        self._state_after_last_read = state_after
        self._generator.set_state(visible_state)
        has_drawn = not torch.equal(state_before, state_after)
        self._delayed.append((state_after if has_drawn else None, error))
        return batch

    def _as_request(self, item: Any) -> BatchRequest:
        if type(item) is BatchRequest:
            return item
        return BatchRequest(item if self._is_batched else [item])

    def apply_oldest_read(self) -> None:
        generator_state, error = self._delayed.popleft()
        if generator_state is not None:
            self._generator.set_state(generator_state)
        if error is not None:
            raise error
