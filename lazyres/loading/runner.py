"""What surrounds one sample of a concurrent batch: its own state, and its replacement."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lazyres.loading.failures import Failures
from lazyres.loading.mistakes import UnmarkedWaits
from lazyres.scheduling.sample import context_sample


class SampleRunner:
    """Its methods are called on a sample's thread, with the turn."""

    def __init__(
        self,
        read: Callable[[Any], Any],
        failures: Failures | None,
        unmarked: UnmarkedWaits | None,
    ) -> None:
        self._read = read
        self._failures = failures
        self._unmarked = unmarked

    def run(self, index: Any, others: Sequence[Any]) -> Any:
        """`others` are the indices that may take this one's place."""
        load: Callable[[Any], Any] = self._load
        if self._failures is not None:
            sample = context_sample.get()
            assert sample is not None
            load = functools.partial(self._failures.load, load, others, sample.seed[2])
        try:
            if self._unmarked is not None and self._unmarked.samples_left > 0:
                return self._unmarked.watch(functools.partial(load, index))
            return load(index)
        except StopIteration as error:
            message = f"Sample {index!r} raised StopIteration, which would end the epoch early."
            raise RuntimeError(message) from error

    def _load(self, index: Any) -> Any:
        sample = context_sample.get()
        assert sample is not None
        isolation = sample.scheduler.isolation
        return self._read(index) if isolation is None else isolation.run(sample, self._read, index)
