"""What torch's iterator is given in the place of a `lazyres.DataLoader`.

The iterator reads its dataset, sampler and `collate_fn` from the loader. A proxy gives it wrapped
ones, so that the user's loader is never changed.

How a batch leaves a worker process of `lazyres.DataLoader`.

It is pickled where it is made, so a batch that cannot be is an error. In the stock loader that
happens on the queue's own thread, and the training loop waits for ever.
"""

from __future__ import annotations

import copy
import functools
import multiprocessing
import pickle
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from lazyres._loader import iterators
from lazyres._loader.concurrent import Concurrent, require_single_samples
from lazyres._loader.request import Lookahead, SeededIndices
from lazyres._loader.reseed import WorkerSetup
from lazyres._loader.seeded import Epochs, SeededFetcher
from lazyres._loader.stats import collate_and_report
from lazyres._objects.pickling import Reduced, pickled_by_value, reduce_class
from lazyres._os.private import torch as private
from lazyres._runtime.errors import add_note
from lazyres._runtime.window import LARGEST_WINDOW

# Handing over shared memory takes a new connection for each tensor, which costs as much as
# copying about this many bytes through the queue.
_SMALL_TENSOR_BYTES = 512 << 10


def collate_and_pack(collate: Callable[[Any], Any], samples: Any) -> Reduced:
    """Arrives in the parent as `collate(samples)`."""
    batch = collate(samples)
    try:
        data = bytes(_Pickler.dumps(batch))
    except Exception as error:
        add_note(error, "A batch must be picklable to leave its worker. Return plain data.")
        raise
    return Reduced(pickle.loads, lambda: (data,))


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_small_and_plain(value):
            value = value.resolve_conj().resolve_neg()
            raw = bytearray(value.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy().data)
            return _rebuild, (raw, value.dtype, tuple(value.shape))
        return reduce_class(value) if isinstance(value, type) else NotImplemented


def _is_small_and_plain(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_nested or vars(tensor):
        return False
    special = tensor.requires_grad or tensor.is_quantized
    return not special and 0 < tensor.nbytes <= _SMALL_TENSOR_BYTES and tensor.is_contiguous()


def _rebuild(raw: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(raw, dtype=dtype).view(shape).clone()  # aligned, and resizable


if TYPE_CHECKING:
    from lazyres._loader.loader import DataLoader

# While a request takes ten times the usual, a worker gets through about this many other samples.
_SAMPLES_AHEAD = 4 * LARGEST_WINDOW
# They travel with every batch.
_SPARES = 64


def concurrent_for(loader: DataLoader[Any]) -> Concurrent[Any] | None:
    """A new `Concurrent` with the loader's options. None if the dataset is read as it is."""
    dataset = _with_concurrent_outermost(loader.dataset)
    if isinstance(dataset, Concurrent):
        if loader.max_failures:
            require_single_samples(dataset.dataset)
        concurrent = copy.copy(dataset)
        concurrent.concurrency = loader.concurrency or dataset.concurrency
        concurrent._lazyres_max_failures = loader.max_failures or dataset._lazyres_max_failures
        if loader.max_bytes != type(loader).max_bytes:
            concurrent._lazyres_max_bytes = loader.max_bytes
        return concurrent
    if loader.concurrency is None and not loader.max_failures:
        return None
    if isinstance(dataset, data.IterableDataset):
        raise TypeError(
            "concurrency and max_failures need a map-style dataset, and this one is a stream. "
            "Leave them out. A stream can fetch side by side with an object store's `read_many`."
        )
    return Concurrent(
        dataset,
        loader.concurrency or 1,
        max_failures=loader.max_failures,
        max_bytes=loader.max_bytes,
    )


def _with_concurrent_outermost(dataset: Any) -> Any:
    """Swap the two where `random_split` has put a `Subset` around a `Concurrent`.

    Inside, it would not know which samples the loader reads, and so could replace no bad one.
    """
    if type(dataset) is not data.Subset:
        return dataset
    inner = _with_concurrent_outermost(dataset.dataset)
    if type(inner) is not Concurrent or not inner._lazyres_max_failures:
        return dataset
    outer = copy.copy(inner)
    outer.dataset = data.Subset(inner.dataset, dataset.indices)
    return outer


class LoaderProxy:
    """Makes one iterator, and stands for the loader in it."""

    def __init__(self, loader: DataLoader[Any], workers: int) -> None:
        self.users_loader = loader
        self.num_workers = workers
        self.concurrent = concurrent_for(loader)
        self.dataset: Any = loader.dataset if self.concurrent is None else self.concurrent
        self.collate_fn: Callable[[Any], Any] = loader.collate_fn
        self.worker_init_fn = loader.worker_init_fn
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        self._is_seeded = loader._lazyres_epochs is not None and not is_stream
        if self.concurrent is not None and self._is_seeded:
            self.concurrent._lazyres_reseed = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.users_loader, name)

    @property
    def failure_limit(self) -> int:
        return 0 if self.concurrent is None else self.concurrent._lazyres_max_failures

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
        setup = WorkerSetup(self.users_loader.dataset, self.worker_init_fn, self._not_yet_seeded())
        self.worker_init_fn = setup.init_worker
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

    def _not_yet_seeded(self) -> list[Any]:
        """What holds generators that no sample or batch seeds."""
        if self._is_seeded:
            return []
        if self.concurrent is None:
            return [self.dataset, self.collate_fn]
        return [self.collate_fn] if self.concurrent._lazyres_reseed else []

    def _wrap(self, keep_order: bool) -> None:
        epochs = self.users_loader._lazyres_epochs
        batched = self.batch_sampler is not None
        batches = private.index_sampler(self.users_loader)
        collate: Callable[[Any], Any] | None = self.collate_fn
        if epochs is not None:
            self.generator = epochs.workers_generator()
        if epochs is not None and self._is_seeded:
            self.dataset = SeededFetcher(self.dataset, self.collate_fn, batched)
            batches = _WithSpares(epochs) if self.failure_limit else epochs
            collate = None
        if self.concurrent is not None:
            batches = Lookahead(batches, batched, max(self.num_workers, 1), _SAMPLES_AHEAD)
            if collate is not None and not batched:
                collate = functools.partial(_only_sample, collate)
        if self._is_seeded or self.concurrent is not None:
            private.set_batch_sampler(self, batches)
            if keep_order or self._is_seeded:
                self.in_order = True  # only then does torch deal batches to workers in rotation
        self.collate_fn = functools.partial(collate_and_report, collate, batched)


class _WithSpares:
    """A seed's batches, with replacements that depend on neither batch size nor position."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs

    def __len__(self) -> int:
        return len(self._epochs)

    def __iter__(self) -> Iterator[SeededIndices]:
        spares = self._epochs.order.first_indices[:_SPARES]
        return map(functools.partial(_add_spares, spares), self._epochs)


def _add_spares(spares: list[Any], batch: SeededIndices) -> SeededIndices:
    batch.spares = spares
    return batch


def _only_sample(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
