"""`loader.stats()`: an epoch's figures over all workers, and advice on what to change."""

import dataclasses
import operator
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazyres._loader.report import COUNTS, WorkerReport
from lazyres._os.limits import load_on_each_core, usable_cores
from lazyres._runtime.sizes import format_size
from lazyres._runtime.window import LARGEST_WINDOW
from lazyres._stored import public, stored

_NO_COUNTS = (0,) * len(COUNTS)
_REQUESTS, _LOCAL_READS, _CALLS = map(COUNTS.index, ("requests", "local_reads", "calls"))

# Loading keeps up if the training loop waits for less than this share of the epoch.
_NEGLIGIBLE_WAIT = 0.1
# The CPU is the limit if the workers wait for data for less than this share of their work.
_SMALL_WAITING_SHARE = 0.4
# Cores are short if a worker that computes gets less than this share of one.
_FULL_CORE_SHARE = 0.6
# Receiving computes too. Inside waits, a second of CPU time is taken to last at most this long.
_CROWDING_IN_WAITS = 2
# The first few requests may only have opened a file or listed a folder.
_FIRST_SAMPLES = 8
# In a sample that takes less CPU than this, about half goes into the request.
_CHEAP_SAMPLE_SECONDS = 0.0005
# At a connection's 90 MB/s, a body of this size takes as long as S3's latency.
_LARGE_REQUEST_BYTES = 2_000_000

_BUSY_WITH_REQUESTS = "Requests keep the cores busy: give the fields a `cache`."


@public
@dataclasses.dataclass(frozen=True)
class LoaderStats:
    """What `loader.stats()` returns for the current or last epoch. Print it for a summary.

        print(loader.stats())

    The counts are sums over all workers: `samples`, `requests`, `bytes`, `retries`, `hedges` and
    `cache_hits`. Of the epoch's `seconds`, the training loop `waited` so many for a batch.
    The workers' seconds, added up, divide into `starting`, `waiting`, `computing` and
    `handing_over`. A worker that is idle because the loop is not asking adds to none of them.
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
    #: Until a worker's first request, and what its first batch takes beyond a usual one.
    starting: float = 0.0
    #: For data, with nothing to compute.
    waiting: float = 0.0
    #: Loading and collating, with the time in the queue for a core.
    computing: float = 0.0
    #: Packing batches for the training process.
    handing_over: float = 0.0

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
        worked = self.starting + self.waiting + self.computing + self.handing_over
        if worked:
            lines.append(
                f"Loading took {worked:.1f} s over all workers: {self.starting / worked:.0%} "
                f"starting, {self.waiting / worked:.0%} waiting, {self.computing / worked:.0%} "
                f"computing, {self.handing_over / worked:.0%} handing over."
            )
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
        #: The seconds that the training loop has waited.
        self.waited = 0.0
        self.batches = 0
        self.samples = 0
        self.failures: list[tuple[Any, str]] = []
        #: The sums of the reports' `counts`.
        self.counts: Sequence[float] = _NO_COUNTS

        # Of the workers that started in this epoch: how many, their seconds until the first
        # request, and the counts of their first batches.
        self.new_workers = 0
        self.launching = 0.0
        self.first_counts: Sequence[float] = _NO_COUNTS

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "totals" in state:  # the pickles of earlier releases have the counts by name
            totals = state.pop("totals")
            state = vars(EpochRecord(state["settings"])) | state
            state["samples"] = totals.get("samples", 0)
            state["counts"] = [totals.get(name, 0) for name in COUNTS]
        vars(self).update(state)

    def add_wait(self, since: float) -> None:
        """Count the time from `since` until now as the training loop's wait."""
        self.ended = time.perf_counter()
        self.waited += self.ended - since

    def add_batch(self, report: WorkerReport, previous: WorkerReport | None) -> None:
        """Count what a worker has done since its previous report, of this epoch or the last."""
        self.batches += 1
        self.samples += report.samples
        for failure in report.failures:
            self.failures.append((failure.key, failure.text))
        if previous is not None:
            added = map(operator.sub, report.counts, previous.counts)
            self.counts = list(map(operator.add, self.counts, added))
            return
        self.counts = list(map(operator.add, self.counts, report.counts))
        self.new_workers += 1
        self.first_counts = list(map(operator.add, self.first_counts, report.counts))
        if self.settings.workers:  # without them, the loop's own code runs before the first request
            self.launching += max(report.first_began - self.started, 0)

    def reads_without_overlap(self) -> bool:
        """Whether most samples read remote data, and `concurrency` could overlap those reads."""
        if self.settings.concurrency is not None or self.settings.is_stream:
            return False
        remote_reads = self.counts[_REQUESTS] - self.counts[_LOCAL_READS] + self.counts[_CALLS]
        return self.samples >= _FIRST_SAMPLES and remote_reads >= self.samples / 2

    def stats(self) -> LoaderStats:
        totals = dict(zip(COUNTS, self.counts, strict=True))
        times = self._divide_time(totals)
        return LoaderStats(
            samples=self.samples,
            seconds=self.ended - self.started,
            waited=self.waited,
            requests=int(totals["requests"]),
            bytes=int(totals["bytes"]),
            retries=int(totals["retries"]),
            hedges=int(totals["hedges"]),
            cache_hits=int(totals["cache_hits"]),
            failures=list(dict.fromkeys(self.failures)),
            advice=_Adviser(self, totals, times).advise(),
            **times._asdict(),
        )

    def _divide_time(self, totals: dict[str, float]) -> "_Times":
        first = dict(zip(COUNTS, self.first_counts, strict=True))
        warming_share = self._warming_share(totals, first["loading"])
        loading = totals["loading"] - warming_share * first["loading"]
        cpu = totals["cpu"] - warming_share * first["cpu"]
        all_waiting = totals["all_waiting"] - warming_share * first["all_waiting"]
        # Samples that wake together queue for a core together, which counts that time many times
        # over. So where all of them were in waits, little more than the CPU time itself counts.
        at_most = loading - max(all_waiting - _CROWDING_IN_WAITS * cpu, 0)
        computing = min(cpu * _crowding(totals), at_most)
        return _Times(
            starting=self.launching + warming_share * first["loading"],
            waiting=loading - computing,
            computing=computing,
            handing_over=totals["handing_over"],
        )

    def _warming_share(self, totals: dict[str, float], first_seconds: float) -> float:
        """Return the share of the first batches that went into imports, clients and the like.

        That is what they took beyond a usual batch. Later batches were read ahead and may take no
        time at all, so a first batch is also allowed the time of one read, or of a sample's waits.
        """
        later_batches = self.batches - self.new_workers
        if not later_batches or not first_seconds:
            return 0.0
        usual_batch = (totals["loading"] - first_seconds) / later_batches
        usual_read = totals["reading"] / max(totals["requests"], 1)
        usual_waits = totals["in_waits"] / max(self.samples, 1)
        allowed = max(usual_batch, usual_read, usual_waits)
        return max(1 - allowed * self.new_workers / first_seconds, 0.0)


def _crowding(totals: dict[str, float]) -> float:
    """Return how long it takes a worker to get one second of CPU time."""
    if totals["ran"]:
        return 1 + totals["queued"] / totals["ran"]
    return max(load_on_each_core(), 1)


class _Times(NamedTuple):
    """As in `LoaderStats`."""

    starting: float
    waiting: float
    computing: float
    handing_over: float


class _Adviser:
    """Names the largest part of the workers' time, and a cure that is not in use yet."""

    def __init__(self, record: EpochRecord, totals: dict[str, float], times: _Times) -> None:
        self._record = record
        self._settings = record.settings
        self._totals = totals
        self._times = times
        self._has_cache = totals["cache_hits"] + totals["cache_misses"] > 0
        self._cores = usable_cores()

    def advise(self) -> str:
        record = self._record
        times = self._times
        if not record.batches:
            return "No batch has been loaded yet."
        if record.waited < _NEGLIGIBLE_WAIT * (record.ended - record.started):
            return "Loading keeps up with training."
        if times.starting > min(record.new_workers * record.waited, sum(times)) / 2:
            if self._settings.workers and not self._settings.is_persistent:
                return "Most of the wait is for workers to start: set `persistent_workers=True`."
            return "Most of the wait is for the first batch, and later ones come much sooner."
        if sum(times) < record.waited / 2:
            return "Workers are mostly idle: the time goes into sampling and receiving batches."
        mostly_waits = times.waiting > _SMALL_WAITING_SHARE * (sum(times) - times.starting)
        if mostly_waits and not self._threads_fill_a_core():
            return self._on_waiting()
        if times.handing_over > times.computing:
            return "Handing over is the limit: put fewer objects or fewer bytes in a batch."
        return self._on_computing()

    def _threads_fill_a_core(self) -> bool:
        """Whether thread workers together keep a core busy. What they wait for is then the GIL."""
        settings = self._settings
        if settings.uses_processes or settings.is_stream or settings.workers < 2:
            return False
        each_worked = (self._times.waiting + self._times.computing) / settings.workers
        return self._times.computing > _FULL_CORE_SHARE * each_worked

    def _on_computing(self) -> str:
        settings = self._settings
        totals = self._totals
        samples = self._record.samples
        remote_reads = totals["requests"] - totals["local_reads"]
        cache_would_help = remote_reads > samples / 2 and not self._has_cache
        # TLS and large bodies compute inside waits, and a cache saves that on any number of cores.
        if cache_would_help and totals["cpu_in_waits"] > totals["cpu"] / 2:
            return _BUSY_WITH_REQUESTS
        core_share = totals["cpu"] / (totals["loading"] or 1)
        if core_share < _FULL_CORE_SHARE and _crowding(totals) > 1 / _FULL_CORE_SHARE:
            return (
                f"The CPU is the limit, and a worker gets only {core_share:.0%} of a core: more "
                "`num_workers` need more cores."
            )
        processes = settings.workers if settings.uses_processes else 1
        if processes < self._cores:
            how = " as processes" if settings.workers and not settings.uses_processes else ""
            cure = f"raise `num_workers`{how}, up to {self._cores}"
            return f"The CPU is the limit, as in decoding: {cure}."
        samples_are_cheap = totals["cpu"] < _CHEAP_SAMPLE_SECONDS * samples
        if samples_are_cheap and cache_would_help:
            return _BUSY_WITH_REQUESTS
        return "The CPU is the limit, and every core is busy: more `num_workers` need more cores."

    def _on_waiting(self) -> str:
        totals = self._totals
        concurrency = self._settings.concurrency
        mostly_receives = totals["receiving"] > totals["reading"] / 2
        are_large = totals["bytes"] > _LARGE_REQUEST_BYTES * totals["requests"]
        if totals["requests"] and (mostly_receives or are_large):
            return f"Bandwidth is the limit: {self._cache_cure()}."
        if self._settings.is_stream:
            if totals["gathered"] > totals["requests"] / 2:
                return f"Latency is the limit, although reads overlap: {self._cache_cure()}."
            return "The stream waits for one read at a time: fetch side by side with `read_many`."
        if concurrency is None:
            return 'Samples wait one by one: give the loader `concurrency="auto"`.'
        if not totals["waits"]:
            cure = self._workers_cure("mark a call that is thread-safe with it")
            return f"Samples block outside `lazyres.waiting()`, one at a time: {cure}."
        if isinstance(concurrency, int) and concurrency < LARGEST_WINDOW:
            return 'Latency is the limit: raise `concurrency`, or set it to "auto".'
        if totals["requests"]:
            return f"The network is the limit: {self._cache_cure()}."
        cure = self._workers_cure("only a faster source can help")
        return f"Each worker has all the samples in flight that it can use: {cure}."

    def _cache_cure(self) -> str:
        if self._has_cache:
            return "what is not cached yet, or does not fit, has to be fetched"
        return "give the fields a `cache`, as large as the disk allows"

    def _workers_cure(self, otherwise: str) -> str:
        if self._settings.workers < self._cores:
            return f"raise `num_workers`, up to {self._cores}"
        return otherwise
