"""What torch's iterator is given in the place of a `lazyres.DataLoader`.

The iterator reads its dataset, sampler and `collate_fn` from the loader. A proxy gives it wrapped
ones, so that the user's loader is never changed.
"""

from __future__ import annotations

import copy
import functools
import multiprocessing
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils import data

from lazyres.loading import iterators
from lazyres.loading.batch_pickling import collate_and_pack
from lazyres.loading.concurrent import Concurrent
from lazyres.loading.dataset_pickling import pickled_by_value
from lazyres.loading.lookahead import Lookahead
from lazyres.loading.reports import collate_and_report
from lazyres.loading.seeded.fetching import SeededFetcher
from lazyres.scheduling.window import LARGEST
from lazyres.system.private import torch as private

if TYPE_CHECKING:
    from lazyres.loading.loader import DataLoader

# While a request takes ten times the usual, a worker gets through about this many other samples.
_SAMPLES_AHEAD = 4 * LARGEST


def concurrent_for(loader: DataLoader[Any]) -> Concurrent[Any] | None:
    """A new `Concurrent` with the loader's options. None if the dataset is read as it is."""
    dataset = loader.dataset
    if isinstance(dataset, Concurrent):
        concurrent = copy.copy(dataset)
        concurrent.concurrency = loader.concurrency or dataset.concurrency
        concurrent._lazyres_max_failures = loader.max_failures or dataset._lazyres_max_failures
        if loader.max_bytes != type(loader).max_bytes:
            concurrent._lazyres_max_bytes = loader.max_bytes
        return concurrent
    if loader.concurrency is None and not loader.max_failures:
        return None
    return Concurrent(
        dataset,
        loader.concurrency or 1,
        max_failures=loader.max_failures,
        max_bytes=loader.max_bytes,
    )


class LoaderProxy:
    """Makes one iterator, and stands for the loader in it."""

    def __init__(self, loader: DataLoader[Any], workers: int) -> None:
        self._loader = loader
        self.num_workers = workers
        self.concurrent = concurrent_for(loader)
        self.dataset: Any = loader.dataset if self.concurrent is None else self.concurrent
        self.collate_fn: Callable[[Any], Any] = loader.collate_fn
        self.worker_init_fn = loader.worker_init_fn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def inline_iterator(self) -> iterators.Inline:
        self.timeout = 0  # torch allows none without workers
        self._wrap(keep_order=True)
        iterator = iterators.Inline(self)
        if self.concurrent is not None:
            # Samples in flight keep the wrapper alive, so it must be told that they are unwanted.
            prefetcher = self.concurrent._lazyres_prefetcher
            weakref.finalize(iterator, prefetcher.abandon).atexit = False
        return iterator

    def thread_iterator(self) -> iterators.Threads:
        self._wrap(keep_order=False)
        return iterators.Threads(self)

    def process_iterator(self) -> iterators.Processes:
        self._wrap(keep_order=True)
        self.collate_fn = functools.partial(collate_and_pack, self.collate_fn)
        is_forked = (self.multiprocessing_context or multiprocessing).get_start_method() == "fork"
        # torch's iterator inspects a DataPipe, so it must get the real one.
        is_datapipe = isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe)
        if not is_forked and not is_datapipe:
            self.dataset, self.collate_fn, self.worker_init_fn = pickled_by_value(
                self.dataset, self.collate_fn, self.worker_init_fn
            )
        return iterators.Processes(self)

    def _wrap(self, keep_order: bool) -> None:
        loader, epochs = self._loader, self._loader._lazyres_epochs
        batched, batches = self.batch_sampler is not None, private.index_sampler(loader)
        collate: Callable[[Any], Any] | None = self.collate_fn
        if epochs is not None:
            self.generator = epochs.workers_generator()
        is_seeded = epochs is not None and not isinstance(self.dataset, data.IterableDataset)
        if self.concurrent is not None:
            self.concurrent._lazyres_reseed |= is_seeded
        if is_seeded:
            init, shown = self.worker_init_fn, loader.dataset
            self.dataset = SeededFetcher(self.dataset, self.collate_fn, batched, init, shown)
            self.worker_init_fn, batches, collate = self.dataset.init_worker, epochs, None
        if self.concurrent is not None:
            batches = Lookahead(batches, batched, max(self.num_workers, 1), _SAMPLES_AHEAD)
            if collate is not None and not batched:
                collate = functools.partial(_only_sample, collate)
        if is_seeded or self.concurrent is not None:
            private.set_batch_sampler(self, batches)
            if keep_order or is_seeded:  # only then does torch deal batches to workers in rotation
                self.in_order = True
        self.collate_fn = functools.partial(collate_and_report, collate, batched)


def _only_sample(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
