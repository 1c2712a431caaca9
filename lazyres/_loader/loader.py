"""`lazyres.DataLoader`, and the proxy of it from which torch's own iterator is made."""

import functools
import multiprocessing
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from torch.utils import data

from lazyres._loader.concurrent import (
    DEFAULT_MAX_BYTES,
    Concurrent,
    abandon_when_collected,
    checked_concurrency,
    options_of,
    reconfigured,
)
from lazyres._loader.failures import checked_max_failures
from lazyres._loader.iterators import (
    InlineIterator,
    RecordingIterator,
    ThreadIterator,
)
from lazyres._loader.processes import ProcessIterator
from lazyres._loader.report import Collate, collate_and_report
from lazyres._loader.request import Lookahead
from lazyres._loader.reseed import WorkerSetup
from lazyres._loader.seeded import (
    SeededBatchSampler,
    SeededFetcher,
    SeededMethods,
    add_seed,
    epochs_of,
    seed_of,
)
from lazyres._loader.stacking import StackingDataset, can_stack, collate_stacked
from lazyres._loader.stats import EpochRecord, LoaderSettings, LoaderStats
from lazyres._loader.trainers import iterate_under_lightning, rebuild_for_accelerate
from lazyres._os import gevent
from lazyres._os.private.torch import (
    forget_iterator,
    index_sampler,
    set_batch_sampler,
    set_iterator_factory,
)
from lazyres._os.private.trainers import (
    AccelerateRebuild,
    calling_fit_loop,
    intercept_accelerate,
    loader_being_rebuilt,
)
from lazyres._runtime.errors import warn_once
from lazyres._runtime.sizes import parse_size
from lazyres._runtime.window import LARGEST_WINDOW
from lazyres._storage.preload import preload_for_workers
from lazyres._stored import public

T_co = TypeVar("T_co", covariant=True)
WorkerType = Literal["auto", "process", "thread"]

_OWN_OPTIONS = ("concurrency", "max_failures", "max_bytes", "worker_type")
_SEEDED_METHODS = ("epoch", "set_epoch", "state_dict", "load_state_dict")
# While one request takes ten times the usual, a worker gets through about this many other samples.
_SAMPLES_AHEAD = 4 * LARGEST_WINDOW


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

    #: Of the current or last epoch.
    _lazyres_record: EpochRecord | None = None
    #: The loader that a framework has built this one from.
    _lazyres_original: "DataLoader[Any] | None" = None

    if TYPE_CHECKING:  # with a seed, these come from `SeededMethods`

        @property
        def epoch(self) -> int: ...
        def set_epoch(self, epoch: int) -> None: ...
        def state_dict(self) -> dict[str, Any]: ...
        def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    else:

        def __getattr__(self, name):
            # They cannot be methods that raise: Lightning calls them on any loader that has them.
            if name in _SEEDED_METHODS and not isinstance(self, SeededMethods):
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

        stock_arguments: dict[str, Any] = {
            "batch_size": batch_size,
            "shuffle": shuffle,
            "sampler": sampler,
            "batch_sampler": batch_sampler,
            "num_workers": num_workers,
        }
        # By name where possible. If this module is first imported inside `train_dataloader`,
        # Lightning records this call, and repeats it with a `sampler=` of its own.
        if args:
            super().__init__(dataset, *stock_arguments.values(), *args, **kwargs)
        else:
            super().__init__(dataset, **kwargs, **stock_arguments)
        if worker_type == "thread" and self.multiprocessing_context is not None:
            raise ValueError(
                'multiprocessing_context means nothing with worker_type="thread". Leave one out.'
            )

        original = loader_being_rebuilt()
        if type(original) is type(self):
            # Lightning does not see options that a subclass sets, nor any if this module was first
            # imported inside `train_dataloader`.
            for name in _OWN_OPTIONS:
                vars(self)[name] = getattr(original, name)
            vars(self)["_lazyres_original"] = original

        _concurrent_for(self)  # raises now, and not at the first epoch, if the options do not fit
        if seed is None:
            seed = seed_of(self)  # a framework has called the class of a loader with a seed
        if seed is not None:
            add_seed(self, seed, self._lazyres_original)

    @property
    def multiprocessing_context(self) -> Any:
        # Accelerate reads this just before it rebuilds a loader. So this is the one moment at
        # which Accelerate is sure to be imported, and has not yet made its stock loader.
        intercept_accelerate(_in_place_of_stock_loader)
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        vars(data.DataLoader)["multiprocessing_context"].fset(self, context)

    def stats(self) -> LoaderStats:
        """Figures of the current or last epoch over all workers, with advice: `print` them."""
        record = self._lazyres_record or self._new_record()
        return record.stats()

    def __iter__(self) -> Any:
        if isinstance(self, SeededMethods):
            loop = calling_fit_loop()
            if loop is not None:
                return iterate_under_lightning(loop, self, self._start_epoch)
        return self._start_epoch()

    def _start_epoch(self) -> Any:
        record = self._new_record()
        # The user asks for `stats()` on the loader that they made, not on a framework's copy.
        loader: DataLoader[Any] | None = self
        while loader is not None:
            vars(loader)["_lazyres_record"] = record
            loader = loader._lazyres_original
        if not self._can_have_workers():
            forget_iterator(self)  # only an iterator with workers can serve a second epoch
        # With a seed, this goes through `SeededMethods`. torch then calls `_make_iterator`, unless
        # it has an iterator with persistent workers.
        iterator = super().__iter__()
        if isinstance(iterator, RecordingIterator):
            iterator.begin_epoch(record)
        return iterator

    def _make_iterator(self) -> RecordingIterator:
        if self._lazyres_record is None:  # a subclass's `__iter__` has bypassed ours
            self._lazyres_record = self._new_record()
        if self.num_workers == 0:
            return _LoaderProxy(self, 0).inline_iterator()
        if not self._can_have_workers():
            warn_once(f"lazyres.DataLoader loads without workers, because {_why_processes_fail()}.")
            return _LoaderProxy(self, 0).inline_iterator()
        if self.worker_type != "thread":
            self.check_worker_number_rationality()
            return _LoaderProxy(self, self.num_workers).process_iterator()
        if isinstance(self, SeededMethods):
            warnings.warn(
                "Thread workers share the random generators with the training loop, so `seed` "
                "fixes the order but not the samples' draws. Use processes, or num_workers=0.",
                stacklevel=4,
            )
        return _LoaderProxy(self, self.num_workers).thread_iterator()

    def _new_record(self) -> EpochRecord:
        workers = self.num_workers if self._can_have_workers() else 0
        concurrency = self.concurrency
        dataset = self.dataset
        while type(dataset) is data.Subset:  # it passes whole batches on
            dataset = dataset.dataset
        if concurrency is None and isinstance(dataset, Concurrent):
            concurrency = dataset.concurrency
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


set_iterator_factory(DataLoader, DataLoader._make_iterator)


class _LoaderProxy:
    """Stands for the loader while one iterator is made.

    torch's iterator reads its dataset, sampler and `collate_fn` from the loader. The proxy gives it
    wrapped ones and forwards all other attributes, so the user's loader is never changed.
    """

    def __init__(self, loader: DataLoader[Any], workers: int) -> None:
        self._loader = loader
        self._concurrent = _concurrent_for(loader)
        self._max_failures = 0
        if self._concurrent is not None:
            self._max_failures = options_of(self._concurrent).max_failures
        assert loader._lazyres_record is not None
        self._record = loader._lazyres_record

        self.num_workers = workers
        self.dataset: Any = loader.dataset if self._concurrent is None else self._concurrent
        self.collate_fn: Collate = loader.collate_fn
        self.worker_init_fn = loader.worker_init_fn
        #: Set if each sample gets a seed from the loader. A stream's samples do not.
        self._epochs = None
        if isinstance(loader, SeededMethods):
            self.generator = epochs_of(loader).workers_generator()
            if not isinstance(loader.dataset, data.IterableDataset):
                self._epochs = epochs_of(loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def inline_iterator(self) -> InlineIterator:
        self.timeout = 0  # torch allows no other without workers
        self._wrap_parts()
        iterator = InlineIterator(self, self._loader, self._record, self._max_failures)
        if self._concurrent is not None:
            abandon_when_collected(self._concurrent, iterator)
        return iterator

    def thread_iterator(self) -> ThreadIterator:
        self._wrap_parts()
        return ThreadIterator(self, self._loader, self._record, self._max_failures)

    def process_iterator(self) -> ProcessIterator:
        setup = WorkerSetup(self._loader.dataset, self.worker_init_fn, self._seeded_per_worker())
        self.worker_init_fn = setup.init_worker
        stacks = self.batch_sampler is not None and can_stack(self.dataset, self.collate_fn)
        self._wrap_parts(stacks)
        if self._concurrent is not None:
            self.in_order = True  # only then does torch deal in rotation, as `Lookahead` expects
        preload_for_workers()
        return ProcessIterator(self, self._loader, self._record, self._max_failures)

    def _seeded_per_worker(self) -> list[Any]:
        """Return the objects whose generators a worker seeds once, as no sample or batch does."""
        if self._epochs is not None:
            return []
        if self._concurrent is None:
            return [self.dataset, self.collate_fn]
        return [self.collate_fn] if options_of(self._concurrent).reseed else []

    def _wrap_parts(self, stacks: bool = False) -> None:
        """Make the sampler yield requests where they are needed, and each batch bring a report.

        With `stacks`, each sample is copied into its batch as soon as it is loaded.
        """
        if stacks:
            self.collate_fn = collate_stacked
        is_batched = self.batch_sampler is not None
        sampler = index_sampler(self._loader)
        if self._epochs is not None:
            sampler = SeededBatchSampler(self._epochs, with_spares=self._max_failures > 0)
            self.dataset = SeededFetcher(self.dataset, self.collate_fn, is_batched, stacks)
            self.collate_fn = _already_collated
            self.in_order = True  # a position counts the batches that were delivered, in order
        else:
            if stacks:
                self.dataset = StackingDataset(self.dataset)
            if self._concurrent is not None and not is_batched:
                self.collate_fn = functools.partial(_convert_only_sample, self.collate_fn)
            self.collate_fn = functools.partial(collate_and_report, self.collate_fn, is_batched)

        if self._concurrent is not None:
            sampler = Lookahead(sampler, is_batched, max(self.num_workers, 1), _SAMPLES_AHEAD)
        if self._epochs is not None or self._concurrent is not None:
            set_batch_sampler(self, sampler)


def _already_collated(box: list[Any]) -> Any:
    """Take the batch out of the list, which torch holds on to while the batch is sent."""
    return box.pop()


def _convert_only_sample(convert: Collate, samples: list[Any]) -> Any:
    """With `batch_size=None` a request has one index, and `collate_fn` expects the bare sample."""
    return convert(samples[0])


def _concurrent_for(loader: DataLoader[Any]) -> Concurrent[Any] | None:
    """Return a new `Concurrent` with the loader's options. None if the dataset is read as it is."""
    dataset = _with_concurrent_outermost(loader.dataset)
    if isinstance(dataset, Concurrent):
        options = options_of(dataset)
        if loader.max_failures:
            options = options._replace(max_failures=loader.max_failures)
        if loader.max_bytes != type(loader).max_bytes:
            options = options._replace(max_bytes=loader.max_bytes)
        if isinstance(loader, SeededMethods):  # a seed covers the dataset's generators too
            options = options._replace(reseed=True)
        concurrency = loader.concurrency or dataset.concurrency
        return reconfigured(dataset, dataset.dataset, concurrency, options)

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

    Inside a `Subset`, a `Concurrent` does not learn which samples the loader reads, and so has no
    replacement for a bad one.
    """
    if type(dataset) is not data.Subset:
        return dataset
    inner = _with_concurrent_outermost(dataset.dataset)
    if type(inner) is not Concurrent or not options_of(inner).max_failures:
        return dataset
    subset = data.Subset(inner.dataset, dataset.indices)
    return reconfigured(inner, subset, inner.concurrency, options_of(inner))


def _in_place_of_stock_loader(rebuild: AccelerateRebuild) -> Any:
    original = rebuild.original
    if not isinstance(original, DataLoader):
        return rebuild.stock
    loader = rebuild_for_accelerate(rebuild, functools.partial(_concurrent_for, original))
    if isinstance(loader, DataLoader):
        loader._lazyres_original = original
    return loader


def _why_processes_fail() -> str | None:
    if gevent.is_patched("socket"):
        return "gevent's patched sockets break the passing of tensors between processes"
    if multiprocessing.current_process().daemon:
        return "this process is daemonic, so it may not start processes"
    return None
