"""Reading a few samples, in a worker or without one, and logging what came out.

`IndexReader` reads a map-style dataset, and `StreamReader` an `IterableDataset`.
"""

from __future__ import annotations

import abc
import dataclasses
import itertools
import math
import os
import pickle
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyres._check import graph, measures
from lazyres._check.descriptors import DescriptorWatch
from lazyres._check.events import EventLog, Flag, Step
from lazyres._check.evidence import ReadPlan, SampleReading, ShardInput
from lazyres._check.measures import Fingerprint, Fingerprinter, Footprint, fingerprint
from lazyres._check.memory_use import large_field_values
from lazyres._check.pickling import PickleTester
from lazyres._loader.shard import observe_streams
from lazyres._objects import walk
from lazyres._objects.walk import Node, container_type

if TYPE_CHECKING:
    from torch.utils.data._utils.worker import WorkerInfo

# If a sample has one value in 16 reads without workers, and another in all 16 reads in a worker,
# no random augmentation explains that: the chance is under one in 10**8.
_PASSES = 16
# Up to this many times `samples` are read of a stream. So a short one is read to its end, which
# shows duplicates even when each worker shuffles.
_STREAM_FACTOR = 32
# The search for generators runs in each pass, and so must be short.
_NEAR_OBJECTS = 2000
_NEAR_WIDTH = 32
# The longest that a worker reads on to see whether its memory keeps growing.
_GROWTH_SECONDS = 5.0
# A sampler may be endless, and a dataset too long to shuffle.
_MOST_DRAWN = 4096
_MOST_SHUFFLED = 10**6

COLLATING = Step("running collate_fn", "next(iter(loader))")


class DrawnIndices(NamedTuple):
    """The start of an epoch, as a loader's sampler gives it."""

    first_batch: list[Any]
    #: None if the sampler gives every whole number below the dataset's length.
    indices: list[Any] | None


def draw_indices(dataset: object, sampler: Any, batch_sampler: Any) -> bytes:
    """The pickle of a loader's `DrawnIndices`. It is empty for a stream."""
    from torch.utils import data

    if isinstance(dataset, data.IterableDataset):
        return b""
    batches: Iterator[Iterable[Any]]
    if batch_sampler is None:
        batches = ([index] for index in sampler)
    else:
        batches = iter(batch_sampler)
        sampler = batch_sampler.sampler if type(batch_sampler) is data.BatchSampler else None
    first = list(next(batches, ()))
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return pickle.dumps(DrawnIndices(first, None))
    rest = itertools.islice(itertools.chain.from_iterable(batches), _MOST_DRAWN)
    return pickle.dumps(DrawnIndices(first, [*first, *rest]))


@dataclasses.dataclass
class SampleReader(abc.ABC):
    """Reads what the plan asks for, and logs a `SampleReading`."""

    dataset: Any
    plan: ReadPlan
    log: EventLog
    #: None in a process that reads without workers, to be compared with them.
    worker: WorkerInfo | None = None
    #: Whether to prefer a map-style dataset's `__getitems__`, as a loader does.
    in_batches: bool = True
    #: Only a forked worker is given one.
    watch: DescriptorWatch | None = None

    def __post_init__(self) -> None:
        self.reading = SampleReading()
        self._generators: list[Node] = []
        self._footprint_after_first: Footprint | None = None
        # One worker is enough to show what each of them keeps.
        is_first_worker = self.worker is not None and self.worker.id == 0
        self._measures_memory = is_first_worker and not self.plan.only_index

    def run(self) -> None:
        self._find_generators()
        self._read()
        if self._measures_memory:
            self.reading.large_fields = large_field_values(self.nearby_objects())
        self.log.add(self.reading)

    def nearby_objects(self) -> list[Node]:
        """The objects near the top of the dataset and of `collate_fn`."""
        nodes: list[Node] = []
        for root in (Node(self.dataset), Node(self.plan.collate_fn, "loader.collate_fn")):
            nodes += graph.reachable(root, _NEAR_OBJECTS, measures.is_own_generator, _NEAR_WIDTH)
        return nodes

    def follow_growth(self) -> None:
        """If the samples so far have left memory or files behind, see whether more samples do."""
        count = self._count_read()
        if self._footprint_after_first is None or count < 2:
            return
        try:
            length = len(self.dataset)
        except Exception:  # a ChainDataset has `__len__` even if its streams have none
            length = None
        rate = Footprint.measure().since(self._footprint_after_first, count - 1)
        if not measures.grows_too_fast(rate, length):
            return
        self.log.add(Step("loading more samples"))
        containers = [node for node in self.nearby_objects() if container_type(node.value)]
        lengths = [walk.length(node.value) for node in containers]
        has_time = measures.time_limit(_GROWTH_SECONDS, self.plan.deadline)
        growth = measures.measure_growth(self._further_samples(length), length, has_time)
        if growth is None:
            return
        before = zip(containers, lengths, strict=True)
        added = {node.path: walk.length(node.value) - old for node, old in before}
        grown = [path for path, items in added.items() if items >= growth.samples / 4]
        self.log.add(growth._replace(path=max(grown, key=added.__getitem__, default="dataset")))

    @abc.abstractmethod
    def _read(self) -> None:
        """Fill `reading`."""

    @abc.abstractmethod
    def _count_read(self) -> int:
        """How many different samples `_read` has loaded."""

    @abc.abstractmethod
    def _further_samples(self, length: int | None) -> Iterator[object]:
        """Load as many more different samples as are asked for."""

    @abc.abstractmethod
    def _load_batch(self) -> Any:
        """What the loader would give to `collate_fn` first."""

    def _passes(self) -> Iterator[int]:
        """Seed the generators for each pass, and yield its number. Slow samples get only two."""
        until = math.inf
        for number in range(_PASSES):
            if number >= 2 and time.monotonic() > until:
                return
            if not self.worker:
                measures.seed_globals(self.plan.seed + number)
            elif number > 0:  # a worker starts with the loader's seeds, and never repeats any
                measures.seed_globals(int.from_bytes(os.urandom(4), "little"))
            yield number
            if number == 0:
                until = time.monotonic() + self.plan.extra_seconds

    def _examine(self, sample: object, name: str) -> Fingerprint:
        """Return a sample's fingerprint, and note what else its loading has shown."""
        reading = self.reading
        fingerprinter = Fingerprinter()
        parts = fingerprinter.parts(sample)
        reading.sample_bytes = max(reading.sample_bytes, fingerprinter.array_bytes)
        is_first_pass = not reading.drew
        if is_first_pass and self.plan.collate_fn is None:
            self._try_sending(fingerprinter.objects, name)
        if self.watch:
            self.watch.note_moved_files()
        is_first_sample = not reading.samples and not any(reading.streams)
        if is_first_sample:  # it has built most fields
            self._find_generators()
            if self._measures_memory:
                self._footprint_after_first = Footprint.measure()
        self._note_generator_states()
        return parts

    def _collate(self) -> None:
        collate = self.plan.collate_fn
        if collate is None or self.plan.only_index:
            return
        # Whether a generator repeats in all workers shows only after several draws.
        for _ in range(3 if self._generators_of_collate() else 1):
            self.log.add(Step("loading a batch", COLLATING.code))
            batch = self._load_batch()
            if type(batch) is list and not batch:
                return
            self.log.add(COLLATING)
            fingerprinter = Fingerprinter()
            fingerprinter.parts(collate(batch[0] if self.plan.batch_size is None else batch))
            self.reading.batch_bytes = max(self.reading.batch_bytes, fingerprinter.tensor_bytes)
            self._try_sending(fingerprinter.objects, "a batch")
            self._note_generator_states()

    def _fill_batch(self, samples: Iterator[object], size: int) -> list[object]:
        """A batch of `size` samples. If they are slow, it repeats the first few."""
        batch = []
        has_time = measures.time_limit(self.plan.extra_seconds, self.plan.deadline)
        for sample in itertools.islice(samples, size):
            batch.append(sample)
            if len(batch) >= self.plan.samples and not has_time():
                return list(itertools.islice(itertools.cycle(batch), size))
        return batch

    def _try_sending(self, objects: list[object], name: str) -> None:
        if self.worker and not self.reading.unpicklable_sample:
            failed = PickleTester(None).send(objects)
            if failed:
                self.reading.unpicklable_sample = name, failed.error

    def _find_generators(self) -> None:
        if self.worker:
            nodes = self.nearby_objects()
            self._generators = [node for node in nodes if measures.is_own_generator(node.value)]
            self._note_generator_states()

    def _generators_of_collate(self) -> list[Node]:
        return [node for node in self._generators if node.path.startswith("loader.")]

    def _note_generator_states(self) -> None:
        for node in self._generators:
            states = self.reading.states.setdefault(node.path, [])
            state = measures.generator_state(node.value)
            if not states or states[-1] != state:
                states.append(state)


class IndexReader(SampleReader):
    """Reads a map-style dataset."""

    def __post_init__(self) -> None:
        from lazyres._loader.concurrent import Concurrent

        super().__post_init__()
        plan = self.plan
        self._drawn: DrawnIndices | None = pickle.loads(plan.drawn) if plan.drawn else None
        self._concurrent: Any = None
        if self.worker and plan.concurrent_options:
            self._concurrent = Concurrent(self.dataset, **plan.concurrent_options)
        #: The indices to read, each by its `repr`.
        self._indices: dict[str, Any] = {}

    def read_overlapped(self, concurrent: Any) -> None:
        """Read the same indices again through a `Concurrent`, and log the longer reading."""
        for _ in self._passes():
            batch = concurrent.__getitems__(list(self._indices.values()))
            for key, sample in zip(self._indices, batch, strict=True):
                self.reading.overlapped.setdefault(key, []).append(fingerprint(sample))
        self.log.add(self.reading)

    def _read(self) -> None:
        self._indices = {repr(index): index for index in self._choose_indices()}
        if self.plan.only_index in self._indices:
            self._indices = {self.plan.only_index: self._indices[self.plan.only_index]}
        seed = _WorkerSeed(self.worker) if self.worker else None
        for number in self._passes():
            self._read_pass(is_first=number == 0)
        getitems = self._getitems()
        if self._drawn:
            self._collate()
        elif getitems and self._indices:
            self.log.add(Step("loading a batch"))
            getitems(list(self._indices.values()))
        if seed and seed.was_read:
            self._find_seeded_parts(seed)

    def _choose_indices(self) -> list[Any]:
        """A sampler's own first indices, or some from first to last, where a wrong length shows."""
        if self._drawn and self._drawn.indices is not None:
            return self._drawn.indices[: self.plan.samples]
        if not self._drawn:
            self.log.add(Flag.WHOLE_NUMBERS)
        if not hasattr(type(self.dataset), "__len__"):
            self.log.add(Flag.GUESSED_INDICES)
            return list(range(self.plan.samples))
        self.log.add(Step("calling len(dataset)", "len(dataset)"))
        length = len(self.dataset)
        count = min(length, self.plan.samples)
        return [(length - 1) * number // max(1, count - 1) for number in range(count)]

    def _read_pass(self, is_first: bool) -> None:
        before = measures.global_states()
        for key, index in self._indices.items():
            if is_first:
                self.log.add(Step(f"loading sample {key}", f"dataset[{key}]"))
            parts = self._examine(self._load(index), f"sample {key}")
            self.reading.samples.setdefault(key, []).append(parts)
        drawn_from = set(before) - set(measures.global_states())
        self.reading.drew.append(bool(drawn_from))
        self._find_generators()
        if is_first:
            self.reading.first_states = drawn_from
            self.log.add(Step("loading the same samples again"))
            if self.watch:
                self.watch.shift_positions()

    def _find_seeded_parts(self, seed: _WorkerSeed) -> None:
        """Find the parts that change with the worker's seed, and so are no mismatch.

        A dataset that seeds from `info.seed if info else 0` gives one value at every read without
        workers, and another at every read in a worker.
        """
        for _ in self._passes():
            seed.value = random.getrandbits(62)
            for key, (first, *others) in self.reading.samples.items():
                now = fingerprint(self._load(self._indices[key]))
                for part in first.keys() | now.keys():
                    was_constant = all(other.get(part) == first.get(part) for other in others)
                    if was_constant and now.get(part) != first.get(part):
                        self.reading.seeded.add(part)

    def _getitems(self) -> Callable[[list[Any]], Any] | None:
        """The method with which the loader would load a whole batch, if there is one."""
        if self._concurrent is not None:
            return getattr(self._concurrent, "__getitems__", None)
        is_unbatched = self.plan.collate_fn and self.plan.batch_size is None
        if is_unbatched or not self.in_batches:
            return None
        return getattr(self.dataset, "__getitems__", None)

    def _load(self, index: object) -> object:
        getitems = self._getitems()
        if not getitems:
            return self.dataset[index]
        batch = getitems([index])  # it may also return a batch that it has collated itself
        return batch[0] if type(batch) is list and len(batch) == 1 else batch

    def _load_batch(self) -> Any:
        indices = self._drawn.first_batch if self._drawn else []
        getitems = self._getitems()
        if getitems and indices:
            return getitems(indices)
        return self._fill_batch(map(self._load, indices), len(indices))

    def _count_read(self) -> int:
        return len(self._indices)

    def _further_samples(self, length: int | None) -> Iterator[object]:
        if self._drawn and self._drawn.indices is not None:
            indices = self._drawn.indices
        else:  # as in a shuffled epoch
            population = range(length or 0)
            indices = random.Random(0).sample(population, min(len(population), _MOST_SHUFFLED))
        return (self._load(index) for index in indices if repr(index) not in self._indices)


class StreamReader(SampleReader):
    """Reads the start of an `IterableDataset`."""

    def _read(self) -> None:
        observe_streams(self._observe_shard if self.worker else None)
        # Without workers it is read twice, which shows the parts of a sample that are random.
        for _ in itertools.islice(self._passes(), 1 if self.worker else 2):
            self._read_pass()
        observe_streams(None)
        # The stream starts anew for each batch, and a shuffle at its start is no augmentation.
        self._generators = self._generators_of_collate()
        self._collate()

    def _read_pass(self) -> None:
        items: list[Fingerprint] = []
        self.reading.streams.append(items)
        self.reading.stream_ended = False
        self.log.add(_loading_item(0))
        until = math.inf
        for item in self.dataset:
            items.append(self._examine(item, f"item {len(items)}"))
            if len(items) <= self.plan.samples:  # the extra time starts after these
                until = time.monotonic() + self.plan.extra_seconds / 2
            if len(items) > self.plan.samples * _STREAM_FACTOR or time.monotonic() > until:
                return
            self.log.add(_loading_item(len(items)))
        self.reading.stream_ended = True

    def _observe_shard(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """Pass on what `shard` is given, and note its first items and which generators they use."""
        source = ShardInput()
        self.reading.sources.append(source)
        iterator = iter(iterable)
        before = self._all_states()
        for item in itertools.islice(iterator, self.plan.samples * _STREAM_FACTOR * 2):
            drew = {path for path, state in self._all_states().items() if before.get(path) != state}
            source.generators |= drew
            if drew and source.items:
                source.is_augmented = True
            source.items.append(fingerprint(item))
            yield item
            before = self._all_states()
        yield from iterator

    def _all_states(self) -> dict[str, str]:
        states = {node.path: measures.generator_state(node.value) for node in self._generators}
        states["the global generators"] = "".join(measures.global_states())
        return states

    def _load_batch(self) -> Any:
        return self._fill_batch(iter(self.dataset), self.plan.batch_size or 1)

    def _count_read(self) -> int:
        return len(self.reading.streams[0])

    def _further_samples(self, length: int | None) -> Iterator[object]:
        stream: Iterable[object] = self.dataset
        return iter(stream)


class _WorkerSeed:
    """Takes the place of `get_worker_info().seed`, to see whether it is read and to change it."""

    def __init__(self, worker: WorkerInfo) -> None:
        from lazyres._os.private.torch import replace_worker_seed

        self.value = int(worker.seed)
        self.was_read = False
        replace_worker_seed(worker, self._read)

    def _read(self) -> int:
        self.was_read = True
        return self.value


def _loading_item(number: int) -> Step:
    return Step(f"loading item {number}", f"list(itertools.islice(dataset, {number + 1}))")
