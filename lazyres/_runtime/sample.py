"""A sample of a concurrent batch, and the states that it goes through.

Global settings that a sample may change for a block that has a wait in it.

`redirect_stdout` and `catch_warnings` put back what they found. If the second sample found the
first one's setting, it would put that back last, and the process would stay silent for good. So a
sample's settings are in force only during its turns.

Counts of what reads have cost, kept for whoever the reads are for.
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
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from lazyres._os.private.python import set_warning_state, warning_state


class ReplacedSample(NamedTuple):
    """A sample that was replaced."""

    key: Any
    text: str
    #: Its error, or None if that has no pickle.
    pickled: bytes | None


@dataclasses.dataclass(slots=True)
class Traffic:
    """Any thread may add to these. They steer and inform, so a lost count does no harm."""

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
    waits: int = 0
    #: Seconds, added up over reads that overlap: in all, and of those for HTTP bodies to arrive.
    reading: float = 0.0
    receiving: float = 0.0
    #: The samples that were replaced, until they are reported.
    failures: list[ReplacedSample] = dataclasses.field(default_factory=list)


#: A worker has its own, and so has the iterator of a loader without workers.
traffic = contextvars.ContextVar("lazyres_traffic", default=Traffic())  # noqa: B039

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: traffic.set(Traffic()))


SettingValues = tuple[Any, ...]


class Changed(NamedTuple):
    """A sample's own values, and those that it found when it first changed any."""

    own: SettingValues
    found: SettingValues


class TurnSettings:
    def __init__(
        self, get: Callable[[], SettingValues], put: Callable[[SettingValues], None]
    ) -> None:
        self._get, self._put = get, put
        self._outside = get()

    def begin_turn(self, changed: Changed | None) -> None:
        self._outside = self._get()
        if changed:
            self._put(changed.own)

    def end_turn(self, changed: Changed | None) -> Changed | None:
        """Undo the sample's changes. Returns them for its next turn, if it has made any."""
        own = self._get()
        if all(map(operator.is_, own, self._outside)):
            return None
        self._put(self._outside)
        return Changed(own, changed.found if changed else self._outside)

    def end_sample(self, changed: Changed) -> None:
        """What it has put back may be outdated: the training loop has run since it began."""
        slots = zip(self._get(), changed.found, self._outside, strict=True)
        self._put(tuple(outside if own is found else own for own, found, outside in slots))


def get_output() -> SettingValues:
    """Where `print` and warnings go."""
    return sys.stdout, sys.stderr, *warning_state()


def put_output(values: SettingValues) -> None:
    sys.stdout, sys.stderr = values[:2]
    set_warning_state(*values[2:5])


if TYPE_CHECKING:
    from lazyres._runtime.scheduler import Scheduler


class State(enum.Enum):
    """A sample goes from NEW to RUNNING, once round WAITING and READY for each wait, to DONE."""

    NEW = "has not had a turn yet"
    RUNNING = "holds the turn"
    NO_YIELD = "holds the turn, inside `no_yield()`"
    WAITING = "is inside `waiting()`"
    READY = "has ended its wait, and needs the turn back"
    DONE = "has ended without being cancelled"


# Looking a member up on an enum is slow enough to show in the cost of a turn.
NEW, RUNNING, NO_YIELD, WAITING, READY, DONE = State


class Cancelled(BaseException):
    """Unwinds a sample whose result nobody wants. `except Exception` must not stop it."""


class Observer(Protocol):
    """Is called on a sample's thread, while it holds the turn."""

    def before_wait(self, caller: FrameType) -> bool:
        """Returns whether the sample may give up its turn for the block that `caller` enters."""

    def after_wait(self) -> None: ...

    def after_build(self, value: Any) -> None:
        """A field has got this value."""

    def enter(self, part: Any) -> None:
        """The sample is about to read from this part of a `ConcatDataset`."""


class Batch:
    """The outcome of some samples that were submitted together."""

    def __init__(self, size: int) -> None:
        #: The memory that it takes while it is read ahead, as the scheduler counts it.
        self.bytes = 0.0
        self.results: list[Any] = [None] * size
        self.unfinished = size
        self.error: BaseException | None = None
        #: The position of the earliest failure. Samples after it are `cancelled`.
        self.failed_at = size


class Sample:
    #: Its thread blocks on this queue until it is given the turn.
    wakeup: queue.SimpleQueue[Any]
    observer: Observer | None = None
    settings: Changed | None = None
    #: For the window: when its last wait began, and how many samples were in flight then.
    waited_from, neighbours = 0.0, 0

    def __init__(
        self, scheduler: Scheduler, batch: Batch, position: int, load: Callable[[], Any], seed: Any
    ) -> None:
        self.scheduler, self.batch, self.position = scheduler, batch, position
        self.load, self.seed = load, seed
        self.context = contextvars.copy_context()
        self.thread = 0
        self.state = NEW
        self.cancel_delivered = False

    @property
    def may_yield(self) -> bool:
        return self.state is RUNNING

    @property
    def cancelled(self) -> bool:
        """Whether nobody wants its result. It then does not start, nor sleep before a retry.

        Unless the scheduler is closed, it otherwise runs to its end: a sample may catch whatever is
        thrown into it, and keep a blank image in its place for all later epochs.
        """
        unwanted = self.scheduler.closed or self.position > self.batch.failed_at
        return unwanted and self.state is not DONE

    def raise_cancelled(self) -> NoReturn:
        # Only once. A retry loop with a bare `except` would otherwise spin for ever; now it goes
        # on without giving up its turn, and ends by itself.
        self.cancel_delivered = True
        raise Cancelled


#: The sample that this code works for, also on a thread that runs in a copy of its context.
context_sample: contextvars.ContextVar[Sample | None] = contextvars.ContextVar(
    "lazyres_sample", default=None
)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: context_sample.set(None))


def other_samples() -> list[Sample]:
    """The samples in flight beside the one whose thread this is."""
    sample = current_sample()
    return [] if sample is None else sample.scheduler.beside(sample)


def current_sample() -> Sample | None:
    """The sample whose own thread this is. Other threads have no part in the turns."""
    sample = context_sample.get()
    return sample if sample is not None and sample.thread == threading.get_ident() else None
