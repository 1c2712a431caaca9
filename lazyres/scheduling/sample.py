"""A sample of a concurrent batch, and the states that it goes through."""

from __future__ import annotations

import contextvars
import enum
import os
import queue
import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

if TYPE_CHECKING:
    from lazyres.scheduling.scheduler import Scheduler
    from lazyres.scheduling.settings import Changed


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


def current_sample() -> Sample | None:
    """The sample whose own thread this is. Other threads have no part in the turns."""
    sample = context_sample.get()
    return sample if sample is not None and sample.thread == threading.get_ident() else None
