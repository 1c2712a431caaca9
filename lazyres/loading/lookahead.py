"""Overlap across batches: each task tells its worker which batches come next.

The batches ahead travel with the task instead of being peeked from the worker's queue, so the
order of turns does not depend on when tasks arrive.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lazyres.core.errors import ResourceError
from lazyres.core.turns import Batch, Turns
from lazyres.loading.streams import Seed, streams_for_worker


class Task(list[Any]):
    """A batch's indices, and what its worker has yet to hear of."""

    starts_epoch: bool
    #: The batches to start now, in order: this one too, unless an earlier task announced it.
    announced: list[list[Any]]


class Lookahead:
    """Turns a batch sampler's batches into tasks, for workers that take them in rotation."""

    def __init__(self, sampler: Any, batched: bool, workers: int, concurrency: int) -> None:
        self.sampler, self.batched = sampler, batched
        self.workers, self.concurrency = workers, concurrency

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Task]:
        return self._tasks(iter(self.sampler))

    def _tasks(self, source: Iterator[Any]) -> Iterator[Task]:
        failure: list[Exception] = []

        def batches() -> Iterator[list[Any]]:
            try:
                for indices in source:
                    yield list(indices) if self.batched else [indices]
            except Exception as error:  # due only after the batches before it
                failure.append(error)

        upcoming, read = batches(), 0
        # For each worker: its batches that have been read, those of them that it has not heard of,
        # and their weight. An empty batch weighs 1, so that reading ahead always ends.
        queues: list[deque[list[Any]]] = [deque() for _ in range(self.workers)]
        unannounced: list[list[list[Any]]] = [[] for _ in range(self.workers)]
        weights = [0] * self.workers

        def read_one() -> bool:
            nonlocal read
            if (batch := next(upcoming, None)) is None:
                return False
            worker, read = read % self.workers, read + 1
            queues[worker].append(batch)
            unannounced[worker].append(batch)
            weights[worker] += len(batch) or 1
            return True

        number = 0
        while number < read or read_one():
            worker = number % self.workers
            task = Task(queues[worker].popleft())
            weights[worker] -= len(task) or 1
            while weights[worker] < self.concurrency and read_one():
                pass
            task.starts_epoch = number < self.workers
            task.announced, unannounced[worker] = unannounced[worker], []
            yield task
            number += 1
        if failure:
            raise failure.pop()


class Pipeline:
    """A worker's side: starts the announced batches and finishes them one task at a time."""

    def __init__(self, concurrency: int) -> None:
        self._streams = streams_for_worker()
        self._turns = Turns(concurrency, self._streams)
        self._batches: deque[Batch] = deque()
        self._draw: Callable[[int], list[Seed]] | None = None

    def fetch(
        self, task: Task, loads: Callable[[Iterable[Any]], Sequence[Callable[[], Any]]]
    ) -> list[Any]:
        if task.starts_epoch:
            if self._batches or self._turns.closed:  # the last epoch ended with a `break`
                self.close()
                self._turns = Turns(self._turns.concurrency, self._streams)
            # Seeds come from a copy of the worker's generators. Drawn from the generators
            # themselves, they would shift `collate_fn`'s numbers by how far ahead we read.
            self._draw = self._streams.drawing_ahead()
        if self._draw is None or self._turns.closed:
            raise ResourceError(
                "This epoch was interrupted, or its dataset closed. Start a new one."
            )
        for indices in task.announced:
            self._batches.append(self._turns.submit(loads(indices), self._draw(len(indices))))
        self._streams.draw(len(task))  # as under the stock loader, so the next epoch differs
        return self._turns.finish(self._batches.popleft())

    def close(self) -> None:
        self._turns.close()
        self._batches.clear()
