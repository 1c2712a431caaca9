"""What a worker tells the training process with each batch, for `stats()` and the position."""

import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

from lazyres._runtime.sample import ReplacedSample, traffic

Collate = Callable[[Any], Any]

_TRAFFIC_COUNTS = (
    *("requests", "local_reads", "calls", "bytes", "retries", "hedges"),
    *("cache_hits", "cache_misses", "waits", "gathered", "reading", "receiving"),
)
_CLOCK_COUNTS = (
    *("loading", "all_waiting", "in_waits", "handing_over"),
    *("cpu", "cpu_in_waits", "ran", "queued"),
)
#: The names of a report's `counts`. Each is explained in `Traffic` or `WorkerClock`.
COUNTS = _TRAFFIC_COUNTS + _CLOCK_COUNTS

_traffic_counts = operator.attrgetter(*_TRAFFIC_COUNTS)
_clock_counts = operator.attrgetter(*_CLOCK_COUNTS)


class WorkerReport:
    """A worker's totals up to one batch. It is no tuple, which torch would take apart to pin it.

    Making one ends the batch's loading on the worker's clock.
    """

    def __init__(self, samples: int, taken: int | None = None) -> None:
        #: How many this batch has.
        self.samples = samples
        #: With a seed: the samples that this rank has then received, for `Position.taken`.
        self.taken = taken
        counts = traffic.get()
        clock = counts.clock
        clock.end_loading()
        #: Tells workers apart, whether they are processes or threads.
        self.worker = (os.getpid(), id(counts))
        self.first_began = clock.first_began
        #: Bare numbers, since objects would cost more to copy and to pickle than a small batch.
        self.counts: tuple[float, ...] = _traffic_counts(counts) + _clock_counts(clock)
        self.failures: list[ReplacedSample] = counts.failures
        counts.failures = []  # each is reported once


class TimedRequest:
    """Arrives in a worker process as `indices`, and begins a batch on that worker's clock.

    torch unpickles a request just before it loads the batch, for any kind of dataset.
    """

    def __init__(self, indices: Any) -> None:
        self._indices = indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_batch, (self._indices,)


def _begin_batch(indices: Any) -> Any:
    traffic.get().clock.begin_batch()
    return indices


def end_handover() -> None:
    """Count the time since the batch's report as handing over. The next report will tell it."""
    traffic.get().clock.end_handover()


def collate_and_report(
    collate: Collate, is_batched: bool, samples: Any
) -> tuple[Any, WorkerReport]:
    count = _count_samples(samples) if is_batched else 1
    batch = collate(samples)
    return batch, WorkerReport(count)


def _count_samples(samples: Any) -> int:
    # Columns, from a dataset's own `__getitems__`. Asking `Mapping` is slow, and most are lists.
    if type(samples) is not list and isinstance(samples, Mapping):
        samples = next(iter(samples.values()), ())
    try:
        return len(samples)
    except TypeError:
        return 1
