"""What code inside a sample calls: to give up the turn, to keep it, and to sleep."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from lazyres.scheduling.sample import NO_YIELD, RUNNING, Cancelled, context_sample, current_sample
from lazyres.system.private.h5py import holds_global_lock

#: The random state of a seeded sample that runs without `Concurrent`, and so without a scheduler.
unscheduled_rng: ContextVar[Any] = ContextVar("lazyres_unscheduled_rng", default=None)


class waiting:
    """Mark a blocking call, so that the other samples of a concurrent batch run meanwhile.

    Code in the block runs in parallel with them. It must be thread-safe, and use no generator.
    Outside a concurrent batch it does nothing.

        with lazyres.waiting():
            response = session.get(url)
    """

    __module__ = "lazyres"
    __slots__ = ("_sample", "_saved")

    def __enter__(self) -> None:
        sample = current_sample()
        # h5py calls a file object's `read` under its global lock, which the next sample would need.
        if sample is None or not sample.may_yield or sample.cancel_delivered or holds_global_lock():
            self._sample = None
            return
        if sample.scheduler.closed:
            sample.raise_cancelled()
        self._sample = sample
        if sample.scheduler._may_give_up_turn(sample, sys._getframe(1)):
            self._saved = sample.scheduler._give_up_turn(sample)
        else:
            sample.state = NO_YIELD  # the block may take a lock, and then wait again

    def __exit__(self, *_: object) -> None:
        sample = self._sample
        if sample is None:
            return
        if sample.state is NO_YIELD:
            sample.state = RUNNING
        else:
            sample.scheduler._take_turn(sample, self._saved)


def as_wait(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, with each call inside `waiting()`."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with waiting():
            return method(*args, **kwargs)

    return call


def after_batch(chore: Callable[[], None]) -> bool:
    """Have `chore` run once before the next batch is handed over. False outside a batch."""
    if (sample := current_sample()) is None or sample.scheduler.closed:
        return False
    sample.scheduler.chores.add(chore)
    return True


@contextlib.contextmanager
def no_yield() -> Iterator[None]:
    """Make `waiting` do nothing, for a block that holds a lock which other samples need.

    Which sample runs such a block depends on the concurrency, so its random draws are undone.
    """
    sample, rng = current_sample(), _current_rng()
    if rng is None or (sample and not sample.may_yield):
        yield
        return
    saved = rng.save()
    if sample:
        sample.state = NO_YIELD
    try:
        yield
    finally:
        if sample:
            sample.state = RUNNING
        if not (sample and sample.scheduler.closed):
            rng.after_build()  # a field's factory may have made a generator
            rng.restore(saved)


def notice_built(value: Any) -> None:
    if rng := _current_rng():
        rng.notice(value)
    sample = current_sample()
    if sample is not None and sample.observer is not None:
        sample.observer.after_build(value)


def notice_part(part: Any) -> None:
    """A sample is about to read from this part of a `ConcatDataset`."""
    sample = current_sample()
    if sample is not None and sample.state not in (RUNNING, NO_YIELD):
        return  # only the holder of the turn may change the generators
    if rng := _current_rng():
        rng.enter(part)
    if sample is not None and sample.observer is not None:
        sample.observer.enter(part)


def _current_rng() -> Any:
    sample = current_sample()
    return sample.scheduler.rng if sample else unscheduled_rng.get()


def cancellable_sleep(seconds: float) -> None:
    """Sleep before a retry. Raises `Cancelled` if the sample that this is for is cancelled."""
    sample, deadline = context_sample.get(), time.monotonic() + seconds
    while True:
        if sample is not None and sample.cancelled:
            if sample is not current_sample():  # a thread of `gather`: each of them must stop
                raise Cancelled
            if not sample.cancel_delivered:
                sample.raise_cancelled()
        if (left := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.05) if sample else left)
