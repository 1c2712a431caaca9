"""`lazyres.DataLoader`: the stock loader, with thread workers and overlap across batches."""

import copy
import functools
import multiprocessing
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from torch.utils import data

from lazyres.core.log import warn_once
from lazyres.loading import iterators
from lazyres.loading.batch_pickling import collate_and_pack
from lazyres.loading.concurrent import Concurrent
from lazyres.loading.dataset_pickling import pickled_by_value
from lazyres.loading.failures import may_replace_from_outside
from lazyres.loading.lookahead import Lookahead
from lazyres.loading.reports import collate_and_report
from lazyres.loading.seeded.epochs import Epochs
from lazyres.loading.seeded.fetching import SeededFetcher
from lazyres.loading.seeded.methods import add_seed
from lazyres.loading.stats import EpochRecord, LoaderStats, Settings
from lazyres.system import gevent
from lazyres.system.private import lightning
from lazyres.system.private import torch as private

T_co = TypeVar("T_co", covariant=True)
WorkerType = Literal["auto", "process", "thread"]


class DataLoader(data.DataLoader[T_co]):
    """The stock loader, with overlap across batches, exact resuming, statistics and thread workers.

        loader = lazyres.DataLoader(dataset, batch_size=64, shuffle=True, num_workers=4, seed=0)

    A `Concurrent` dataset keeps its samples in flight across batches, at `batch_size=1` too.
    Spawned workers are also sent classes from a notebook or a function.

    Args, beside the stock ones:
        worker_type: "auto" uses threads where worker processes cannot work: under gevent, or in a
            daemonic process.
        seed: Makes the order and each sample's draws depend on it, the epoch and the index alone.
            The loader then has `epoch`, `set_epoch`, `state_dict` and `load_state_dict`.
    """

    _lazyres_seed: int | None = None
    _lazyres_epochs: Epochs | None = None
    _lazyres_record: EpochRecord | None = None

    if TYPE_CHECKING:  # they exist only with a seed

        @property
        def epoch(self) -> int: ...
        def set_epoch(self, epoch: int) -> None: ...
        def state_dict(self) -> dict[str, Any]: ...
        def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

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
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if worker_type not in ("auto", "process", "thread"):
            raise ValueError(
                f'worker_type must be "auto", "process" or "thread", not {worker_type!r}.'
            )
        self.worker_type = worker_type
        first: dict[str, Any] = {"batch_size": batch_size, "shuffle": shuffle, "sampler": sampler}
        first |= {"batch_sampler": batch_sampler, "num_workers": num_workers}
        # By name where possible. If this module is first imported inside `train_dataloader`,
        # Lightning records the call below, and repeats it with a `sampler=` of its own.
        if args:
            args = *first.values(), *args
        else:
            kwargs |= first
        super().__init__(dataset, *args, **kwargs)
        if worker_type == "thread" and self.multiprocessing_context is not None:
            raise ValueError(
                'multiprocessing_context means nothing with worker_type="thread". Leave one out.'
            )
        if may_replace_from_outside(self):
            warnings.warn(
                "This loader reads a part of its dataset, but `max_failures` replaces a sample "
                "with any of the whole, held-out ones too. Split first: "
                "Concurrent(Subset(dataset, indices), ...).",
                stacklevel=2,
            )
        if seed is not None or self._lazyres_seed is not None:
            add_seed(self, self._lazyres_seed if seed is None else seed)

    def stats(self) -> LoaderStats:
        """Figures of the current or last epoch over all workers, with advice: `print` them."""
        return (self._lazyres_record or self._new_record()).stats()

    def __iter__(self) -> Any:
        if self._lazyres_epochs is not None and (trainer := lightning.calling_trainer()):
            return self._start_epoch_of(trainer)
        return self._start_epoch()

    def _start_epoch_of(self, trainer: Any) -> Iterator[Any]:
        """Catches up with Lightning's epoch, which is settled only when it asks for a batch.

        Lightning counts batches and never asks for the end, so its checkpoint after epoch 3 holds
        a position in epoch 3. And a loader that it reloads for each epoch would always be at 0.
        """
        if trainer.current_epoch > self.epoch:
            self.set_epoch(trainer.current_epoch)
        try:
            len(self)
        except TypeError:
            warnings.warn(
                "Lightning reads one batch ahead of a loader that has no length, so a resumed run "
                "would skip that batch. Give the sampler a `__len__`.",
                stacklevel=1,
            )
        yield from self._start_epoch()

    def _start_epoch(self) -> Any:
        self._lazyres_record = record = self._new_record()
        iterator = super().__iter__()
        if isinstance(iterator, iterators.Recording):
            iterator.begin(record)
        return iterator

    def _new_record(self) -> EpochRecord:
        dataset, workers = self.dataset, self.num_workers
        settings = Settings(
            workers,
            uses_processes=workers > 0 and self._would_use_processes(),
            is_persistent=self.persistent_workers,
            is_stream=isinstance(dataset, data.IterableDataset),
            concurrency=dataset.concurrency if isinstance(dataset, Concurrent) else None,
        )
        return EpochRecord(settings)

    def _would_use_processes(self) -> bool:
        is_auto = self.worker_type == "auto"
        return self.worker_type == "process" or (is_auto and not _why_processes_fail())

    def check_worker_number_rationality(self) -> None:
        # Threads mostly wait, so there may well be more of them than cores.
        if self._would_use_processes():
            super().check_worker_number_rationality()

    def _make_iterator(self) -> Any:
        self._lazyres_record = self._lazyres_record or self._new_record()
        proxy = _LoaderProxy(self)
        threads = self.num_workers > 0 and self._uses_threads()
        if self._lazyres_epochs is not None and threads:
            warnings.warn(
                "Thread workers share the random generators with the training loop, so `seed` "
                "fixes the order but not the samples' draws. Use processes, or num_workers=0.",
                stacklevel=4,
            )
        proxy.prepare(keep_order=not threads)
        if threads:
            return iterators.Threads(proxy)
        if self.num_workers == 0:
            iterator = iterators.Inline(proxy)
            if proxy.concurrent is not None:
                # Samples in flight keep the copy alive, so it must be told that they are unwanted.
                prefetcher = proxy.concurrent._lazyres_prefetcher
                weakref.finalize(iterator, prefetcher.abandon).atexit = False
            return iterator
        self.check_worker_number_rationality()
        proxy.collate_fn = functools.partial(collate_and_pack, proxy.collate_fn)
        if (self.multiprocessing_context or multiprocessing).get_start_method() != "fork":
            proxy.pickle_by_value()
        return iterators.Processes(proxy)

    def _uses_threads(self) -> bool:
        if self.worker_type != "auto":
            return self.worker_type == "thread"
        if reason := _why_processes_fail():
            warn_once(f"lazyres.DataLoader uses threads as workers, because {reason}.")
            if self.multiprocessing_context is not None:
                warnings.warn(f"multiprocessing_context is not used: {reason}.", stacklevel=4)
        return reason is not None


private.set_iterator_factory(DataLoader, DataLoader._make_iterator)


def _why_processes_fail() -> str | None:
    if gevent.is_patched("socket"):
        return "gevent's patched sockets break the passing of tensors between processes"
    if multiprocessing.current_process().daemon:
        return "this process is daemonic, so it may not start processes"
    return None


class _LoaderProxy:
    """Given to an iterator in the loader's place, so that the user's loader is never changed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.dataset: Any = loader.dataset
        self.concurrent = loader.dataset if isinstance(loader.dataset, Concurrent) else None
        self.collate_fn: Callable[[Any], Any] = loader.collate_fn
        self.worker_init_fn = loader.worker_init_fn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def prepare(self, keep_order: bool) -> None:
        loader, epochs = self._loader, self._loader._lazyres_epochs
        batched, batches = self.batch_sampler is not None, private.index_sampler(loader)
        collate: Callable[[Any], Any] | None = self.collate_fn
        if epochs is not None:
            self.generator = epochs.workers_generator()
        is_seeded = epochs is not None and not isinstance(self.dataset, data.IterableDataset)
        if self.concurrent is not None and (is_seeded or not self.num_workers):
            # Without workers, so that each iterator has a prefetcher of its own.
            self.dataset = self.concurrent = copy.copy(self.concurrent)
            self.concurrent._lazyres_reseed |= is_seeded
        if is_seeded:
            init, shown = self.worker_init_fn, loader.dataset
            self.dataset = SeededFetcher(self.dataset, self.collate_fn, batched, init, shown)
            self.worker_init_fn, batches, collate = self.dataset.init_worker, epochs, None
        if self.concurrent is not None:
            ahead = self.concurrent._lazyres_lookahead
            batches = Lookahead(batches, batched, max(self.num_workers, 1), ahead)
            if collate is not None and not batched:
                collate = functools.partial(_only_sample, collate)
        if is_seeded or self.concurrent is not None:
            private.set_batch_sampler(self, batches)
            if keep_order or is_seeded:  # only then does torch deal batches to workers in rotation
                self.in_order = True
        self.collate_fn = functools.partial(collate_and_report, collate, batched)

    def pickle_by_value(self) -> None:
        # torch's iterator inspects a DataPipe, so it must get the real one.
        if not isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):
            self.dataset, self.collate_fn, self.worker_init_fn = pickled_by_value(
                self.dataset, self.collate_fn, self.worker_init_fn
            )


def _only_sample(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
