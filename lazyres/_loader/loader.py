"""`lazyres.DataLoader`: the stock loader, with thread workers and overlap across batches."""

import multiprocessing
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from torch.utils import data

from lazyres._loader import iterators
from lazyres._loader.concurrent import (
    DEFAULT_MAX_BYTES,
    Concurrent,
    checked_concurrency,
    checked_max_failures,
)
from lazyres._loader.proxy import LoaderProxy, concurrent_for
from lazyres._loader.seeded import Epochs, SeededMethods, add_seed
from lazyres._loader.stats import EpochRecord, LoaderSettings, LoaderStats
from lazyres._loader.trainers import follow, in_place_of_stock
from lazyres._os import gevent
from lazyres._os.private import torch as private
from lazyres._os.private import trainers as accelerate
from lazyres._os.private import trainers as lightning
from lazyres._runtime.errors import warn_once
from lazyres._runtime.sizes import parse_size
from lazyres._stored import public

T_co = TypeVar("T_co", covariant=True)
WorkerType = Literal["auto", "process", "thread"]

_OPTIONS = "concurrency", "max_failures", "max_bytes", "worker_type"
_NEED_A_SEED = "epoch", "set_epoch", "state_dict", "load_state_dict"


@public
class DataLoader(data.DataLoader[T_co]):
    """The stock loader, with overlapped reads, exact resuming and statistics.

        loader = lazyres.DataLoader(
            dataset, 64, shuffle=True, num_workers=4, concurrency="auto", max_failures=10, seed=0
        )

    Generators that the dataset holds never repeat across workers or epochs. Spawned workers are
    also sent classes from a notebook or a function.

    Args, beside the stock ones:
        concurrency: "auto" lets a worker go on with other samples while some wait for the network.
            A number caps the samples in flight in each worker.
        max_failures: How many distinct samples may raise. Each is logged and replaced.
        max_bytes: About how much each worker reads ahead: bytes, or text like "2GB".
        worker_type: "auto" uses processes, and no workers where those cannot start: under gevent,
            or in a daemonic process. "thread" needs a dataset that is thread-safe.
        seed: Makes the order and each sample's draws depend on it, the epoch and the index alone.
            The loader then has `epoch`, `set_epoch`, `state_dict` and `load_state_dict`.
    """

    # For a loader that was pickled before it had these options.
    concurrency: int | Literal["auto"] | None = None
    max_failures = 0
    max_bytes = parse_size(DEFAULT_MAX_BYTES, "max_bytes")

    _lazyres_seed: int | None = None
    _lazyres_epochs: Epochs | None = None
    _lazyres_record: EpochRecord | None = None
    #: The loader that a framework has built this one from.
    _lazyres_original: "DataLoader[Any] | None" = None

    if TYPE_CHECKING:  # they exist only with a seed

        @property
        def epoch(self) -> int: ...
        def set_epoch(self, epoch: int) -> None: ...
        def state_dict(self) -> dict[str, Any]: ...
        def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    else:

        def __getattr__(self, name):
            # They cannot be methods that raise: Lightning calls them on any loader that has them.
            if name in _NEED_A_SEED and self._lazyres_epochs is None:
                raise AttributeError(
                    f"This loader has no `{name}`, because it has no seed. Make it with seed=0, "
                    "or another number."
                )
            return object.__getattribute__(self, name)  # raises the usual error

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        *args: Any,
        concurrency: int | Literal["auto"] | None = None,
        max_failures: int = 0,
        max_bytes: int | str = DEFAULT_MAX_BYTES,
        worker_type: WorkerType = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if worker_type not in ("auto", "process", "thread"):
            raise ValueError(
                f'worker_type must be "auto", "process" or "thread", not {worker_type!r}.'
            )
        # Under the names of the arguments: Lightning rebuilds a loader from its attributes.
        self.concurrency = None if concurrency is None else checked_concurrency(concurrency)
        self.max_failures = checked_max_failures(max_failures)
        self.max_bytes = parse_size(max_bytes, "max_bytes")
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
        original = lightning.loader_being_rebuilt()
        if type(original) is type(self):
            # Lightning does not see options that a subclass sets, nor any if this module was first
            # imported inside `train_dataloader`.
            vars(self).update({name: getattr(original, name) for name in _OPTIONS})
            vars(self).update(_lazyres_original=original)
        concurrent_for(self)  # now, and not at the first epoch, if the options do not fit
        if seed is not None or self._lazyres_seed is not None:
            add_seed(self, self._lazyres_seed if seed is None else seed, self._lazyres_original)

    @property
    def multiprocessing_context(self) -> Any:
        # Accelerate reads this just before it rebuilds a loader, whenever it was imported.
        accelerate.intercept(_for_accelerate)
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        vars(data.DataLoader)["multiprocessing_context"].fset(self, context)

    def stats(self) -> LoaderStats:
        """Figures of the current or last epoch over all workers, with advice: `print` them."""
        return (self._lazyres_record or self._new_record()).stats()

    def __iter__(self) -> Any:
        loop = None if self._lazyres_epochs is None else lightning.calling_loop()
        if loop is not None:
            return follow(loop, cast(SeededMethods, self), self._start_epoch)
        return self._start_epoch()

    def _start_epoch(self) -> Any:
        record = self._new_record()
        loader: DataLoader[Any] | None = self
        while loader is not None:
            vars(loader).update(_lazyres_record=record)
            loader = loader._lazyres_original
        if not self._can_have_workers():
            private.forget_iterator(self)  # only one with workers can serve a second epoch
        iterator = super().__iter__()
        if isinstance(iterator, iterators.Recording):
            iterator.begin(record)
        return iterator

    def _new_record(self) -> EpochRecord:
        workers = self.num_workers if self._can_have_workers() else 0
        concurrency = self.concurrency
        if concurrency is None and isinstance(self.dataset, Concurrent):
            concurrency = self.dataset.concurrency
        settings = LoaderSettings(
            workers,
            uses_processes=workers > 0 and self.worker_type != "thread",
            is_persistent=self.persistent_workers,
            is_stream=isinstance(self.dataset, data.IterableDataset),
            concurrency=concurrency,
        )
        return EpochRecord(settings)

    def _can_have_workers(self) -> bool:
        return self.worker_type != "auto" or _why_processes_fail() is None

    def check_worker_number_rationality(self) -> None:
        # Threads mostly wait, so there may well be more of them than cores.
        if self.worker_type != "thread" and self._can_have_workers():
            super().check_worker_number_rationality()

    def _make_iterator(self) -> Any:
        self._lazyres_record = self._lazyres_record or self._new_record()
        if self.num_workers == 0:
            return LoaderProxy(self, 0).inline_iterator()
        if not self._can_have_workers():
            warn_once(f"lazyres.DataLoader loads without workers, because {_why_processes_fail()}.")
            return LoaderProxy(self, 0).inline_iterator()
        if self.worker_type != "thread":
            self.check_worker_number_rationality()
            return LoaderProxy(self, self.num_workers).process_iterator()
        if self._lazyres_epochs is not None:
            warnings.warn(
                "Thread workers share the random generators with the training loop, so `seed` "
                "fixes the order but not the samples' draws. Use processes, or num_workers=0.",
                stacklevel=4,
            )
        return LoaderProxy(self, self.num_workers).thread_iterator()


private.set_iterator_factory(DataLoader, DataLoader._make_iterator)


def _for_accelerate(rebuilding: accelerate.Rebuilding) -> Any:
    if isinstance(rebuilding.original, DataLoader):
        return in_place_of_stock(rebuilding)
    return rebuilding.stock


def _why_processes_fail() -> str | None:
    if gevent.is_patched("socket"):
        return "gevent's patched sockets break the passing of tensors between processes"
    if multiprocessing.current_process().daemon:
        return "this process is daemonic, so it may not start processes"
    return None
