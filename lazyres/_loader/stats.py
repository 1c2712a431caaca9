"""`loader.stats()`: an epoch's figures over all workers, and advice on what to change."""

import collections
import dataclasses
import os
import sys
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyres._runtime.sample import Traffic
from lazyres._runtime.sizes import format_size
from lazyres._stored import public, stored

if TYPE_CHECKING:  # only an annotation needs it
    from lazyres._loader.report import WorkerReport

_TRAFFIC_COUNTS = [field.name for field in dataclasses.fields(Traffic) if field.name != "failures"]

# Loading keeps up if the training loop waits for less than this share of the epoch.
_NEGLIGIBLE_WAIT = 0.1
# The CPU is the limit if each worker uses this share of a core.
_BUSY_SHARE = 0.6
# The same for a worker that hardly waits. On a crowded machine it gets little of a core.
_BUSY_SHARE_IF_CROWDED = 0.03
# The smallest window of "auto": at least so many reads overlap.
_SURE_OVERLAP = 8
# In a sample that takes less CPU than this, about half goes into the request.
_CHEAP_SAMPLE_SECONDS = 0.0005
# At a connection's 90 MB/s, a body of this size takes as long as S3's latency.
_LARGE_REQUEST_BYTES = 2_000_000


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
        seconds = self.seconds or 1
        rate = self.samples / seconds
        waited_share = self.waited / seconds
        lines = [
            f"{self.samples:,} samples in {self.seconds:.1f} s ({rate:,.0f} a second). The "
            f"training loop waited {self.waited:.1f} s ({waited_share:.0%}).",
            f"{self.requests:,} requests for {format_size(self.bytes)}, with {self.retries:,} "
            f"retries and {self.hedges:,} hedges. {self.cache_hits:,} cache hits.",
        ]
        if self.failures:
            index, error = self.failures[0]
            count = "1 sample" if len(self.failures) == 1 else f"{len(self.failures):,} samples"
            lines.append(f"{count} failed, first {index!r}: {error:.200}")
        lines.append(self.advice)
        return "\n".join(lines)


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
    """The figures of one epoch so far. The loader's iterator adds to them at each batch."""

    def __init__(self, settings: LoaderSettings) -> None:
        self.settings = settings
        self.started = time.perf_counter()
        self.ended = self.started
        #: The seconds that the training loop has waited: in all, and for the first batch.
        self.waited = 0.0
        self.first_wait = 0.0
        self.batches = 0
        self.failures: list[tuple[Any, str]] = []
        #: The counts of `Traffic` by name, with "samples", "cpu" (seconds) and "blocked" (times).
        self.totals: dict[str, float] = collections.defaultdict(int)

    def add_wait(self, since: float) -> None:
        """Count the time from `since` until now as the training loop's wait."""
        self.ended = time.perf_counter()
        self.waited += self.ended - since
        if not self.batches:
            self.first_wait = self.waited

    def add_batch(self, report: "WorkerReport", previous: "WorkerReport | None") -> None:
        """Count what a worker has done since its previous report, of this epoch or the last."""
        self.batches += 1
        self.failures += [(failure.key, failure.text) for failure in report.traffic.failures]
        self.totals["samples"] += report.samples
        before = Traffic() if previous is None else previous.traffic
        for name in _TRAFFIC_COUNTS:
            self.totals[name] += getattr(report.traffic, name) - getattr(before, name)
        # A process's first report has the CPU time of its start in it.
        if previous is not None and self.settings.uses_processes:
            cpu_seconds = report.cpu_seconds - previous.cpu_seconds
            self.add_work(cpu_seconds, report.times_blocked - previous.times_blocked)

    def add_work(self, cpu_seconds: float, times_blocked: int) -> None:
        self.totals["cpu"] += cpu_seconds
        self.totals["blocked"] += times_blocked

    def reads_without_overlap(self) -> bool:
        """Whether most samples read remote data, and `concurrency` could overlap those reads."""
        if self.settings.concurrency is not None or self.settings.is_stream:
            return False
        totals = self.totals
        remote_reads = totals["requests"] - totals["local_reads"] + totals["calls"]
        # The first few requests may only have opened a file or listed a folder.
        return totals["samples"] >= _SURE_OVERLAP and remote_reads >= totals["samples"] / 2

    def stats(self) -> LoaderStats:
        totals = self.totals
        return LoaderStats(
            samples=int(totals["samples"]),
            seconds=self._seconds(),
            waited=self.waited,
            requests=int(totals["requests"]),
            bytes=int(totals["bytes"]),
            retries=int(totals["retries"]),
            hedges=int(totals["hedges"]),
            cache_hits=int(totals["cache_hits"]),
            failures=list(dict.fromkeys(self.failures)),
            advice=self._advice(),
        )

    def _seconds(self) -> float:
        return self.ended - self.started

    def _advice(self) -> str:
        settings = self.settings
        if not self.batches:
            return "No batch has been loaded yet."
        if self.waited < _NEGLIGIBLE_WAIT * self._seconds():
            return "Loading keeps up with training."
        if self._mostly_waits_for_start():
            if settings.is_persistent:
                return "Loading keeps up once the workers have started."
            return "Most of the wait is for workers to start: set `persistent_workers=True`."
        if self._is_limited_by_cpu():
            return self._advice_on_cpu()
        if self._is_limited_by_bandwidth():
            return "Bandwidth is the limit: give the fields a `cache`, as large as the disk allows."
        if settings.concurrency is None and not settings.is_stream:
            return 'Samples wait one by one: give the loader `concurrency="auto"`.'
        if not self.totals["waits"]:
            return "Samples block outside `lazyres.waiting()`, one at a time: raise `num_workers`."
        if settings.concurrency != "auto":
            return 'Latency is the limit: raise `concurrency`, or set it to "auto".'
        if self.totals["requests"]:
            return (
                "The network is the limit: give the fields a `cache`, as large as the disk allows."
            )
        return "Each worker has all the samples in flight that it can use: raise `num_workers`."

    def _mostly_waits_for_start(self) -> bool:
        """The start is what the first batch took beyond a usual batch, or beyond a usual read."""
        workers = self.settings.workers
        if not workers:
            return False
        later_batches = max(self.batches - 1, 1)
        usual_batch = (self.waited - self.first_wait) / later_batches * workers
        usual_read = self.totals["reading"] / max(self.totals["requests"], 1)
        return self.first_wait - max(usual_batch, usual_read) > self.waited / 2

    def _is_limited_by_bandwidth(self) -> bool:
        totals = self.totals
        if not totals["requests"]:
            return False
        mostly_receives = totals["receiving"] > totals["reading"] / 2
        return mostly_receives or totals["bytes"] > _LARGE_REQUEST_BYTES * totals["requests"]

    def _is_limited_by_cpu(self) -> bool:
        if self.settings.uses_processes:
            measured_seconds = self._seconds() - self.first_wait
        else:  # the training loop shares the process, so CPU time was measured only while it waited
            measured_seconds = self.waited
        busy_share = _BUSY_SHARE_IF_CROWDED if self._computes_more_than_it_waits() else _BUSY_SHARE
        return self.totals["cpu"] >= busy_share * self._usable_cores() * measured_seconds

    def _computes_more_than_it_waits(self) -> bool:
        totals = self.totals
        if totals["waits"] > totals["requests"] + totals["cache_hits"]:
            return False  # the user's own `waiting()` blocks, which are not timed
        if not totals["reading"]:
            # Windows does not count how often a process blocks.
            seldom_blocks = sys.platform != "win32" and totals["blocked"] <= totals["samples"] / 2
            return seldom_blocks and not totals["requests"]
        concurrency = self.settings.concurrency or 1
        overlap = _SURE_OVERLAP if isinstance(concurrency, str) else min(concurrency, _SURE_OVERLAP)
        return totals["cpu"] > totals["reading"] / overlap

    def _usable_cores(self) -> int:
        processes = self.settings.workers if self.settings.uses_processes else 1
        return min(processes, _core_count())

    def _advice_on_cpu(self) -> str:
        totals = self.totals
        cores = _core_count()
        if self._usable_cores() < cores:
            has_threads = self.settings.workers > 0 and not self.settings.uses_processes
            how = " as processes" if has_threads else ""
            return f"The CPU is the limit, as in decoding: raise `num_workers`{how}, up to {cores}."
        samples_are_cheap = totals["cpu"] < _CHEAP_SAMPLE_SECONDS * totals["samples"]
        if samples_are_cheap and totals["requests"] > totals["samples"] / 2:
            return "Requests keep the cores busy: give the fields a `cache`."
        return f"All {cores} cores are busy, as with decoding: more `num_workers` need more cores."


def _core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
