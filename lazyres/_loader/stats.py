"""`loader.stats()`: an epoch's figures over all workers, and what to change.

What travels with each batch from its worker to the training loop.
"""

import collections
import copy
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lazyres._os.processes import times_blocked
from lazyres._runtime.sample import Traffic, traffic
from lazyres._runtime.sizes import format_size
from lazyres._stored import public, stored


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


_COUNTS = [field.name for field in dataclasses.fields(Traffic) if field.name != "failures"]

_WAITS_LITTLE = 0.1  # of the epoch's time
_BUSY, _BUSY_IF_CROWDED = 0.6, 0.03  # of a core
_SURE_OVERLAP = 8  # reads: the smallest window of "auto"
_CHEAP_SAMPLE_SECONDS = 0.0005  # about half of that is then the request
_LARGE_REQUEST_BYTES = 2_000_000  # takes as long as S3's latency, at a connection's 90 MB/s


@public
@dataclasses.dataclass(frozen=True)
class LoaderStats:
    """What `loader.stats()` returns for the current or last epoch. Print it for a summary.

        print(loader.stats())

    The counts are sums over all workers: `samples`, `requests`, `bytes`, `retries`, `hedges` and
    `cache_hits`. Of the epoch's `seconds`, the training loop `waited` so many for a batch.
    `failures` are the samples that `max_failures` replaced, and `advice` says what to change.
    """

    samples: int
    seconds: float
    #: The seconds for which the training loop waited for a batch.
    waited: float
    requests: int
    bytes: int
    retries: int
    hedges: int
    cache_hits: int
    #: The index and the error's text of each sample that `max_failures` replaced.
    failures: list[tuple[Any, str]]
    #: One sentence: the thing to change, or that loading keeps up.
    advice: str

    def __str__(self) -> str:
        rate, share = (part / (self.seconds or 1) for part in (self.samples, self.waited))
        lines = [
            f"{self.samples:,} samples in {self.seconds:.1f} s ({rate:,.0f} a second). The "
            f"training loop waited {self.waited:.1f} s ({share:.0%}).",
            f"{self.requests:,} requests for {format_size(self.bytes)}, with {self.retries:,} "
            f"retries and {self.hedges:,} hedges. {self.cache_hits:,} cache hits.",
        ]
        if self.failures:
            index, error = self.failures[0]
            count = "1 sample" if len(self.failures) == 1 else f"{len(self.failures):,} samples"
            lines.append(f"{count} failed, first {index!r}: {error:.200}")
        return "\n".join([*lines, self.advice])


@stored
class LoaderSettings(NamedTuple):
    """What the advice must know of the loader."""

    workers: int
    uses_processes: bool
    is_persistent: bool
    is_stream: bool
    #: None if samples do not overlap.
    concurrency: int | str | None


@stored
class EpochRecord:
    def __init__(self, settings: LoaderSettings) -> None:
        self.settings = settings
        self.started = self.ended = time.perf_counter()
        self.waited = self.first_wait = 0.0
        self.batches = 0
        self.failures: list[tuple[Any, str]] = []
        #: The counts of `Traffic`, with "samples", "cpu" and "blocked".
        self.totals: dict[str, Any] = collections.defaultdict(int)

    def add_wait(self, since: float) -> None:
        self.ended = time.perf_counter()
        self.waited += self.ended - since
        if not self.batches:
            self.first_wait = self.waited

    def add(self, report: Report, previous: Report | None) -> None:
        """Count what a worker has done since its previous report, of this epoch or the last."""
        totals, before = self.totals, previous.traffic if previous else Traffic()
        self.batches += 1
        self.failures += [(failure.key, failure.text) for failure in report.traffic.failures]
        totals["samples"] += report.samples
        for name in _COUNTS:
            totals[name] += getattr(report.traffic, name) - getattr(before, name)
        if previous and self.settings.uses_processes:  # the first has the worker's start in it
            self.add_work(report.cpu - previous.cpu, report.blocked - previous.blocked)

    def add_work(self, cpu: float, blocked: int) -> None:
        self.totals["cpu"] += cpu
        self.totals["blocked"] += blocked

    def reads_without_overlap(self) -> bool:
        if self.settings.concurrency is not None or self.settings.is_stream:
            return False
        # The first few requests may only have opened a file or listed a folder.
        samples = self.totals["samples"]
        remote_reads = self.totals["requests"] - self.totals["local_reads"] + self.totals["calls"]
        return bool(samples >= _SURE_OVERLAP and remote_reads >= samples / 2)

    def stats(self) -> LoaderStats:
        samples, *counts = (
            self.totals[name]
            for name in ("samples", "requests", "bytes", "retries", "hedges", "cache_hits")
        )
        requests, size, retries, hedges, hits = counts
        seconds, failures = self.ended - self.started, list(dict.fromkeys(self.failures))
        return LoaderStats(
            samples, seconds, self.waited, requests, size, retries, hedges, hits, failures,
            self._advice(),
        )  # fmt: skip

    def _advice(self) -> str:
        settings, totals, seconds = self.settings, self.totals, self.ended - self.started
        if not self.batches:
            return "No batch has been loaded yet."
        if self.waited < _WAITS_LITTLE * seconds:
            return "Loading keeps up with training."
        # The first batch's time, beyond that of any batch or of any read, went into starting.
        later = (self.waited - self.first_wait) / max(self.batches - 1, 1) * settings.workers
        usual = max(later, totals["reading"] / max(totals["requests"], 1))
        if settings.workers and self.first_wait - usual > self.waited / 2:
            if settings.is_persistent:
                return "Loading keeps up once the workers have started."
            return "Most of the wait is for workers to start: set `persistent_workers=True`."
        if advice := self._advice_on_cpu():
            return advice
        if totals["requests"] and (
            totals["receiving"] > totals["reading"] / 2
            or totals["bytes"] > _LARGE_REQUEST_BYTES * totals["requests"]
        ):
            return "Bandwidth is the limit: give the fields a `cache`, as large as the disk allows."
        if settings.concurrency is None and not settings.is_stream:
            return 'Samples wait one by one: give the loader `concurrency="auto"`.'
        if not totals["waits"]:
            return "Samples block outside `lazyres.waiting()`, one at a time: raise `num_workers`."
        if settings.concurrency != "auto":
            return 'Latency is the limit: raise `concurrency`, or set it to "auto".'
        if totals["requests"]:
            return (
                "The network is the limit: give the fields a `cache`, as large as the disk allows."
            )
        return "Each worker has all the samples in flight that it can use: raise `num_workers`."

    def _computes_more_than_it_waits(self) -> bool:
        """On a crowded machine such a worker gets little of a core, although that is its limit."""
        totals, concurrency = self.totals, self.settings.concurrency or 1
        if totals["waits"] > totals["requests"] + totals["cache_hits"]:
            return False  # the user's own `waiting()`, which is not timed
        if not totals["reading"]:
            seldom_blocks = sys.platform != "win32" and totals["blocked"] <= totals["samples"] / 2
            return bool(seldom_blocks and not totals["requests"])
        overlap = _SURE_OVERLAP if isinstance(concurrency, str) else min(concurrency, _SURE_OVERLAP)
        return bool(totals["cpu"] > totals["reading"] / overlap)

    def _advice_on_cpu(self) -> str | None:
        settings, totals = self.settings, self.totals
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        if settings.uses_processes:
            seconds, usable = self.ended - self.started - self.first_wait, settings.workers
        else:  # the training loop shares the process, so only the time that it waited was measured
            seconds, usable = self.waited, 1
        usable = min(usable, cores or 1)
        least = _BUSY_IF_CROWDED if self._computes_more_than_it_waits() else _BUSY
        if totals["cpu"] < least * usable * seconds:
            return None
        if usable < (cores or 1):
            kind = " as processes" if settings.workers and not settings.uses_processes else ""
            return (
                f"The CPU is the limit, as in decoding: raise `num_workers`{kind}, up to {cores}."
            )
        is_cheap = totals["cpu"] < _CHEAP_SAMPLE_SECONDS * totals["samples"]
        if is_cheap and totals["requests"] > totals["samples"] / 2:
            return "Requests keep the cores busy: give the fields a `cache`."
        return f"All {cores} cores are busy, as with decoding: more `num_workers` need more cores."
