"""`Concurrent`: the waits of a batch's samples overlap, with an ordinary `__getitem__`."""

import functools
import itertools
import mmap
import operator
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from torch.utils.data import Dataset, IterableDataset, Subset

from lazyres._fields.closing import close
from lazyres._fields.resource import resource
from lazyres._loader.isolation.turns import Isolation
from lazyres._loader.mixin import note_sample
from lazyres._loader.request import BatchRequest, Prefetcher, SeededIndices
from lazyres._loader.reseed import HeldRngState
from lazyres._loader.rng import (
    GlobalRngState,
    Seed,
    SharedRngState,
    in_these_modes,
    settings_for_worker,
)
from lazyres._loader.runner import Failures, SampleRunner, UnmarkedWaits
from lazyres._runtime.errors import raise_faithfully
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scheduler import Scheduler
from lazyres._runtime.scopes import in_thread_worker, worker_id
from lazyres._runtime.sizes import parse_size
from lazyres._runtime.waits import unscheduled_rng
from lazyres._stored import public, stored

T_co = TypeVar("T_co", covariant=True)

DEFAULT_MAX_BYTES = "512MB"

#: While a batch's sample is in a subclass's `__getitem__`: that wrapper. Any other is nested in it.
_running: ContextVar[object] = ContextVar("lazyres_running", default=None)


@stored
class WarningsGiven:
    """Warns once of each thing. In shared memory, so that the next epoch's forked workers know."""

    _KINDS = ("single", "unmarked", "serial", "batched")

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, len(self._KINDS))

    def warn(self, kind: str, message: str) -> None:
        if not worker_id() and not self._memory[position := self._KINDS.index(kind)]:
            self._memory[position] = 1
            warnings.warn(message, stacklevel=2)

    def __reduce__(self) -> tuple[Any, ...]:
        return WarningsGiven, ()


@public
class Concurrent(Dataset[T_co]):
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
    _may_warn = True
    # Not under their public names, which would hide the wrapped dataset's attributes.
    _lazyres_reseed, _lazyres_max_failures, _lazyres_max_bytes = True, 0, 512 * 10**6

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
        max_failures = checked_max_failures(max_failures)
        if max_failures:
            require_single_samples(dataset)
        vars(self).update(
            _lazyres_max_failures=max_failures,
            dataset=dataset,
            concurrency=checked_concurrency(concurrency),
            _warned=WarningsGiven(),
            _lazyres_reseed=bool(reseed),
            _lazyres_max_bytes=parse_size(max_bytes, "max_bytes"),
        )

    # For the stock loader, and for any thread that calls `__getitems__` itself.
    @resource(per="thread")
    def _lazyres_scheduler(self) -> Scheduler:
        return self._lazyres_schedulers()()

    # For `lazyres.DataLoader`. Not per thread: an epoch may go on in another thread than it began.
    @resource
    def _lazyres_prefetcher(self) -> Prefetcher:
        return Prefetcher(self._lazyres_schedulers())

    @resource
    def _lazyres_unmarked(self) -> UnmarkedWaits:
        return UnmarkedWaits(functools.partial(self._warned.warn, "unmarked"))

    @resource
    def _lazyres_failures(self) -> Failures:
        return Failures(self._lazyres_max_failures, self.dataset)

    def _lazyres_schedulers(self) -> Callable[[], Scheduler]:
        """Makes schedulers, and does not keep this wrapper alive."""
        rng: GlobalRngState
        if in_thread_worker():
            rng = SharedRngState()
        elif self._lazyres_reseed:
            rng = HeldRngState(self.dataset)
        else:
            rng = GlobalRngState()
        isolation = None
        # Thread workers run in parallel on one dataset, so none of them may swap its attributes.
        if self.concurrency != 1 and not in_thread_worker():
            isolation = Isolation(self.dataset, functools.partial(self._warned.warn, "serial"))
        settings = settings_for_worker()
        max_bytes = self._lazyres_max_bytes
        return functools.partial(Scheduler, self.concurrency, max_bytes, rng, settings, isolation)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> T_co:
        sample = current_sample()
        if sample is not None:
            if _running.get() is self:
                return self._load(index)
            return self._load_single(index, sample.seed)
        if worker_id() == 0:
            self._warn_of_single_samples()
        rng = self._lazyres_scheduler.rng
        (seed,) = rng.draw(1)
        rng.refresh(is_frequent=True)
        callers_rng, token = rng.save(), unscheduled_rng.set(rng if self._lazyres_reseed else None)
        try:
            rng.start(seed)
            return self._load_single(index, seed)
        finally:
            unscheduled_rng.reset(token)
            rng.restore(callers_rng)

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        is_request = isinstance(indices, BatchRequest)
        as_one = self._lazyres_loads_whole_batches() and getattr(indices, "batched", True)
        if current_sample() is not None and not is_request:
            return self.dataset.__getitems__(indices) if as_one else [self[i] for i in indices]
        run = in_these_modes(self._lazyres_runner(as_one).run)

        def loads(batch: Sequence[Any]) -> list[Callable[[], Any]]:
            others = batch.spares if type(batch) is SeededIndices and batch.spares else batch
            return [
                functools.partial(run, index, others) for index in ([batch] if as_one else batch)
            ]

        if isinstance(indices, BatchRequest):
            if self._lazyres_max_failures and indices.starts_epoch:
                self._lazyres_failures.start_epoch()
                self._lazyres_failures.remember(itertools.chain(*indices.prefetch))
            results = self._lazyres_prefetcher.fetch(indices, loads, as_one)
        else:
            if len(indices) == 1:  # worker 0, the one that warns, starts with a full batch
                self._warn_of_single_samples()
            self._may_warn = False
            results = self._run_batch(indices, loads(indices), as_one)
        return results[0] if as_one else results

    def _lazyres_runner(self, as_one: bool) -> SampleRunner:
        read: Callable[[Any], Any] = self._load
        if as_one:
            read = self._load_whole_batch
        elif type(self).__getitem__ is not Concurrent.__getitem__:
            read = self._load_by_subclass
        failures = self._lazyres_failures if self._lazyres_max_failures else None
        unmarked = None if as_one or self.concurrency == 1 else self._lazyres_unmarked
        return SampleRunner(read, failures, unmarked)

    def _run_batch(
        self, indices: Sequence[Any], loads: list[Callable[[], Any]], as_one: bool
    ) -> list[Any]:
        scheduler = self._lazyres_scheduler
        if scheduler.closed or scheduler.concurrency != self.concurrency:
            close(self, "_lazyres_scheduler")  # after an interrupt, or a change of `concurrency`
            scheduler = self._lazyres_scheduler
        if type(indices) is SeededIndices:
            seeds = [indices.batch_seed] if as_one else indices.seeds
        else:
            seeds = scheduler.rng.draw(len(loads))
        return scheduler.finish(scheduler.submit(loads, seeds))

    def _lazyres_loads_whole_batches(self) -> bool:
        """Whether the dataset has its own `__getitems__`, which the stock loader would call."""
        if (inner := own_getitems(self.dataset)) is None:
            return False
        if type(self).__getitem__ is not Concurrent.__getitem__:
            name = type(self).__name__
            problem = f"is not called, since {name} has a __getitem__. Give {name} one too."
            self._warned.warn("batched", f"{inner.__name__}.__getitems__ {problem}")
            return False
        self._warned.warn(
            "batched",
            f"{inner.__name__} has a __getitems__, so Concurrent calls that, and the samples "
            "of a batch do not overlap. If __getitem__ gives the same samples, set `__getitems__ = "
            "None` in the class. Otherwise fetch side by side in it, as with `store.read_many`.",
        )
        return True

    def _load_single(self, index: Any, seed: Seed) -> T_co:
        if not self._lazyres_max_failures:
            return self._load(index)
        return self._lazyres_failures.load(self._load, (), seed[2], index)

    def _load(self, index: Any) -> T_co:
        try:
            sample: T_co = self.dataset[index]
        except Exception as error:
            note_sample(error, self.dataset, index)
            raise_faithfully(error)
        return sample

    def _load_whole_batch(self, indices: Sequence[Any]) -> Any:
        try:
            return self.dataset.__getitems__(list(indices))
        except StopIteration:
            raise
        except Exception as error:
            raise_faithfully(error)

    def _load_by_subclass(self, index: Any) -> T_co:
        token = _running.set(self)
        try:
            return self[index]
        finally:
            _running.reset(token)

    def _warn_of_single_samples(self) -> None:
        if self._may_warn and self.concurrency != 1:
            self._warned.warn(
                "single",
                "Concurrent gets one sample at a time, so nothing overlaps. Wrap the outermost "
                "dataset, and use a larger batch_size or lazyres.DataLoader, which overlaps "
                "across batches.",
            )

    @property
    def _lazyres_inner(self) -> Any:
        return self.dataset

    def __getattr__(self, name: str) -> Any:
        # `dataset` is missing while a pickle loads; protocols such as __getstate__ stay ours.
        if name == "dataset" or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("dataset", "concurrency", "__orig_class__") or hasattr(type(self), name):
            super().__setattr__(name, value)
        elif "dataset" in vars(self):
            setattr(self.dataset, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        reseed = "" if self._lazyres_reseed else ", reseed=False"
        return f"Concurrent({self.dataset!r}, concurrency={self.concurrency!r}{reseed})"


def own_getitems(dataset: Any) -> type | None:
    """The class whose `__getitems__` the stock loader would reach, if there is one."""
    passing_on = Subset.__getitems__, Concurrent.__getitems__
    while (method := getattr(type(dataset), "__getitems__", None)) in passing_on:
        dataset = dataset.dataset
    return None if method is None else type(dataset)


def require_single_samples(dataset: Any) -> None:
    batched = own_getitems(dataset)
    if batched is not None:
        raise ValueError(
            f"max_failures cannot tell which sample fails in {batched.__name__}.__getitems__. "
            "If __getitem__ gives the same samples, set `__getitems__ = None` in the class."
        )


def checked_max_failures(max_failures: Any) -> int:
    if not hasattr(max_failures, "__index__") or max_failures < 0:
        raise ValueError(f"max_failures must be a whole number from 0 up, not {max_failures!r}.")
    return operator.index(max_failures)


def checked_concurrency(concurrency: Any) -> int | Literal["auto"]:
    if isinstance(concurrency, str) and concurrency.strip().lower() == "auto":
        return "auto"
    if concurrency is True or not hasattr(concurrency, "__index__") or concurrency < 1:
        raise ValueError(
            f'concurrency must be "auto" or a whole number from 1 up, not {concurrency!r}.'
        )
    return operator.index(concurrency)
