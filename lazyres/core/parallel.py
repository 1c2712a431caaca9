"""Running a few reads side by side, from inside one sample or outside any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lazyres.core.turns import Turns, current_sample, waiting
from lazyres.core.worker import Held, current_thread

T = TypeVar("T")

# Each lane costs a thread and a socket, and each sample of a concurrent batch has its own.
_LANES, _LANES_A_BATCH = 32, 256


class NoStreams:
    """Leaves the random generators alone."""

    def start(self, seed: Any) -> None:
        pass

    def save(self) -> Any:
        pass

    def restore(self, state: Any) -> None:
        pass


def side_by_side(reads: Sequence[Callable[[], T]]) -> list[T]:
    """The results of `reads`, in order, with their `waiting()` blocks overlapped.

    It counts as one wait of the calling sample, so `reads` must not use the global generators.
    """
    with waiting():
        if len(reads) < 2:
            return [read() for read in reads]
        scope = current_thread()
        held: Held[Turns] | None = scope.state.get(side_by_side)
        if held is None or held.value.closed:
            callers = sample.turns.concurrency if (sample := current_sample()) else 1
            turns = Turns(min(max(_LANES_A_BATCH // callers, 2), _LANES), NoStreams())
            held = scope.state[side_by_side] = Held(turns, turns.close, scope)
        return held.value.finish(held.value.submit(reads, [None] * len(reads)))
