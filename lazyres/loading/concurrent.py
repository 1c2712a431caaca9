"""`Concurrent`: the waits of a batch's samples overlap, with an ordinary `__getitem__`."""

from __future__ import annotations

import functools
import mmap
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from lazyres.core.faithful import raise_faithfully
from lazyres.core.field import close
from lazyres.core.resource import resource
from lazyres.core.turns import Turns, current_sample
from lazyres.core.worker import worker_id
from lazyres.loading.grad_mode import in_this_grad_mode
from lazyres.loading.lookahead import Pipeline, Task
from lazyres.loading.mixin import note_sample
from lazyres.loading.streams import GlobalStreams, streams_for_worker

T_co = TypeVar("T_co", covariant=True)

# Hides 20 ms of latency behind one core's worth of work, and stays well inside S3's request rate.
DEFAULT_CONCURRENCY = 32


class _Flag:
    """A byte that forked workers share with their parent, and so with the next epoch's."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Flag, ()


class Concurrent(Dataset[T_co]):
    """Wraps a map-style dataset so that up to `concurrency` samples of a batch wait at once.

    Samples take turns, each with its own random stream, so the batches do not depend on
    `concurrency`. Wrap the outermost dataset. Other attributes are forwarded to it.
    """

    dataset: Any
    concurrency: int
    _warned: _Flag
    _may_warn = True

    def __init__(
        self, dataset: Dataset[T_co] | Sequence[T_co], concurrency: int = DEFAULT_CONCURRENCY
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(type(dataset), "__getitem__"):
            raise TypeError(
                f"Concurrent needs a map-style dataset, and {type(dataset).__name__} is not one. "
                "In a stream, fetch side by side with an object store's `read_many`."
            )
        if not hasattr(concurrency, "__index__") or concurrency < 1:
            raise ValueError(f"concurrency must be a whole number from 1 up, not {concurrency!r}.")
        vars(self).update(dataset=dataset, concurrency=operator.index(concurrency), _warned=_Flag())

    @resource(per="thread")
    def _streams(self) -> GlobalStreams:
        return streams_for_worker()

    @resource(per="thread")
    def _turns(self) -> Turns:
        return Turns(self.concurrency, self._streams)

    @resource
    def _pipeline(self) -> Pipeline:
        return Pipeline(self.concurrency)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> T_co:
        if current_sample() is not None:  # inside another Concurrent, which takes care of it
            return self._load(index)
        if worker_id() == 0:
            self._warn_of_single_samples()
        streams = self._streams
        (seed,) = streams.draw(1)
        own = streams.save()
        try:
            streams.start(seed)
            return self._load(index)
        finally:
            streams.restore(own)

    def __getitems__(self, indices: Sequence[Any]) -> list[T_co]:
        if isinstance(indices, Task):
            return self._pipeline.fetch(indices, self._loads)
        if current_sample() is not None:
            return [self[index] for index in indices]
        loads = self._loads(indices)
        # Worker 0 starts with a full batch; another may get only the epoch's remainder.
        if len(loads) == 1 and not worker_id():
            self._warn_of_single_samples()
        self._may_warn = False
        if self._turns.closed or self._turns.concurrency != self.concurrency:
            close(self, "_turns")  # an interrupt has ended it, or the user has changed the number
        return self._turns.finish(self._turns.submit(loads, self._streams.draw(len(loads))))

    def _loads(self, indices: Iterable[Any]) -> list[Callable[[], T_co]]:
        load = in_this_grad_mode(self._load_in_batch)
        return [functools.partial(load, index) for index in indices]

    def _load(self, index: Any) -> T_co:
        try:
            sample: T_co = self.dataset[index]
        except Exception as error:
            note_sample(error, self.dataset, index)
            raise_faithfully(error)
        return sample

    def _load_in_batch(self, index: Any) -> T_co:
        try:
            return self[index]  # not `_load`: a subclass may have its own `__getitem__`
        except StopIteration as error:
            message = f"Sample {index!r} raised StopIteration, which would end the epoch early."
            raise RuntimeError(message) from error

    def _warn_of_single_samples(self) -> None:
        if self._may_warn and self.concurrency > 1 and not self._warned.memory[0]:
            self._warned.memory[0] = 1
            warnings.warn(
                "Concurrent gets one sample at a time, so nothing overlaps. Wrap the outermost "
                "dataset, and use a larger batch_size or lazyres.DataLoader, which overlaps "
                "across batches.",
                stacklevel=3,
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
        return f"Concurrent({self.dataset!r}, concurrency={self.concurrency})"
