"""Turn-taking: many samples in flight, and one at a time in user code.

Each sample runs on a thread, its lane. Exactly one party holds the turn: a sample, or the caller.
A sample that starts to wait goes to the back of a queue and passes the turn on, to the front of
that queue whether or not its wait is over. So the order of turns never depends on timing, and the
scheduler needs no lock: only the holder of the turn changes it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

from lazyres.core import deadlock
from lazyres.core.errors import ResourceError
from lazyres.core.worker import end_thread


class Streams(Protocol):
    """Global state that goes with the turn: the random generators."""

    def start(self, seed: Any) -> None: ...
    def save(self) -> Any: ...
    def restore(self, state: Any) -> None: ...


class Cancelled(BaseException):
    """Unwinds a sample whose result nobody wants. `except Exception` must not stop it."""


class Batch:
    """The outcome of some samples that were submitted together."""

    def __init__(self, size: int) -> None:
        self.results: list[Any] = [None] * size
        self.unfinished = size
        self.error: BaseException | None = None
        #: The position of the earliest failure. Samples after it are cancelled.
        self.failed_at = size


class _Sample:
    gate: queue.SimpleQueue[Any]

    def __init__(
        self, turns: Turns, batch: Batch, position: int, load: Callable[[], Any], seed: Any
    ) -> None:
        self.turns, self.batch, self.position = turns, batch, position
        self.load, self.seed = load, seed
        self.context = contextvars.copy_context()
        self.thread = 0
        #: False inside `waiting` and `keeping_turn`, where a further `waiting` does nothing.
        self.may_yield = True
        #: Inside `waiting`; and past its end, with the turn yet to come.
        self.is_waiting = self.is_queueing = False
        self.was_told = False

    @property
    def cancelled(self) -> bool:
        return self.turns.closed or self.position > self.batch.failed_at

    def unwind(self) -> NoReturn:
        # Only once. A retry loop with a bare `except` would otherwise spin for ever; now it goes
        # on without giving up its turn, and ends by itself.
        self.was_told = True
        raise Cancelled


_sample: contextvars.ContextVar[_Sample | None] = contextvars.ContextVar("sample", default=None)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _sample.set(None))


def current_sample() -> _Sample | None:
    sample = _sample.get()
    # asyncio copies the context to other threads, which have no part in the turns.
    return sample if sample is not None and sample.thread == threading.get_ident() else None


class Turns:
    """Runs samples on up to `concurrency` lanes, for one calling thread."""

    def __init__(self, concurrency: int, streams: Streams) -> None:
        self.concurrency, self.streams = concurrency, streams
        self.closed = False
        self._backlog: deque[_Sample] = deque()
        self._waiting: deque[_Sample] = deque()
        # Queues are made here, not at import, so that gevent's patching applies.
        self._lanes: dict[queue.SimpleQueue[Any], threading.Thread] = {}
        self._idle: list[queue.SimpleQueue[Any]] = []
        self._caller: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._awaited = Batch(0)
        self._holder: _Sample | None = None
        self._handovers = 0

    def submit(self, loads: Sequence[Callable[[], Any]], seeds: Sequence[Any]) -> Batch:
        """Queue samples behind all earlier ones. They advance only while `finish` runs."""
        batch = Batch(len(loads))
        for position, (load, seed) in enumerate(zip(loads, seeds, strict=True)):
            self._backlog.append(_Sample(self, batch, position, load, seed))
        return batch

    def finish(self, batch: Batch) -> list[Any]:
        """Lend out the turn until `batch` is done. Later batches keep their waits in flight."""
        self._awaited = batch
        own_streams = self.streams.save()
        try:
            self._pass_turn()
            self._await_turn()
        except BaseException:  # Ctrl-C above all: do not sit out the waits in flight
            self.close()
            raise
        finally:
            self._awaited = Batch(0)
            self.streams.restore(own_streams)
        try:
            if batch.error is not None:
                raise batch.error
            return batch.results
        finally:
            batch.error, batch.results = None, []  # the traceback must not keep itself alive

    def close(self) -> None:
        """Cancel every sample and end the lanes. One that is waiting ends when its wait does."""
        if self.closed:
            return
        self.closed = True
        lanes, idle = dict(self._lanes), list(self._idle)
        for gate in lanes:
            gate.put(None)
        deadline = time.monotonic() + 1
        for gate in idle:
            if lanes[gate].ident != threading.get_ident():
                lanes[gate].join(max(deadline - time.monotonic(), 0))

    def _await_turn(self) -> None:
        seen, since = -1, 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if error := self._caller.get(timeout=0.5):
                    raise error
                return
            if self.closed:
                raise ResourceError("The dataset was closed in the middle of a concurrent batch.")
            if seen != self._handovers:
                seen, since = self._handovers, time.monotonic()
            elif (holder := self._holder) and self._is_deadlocked(holder, time.monotonic() - since):
                raise ResourceError(deadlock.describe(holder.thread))

    def _is_deadlocked(self, holder: _Sample, seconds: float) -> bool:
        others = list(self._waiting)
        if not any(other.is_queueing for other in others):
            return False
        if holder.is_waiting:
            # Waits may share a lock, so it is stuck only if no other wait is getting anywhere.
            waits = [holder, *(other for other in others if not other.is_queueing)]
            patience = max(deadlock.OTHER_SECONDS, *(deadlock.patience(w.thread) for w in waits))
            return seconds > patience
        return holder.may_yield and seconds > deadlock.patience(holder.thread)

    def _pass_turn(self) -> None:
        self._holder = None
        self._handovers += 1
        if self.closed:
            return
        if self._backlog and len(self._waiting) < self.concurrency:
            try:
                gate = self._idle.pop() if self._idle else self._new_lane()
            except RuntimeError as error:  # out of threads
                self._caller.put(error)
            else:
                self._holder = self._backlog.popleft()
                gate.put(self._holder)
        elif self._awaited.unfinished:
            self._holder = self._waiting.popleft()
            self._holder.gate.put(None)
        else:
            self._caller.put(None)

    def _new_lane(self) -> queue.SimpleQueue[Any]:
        gate: queue.SimpleQueue[Any] = queue.SimpleQueue()
        name = f"lazyres-lane-{len(self._lanes)}"
        self._lanes[gate] = threading.Thread(
            target=self._lane, args=(gate,), name=name, daemon=True
        )
        self._lanes[gate].start()
        return gate

    def _lane(self, gate: queue.SimpleQueue[Any]) -> None:
        while not self.closed and (sample := gate.get()) is not None:
            sample.gate = gate
            sample.context.run(self._run, sample)
            sample = None  # an idle lane must not keep the dataset alive
            self._idle.append(gate)
            self._pass_turn()
        end_thread()

    def _run(self, sample: _Sample) -> None:
        batch = sample.batch
        sample.thread = threading.get_ident()
        token = _sample.set(sample)
        try:
            if not sample.cancelled:
                self.streams.start(sample.seed)
                batch.results[sample.position] = sample.load()
        except BaseException as error:
            if not sample.cancelled:
                batch.error, batch.failed_at = error, sample.position
        _sample.reset(token)
        batch.unfinished -= 1

    def _give_up_turn(self, sample: _Sample) -> Any:
        streams = self.streams.save()
        sample.is_waiting = True
        self._waiting.append(sample)
        self._pass_turn()
        return streams

    def _take_turn(self, sample: _Sample, streams: Any) -> None:
        sample.is_waiting, sample.is_queueing = False, True
        if not self.closed:
            sample.gate.get()
        sample.is_queueing = False
        if sample.cancelled:
            sample.unwind()
        self.streams.restore(streams)


def _holds_h5py_lock() -> bool:
    # h5py calls a file object's `read` under its global lock, which the next sample would need.
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    return lock is not None and bool(getattr(lock, "_is_owned", bool)())


class waiting:
    """Mark a blocking call, so that the other samples of a concurrent batch run meanwhile.

    Code in the block runs in parallel with them and must not use the global random generators.
    Outside a concurrent batch it does nothing.
    """

    __module__ = "lazyres"
    __slots__ = ("_sample", "_streams")

    def __enter__(self) -> None:
        sample = current_sample()
        if sample is None or not sample.may_yield or sample.was_told or _holds_h5py_lock():
            self._sample = None
            return
        if sample.cancelled:
            sample.unwind()
        self._sample, sample.may_yield = sample, False
        self._streams = sample.turns._give_up_turn(sample)

    def __exit__(self, *_: object) -> None:
        if (sample := self._sample) is not None:
            sample.may_yield = True
            sample.turns._take_turn(sample, self._streams)


def marked(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, with each call inside `waiting()`."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with waiting():
            return method(*args, **kwargs)

    return call


@contextlib.contextmanager
def keeping_turn() -> Iterator[None]:
    """Make `waiting` do nothing, for a block that holds a lock which other samples need.

    Which sample runs such a block depends on the concurrency, so its random draws are undone.
    """
    sample = current_sample()
    if sample is None or not sample.may_yield:
        yield
        return
    sample.may_yield = False
    streams = sample.turns.streams.save()
    try:
        yield
    finally:
        sample.may_yield = True
        if not sample.turns.closed:
            sample.turns.streams.restore(streams)


def pause(seconds: float) -> None:
    """Sleep before a retry, unless the sample has been cancelled meanwhile."""
    sample, deadline = current_sample(), time.monotonic() + seconds
    while not (sample and sample.cancelled and not sample.was_told):
        if (left := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.05) if sample else left)
    sample.unwind()
