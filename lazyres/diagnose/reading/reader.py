"""Read a few samples, in a worker or without one, and write down what came out."""

from __future__ import annotations

import dataclasses
import itertools
import random
import signal
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from lazyres.diagnose.inspection.pickling import Courier
from lazyres.diagnose.reading import generators
from lazyres.diagnose.reading.fingerprint import Fingerprint, Fingerprinter
from lazyres.diagnose.sandbox.journal import Failure, Journal

# Sixteen equal reads here and sixteen others there tell a mismatch from any augmentation.
PASSES = 16
# A short stream is read to its end, which shows duplicates even when each worker shuffles.
_STREAM_FACTOR = 32

Reads = dict[int, list[Fingerprint]]


@dataclasses.dataclass(frozen=True)
class Plan:
    num_workers: int
    samples: int
    worker_init_fn: Callable[[int], object] | None = None
    #: In place of indices spread over the dataset.
    indices: list[int] | None = None
    #: Seconds to spend on reads beyond the necessary ones.
    patience: float = 1.0


@dataclasses.dataclass
class Reading:
    """What one process read."""

    #: A map-style dataset: each index, in each pass.
    samples: Reads = dataclasses.field(default_factory=dict)
    #: The same under `Concurrent`.
    overlapped: Reads = dataclasses.field(default_factory=dict)
    #: Whether the global generators were drawn from, in each pass.
    drew: list[bool] = dataclasses.field(default_factory=list)
    #: The parts of a sample that follow `get_worker_info().seed`.
    seeded: set[str] = dataclasses.field(default_factory=set)
    #: A stream: its first items, in each pass.
    streams: list[list[Fingerprint]] = dataclasses.field(default_factory=list)
    stream_ended: bool = False
    #: A held generator's states, by its path: after each of the first samples, and after each pass.
    states: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    final_states: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    fixes: dict[str, str] = dataclasses.field(default_factory=dict)
    sample_bytes: int = 0
    #: A sample that cannot leave its worker.
    stranded: tuple[str, Failure] | None = None


def read_without_workers(dataset: Any, plan: Plan, journal: Journal) -> None:
    """The reference that workers are compared with. It sees through an outermost `Concurrent`."""
    from lazyres.loading.concurrent import Concurrent

    wrapped = isinstance(dataset, Concurrent)
    inner = dataset.dataset if wrapped else dataset
    reader = _Reader(inner, plan, journal, in_batches=not wrapped)
    started = time.monotonic()
    if not reader.run(in_worker=False) or len(reader.reading.samples) < 2:
        return
    if not wrapped:
        # Nobody has asked this dataset to work under Concurrent, so a deadlock is no finding.
        signal.setitimer(signal.ITIMER_REAL, 3 + 2 * (time.monotonic() - started))
    reader.overlap(dataset if wrapped else Concurrent(dataset))


def read_in_worker(dataset: Any, plan: Plan, journal: Journal) -> None:
    _Reader(dataset, plan, journal, in_batches=True).run(in_worker=True)


class _WorkerSeed:
    """Takes the place of `get_worker_info().seed`, to see whether it is read and to change it."""

    def __init__(self) -> None:
        from torch.utils.data import get_worker_info

        info: Any = get_worker_info()
        self.value, self.was_read = int(info.seed), False
        type(info).seed = property(self._read)

    def _read(self, _: object) -> int:
        self.was_read = True
        return self.value


class _Reader:
    def __init__(self, dataset: Any, plan: Plan, journal: Journal, in_batches: bool) -> None:
        self.dataset, self.plan, self.journal = dataset, plan, journal
        self.in_batches = in_batches
        self.reading = Reading()
        self.in_worker = False

    def run(self, in_worker: bool) -> bool:
        from torch.utils.data import IterableDataset

        self.in_worker = in_worker
        try:
            if isinstance(self.dataset, IterableDataset):
                self._read_stream()
            else:
                self._read_indices()
        except BaseException as error:
            self.journal.add("failure", Failure.of(error))
            return False
        self.journal.add("reading", self.reading)
        return True

    def overlap(self, concurrent: Any) -> None:
        indices = list(self.reading.samples)
        for _ in self._passes():
            for index, sample in zip(indices, concurrent.__getitems__(indices), strict=True):
                self.reading.overlapped.setdefault(index, []).append(Fingerprinter().parts(sample))
        self.journal.add("reading", self.reading)

    def _read_indices(self) -> None:
        indices = self.plan.indices or self._spread()
        fetch = getattr(self.dataset, "__getitems__", None) if self.in_batches else None
        seed = _WorkerSeed() if self.in_worker else None

        def load(index: int) -> Any:
            return _only(fetch([index])) if fetch else self.dataset[index]

        for number in self._passes():
            before = _global_states()
            for index in indices:
                step = f"sample {index}"
                if number == 0:
                    self.journal.add("step", f"loading {step}")
                self.reading.samples.setdefault(index, []).append(self._examine(load(index), step))
                if number == 0:
                    self._note_states(self.reading.states)
            self.reading.drew.append(before != _global_states())
            self._note_states(self.reading.final_states)
            if number == 0:
                self.journal.add("step", "loading the same samples again")
        if fetch and indices:
            self.journal.add("step", "loading a batch")
            fetch(indices)
        if seed and seed.was_read:
            self._find_seeded_parts(seed, load)

    def _find_seeded_parts(self, seed: _WorkerSeed, load: Callable[[int], Any]) -> None:
        """Augmentation from `info.seed if info else 0` looks deterministic within one epoch."""
        for _ in self._passes():
            seed.value = random.getrandbits(62)
            for index, (first, *others) in self.reading.samples.items():
                now = Fingerprinter().parts(load(index))
                self.reading.seeded.update(
                    part
                    for part in first.keys() | now.keys()
                    if now.get(part) != first.get(part)
                    and all(other.get(part) == first.get(part) for other in others)
                )

    def _spread(self) -> list[int]:
        """Indices from the first to the last, where a wrong `__len__` shows."""
        if not hasattr(type(self.dataset), "__len__"):
            self.journal.add("guessed", True)
            return list(range(self.plan.samples))
        self.journal.add("step", "calling len(dataset)")
        length = len(self.dataset)
        count = min(length, self.plan.samples)
        return [(length - 1) * i // max(1, count - 1) for i in range(count)]

    def _read_stream(self) -> None:
        # The reference reads twice, which shows the parts of a sample that are random.
        for _ in itertools.islice(self._passes(), 1 if self.in_worker else 2):
            items: list[Fingerprint] = []
            self.reading.streams.append(items)
            self.journal.add("step", "loading item 0")
            until, self.reading.stream_ended = float("inf"), False
            for item in self.dataset:
                items.append(self._examine(item, f"item {len(items)}"))
                if len(items) <= self.plan.samples:
                    self._note_states(self.reading.states)
                    until = time.monotonic() + self.plan.patience / 2
                if len(items) > self.plan.samples * _STREAM_FACTOR or time.monotonic() > until:
                    break
                self.journal.add("step", f"loading item {len(items)}")
            else:
                self.reading.stream_ended = True

    def _passes(self) -> Iterator[int]:
        """Two passes, and more while they are cheap. No two anywhere have the same seeds."""
        until = float("inf")
        for number in range(PASSES):
            if number >= 2 and time.monotonic() > until:
                return
            if number or not self.in_worker:  # a worker starts with the loader's seeds
                _seed(zlib.crc32(f"{self.journal.path.name} {random.random()}".encode()))
            yield number
            until = min(until, time.monotonic() + self.plan.patience)

    def _examine(self, sample: Any, name: str) -> Fingerprint:
        fingerprinter = Fingerprinter()
        parts = fingerprinter.parts(sample)
        self.reading.sample_bytes = max(self.reading.sample_bytes, fingerprinter.array_bytes)
        if self.in_worker and not self.reading.drew and not self.reading.stranded:
            refusal = Courier(None).send(fingerprinter.objects)
            if refusal:
                self.reading.stranded = name, refusal.failure
        return parts

    def _note_states(self, states: dict[str, list[str]]) -> None:
        for node in generators.held(self.dataset) if self.in_worker else ():
            states.setdefault(node.path, []).append(generators.state(node.value))
            if node.path not in self.reading.fixes:
                self.reading.fixes[node.path] = generators.fix(node)


def _only(batch: Any) -> Any:
    """`__getitems__` may also give a batch that it has collated itself."""
    return batch[0] if type(batch) is list and len(batch) == 1 else batch


def _seed(seed: int) -> None:
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _global_states() -> tuple[object, ...]:
    import numpy as np
    import torch

    others = np.random.get_state(legacy=False), torch.default_generator.get_state()
    return random.getstate(), Fingerprinter().digest(others)
