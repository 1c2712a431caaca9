"""A worker's side: loads and collates a batch with the seeds that came with its indices."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lazyres._fields.resource import resource
from lazyres._loader.concurrent import Concurrent, own_getitems
from lazyres._loader.lookahead import BatchRequest, SeededIndices
from lazyres._loader.reseed import HeldRngState
from lazyres._loader.rng import GlobalRngState, SharedRngState
from lazyres._loader.stats import Collated
from lazyres._runtime.scopes import in_thread_worker, worker_info
from lazyres._runtime.waits import unscheduled_rng


class SeededFetcher:
    """Given to torch's iterator as its dataset."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset, self._collate, self._batched = dataset, collate, batched

    @resource
    def _samples_rng(self) -> GlobalRngState:
        return SharedRngState() if in_thread_worker() else HeldRngState(self.dataset)

    @resource
    def _collates_rng(self) -> GlobalRngState:
        return SharedRngState() if in_thread_worker() else HeldRngState(self._collate)

    def __getitems__(self, request: Any) -> Collated:
        indices: SeededIndices = request.indices if isinstance(request, BatchRequest) else request
        if isinstance(self.dataset, Concurrent):
            samples = self.dataset.__getitems__(request)
        else:
            samples = self._load(indices)
        with _seeding(self._collates_rng) as rng:
            rng.start(indices.collate_seed)
            batch = self._collate(samples if self._batched else samples[0])
        return Collated(batch, len(indices), indices.taken)

    def _load(self, indices: SeededIndices) -> Any:
        with _seeding(self._samples_rng) as rng:
            if self._batched and own_getitems(self.dataset):
                rng.start(indices.batch_seed)
                return self.dataset.__getitems__(list(indices))
            samples = []
            for index, seed in zip(indices, indices.seeds, strict=True):
                rng.start(seed)
                samples.append(self.dataset[index])
            return samples


@contextlib.contextmanager
def _seeding(rng: GlobalRngState) -> Iterator[GlobalRngState]:
    rng.refresh()
    training_loops = None if worker_info() else rng.save()
    token = unscheduled_rng.set(rng)
    try:
        yield rng
    finally:
        unscheduled_rng.reset(token)
        if training_loops:
            rng.restore(training_loops)
