"""`lazyres.DataLoader`: the stock loader, with thread workers and overlap across batches."""

from __future__ import annotations

import copy
import functools
import multiprocessing
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from torch.utils import data
from torch.utils.data import dataloader as stock

from lazyres.core.field import close
from lazyres.core.worker import logger
from lazyres.loading.concurrent import Concurrent
from lazyres.loading.host import why_processes_fail
from lazyres.loading.lookahead import Lookahead
from lazyres.loading.shipping import shipped
from lazyres.loading.threads import ThreadIterator
from lazyres.loading.transport import collate_and_pack

T_co = TypeVar("T_co", covariant=True)
WorkerType = Literal["auto", "process", "thread"]


class DataLoader(data.DataLoader[T_co]):
    """Takes the stock arguments, and `worker_type`.

    `"auto"` uses threads where worker processes cannot work: under gevent, or in a daemonic
    process. Spawned workers are also sent classes from a notebook or a function. A `Concurrent`
    dataset keeps its samples in flight across batches, at `batch_size=1` too.
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        *args: Any,
        worker_type: WorkerType = "auto",
        **kwargs: Any,
    ) -> None:
        if worker_type not in ("auto", "process", "thread"):
            raise ValueError(
                f'worker_type must be "auto", "process" or "thread", not {worker_type!r}.'
            )
        self.worker_type = worker_type
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, *args, **kwargs
        )
        if worker_type == "thread" and self.multiprocessing_context is not None:
            raise ValueError(
                'multiprocessing_context means nothing with worker_type="thread". Leave one out.'
            )

    def check_worker_number_rationality(self) -> None:
        # Threads mostly wait, so there may well be more of them than cores.
        if self.worker_type == "process" or (
            self.worker_type == "auto" and not why_processes_fail()
        ):
            super().check_worker_number_rationality()

    def _get_iterator(self) -> Any:
        view = _View(self)
        threads = self.num_workers > 0 and self._uses_threads()
        if isinstance(self.dataset, Concurrent):
            view.look_ahead(keep_order=not threads)
        if threads:
            return ThreadIterator(view)
        if self.num_workers == 0:
            return view.inline_iterator()
        self.check_worker_number_rationality()
        view.collate_fn = functools.partial(collate_and_pack, view.collate_fn)
        if (self.multiprocessing_context or multiprocessing).get_start_method() != "fork":
            view.ship()
        return stock._MultiProcessingDataLoaderIter(view)

    def _uses_threads(self) -> bool:
        if self.worker_type != "auto":
            return self.worker_type == "thread"
        if reason := why_processes_fail():
            _log_once(f"lazyres.DataLoader uses threads as workers, because {reason}.")
            if self.multiprocessing_context is not None:
                warnings.warn(f"multiprocessing_context is not used: {reason}.", stacklevel=4)
        return reason is not None


@functools.cache
def _log_once(message: str) -> None:
    logger.warning(message)


class _View:
    """The loader as one of torch's iterators is to see it. The user's own stays as it was made."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.dataset: Any = loader.dataset
        self.collate_fn: Callable[[Any], Any] = loader.collate_fn
        self.worker_init_fn = loader.worker_init_fn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def look_ahead(self, keep_order: bool) -> None:
        loader, batched = self._loader, self._loader._auto_collation
        workers = max(loader.num_workers, 1)
        self._index_sampler = Lookahead(
            loader._index_sampler, batched, workers, self.dataset.concurrency
        )
        self._auto_collation = True
        if not batched:
            self.collate_fn = functools.partial(_only_sample, self.collate_fn)
        if keep_order:  # only then does torch deal tasks to its workers in rotation
            self.in_order = True

    def inline_iterator(self) -> Any:
        view: Any = self
        if not isinstance(self.dataset, Concurrent):
            return stock._SingleProcessDataLoaderIter(view)
        self.dataset = copy.copy(self.dataset)  # so that each iterator has a pipeline of its own
        iterator = stock._SingleProcessDataLoaderIter(view)
        # Samples in flight keep the copy alive, so it must be told when the iterator is dropped.
        weakref.finalize(iterator, close, self.dataset, "_pipeline").atexit = False
        return iterator

    def ship(self) -> None:
        if not isinstance(
            self.dataset, data.IterDataPipe | data.MapDataPipe
        ):  # torch inspects them
            self.dataset, self.collate_fn, self.worker_init_fn = shipped(
                self.dataset, self.collate_fn, self.worker_init_fn
            )


def _only_sample(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
