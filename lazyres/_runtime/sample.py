"""A sample in flight, and what goes with it from turn to turn.

That is its state, its random generators, the global settings that it has changed, and the counts
that its reads add to. The protocols here are what a sample needs of the scheduler and the loader.
"""

from __future__ import annotations

import contextvars
import dataclasses
import enum
import operator
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from lazyres._os.private.python import set_warning_state, warning_state
from lazyres._runtime.clock import WorkerClock

T = TypeVar("T")


class TurnState(enum.Enum):
    """A sample goes from NEW to RUNNING, once round WAITING and READY for each wait, to DONE."""

    NEW = "has not had a turn yet"
    RUNNING = "holds the turn"
    NO_YIELD = "holds the turn, and will not give it up for a wait"
    WAITING = "is inside `waiting()`"
    READY = "has ended its wait, and needs the turn back"
    DONE = "has ended without being cancelled"


# Looking a member up on an enum is slow enough to show in the cost of a turn.
NEW, RUNNING, NO_YIELD, WAITING, READY, DONE = TurnState


class Cancelled(BaseException):
    """Unwinds a sample whose result nobody wants. `except Exception` must not stop it."""


class Batch:
    """The outcome of some samples that were submitted together."""

    def __init__(self, size: int) -> None:
        self.results: list[Any] = [None] * size
        self.unfinished = size
        #: The earliest failure and its position. The samples after that position are `cancelled`.
        self.error: BaseException | None = None
        self.failed_at = size
        #: The memory that the batch takes while it is read ahead, as the scheduler counts it.
        self.bytes = 0.0


class Sample:
    """One call of `load`, which runs on a thread of its own."""

    #: The sample's thread blocks on this queue until it is given the turn.
    wakeup: queue.SimpleQueue[Sample | None]
    observer: SampleObserver | None = None
    #: The random generators and global settings that are put back after a wait.
    rng_state: object = None
    settings: OwnSettings | None = None
    #: For the window: when the last wait began, if any, and how many samples were in flight then.
    wait_began = 0.0
    in_flight_at_wait = 0

    def __init__(
        self,
        scheduler: TurnScheduler,
        batch: Batch,
        position: int,
        load: Callable[[], object],
        seed: Any,
    ) -> None:
        self.scheduler = scheduler
        self.batch = batch
        self.position = position
        self._load = load
        self.clock = traffic.get().clock
        self.seed = seed
        self.context = contextvars.copy_context()
        #: The `get_ident()` of the sample's thread, once it has started.
        self.thread = 0
        self.state = NEW
        self.cancel_delivered = False

    def load(self) -> object:
        cpu_before = time.thread_time() if self.clock.misses_this_thread() else None
        try:
            return self._load()
        finally:
            if cpu_before is not None:
                self.clock.cpu += time.thread_time() - cpu_before
            self.clock.turn_ended = time.perf_counter()

    @property
    def may_yield(self) -> bool:
        """Whether the sample holds the turn, and would give it up for a wait."""
        return self.state is RUNNING

    @property
    def cancelled(self) -> bool:
        """Whether nobody wants the result. The sample then does not start, nor sleep to retry.

        Unless the scheduler is closed, a sample that has started runs to its end: it might catch
        whatever is thrown into it, and keep a blank image in its place for all later epochs.
        """
        is_unwanted = self.scheduler.closed or self.position > self.batch.failed_at
        return is_unwanted and self.state is not DONE

    def raise_cancelled(self) -> NoReturn:
        # A retry loop with a bare `except` would spin for ever if each attempt raised. So this is
        # raised once, and the sample then keeps its turn until it ends by itself.
        self.cancel_delivered = True
        raise Cancelled


#: The sample that this code works for, also on a thread that runs in a copy of its context.
context_sample: contextvars.ContextVar[Sample | None] = contextvars.ContextVar(
    "lazyres_sample", default=None
)


def current_sample() -> Sample | None:
    """Return the sample whose own thread this is. Other threads have no part in the turns."""
    sample = context_sample.get()
    if sample is not None and sample.thread == threading.get_ident():
        return sample
    return None


def other_samples() -> list[Sample]:
    """Return the samples in flight beside the one whose thread this is."""
    sample = current_sample()
    return [] if sample is None else sample.scheduler.beside(sample)


class TurnScheduler(Protocol):
    """What a sample's code may use of its `Scheduler`."""

    closed: bool
    rng: RngState
    isolation: DatasetIsolation | None
    #: These run before the next batch is handed over. A sample may add one without the turn.
    chores: set[Callable[[], None]]

    def begin_wait(self, sample: Sample, caller: FrameType) -> None:
        """Pass the turn on, if that is safe for the block that `caller` enters."""

    def end_wait(self, sample: Sample) -> None:
        """Return once the sample holds the turn again, with its own state in place."""

    def beside(self, sample: Sample) -> list[Sample]:
        """Return the other samples in flight. Each is freed when it ends."""


class RngState(Protocol):
    """The random generators, which go with the turn. Seeds and saved states are opaque here."""

    def draw(self, count: int) -> list[Any]:
        """Return seeds for so many samples."""

    def start(self, seed: Any) -> None:
        """Seed the generators for a sample."""

    def save(self) -> Any: ...

    def restore(self, state: Any) -> None: ...

    def refresh(self, batches_are_small: bool = False) -> None:
        """Look for new generators, before a batch."""

    def notice(self, built: Any) -> None:
        """Note a field's new value, for `after_build`."""

    def after_build(self) -> None:
        """Look for generators in the values that were noticed."""

    def enter(self, part: Any) -> None:
        """The sample is about to read from this part of a `ConcatDataset`."""


class DatasetIsolation(Protocol):
    """Keeps what a sample has set on the dataset apart from what the other samples have set."""

    def begin_batch(self) -> None: ...

    def end_batch(self) -> None: ...

    def run(self, sample: Sample, read: Callable[[Any], T], index: Any) -> T:
        """Return `read(index)`, with the sample's own values put back after each of its waits."""


class SampleObserver(Protocol):
    """Is called on a sample's thread, while that sample holds the turn."""

    def before_wait(self, caller: FrameType) -> bool:
        """Return whether the sample may give up its turn for the block that `caller` enters."""

    def after_wait(self) -> None: ...

    def after_build(self, value: Any) -> None:
        """A field has got this value."""

    def enter(self, part: Any) -> None:
        """The sample is about to read from this part of a `ConcatDataset`."""


#: One value for each global setting, such as `sys.stdout`.
SettingValues = tuple[Any, ...]


class OwnSettings(NamedTuple):
    """The settings of a sample that has changed some."""

    values: SettingValues
    #: The settings that were in force before the sample's first change.
    found: SettingValues


class TurnSettings:
    """Keeps the global settings that a sample has changed in force only during its turns.

    `redirect_stdout` and `catch_warnings` put back what they found. If a second sample found the
    first one's setting, it would put that back last, and the process would stay silent for good.
    """

    def __init__(
        self, get: Callable[[], SettingValues], put: Callable[[SettingValues], None]
    ) -> None:
        self._get = get
        self._put = put
        #: The settings as they are between turns.
        self._outside = get()

    def begin_turn(self, own: OwnSettings | None) -> None:
        self._outside = self._get()
        if own is not None:
            self._put(own.values)

    def end_turn(self, own: OwnSettings | None) -> OwnSettings | None:
        """Undo the sample's changes, and return them for its next turn. None if there are none."""
        values = self._get()
        if all(map(operator.is_, values, self._outside)):
            return None
        self._put(self._outside)
        found = self._outside if own is None else own.found
        return OwnSettings(values, found)

    def end_sample(self, own: OwnSettings) -> None:
        """Where the sample has put back what it found, use the value from outside instead.

        The training loop may have changed that setting since the sample found it.
        """
        settings = zip(self._get(), own.found, self._outside, strict=True)
        self._put(tuple(outside if value is found else value for value, found, outside in settings))


def get_output() -> SettingValues:
    """Return the settings that decide where `print` and warnings go."""
    return sys.stdout, sys.stderr, *warning_state()


def put_output(values: SettingValues) -> None:
    """Put back what `get_output` gave. Any further values are the caller's own."""
    sys.stdout, sys.stderr = values[:2]
    set_warning_state(*values[2:5])


class ReplacedSample(NamedTuple):
    """A sample that failed, and that `max_failures` has replaced."""

    key: Any
    text: str
    #: The sample's error, or None if that has no pickle.
    pickled: bytes | None


@dataclasses.dataclass(slots=True)
class Traffic:
    """What reads have cost.

    Any thread adds to the counts without a lock. They only steer and inform, so a lost count does
    no harm.
    """

    requests: int = 0
    #: Those of the requests that went to a local folder.
    local_reads: int = 0
    #: Of `rpc_ref` and `torch_rref`. They are not among the requests, which a cache could save.
    calls: int = 0
    bytes: int = 0
    retries: int = 0
    #: Answers that asked for fewer requests: 429, 503 and the like.
    throttles: int = 0
    hedges: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    waits: int = 0
    #: Reads that `gather` made side by side.
    gathered: int = 0
    #: The seconds of all reads, added up even where they overlap.
    reading: float = 0.0
    #: The part of `reading` that was spent on the arrival of HTTP bodies.
    receiving: float = 0.0
    #: The samples that were replaced, until they are reported.
    failures: list[ReplacedSample] = dataclasses.field(default_factory=list)
    clock: WorkerClock = dataclasses.field(default_factory=WorkerClock, compare=False)


#: A worker has its own counts, and so has the iterator of a loader without workers.
traffic = contextvars.ContextVar("lazyres_traffic", default=Traffic())  # noqa: B039


def _leave_parents_context() -> None:
    context_sample.set(None)
    traffic.set(Traffic())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_parents_context)
