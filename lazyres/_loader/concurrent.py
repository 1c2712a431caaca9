"""`Concurrent`: the waits of a batch's samples overlap, with an ordinary `__getitem__`."""

import copy
import functools
import itertools
import mmap
import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeVar

from torch.utils.data import Dataset, IterableDataset, Subset

from lazyres._fields.closing import DatasetWrapper
from lazyres._fields.resource import resource
from lazyres._loader.failures import FailedSamples, checked_max_failures
from lazyres._loader.isolation.turns import Isolation
from lazyres._loader.mixin import read_sample, with_faithful_errors
from lazyres._loader.request import BatchRequest
from lazyres._loader.reseed import HeldRngState
from lazyres._loader.rng import GlobalRngState, Seed, SharedRngState, settings_for_worker
from lazyres._loader.runner import BatchRunner, DatasetReader, UnmarkedWaits, run_unscheduled
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scheduler import Scheduler
from lazyres._runtime.scopes import in_thread_worker, worker_id
from lazyres._runtime.sizes import parse_size
from lazyres._stored import public, stored

T_co = TypeVar("T_co", covariant=True)
Concurrency = int | Literal["auto"]

DEFAULT_MAX_BYTES = "512MB"

#: Set to the `Concurrent` while its subclass's `__getitem__` runs, so that `super().__getitem__`
#: leaves a bad sample to the `DatasetReader`.
_called_through_subclass: ContextVar[object] = ContextVar("lazyres_subclass_call", default=None)


@stored
class ConcurrentOptions(NamedTuple):
    """The keyword arguments of a `Concurrent`. As attributes they would hide the dataset's own."""

    reseed: bool
    max_failures: int
    max_bytes: int


@stored
class WarningsGiven:
    """Warns once of each topic. The flags are in shared memory, which later forked workers see."""

    # Batches of one, waits outside `waiting()`, samples that must keep their turn, and a dataset's
    # own `__getitems__`.
    _TOPICS = ("single", "unmarked", "serial", "batched")

    def __init__(self) -> None:
        self._flags = mmap.mmap(-1, len(self._TOPICS))

    def warn(self, topic: str, message: str) -> None:
        if worker_id():  # worker 0 speaks for all
            return
        position = self._TOPICS.index(topic)
        if not self._flags[position]:
            self._flags[position] = 1
            warnings.warn(message, stacklevel=2)

    def __reduce__(self) -> tuple[Any, ...]:
        return WarningsGiven, ()


@public
class Concurrent(Dataset[T_co], DatasetWrapper):
    """Wraps a map-style dataset so that many of its samples wait at once.

    It is for a loader that a framework builds. `lazyres.DataLoader` takes the same options itself.

        dataset = lazyres.Concurrent(dataset)
        loader = torch.utils.data.DataLoader(dataset, batch_size=64, num_workers=4)

    Samples take turns, each with its own random state and its own view of the dataset's attributes,
    so the batches do not depend on `concurrency`. Wrap the outermost dataset. Other attributes are
    forwarded to it.

    Args:
        concurrency: The most samples that a worker keeps in flight. "auto" finds the number.
        reseed: False leaves the generators that the dataset holds alone, so that each worker draws
            the same numbers from its copies.
        max_failures: How many distinct samples may raise in a worker. Each is logged and replaced.
        max_bytes: About how much a worker reads ahead: bytes, or text like "2GB".
    """

    dataset: Any
    concurrency: int | Literal["auto"]
    _warned: WarningsGiven
    #: False after the first batch. A later batch of one sample is only an epoch's remainder.
    _may_warn = True

    def __init__(
        self,
        dataset: Dataset[T_co] | Sequence[T_co],
        concurrency: int | Literal["auto"] = "auto",
        *,
        reseed: bool = True,
        max_failures: int = 0,
        max_bytes: int | str = DEFAULT_MAX_BYTES,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(type(dataset), "__getitem__"):
            raise TypeError(
                f"Concurrent needs a map-style dataset, and {type(dataset).__name__} is not one. "
                "In a stream, fetch side by side with an object store's `read_many`."
            )
        options = ConcurrentOptions(
            reseed=bool(reseed),
            max_failures=checked_max_failures(max_failures),
            max_bytes=parse_size(max_bytes, "max_bytes"),
        )
        _configure(self, dataset, checked_concurrency(concurrency), options)
        vars(self)["_warned"] = WarningsGiven()

    @functools.cached_property
    def _lazyres_options(self) -> ConcurrentOptions:
        """Runs only for a pickle of 0.1.0, which stored each option by itself or not at all."""
        attributes = vars(self)
        default_max_bytes = parse_size(DEFAULT_MAX_BYTES, "max_bytes")
        return ConcurrentOptions(
            reseed=attributes.get("_lazyres_reseed", True),
            max_failures=attributes.get("_lazyres_max_failures", 0),
            max_bytes=attributes.get("_lazyres_max_bytes", default_max_bytes),
        )

    # For the stock loader, and for any thread that calls `__getitems__` itself.
    @resource(per="thread")
    def _lazyres_runner(self) -> BatchRunner:
        return self._new_batch_runner(reads_ahead=False)

    # For `lazyres.DataLoader`. Not per thread: an epoch may go on in another thread than it began.
    @resource
    def _lazyres_read_ahead_runner(self) -> BatchRunner:
        return self._new_batch_runner(reads_ahead=True)

    @resource
    def _lazyres_unmarked_waits(self) -> UnmarkedWaits:
        return UnmarkedWaits(functools.partial(self._warned.warn, "unmarked"))

    @resource
    def _lazyres_failed_samples(self) -> FailedSamples:
        return FailedSamples(self._lazyres_options.max_failures, self.dataset)

    def _new_batch_runner(self, reads_ahead: bool) -> BatchRunner:
        # Not a method of `self`, which the runner must not keep alive.
        new_scheduler = functools.partial(
            _new_scheduler, self.dataset, self.concurrency, self._lazyres_options, self._warned
        )
        return BatchRunner(new_scheduler, reads_ahead)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if isinstance(indices, BatchRequest):
            if indices.starts_epoch and self._lazyres_options.max_failures:
                first_indices = itertools.chain(indices, *indices.prefetch)
                self._lazyres_failed_samples.start_epoch(first_indices)
            reader = self._new_dataset_reader(indices.is_batched)
            return self._lazyres_read_ahead_runner.run(indices, reader)

        if current_sample() is not None:  # an outer `Concurrent` is overlapping its samples already
            if self._calls_own_getitems():
                return self.dataset.__getitems__(indices)
            return [self[index] for index in indices]

        reader = self._new_dataset_reader(is_batched=True)
        if len(indices) == 1:
            self._warn_of_single_samples()
        self._may_warn = False
        return self._lazyres_runner.run(BatchRequest(indices), reader)

    def __getitem__(self, index: Any) -> T_co:
        result: T_co
        sample = current_sample()
        if sample is None:
            result = self._read_unscheduled(index)
        elif _called_through_subclass.get() is self:  # the `DatasetReader` replaces a bad sample
            result = read_sample(self.dataset, index)
        else:  # for a sample of an outer `Concurrent`
            result = self._read_or_replace(sample.seed, index)
        return result

    def _read_unscheduled(self, index: Any) -> Any:
        """Read a sample outside any batch, with the seed that a batch of one would give it."""
        if worker_id() == 0:
            self._warn_of_single_samples()
        rng = self._lazyres_runner.rng
        seeds = rng.draw(1)
        rng.refresh(batches_are_small=True)
        read = functools.partial(self._read_or_replace, seeds[0])
        reseed = self._lazyres_options.reseed
        return run_unscheduled(read, [index], seeds, rng, covers_fields=reseed)[0]

    def _read_or_replace(self, seed: Seed, index: Any) -> Any:
        if not self._lazyres_options.max_failures:
            return read_sample(self.dataset, index)
        read = functools.partial(read_sample, self.dataset)
        return self._lazyres_failed_samples.read_or_replace(read, (), seed, index)

    def _new_dataset_reader(self, is_batched: bool) -> DatasetReader:
        reads_whole_batches = is_batched and self._calls_own_getitems()
        getitem: Callable[[Any], Any]
        if reads_whole_batches:
            getitem = self._read_whole_batch
        elif self._has_subclass_getitem():
            getitem = self._read_through_subclass
        else:
            getitem = functools.partial(read_sample, self.dataset)

        reader = DatasetReader(self, getitem, reads_whole_batches)
        if self._lazyres_options.max_failures:
            reader.failed_samples = self._lazyres_failed_samples
        if not reads_whole_batches and self.concurrency != 1:
            reader.unmarked_waits = self._lazyres_unmarked_waits
        return reader

    @with_faithful_errors
    def _read_whole_batch(self, indices: Sequence[Any]) -> Any:
        return self.dataset.__getitems__(list(indices))

    def _read_through_subclass(self, index: Any) -> T_co:
        token = _called_through_subclass.set(self)
        try:
            return self[index]
        finally:
            _called_through_subclass.reset(token)

    def _has_subclass_getitem(self) -> bool:
        return type(self).__getitem__ is not Concurrent.__getitem__

    def _calls_own_getitems(self) -> bool:
        """Whether a batch goes to the dataset's own `__getitems__`. Warns if it has one."""
        batched_class = class_with_own_getitems(self.dataset)
        if batched_class is None:
            return False
        if self._has_subclass_getitem():
            subclass = type(self).__name__
            self._warned.warn(
                "batched",
                f"{batched_class.__name__}.__getitems__ is not called, since {subclass} has a "
                f"__getitem__. Give {subclass} one too.",
            )
            return False
        self._warned.warn(
            "batched",
            f"{batched_class.__name__} has a __getitems__, so Concurrent calls that, and the "
            "samples of a batch do not overlap. If __getitem__ gives the same samples, set "
            "`__getitems__ = None` in the class. Otherwise fetch side by side in it, as with "
            "`store.read_many`.",
        )
        return True

    def _warn_of_single_samples(self) -> None:
        if self._may_warn and self.concurrency != 1:
            self._warned.warn(
                "single",
                "Concurrent gets one sample at a time, so nothing overlaps. Wrap the outermost "
                "dataset, and use a larger batch_size or lazyres.DataLoader, which overlaps "
                "across batches.",
            )

    def __getattr__(self, name: str) -> Any:
        # `dataset` is missing while a pickle loads. Protocols such as `__getstate__` stay ours.
        if name == "dataset" or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in ("dataset", "concurrency", "__orig_class__") or hasattr(type(self), name)
        if is_own or "dataset" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.dataset, name, value)

    def __repr__(self) -> str:
        reseed = "" if self._lazyres_options.reseed else ", reseed=False"
        return f"Concurrent({self.dataset!r}, concurrency={self.concurrency!r}{reseed})"


def options_of(concurrent: Concurrent[Any]) -> ConcurrentOptions:
    return concurrent._lazyres_options


def reconfigured(
    concurrent: Concurrent[Any], dataset: Any, concurrency: Concurrency, options: ConcurrentOptions
) -> Concurrent[Any]:
    """Return a copy with these arguments. It keeps the class, and shares no samples in flight."""
    twin = copy.copy(concurrent)
    _configure(twin, dataset, concurrency, options)
    return twin


def abandon_when_collected(concurrent: Concurrent[Any], iterator: object) -> None:
    """End the epoch with `iterator`. Samples in flight would otherwise keep `concurrent` alive."""
    finalizer = weakref.finalize(iterator, concurrent._lazyres_read_ahead_runner.abandon)
    finalizer.atexit = False


def class_with_own_getitems(dataset: Any) -> type | None:
    """Return the class whose `__getitems__` the stock loader would reach, if there is one."""
    forwarding = (Subset.__getitems__, Concurrent.__getitems__)
    while getattr(type(dataset), "__getitems__", None) in forwarding:
        dataset = dataset.dataset
    if getattr(type(dataset), "__getitems__", None) is None:
        return None
    return type(dataset)


def checked_concurrency(concurrency: Any) -> Concurrency:
    if isinstance(concurrency, str) and concurrency.strip().lower() == "auto":
        return "auto"
    if concurrency is True or not hasattr(concurrency, "__index__") or concurrency < 1:
        raise ValueError(
            f'concurrency must be "auto" or a whole number from 1 up, not {concurrency!r}.'
        )
    return operator.index(concurrency)


def _configure(
    concurrent: Concurrent[Any], dataset: Any, concurrency: Concurrency, options: ConcurrentOptions
) -> None:
    batched_class = class_with_own_getitems(dataset) if options.max_failures else None
    if batched_class is not None:
        raise ValueError(
            f"max_failures cannot tell which sample fails in {batched_class.__name__}.__getitems__."
            " If __getitem__ gives the same samples, set `__getitems__ = None` in the class."
        )
    vars(concurrent).update(dataset=dataset, concurrency=concurrency, _lazyres_options=options)


def _new_scheduler(
    dataset: Any, concurrency: Concurrency, options: ConcurrentOptions, warned: WarningsGiven
) -> Scheduler:
    rng: GlobalRngState
    if in_thread_worker():
        rng = SharedRngState()
    elif options.reseed:
        rng = HeldRngState(dataset)
    else:
        rng = GlobalRngState()
    isolation = None
    # Thread workers run in parallel on one dataset, so none of them may swap its attributes.
    if concurrency != 1 and not in_thread_worker():
        isolation = Isolation(dataset, functools.partial(warned.warn, "serial"))
    return Scheduler(concurrency, options.max_bytes, rng, settings_for_worker(), isolation)
