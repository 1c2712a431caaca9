"""`duplicate-samples`: workers or ranks that read the same samples, or shares that overlap."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import xxhash

from lazyres._check.advice import Fix, class_name, no_fix
from lazyres._check.evidence import Evidence, SampleReading, ShardInput
from lazyres._check.measures import Fingerprint, column, parts_of
from lazyres._check.report import Advice, Finding, finding
from lazyres._check.rules.sharing import repeated_generators
from lazyres._objects.bytecode import names_in
from lazyres._objects.code import functions_in, methods_reached
from lazyres._objects.walk import Node

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

# Code that names one of these may split a stream among workers.
_SPLITTING_NAMES = {"get_worker_info", "shard", "split_by_worker"}
# So many different draws are not equal in two workers by chance.
_TELLING_DRAWS = 8
# For the other ranks, which may not be calling `check` at all.
_WAIT_SECONDS = 15.0
_POLL_SECONDS = 0.05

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
_FOLLOWS_READS = (
    "changes with each read, and does so alike in every worker. It follows something that each "
    "worker has a copy of, such as an iterator, a position in a file or a library's own generator."
)
_NOT_COMPARED = (
    "The stream was not compared between ranks. For that, all ranks must check it at the same "
    "time, and their workers must read samples that differ from each other."
)
_READ_BY_INDEX = no_fix(
    "Make the sample depend on its index, change no stored data in place, and draw from the "
    "global generators. What can only be read in order belongs in an IterableDataset, with "
    "lazyres.shard."
)
_SPLIT_BY_HAND = no_fix(
    "Give lazyres.shard a list of the keys, which each worker may have shuffled, and read after "
    "that. A generator must come in one order in all workers and ranks: shuffle after the split, "
    "or with a seed that all have, such as random.Random(self.epoch)."
)
_SPLIT_AMONG_RANKS = no_fix(
    "In __init__, store dist.get_rank() and dist.get_world_size(). Let lazyres.shard divide the "
    "items among ranks and workers, in the place of any split that __iter__ has now:",
    "lazyres.shard(items, rank=self.rank, world_size=self.world_size)",
)


def find_duplicate_samples(evidence: Evidence) -> Iterator[Finding]:
    # Each of these has the workers' readings under one start method.
    trials = [workers for workers in evidence.trials.readings().values() if len(workers) > 1]
    of_streams = [workers for workers in trials if all(worker.streams for worker in workers)]
    expected = evidence.trials.expected
    if any(map(_shard_inputs_differ, of_streams)):
        yield finding("duplicate-samples", "dataset", _REORDERED, _SPLIT_BY_HAND)
    elif any(_is_unsplit(workers, evidence) for workers in of_streams):
        yield finding("duplicate-samples", "dataset", _UNSPLIT, _split_fix(of_streams, evidence))
    elif expected and any(_shares_overlap(workers, expected) for workers in of_streams):
        yield finding("duplicate-samples", "dataset", _OVERLAPPING, _SPLIT_BY_HAND)
    else:
        part = next(filter(None, map(_part_that_follows_reads, trials)), None)
        if part:
            yield finding(
                "duplicate-samples", "dataset", f"{part} {_FOLLOWS_READS}", _READ_BY_INDEX
            )


def knows_workers(node: Node) -> bool:
    """Whether this function, or this object's `__iter__`, may split a stream."""
    for function in (*methods_reached(type(node.value), ["__iter__"]), *functions_in(node.value)):
        names = names_in(function.__code__)
        if _SPLITTING_NAMES & (names.globals | names.attributes):
            return True
    return False


def _shard_inputs_differ(workers: list[SampleReading]) -> bool:
    return any(map(_is_reordered, workers[0].sources, workers[1].sources))


def _is_reordered(first: ShardInput, second: ShardInput) -> bool:
    if _have_one_order(first.items, second.items):
        return False
    # Augmented items differ even in one order. But then none turns up at another position.
    for part in parts_of(first.items):
        ours = column(first.items, part)
        theirs = column(second.items, part)
        moved = {other for own, other in zip(ours, theirs, strict=False) if own != other}
        if _varies(first.items, part) and not moved.isdisjoint(ours):
            return True
    return not first.is_augmented


def _have_one_order(first: list[Fingerprint], second: list[Fingerprint]) -> bool:
    """Whether a part that is not constant is equal, item for item. The others may be augmented."""
    first, second = _cut_to_one_length([first, second])
    equal_parts = _equal_parts(first, second)
    return first == second or any(len(set(column(first, part))) > 1 for part in equal_parts)


def _is_unsplit(workers: list[SampleReading], evidence: Evidence) -> bool:
    """Whether each worker yields the whole stream."""
    streams = [worker.streams[0] for worker in workers]
    # A stream of random draws is alike in all workers if its generator is. That is a finding of
    # `repeated-randomness`, and splitting the stream would not cure it.
    if _are_alike(streams) and not repeated_generators(evidence):
        return True
    expected = evidence.trials.expected
    if expected is None:
        return False
    first_pass, second_pass = expected.streams
    if all(reading.stream_ended for reading in (expected, *workers)):
        return _all_have_same_items(streams, first_pass, second_pass)
    start, start_again = _cut_to_one_length(expected.streams)
    # A stream may cycle through a few values, too few for `_varies`. It is still not split if
    # every worker yields them in the very order of the single process.
    cycles = start == start_again and any(item != start[0] for item in start)
    if cycles and all(stream[: len(start)] == start for stream in streams):
        return True
    return _are_alike([*streams, first_pass], _equal_parts(start, start_again))


def _all_have_same_items(
    streams: list[list[Fingerprint]], first_pass: list[Fingerprint], second_pass: list[Fingerprint]
) -> bool:
    """Whether each whole stream has the items of the reference, random parts and order aside."""
    fixed = _equal_parts(first_pass, second_pass, in_any_order=True)
    # If only a constant label is equal, beside random data, that shows no repetition.
    is_telling = fixed == parts_of(first_pass) or any(_varies(first_pass, part) for part in fixed)
    if not first_pass or not is_telling:
        return False
    return all(
        set(fixed) <= set(_equal_parts(first_pass, stream, in_any_order=True)) for stream in streams
    )


def _are_alike(streams: list[list[Fingerprint]], parts: list[str] | None = None) -> bool:
    """Whether streams begin with the same items, going by `parts` or by all parts."""
    first, *others = _cut_to_one_length(streams)
    if parts is None:
        parts = parts_of(first)
    if not any(_varies(first, part) for part in parts):
        return False
    return all(column(other, part) == column(first, part) for other in others for part in parts)


def _shares_overlap(workers: list[SampleReading], expected: SampleReading) -> bool:
    """Whether samples that a single process yields once each come from several workers."""
    if not all(reading.stream_ended for reading in (expected, *workers)):
        return False
    first_pass, second_pass = expected.streams
    items = _items_of_all(workers)
    for part in parts_of(first_pass):
        keys = set(column(first_pass, part))
        is_key = len(keys) == len(first_pass) and keys == set(column(second_pass, part))
        read = set(column(items, part))
        # A few repeats may be padding, which makes the shares equally long.
        has_many_repeats = len(items) - len(read) > len(keys) // 10 + len(workers)
        if is_key and has_many_repeats and read <= keys:
            return True
    return False


def _part_that_follows_reads(workers: list[SampleReading]) -> str | None:
    """Name a part of a map-style sample that follows the count of reads, as `next(rows)` does."""
    first = workers[0]
    if any(len(states) > 1 for states in first.states.values()):
        return None  # a generator that the dataset holds has a rule of its own
    for index, reads in first.samples.items():
        # A slower worker has made fewer passes, so only the first ones are compared.
        by_worker = [worker.samples.get(index, [])[:_TELLING_DRAWS] for worker in workers]
        for part in parts_of(reads):
            draws, *others = [column(passes, part) for passes in by_worker]
            if len(set(draws)) == _TELLING_DRAWS and all(other == draws for other in others):
                return f"dataset[{index}]{part}"
    return None


def _split_fix(trials: list[list[SampleReading]], evidence: Evidence) -> Advice:
    kind = type(evidence.dataset)
    name = class_name(kind, Node(evidence.dataset))
    # The `__iter__` of a dataset that is its own iterator gives the dataset back, which `shard`
    # would then split again without end.
    if name is None or hasattr(kind, "__next__"):
        return _SPLIT_BY_HAND
    # Of two chained streams, the second may split itself. Another split would lose half of it.
    if evidence.inventory.knows_workers:
        return _SPLIT_BY_HAND
    # Shares of orders that differ would lose samples.
    if not all(_have_one_order(one.streams[0], two.streams[0]) for one, two, *_ in trials):
        return _SPLIT_BY_HAND
    return Fix.SHARD(name=f"Sharded{kind.__name__}", kind=name)


def compare_ranks(evidence: Evidence) -> tuple[list[Finding], list[str]]:
    """Return the findings and the notes on a stream that every rank of a process group repeats.

    A rank may have been given its own files, so its code does not tell whether the stream is
    divided. Ranks therefore compare digests of what their workers have read.
    """
    from torch import distributed
    from torch.utils.data import IterableDataset

    is_in_group = distributed.is_available() and distributed.is_initialized()
    ranks = distributed.get_world_size() if is_in_group else 1
    if ranks == 1 or not isinstance(evidence.dataset, IterableDataset):
        return [], []
    deadline = min(evidence.plan.deadline, time.monotonic() + _WAIT_SECONDS)
    try:
        common = _common_to_all_ranks(_digests_of_stream(evidence), deadline)
    except (RuntimeError, TimeoutError):  # the store raises the first once its rank has ended
        common = None
    if common is None:
        return [], [_NOT_COMPARED]
    if not common:
        return [], []
    message = (
        f"All {ranks} ranks read the same samples from this stream, so an epoch has each sample "
        "once for each rank. An IterableDataset must divide its stream among ranks itself."
    )
    if "accelerate" in sys.modules:
        condition = "That is right only if Accelerate prepares the loader, and so divides it."
        return [], [f"{message} {condition}"]
    return [finding("duplicate-samples", "dataset", message, _SPLIT_AMONG_RANKS)], []


def _common_to_all_ranks(own: set[str], deadline: float) -> set[str] | None:
    """Return the digests that every rank has, or None if a rank has none to compare."""
    from torch import distributed

    from lazyres._os.private.torch import process_group_store

    # A collective call would hang when only one rank calls `check`, so the store is used.
    store = process_group_store()
    own_rank = distributed.get_rank()
    # Each rank's nth check is compared with the others' nth.
    call = store.add(f"lazyres-check/calls/{own_rank}", 1)
    store.set(f"lazyres-check/{call}/{own_rank}", json.dumps(sorted(own)))
    common = own
    for rank in range(distributed.get_world_size()):
        digests = _wait_for_digests(store, f"lazyres-check/{call}/{rank}", deadline)
        if not digests:
            return None
        common = common & digests
        if not common:
            break
    return common


def _wait_for_digests(store: Store, key: str, deadline: float) -> set[str]:
    while not store.check([key]):
        if time.monotonic() > deadline:
            raise TimeoutError(key)
        time.sleep(_POLL_SECONDS)
    return set(json.loads(store.get(key)))


def _digests_of_stream(evidence: Evidence) -> set[str]:
    """Digest the start of the first worker's stream and, if all have ended, all of their items."""
    workers = next(iter(evidence.trials.readings().values()), None)
    if not workers:
        return set()
    expected = evidence.trials.expected
    start = workers[0].streams[0][: evidence.plan.samples]
    digests = [_digest(start, expected, in_any_order=False)]
    if all(worker.stream_ended for worker in workers):
        digests.append(_digest(_items_of_all(workers), expected, in_any_order=True))
    return set(filter(None, digests))


def _digest(
    items: list[Fingerprint], expected: SampleReading | None, in_any_order: bool
) -> str | None:
    """Digest the parts that are not random. None if those do not tell the samples apart."""
    parts = parts_of(items)
    if expected is not None:
        first, second = _cut_to_one_length(expected.streams)
        parts = _equal_parts(first, second, in_any_order, among=parts)
    if not any(_varies(items, part) for part in parts):
        return None
    columns = {part: column(items, part, in_any_order) for part in parts}
    return xxhash.xxh3_64_hexdigest(json.dumps([in_any_order, columns]).encode())


def _equal_parts(
    first: list[Fingerprint],
    second: list[Fingerprint],
    in_any_order: bool = False,
    among: list[str] | None = None,
) -> list[str]:
    """Return the parts that are equal in two streams. Between two passes, those are not random."""
    parts = parts_of(first) if among is None else among
    return [
        part
        for part in parts
        if column(first, part, in_any_order) == column(second, part, in_any_order)
    ]


def _varies(stream: list[Fingerprint], part: str) -> bool:
    """Whether a part tells samples apart. Two shares of a stream may well have equal labels."""
    return len(set(column(stream, part))) > max(1, len(stream) // 2)


def _cut_to_one_length(streams: list[list[Fingerprint]]) -> list[list[Fingerprint]]:
    length = min(map(len, streams))
    return [stream[:length] for stream in streams]


def _items_of_all(workers: list[SampleReading]) -> list[Fingerprint]:
    return [item for worker in workers for item in worker.streams[0]]
