"""What travels with each batch from its worker to the training loop."""

import copy
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lazyres.scheduling.counts import Traffic, traffic
from lazyres.system.processes import times_blocked


class Collated(NamedTuple):
    batch: Any
    samples: int
    #: With a seed: the samples that the training loop will have taken with this batch.
    taken: int | None = None


class Report:
    """A worker's totals so far. No tuple, which torch would take apart to pin it."""

    def __init__(self, collated: Collated) -> None:
        counts = traffic.get()
        self.samples, self.taken = collated[1:]
        self.worker = os.getpid(), id(counts)
        self.traffic: Traffic = copy.copy(counts)
        counts.failures = []  # each is sent once
        self.cpu, self.blocked = time.process_time(), times_blocked()


def collate_and_report(
    collate: Callable[[Any], Any] | None, batched: bool, samples: Any
) -> tuple[Any, Report]:
    """With no `collate`, `samples` is `Collated` already."""
    if collate is not None:
        count = _count(samples) if batched else 1
        samples = Collated(collate(samples), count)
    return samples.batch, Report(samples)


def _count(samples: Any) -> int:
    if isinstance(samples, Mapping):  # columns, from a dataset's own `__getitems__`
        samples = next(iter(samples.values()), ())
    try:
        return len(samples)
    except TypeError:
        return 1
