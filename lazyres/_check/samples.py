"""Read a few samples, in a worker or without one, and write down what came out."""

import dataclasses
import itertools
import os
import pickle
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from lazyres._check import graph, growth
from lazyres._check import graph as sizes
from lazyres._check import plan as generators
from lazyres._check.events import EventLog, Mark, Step, Touched
from lazyres._check.pickling import PickleTester
from lazyres._check.plan import Drawn, Fingerprint, Fingerprinter, Plan, Reading, Source
from lazyres._loader.shard import observers
from lazyres._objects.walk import Node, container_type

# If a sample has one value in 16 reads without workers, and another in all 16 reads in a worker,
# no random augmentation explains that: the chance is under one in 10**8.
PASSES = 16
# A short stream is read to its end, which shows duplicates even when each worker shuffles.
_STREAM_FACTOR = 32
_OBJECTS, _WIDTH = 2000, 32  # the search for generators runs in each pass
_GROWTH_SECONDS = 5.0
_MOST_INDICES = 10**6

COLLATING = Step("running collate_fn", "next(iter(loader))")


class Watch(Protocol):
    """`descriptors.Watch`, which only a forked worker has."""

    touched: list[Touched]

    def look(self) -> None: ...
    def displace(self) -> None: ...


class _WorkerSeed:
    """Takes the place of `get_worker_info().seed`, to see whether it is read and to change it."""

    def __init__(self, info: Any) -> None:
        from lazyres._os.private.torch import replace_worker_seed

        self.value, self.was_read = int(info.seed), False
        replace_worker_seed(info, self._read)

    def _read(self) -> int:
        self.was_read = True
        return self.value


@dataclasses.dataclass
class SampleReader:
    dataset: Any
    plan: Plan
    log: EventLog
    #: torch's `WorkerInfo`, in a worker.
    worker: Any = None
    watch: Watch | None = None
    in_batches: bool = True

    def __post_init__(self) -> None:
        from torch.utils.data import IterableDataset

        from lazyres._loader.concurrent import Concurrent

        self.reading = Reading()
        options = self.plan.concurrent_options
        self._concurrent = Concurrent(self.dataset, **options) if options and self.worker else None
        self._is_stream = isinstance(self.dataset, IterableDataset)
        self._drawn: Drawn | None = pickle.loads(self.plan.drawn) if self.plan.drawn else None
        self._indices: dict[str, Any] = {}
        self._generators: list[Node] = []
        self._after_first: growth.Usage | None = None
        # One worker is enough to show what each of them keeps.
        self._weighs = self.worker is not None and self.worker.id == 0 and not self.plan.only

    def run(self) -> Reading:
        self._find_generators()
        if self._is_stream:
            self._read_stream()
        else:
            self._read_indices()
        if self._weighs:
            self.reading.large_fields = sizes.of_fields(self.nearby())
        self.log.add(self.reading)
        return self.reading

    def nearby(self) -> list[Node]:
        """The objects near the top of the dataset and of `collate_fn`."""
        roots = Node(self.dataset), Node(self.plan.collate_fn, "loader.collate_fn")
        walks = (graph.walk(root, _OBJECTS, generators.is_own_generator, _WIDTH) for root in roots)
        return [node for walk in walks for node in walk]

    def overlap(self, concurrent: Any) -> None:
        for _ in self._passes():
            batch = concurrent.__getitems__(list(self._indices.values()))
            for key, sample in zip(self._indices, batch, strict=True):
                self.reading.overlapped.setdefault(key, []).append(Fingerprinter().parts(sample))
        self.log.add(self.reading)

    def follow_growth(self) -> None:
        """If the samples so far have left something behind, see whether more of them do."""
        count = len(self.reading.streams[0] if self._is_stream else self._indices)
        if self._after_first is None or count < 2:
            return
        try:
            length = len(self.dataset)
        except Exception:  # a ChainDataset has `__len__` even if its streams have none
            length = None
        if not growth.matters(growth.usage().since(self._after_first, count - 1), length):
            return
        self.log.add(Step("loading more samples"))
        containers = [node for node in self.nearby() if container_type(node.value)]
        before = list(map(_length, containers))
        has_time = growth.timer(_GROWTH_SECONDS, self.plan.deadline)
        reads = iter(self.dataset) if self._is_stream else map(self._load, self._others(length))
        if found := growth.follow(reads, length, has_time):
            added = {n.path: _length(n) - old for n, old in zip(containers, before, strict=True)}
            grown = [path for path, items in added.items() if items >= found.samples / 4]
            self.log.add(found._replace(path=max(grown, key=added.__getitem__, default="dataset")))

    def _others(self, length: int | None) -> Iterable[Any]:
        """Indices that have not been read, in the order of a shuffled epoch."""
        if self._drawn and self._drawn.indices is not None:
            indices = self._drawn.indices
        else:
            indices = random.Random(0).sample(range(length or 0), min(length or 0, _MOST_INDICES))
        return (index for index in indices if repr(index) not in self._indices)

    def _batch_method(self) -> Any:
        if self._concurrent is not None:
            return self._concurrent.__getitems__
        is_unbatched = self.plan.collate_fn and self.plan.batch_size is None
        return self.in_batches and not is_unbatched and getattr(self.dataset, "__getitems__", None)

    def _load(self, index: Any) -> Any:
        if not (fetch := self._batch_method()):
            return self.dataset[index]
        batch = fetch([index])  # which may also be a batch that it has collated itself
        return batch[0] if type(batch) is list and len(batch) == 1 else batch

    def _read_indices(self) -> None:
        self._indices = {repr(index): index for index in self._chosen()}
        if self.plan.only in self._indices:
            self._indices = {self.plan.only: self._indices[self.plan.only]}
        seed = _WorkerSeed(self.worker) if self.worker else None
        for number in self._passes():
            before = generators.global_states()
            for key, index in self._indices.items():
                if number == 0:
                    self.log.add(Step(f"loading sample {key}", f"dataset[{key}]"))
                parts = self._examine(self._load(index), f"sample {key}")
                self.reading.samples.setdefault(key, []).append(parts)
            drawn_from = set(before) - set(generators.global_states())
            self.reading.drew.append(bool(drawn_from))
            self._find_generators()
            if number == 0:
                self.reading.first_states = drawn_from
                self.log.add(Step("loading the same samples again"))
                if self.watch:
                    self.watch.displace()
        if self._drawn:
            self._collate(self._first_batch)
        elif self._batch_method() and self._indices:
            self.log.add(Step("loading a batch"))
            self._batch_method()(list(self._indices.values()))
        if seed and seed.was_read:
            self._find_seeded_parts(seed)

    def _first_batch(self) -> Any:
        indices = self._drawn.first_batch if self._drawn else []
        if self._batch_method() and indices:
            return self._batch_method()(indices)
        return self._filled(map(self._load, indices), len(indices))

    def _filled(self, samples: Iterator[Any], size: int) -> list[Any]:
        """A batch of `size`. Where samples are slow, it repeats the first few."""
        batch, has_time = [], growth.timer(self.plan.extra_seconds, self.plan.deadline)
        for sample in itertools.islice(samples, size):
            batch.append(sample)
            if len(batch) >= self.plan.samples and not has_time():
                return list(itertools.islice(itertools.cycle(batch), size))
        return batch

    def _collate(self, load_batch: Callable[[], Any]) -> None:
        if (collate := self.plan.collate_fn) is None or self.plan.only:
            return
        own = [node for node in self._generators if node.path.startswith("loader.")]
        if self._is_stream:  # it starts anew for each batch, and its shuffles are no augmentation
            self._generators = own
        for _ in range(3 if own else 1):
            self.log.add(Step("loading a batch", COLLATING.code))
            if type(batch := load_batch()) is list and not batch:
                return
            self.log.add(COLLATING)
            fingerprinter = Fingerprinter()
            fingerprinter.parts(collate(batch[0] if self.plan.batch_size is None else batch))
            self._try_sending(fingerprinter, "a batch")
            self._note_states()

    def _find_seeded_parts(self, seed: _WorkerSeed) -> None:
        """Find the parts that change with the worker's seed, and so are no mismatch.

        A dataset that seeds from `info.seed if info else 0` gives one value at every read without
        workers, and another at every read in a worker.
        """
        for _ in self._passes():
            seed.value = random.getrandbits(62)
            for key, (first, *others) in self.reading.samples.items():
                now = Fingerprinter().parts(self._load(self._indices[key]))
                self.reading.seeded.update(
                    part
                    for part in first.keys() | now.keys()
                    if now.get(part) != first.get(part)
                    and all(other.get(part) == first.get(part) for other in others)
                )

    def _chosen(self) -> list[Any]:
        """A sampler's own first indices, or some from first to last, where a wrong length shows."""
        if self._drawn and self._drawn.indices is not None:
            return self._drawn.indices[: self.plan.samples]
        if not self._drawn:
            self.log.add(Mark.WHOLE_NUMBERS)
        if not hasattr(type(self.dataset), "__len__"):
            self.log.add(Mark.GUESSED_INDICES)
            return list(range(self.plan.samples))
        self.log.add(Step("calling len(dataset)", "len(dataset)"))
        length = len(self.dataset)
        count = min(length, self.plan.samples)
        return [(length - 1) * i // max(1, count - 1) for i in range(count)]

    def _read_stream(self) -> None:
        observers[:] = [self._observe] if self.worker else []
        # The reference reads twice, which shows the parts of a sample that are random.
        for _ in itertools.islice(self._passes(), 1 if self.worker else 2):
            items: list[Fingerprint] = []
            self.reading.streams.append(items)
            self.log.add(_loading_item(0))
            until, self.reading.stream_ended = float("inf"), False
            for item in self.dataset:
                items.append(self._examine(item, f"item {len(items)}"))
                if len(items) <= self.plan.samples:
                    until = time.monotonic() + self.plan.extra_seconds / 2
                if len(items) > self.plan.samples * _STREAM_FACTOR or time.monotonic() > until:
                    break
                self.log.add(_loading_item(len(items)))
            else:
                self.reading.stream_ended = True
        observers.clear()
        self._collate(lambda: self._filled(iter(self.dataset), self.plan.batch_size or 1))

    def _observe(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """Pass on what `shard` is given, and write down its first items and what they draw."""
        self.reading.sources.append(source := Source())
        iterator, before = iter(iterable), self._all_states()
        for item in itertools.islice(iterator, self.plan.samples * _STREAM_FACTOR * 2):
            drew = {path for path, state in self._all_states().items() if before.get(path) != state}
            source.generators |= drew
            source.is_augmented |= bool(drew and source.items)
            source.items.append(Fingerprinter().parts(item))
            yield item
            before = self._all_states()
        yield from iterator

    def _all_states(self) -> dict[str, str]:
        held = {node.path: generators.state(node.value) for node in self._generators}
        return {**held, "the global generators": "".join(generators.global_states())}

    def _passes(self) -> Iterator[int]:
        """Two passes, and more while they are cheap. No two in workers have the same seeds."""
        until = float("inf")
        for number in range(PASSES):
            if number >= 2 and time.monotonic() > until:
                return
            if not self.worker:
                generators.seed_globals(self.plan.seed + number)
            elif number:  # a worker starts with the loader's seeds
                generators.seed_globals(int.from_bytes(os.urandom(4), "little"))
            yield number
            until = min(until, time.monotonic() + self.plan.extra_seconds)

    def _examine(self, sample: Any, name: str) -> Fingerprint:
        fingerprinter = Fingerprinter()
        parts = fingerprinter.parts(sample)
        self.reading.sample_bytes = max(self.reading.sample_bytes, fingerprinter.array_bytes)
        if not self.reading.drew and self.plan.collate_fn is None:
            self._try_sending(fingerprinter, name)
        if self.watch:
            self.watch.look()
        if not self.reading.samples and not any(self.reading.streams):
            self._find_generators()  # the first sample has built most fields
            self._after_first = growth.usage() if self._weighs else None
        self._note_states()
        return parts

    def _try_sending(self, fingerprinter: Fingerprinter, name: str) -> None:
        is_needed = self.worker and not self.reading.unpicklable_sample
        if is_needed and (failed := PickleTester(None).send(fingerprinter.objects)):
            self.reading.unpicklable_sample = name, failed.failure

    def _find_generators(self) -> None:
        if self.worker:
            self._generators = [n for n in self.nearby() if generators.is_own_generator(n.value)]
            self._note_states()

    def _note_states(self) -> None:
        for node in self._generators:
            states = self.reading.states.setdefault(node.path, [])
            if [state := generators.state(node.value)] != states[-1:]:
                states.append(state)


def _length(node: Node) -> int:
    return int(container_type(node.value).__len__(node.value))


def _loading_item(number: int) -> Step:
    return Step(f"loading item {number}", f"list(itertools.islice(dataset, {number + 1}))")
