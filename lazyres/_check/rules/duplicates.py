"""`duplicate-samples`: a stream that gives every rank of a process group the same samples.

A rank may have been given its own files, so its code does not tell whether the stream is divided.
Ranks therefore compare digests of what their workers read. They do so through the group's store,
because a collective call would hang when only one rank calls `check`.

`duplicate-samples`: workers that yield the same samples, or shares that overlap.
"""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import xxhash

from lazyres._check import advice as replacing
from lazyres._check.advice import Advice, Fix, no_fix
from lazyres._check.evidence import Evidence, SampleReading, ShardInput
from lazyres._check.measures import Fingerprint
from lazyres._check.report import Finding, finding
from lazyres._check.rules import sharing as repeated_randomness
from lazyres._objects import code
from lazyres._objects.bytecode import names_in
from lazyres._objects.walk import Node

_UNSPLIT = (
    "Every worker yields the same samples, so an epoch has each sample once for each worker. An "
    "IterableDataset must split its stream itself."
)
_REORDERED = (
    "What it gives to `shard` comes in another order in each worker. So their shares overlap: an "
    "epoch repeats some samples, and loses others."
)
_OVERLAPPING = (
    "The workers' shares overlap, so an epoch repeats samples that one process yields only once. "
    "Either a part of the stream is not split, or it is split in another order in each worker."
)
_COUNTED = (
    "changes with each read, and does so alike in every worker. It follows something that each "
    "worker has a copy of, such as an iterator, a position in a file or a library's own generator."
)
_BY_INDEX = no_fix(
    "Make the sample depend on its index, change no stored data in place, and draw from the "
    "global generators. What can only be read in order belongs in an IterableDataset, with "
    "lazyres.shard."
)
_SPLITTING = {"get_worker_info", "shard", "split_by_worker"}
_SPLIT_BY_HAND = no_fix(
    "Give lazyres.shard a list of the keys, which each worker may have shuffled, and read after "
    "that. A generator must come in one order in all workers and ranks: shuffle after the split, "
    "or with a seed that all have, such as random.Random(self.epoch)."
)


def find_duplicate_samples(evidence: Evidence) -> Iterator[Finding]:
    trials, has_repeated_randomness = evidence.trials, repeated_randomness.repeated(evidence)
    every = [r for r in trials.readings().values() if len(r) > 1 and all(x.streams for x in r)]
    for readings in every:
        pairs = zip(readings[0].sources, readings[1].sources, strict=False)
        if any(_is_reordered(*pair) for pair in pairs):
            yield finding("duplicate-samples", "dataset", _REORDERED, _SPLIT_BY_HAND)
            return
    for readings in every:
        # A stream of random draws is alike in all workers if its generator is. That is the other
        # rule's finding, and splitting the stream would not cure it.
        alike = not has_repeated_randomness and _are_alike(readings, None)
        if alike or (trials.expected and _all_read_everything(readings, trials.expected)):
            yield finding("duplicate-samples", "dataset", _UNSPLIT, _fix(evidence, every))
            return
    if trials.expected and any(_overlap(readings, trials.expected) for readings in every):
        yield finding("duplicate-samples", "dataset", _OVERLAPPING, _SPLIT_BY_HAND)
    elif where := next(filter(None, map(_changes_alike, trials.readings().values())), None):
        yield finding("duplicate-samples", "dataset", f"{where} {_COUNTED}", _BY_INDEX)


def knows_workers(node: Node) -> bool:
    functions = [
        *code.methods_reached(type(node.value), ("__iter__",)),
        *code.functions_in(node.value),
    ]
    return any(_SPLITTING & names for f in functions for names in names_in(f.__code__))


def _fix(evidence: Evidence, every: list[list[SampleReading]]) -> Advice:
    kind = type(evidence.dataset)
    name = replacing.class_name(kind, Node(evidence.dataset))
    # Shares of orders that differ would lose samples. And the `__iter__` of a dataset that is its
    # own iterator gives the dataset back, which `shard` would then split again without end.
    streams = [[reading.streams[0] for reading in readings[:2]] for readings in every]
    # Of two chained streams, the second may split itself. Another split would lose half of it.
    can_split = not hasattr(kind, "__next__") and not evidence.inventory.knows_workers
    if name and can_split and all(_have_one_order(*two) for two in streams):
        return Fix.SHARD(name=f"Sharded{kind.__name__}", kind=name)
    return _SPLIT_BY_HAND


def _have_one_order(first: list[Fingerprint], second: list[Fingerprint]) -> bool:
    """Whether a part that is not constant is equal, item for item. The others may be augmented."""
    count = min(len(first), len(second))
    columns = [(column(first[:count], p), column(second[:count], p)) for p in parts_of(first)]
    return first[:count] == second[:count] or any(a == b and len(set(a)) > 1 for a, b in columns)


def _is_reordered(first: ShardInput, second: ShardInput) -> bool:
    if _have_one_order(first.items, second.items):
        return False
    # Augmented items differ even in one order. But then none turns up elsewhere in the other.
    for part in parts_of(first.items):
        ours, theirs = column(first.items, part), column(second.items, part)
        moved = {other for own, other in zip(ours, theirs, strict=False) if own != other}
        if varies(first.items, part) and not moved.isdisjoint(ours):
            return True
    return not first.is_augmented


def _all_read_everything(readings: list[SampleReading], expected: SampleReading) -> bool:
    """Whether each worker read what a single process does, random parts and order aside."""
    first, second = expected.streams
    if expected.stream_ended and all(reading.stream_ended for reading in readings):
        streams = [second, *(reading.streams[0] for reading in readings)]
        fixed = [p for p in parts_of(first) if column(first, p, True) == column(second, p, True)]
        # If only a constant label is equal, beside random data, that shows no repetition.
        telling = len(fixed) == len(parts_of(first)) or any(varies(first, part) for part in fixed)
        same = all(column(s, p, True) == column(first, p, True) for s in streams for p in fixed)
        return bool(first) and telling and same
    count = min(len(first), len(second))
    fixed = [p for p in parts_of(first) if column(first[:count], p) == column(second[:count], p)]
    # A stream may cycle through a few values, too few for `varies`. It is still not split if
    # every worker yields them in the very order of the single process.
    cycles = first[:count] == second[:count] and any(item != first[0] for item in first[:count])
    if cycles and all(reading.streams[0][:count] == first[:count] for reading in readings):
        return True
    return _are_alike([*readings, expected], fixed)


def _overlap(readings: list[SampleReading], expected: SampleReading) -> bool:
    """Whether samples that a single process yields once each come from several workers."""
    if not all(reading.stream_ended for reading in (expected, *readings)):
        return False
    first, second = expected.streams
    for part in parts_of(first):
        once = set(column(first, part))
        read = [digest for reading in readings for digest in column(reading.streams[0], part)]
        is_key = len(once) == len(first) and once == set(column(second, part))
        # A few repeats may be padding, which makes the shares equally long.
        are_many = len(read) - len(set(read)) > len(once) // 10 + len(readings)
        if is_key and are_many and once.issuperset(read):
            return True
    return False


def _changes_alike(readings: list[SampleReading]) -> str | None:
    """A part of a map-style sample that follows the count of reads, as `next(self.rows)` does."""
    first, *others = readings
    if not others or any(len(states) > 1 for states in first.states.values()):
        return None  # a generator that the dataset holds has a rule of its own
    for index, reads in first.samples.items():
        for part in parts_of(reads):
            # A slower worker has made fewer passes. Eight equal draws are no chance.
            columns = [column(each.samples.get(index, [])[:8], part) for each in readings]
            if len(set(columns[0])) == 8 and all(column == columns[0] for column in columns):
                return f"dataset[{index}]{part}"
    return None


def _are_alike(readings: list[SampleReading], parts: list[str] | None) -> bool:
    streams = [reading.streams[0] for reading in readings]
    count = min(map(len, streams))
    first, *others = (stream[:count] for stream in streams)
    parts = parts_of(first) if parts is None else parts
    return any(varies(first, part) for part in parts) and all(
        column(other, part) == column(first, part) for other in others for part in parts
    )


def parts_of(stream: list[Fingerprint]) -> list[str]:
    return sorted({part for item in stream for part in item})


def column(stream: list[Fingerprint], part: str, in_any_order: bool = False) -> list[str]:
    digests = [item.get(part, "") for item in stream]
    return sorted(digests) if in_any_order else digests


def varies(stream: list[Fingerprint], part: str) -> bool:
    """Whether a part tells samples apart. Two shares of a stream may well have equal labels."""
    return len(set(column(stream, part))) > max(1, len(stream) // 2)


_WAIT_SECONDS = 15.0
_POLL_SECONDS = 0.05

_MESSAGE = (
    "All {ranks} ranks read the same samples from this stream, so an epoch has each sample once "
    "for each rank. An IterableDataset must divide its stream among ranks itself."
)
_FIX = no_fix(
    "In __init__, store dist.get_rank() and dist.get_world_size(). Let lazyres.shard divide the "
    "items among ranks and workers, in the place of any split that __iter__ has now:",
    "lazyres.shard(items, rank=self.rank, world_size=self.world_size)",
)
_UNDER_ACCELERATE = "That is right only if Accelerate prepares the loader, and so divides it."
_NOT_COMPARED = (
    "The stream was not compared between ranks. For that, all ranks must check it at the same "
    "time, and their workers must read samples that differ from each other."
)


def compare(evidence: Evidence) -> tuple[list[Finding], list[str]]:
    """The findings and the notes. Outside a process group there are none."""
    from torch import distributed
    from torch.utils.data import IterableDataset

    is_in_group = distributed.is_available() and distributed.is_initialized()
    if not is_in_group or not isinstance(evidence.dataset, IterableDataset):
        return [], []
    ranks = distributed.get_world_size()
    if ranks == 1:
        return [], []
    deadline = min(evidence.plan.deadline, time.monotonic() + _WAIT_SECONDS)
    try:
        common = _common_to_all_ranks(_digests(evidence), deadline)
    except (RuntimeError, TimeoutError):  # the store raises the first once its rank has ended
        common = None
    if common is None:
        return [], [_NOT_COMPARED]
    if not common:
        return [], []
    message = _MESSAGE.format(ranks=ranks)
    if "accelerate" in sys.modules:
        return [], [f"{message} {_UNDER_ACCELERATE}"]
    return [finding("duplicate-samples", "dataset", message, _FIX)], []


def _common_to_all_ranks(own: set[str], deadline: float) -> set[str] | None:
    """The digests that every rank has. None if a rank has none to compare."""
    from torch import distributed

    from lazyres._os.private.torch import process_group_store

    store = process_group_store()
    own_rank = distributed.get_rank()
    # Each rank's nth check is compared with the others' nth.
    call = store.add(f"lazyres-check/calls/{own_rank}", 1)
    store.set(f"lazyres-check/{call}/{own_rank}", json.dumps(sorted(own)))
    common = own
    for rank in range(distributed.get_world_size()):
        digests = _digests_at(store, f"lazyres-check/{call}/{rank}", deadline)
        if not digests:
            return None
        common = common & digests
        if not common:
            break
    return common


def _digests_at(store: Any, key: str, deadline: float) -> set[str]:
    while not store.check([key]):
        if time.monotonic() > deadline:
            raise TimeoutError(key)
        time.sleep(_POLL_SECONDS)
    return set(json.loads(store.get(key)))


def _digests(evidence: Evidence) -> set[str]:
    """One for the start of the first worker's stream. If all ended, one for all in any order."""
    readings = next(iter(evidence.trials.readings().values()), None)
    if not readings:
        return set()
    start = readings[0].streams[0][: evidence.plan.samples]
    digests = _digest(start, evidence, in_any_order=False)
    if all(reading.stream_ended for reading in readings):
        everything = [item for reading in readings for item in reading.streams[0]]
        digests |= _digest(everything, evidence, in_any_order=True)
    return digests


def _digest(items: list[Fingerprint], evidence: Evidence, in_any_order: bool) -> set[str]:
    """Of the parts that are not random. Empty if those do not tell the samples apart."""
    parts = parts_of(items)
    expected = evidence.trials.expected
    if expected is not None:
        count = min(map(len, expected.streams))
        first, second = (stream[:count] for stream in expected.streams)
        parts = [
            part
            for part in parts
            if column(first, part, in_any_order) == column(second, part, in_any_order)
        ]
    columns = {part: column(items, part, in_any_order) for part in parts}
    if not any(varies(items, part) for part in parts):
        return set()
    return {xxhash.xxh3_64_hexdigest(json.dumps([in_any_order, columns]).encode())}
