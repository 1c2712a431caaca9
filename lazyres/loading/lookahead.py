"""Overlap across batches: each task tells its worker which batches come next.

The batches ahead travel with the task instead of being peeked from the worker's queue, so the
order of turns does not depend on when tasks arrive.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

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
        return self._tasks(_Reader(self.sampler, self.batched))

    def _tasks(self, reader: _Reader) -> Iterator[Task]:
        # For each worker: its batches that have been read, those of them that it has not heard of,
        # and their weight. An empty batch weighs 1, so that reading ahead always ends.
        queues: list[deque[list[Any]]] = [deque() for _ in range(self.workers)]
        unannounced: list[list[list[Any]]] = [[] for _ in range(self.workers)]
        weights = [0] * self.workers
        read = number = 0

        def read_one() -> bool:
            nonlocal read
            if (batch := reader.read()) is None:
                return False
            worker, read = read % self.workers, read + 1
            queues[worker].append(batch)
            unannounced[worker].append(batch)
            weights[worker] += len(batch) or 1
            return True

        while number < read or read_one():
            worker = number % self.workers
            task = Task(queues[worker].popleft())
            weights[worker] -= len(task) or 1
            while weights[worker] < self.concurrency and read_one():
                pass
            task.starts_epoch = number < self.workers
            task.announced, unannounced[worker] = unannounced[worker], []
            reader.catch_up()
            yield task
            number += 1
        reader.catch_up()


class _Reader:
    """Reads a sampler ahead of time, and holds back what each read does until it is due.

    That is its error, and its draws from the sampler's `generator`: after a `break`, the next
    epoch's order would otherwise depend on how far ahead the last one had read.
    """

    def __init__(self, sampler: Any, batched: bool) -> None:
        self._source: Iterator[Any] | None = iter(sampler)
        self._batched = batched
        found = getattr(getattr(sampler, "sampler", sampler), "generator", None)
        self._generator = found if isinstance(found, torch.Generator) else torch.Generator()
        self._ahead: torch.Tensor | None = None
        self._effects: deque[tuple[torch.Tensor | None, Exception | None]] = deque()

    def read(self) -> list[Any] | None:
        if self._source is None:
            return None
        batch, failure = None, None
        present = self._generator.get_state()
        before = self._ahead if self._effects and self._ahead is not None else present
        self._generator.set_state(before)
        try:
            indices = next(self._source)
            batch = list(indices) if self._batched else [indices]
        except Exception as error:
            self._source, failure = None, None if isinstance(error, StopIteration) else error
        self._ahead = self._generator.get_state()
        self._generator.set_state(present)
        self._effects.append((None if torch.equal(before, self._ahead) else self._ahead, failure))
        return batch

    def catch_up(self) -> None:
        """Let the oldest read take effect."""
        state, failure = self._effects.popleft()
        if state is not None:
            self._generator.set_state(state)
        if failure is not None:
            raise failure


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
