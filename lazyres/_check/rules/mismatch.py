"""A fix is tried on the dataset before it is printed, and withheld if the samples then differ.

The line that reopens a handle does not know of a `row_factory` that was set on it afterwards, and
a shared list cannot be added to another.

`sample-mismatch`: a `set_epoch` that persistent workers never see.

It is judged by its code. To call it would change the caller's epoch, where that is shared.

`sample-mismatch`: a deterministic sample that differs in a worker, or under `Concurrent`.

No number of equal reads proves that a sample is deterministic, since an augmentation may be rare.
But augmentation does not care where it runs. So the test is how unlikely it is that all the odd
reads happened in workers by chance.
"""

import dataclasses
import math
import mmap
import sys
from collections.abc import Iterator
from typing import Any

from lazyres._adopt.recipes.base import lazy_field
from lazyres._check import evidence as loaders
from lazyres._check import graph
from lazyres._check.advice import Fix, has_blank, no_fix
from lazyres._check.events import Outcome
from lazyres._check.evidence import Evidence, Reads, SampleReading, TrialResults
from lazyres._check.report import Finding, finding, listed
from lazyres._objects import code
from lazyres._objects.code import packages_of
from lazyres._objects.walk import ATOMS, Node

_CHANCE = 1e-7

_WORKER_FIX = no_fix(
    "Make the sample depend on the index and the dataset's attributes alone. Spawned workers do "
    "not see globals or class attributes that were set after import, and their sets have another "
    "order. So in __init__, write something like:",
    "self.setting = SETTING\nself.classes = sorted(set(labels))",
)
_CONCURRENT_FIX = no_fix(
    "Other samples run during a wait. Keep a sample's state in local variables, not on self, or "
    "give each sample in flight its own cursor, file or buffer:",
    f"buffer = {lazy_field(per='thread')}",
)
_FIELD_FIX = no_fix(
    "Make the field's function do all that your code did to the value that it replaced: the same "
    "file, the same options, and whatever was set or read afterwards."
)

# For each part of a sample and each index: was each read odd, that is, unlike the reference's?
_Odd = dict[str, dict[str, list[bool]]]


def find_sample_mismatch(evidence: Evidence) -> Iterator[Finding]:
    if harm := field_difference(evidence.trials):
        first, *others = paths = evidence.inventory.assigned
        message = (
            f"This process still uses the value that the field {' or '.join(paths[:3])} replaced. "
            f"With the value that the field builds in workers, {harm}."
        )
        yield finding("sample-mismatch", "dataset" if others else first, message, _FIELD_FIX)
    yield from _mismatches(evidence.trials)
    yield from _mismatches(evidence.retrial)


def field_difference(trials: TrialResults) -> str | None:
    own = trials.as_caller.last(SampleReading) if trials.as_caller else None
    return difference(own, trials.reference) if own and trials.reference else None


def difference(expected: SampleReading, outcome: Outcome) -> str | None:
    """How another process's samples differ, as a clause. Both read without workers."""
    if (reading := outcome.last(SampleReading)) is None:
        if failure := outcome.failure:
            return f"reading fails with {str(failure).splitlines()[0].strip():.120}"
        return None
    if expected.streams and reading.streams:
        found = _in_streams(expected, reading)
    elif reading.samples.keys() != expected.samples.keys():
        found = "len(dataset)"
    else:
        found = _mismatch(expected, [reading.samples], set())
    return found and f"{found} differs"


def _in_streams(expected: SampleReading, reading: SampleReading) -> str | None:
    """A part that repeats in both passes of each process, and differs between the two."""
    ours, theirs = expected.streams[0], reading.streams[0]
    for part in sorted({part for item in ours + theirs for part in item}):
        passes = [zip(*each.streams, strict=False) for each in (expected, reading)]
        if all(first.get(part) == second.get(part) for pairs in passes for first, second in pairs):
            for number, (own, other) in enumerate(zip(ours, theirs, strict=False)):
                if own.get(part) != other.get(part):
                    return f"item {number}{part}"
        # A stream over one open file goes on in its second pass, so nothing repeats. But if its
        # header was skipped and now is not, the same items come later.
        start, later = ([item.get(part) for item in stream] for stream in (ours[:8], theirs))
        if len(set(start)) == 8 and any(later[n : n + 8] == start for n in range(1, len(later))):
            return f"item 0{part}"
    return None


def _mismatches(trials: TrialResults) -> Iterator[Finding]:
    if not (expected := trials.expected):
        return
    wrong = {
        method: found
        for method, readings in trials.readings().items()
        if (found := _mismatch(expected, [r.samples for r in readings], _seeded(trials)))
    }
    if wrong:
        message = (
            f"{next(iter(wrong.values()))} is the same at every read without workers, but differs "
            f"in a worker under {listed(wrong)}."
        )
        yield finding("sample-mismatch", "dataset", message, _WORKER_FIX)
    if expected.overlapped and (found := _mismatch(expected, [expected.overlapped], set())):
        message = f"{found} is the same at every read on its own, but differs under Concurrent."
        yield finding("sample-mismatch", "dataset", message, _CONCURRENT_FIX)


def doubt(trials: TrialResults) -> tuple[str, str] | None:
    """A start method and an index that look wrong, on too few reads to be sure."""
    if (expected := trials.expected) and not any(_mismatches(trials)):
        for method, readings in trials.readings().items():
            for reading in readings:
                for by_index in _odd_reads(expected, reading.samples, _seeded(trials)).values():
                    for index, odd in by_index.items():
                        if all(odd):
                            return method, index
    return None


def _seeded(trials: TrialResults) -> set[str]:
    return {part for each in trials.readings().values() for r in each for part in r.seeded}


def _mismatch(expected: SampleReading, processes: list[Reads], seeded: set[str]) -> str | None:
    passes = len(expected.drew)
    each = [_odd_reads(expected, reads, seeded) for reads in processes]
    for part in sorted({part for odd in each for part in odd}):
        tables = [odd[part] for odd in each if part in odd]
        # One sample that is always wrong in one worker, or many that are wrong now and then.
        for table in tables:
            for index, odd in table.items():
                if _chance(odd, passes) < _CHANCE:
                    return f"dataset[{index}]{part}"
        pooled = [read for table in tables for odd in table.values() for read in odd]
        if _chance(pooled, passes * len(expected.samples)) < _CHANCE:
            index = next(index for table in tables for index, odd in table.items() if any(odd))
            return f"dataset[{index}]{part}"
    return None


def _odd_reads(expected: SampleReading, reads: Reads, seeded: set[str]) -> _Odd:
    if expected.drew and expected.drew[0] and not any(expected.drew[1:]):
        return {}  # random once in each process, and then cached
    if reads.keys() != expected.samples.keys():  # the length itself differs
        reads = {index: reads[index] for index in reads.keys() & expected.samples.keys()}
    parts = {part for every in (*expected.samples.values(), *reads.values()) for part in every[0]}
    return {
        part: {
            index: [read.get(part) != expected.samples[index][0].get(part) for read in every]
            for index, every in reads.items()
        }
        for part in parts - seeded
        if all(len({read.get(part) for read in every}) == 1 for every in expected.samples.values())
    }


def _chance(odd: list[bool], reference_reads: int) -> float:
    """The chance that no odd read falls to the reference, if all are alike (Fisher's test)."""
    count = sum(odd)
    return math.comb(len(odd), count) / math.comb(len(odd) + reference_reads, count)


_MESSAGE = (
    "Its set_epoch changes only this process's copy. Persistent workers keep the one that they "
    "started with, so every epoch is like the first."
)


def find_stale_epoch(evidence: Evidence) -> Iterator[Finding]:
    loader, setters = evidence.loader, evidence.inventory.epoch_setters
    keeps_workers = loader is not None and loader.persistent_workers
    if setters and keeps_workers and not evidence.starts_no_processes:
        fix = loaders.loader_fix(Fix.NEW_WORKERS, loader, persistent_workers=False)
        yield finding("sample-mismatch", setters[0], _MESSAGE, fix)


def setters(nodes: list[Node]) -> list[str]:
    """The paths of the objects whose `set_epoch` changes what their other methods read."""
    from torch.utils.data import IterableDataset, Sampler

    # A sampler runs in the main process, unless a stream reads it.
    is_stream = isinstance(nodes[0].value, IterableDataset)
    return [
        node.path
        for node in nodes
        if hasattr(type(node.value), "set_epoch")
        and (is_stream or not issubclass(type(node.value), Sampler))
        and not any(map(_sets_epoch_in_workers, node.lineage()))
        and _is_stale(node.value)
    ]


def _sets_epoch_in_workers(node: Node) -> bool:
    """As a `__getitem__` does that is given the epoch with its index."""
    return "set_epoch" in code.attributes_named(type(node.value), code.ENTRY_METHODS)


def _is_stale(value: Any) -> bool:
    kind, held = type(value), graph.attributes(value)
    named = code.attributes_named(kind, ["set_epoch"])
    # A helper may be entered through any method.
    entries = (
        code.ENTRY_METHODS if any(hasattr(kind, name) for name in code.ENTRY_METHODS) else dir(kind)
    )
    read = code.attributes_named(kind, set(entries) - {"set_epoch", "__init__"})
    used = [held.get(name) for name in named & read if not callable(getattr(kind, name, None))]
    if any(map(_is_shared_memory, used)):
        return False
    if "set_epoch" in named:  # it passes the epoch on, to objects that are judged for themselves
        return any(type(item) in ATOMS for item in used)
    return bool(used)


def _is_shared_memory(value: Any) -> bool:
    if issubclass(type(value), sys.modules["torch"].Tensor):
        return bool(value.is_shared())
    if issubclass(type(value), sys.modules["numpy"].ndarray):
        return value.base is not None and _is_shared_memory(value.base)
    is_map = type(value) in (mmap.mmap, memoryview)
    return is_map or not {"multiprocessing", "_ctypes"}.isdisjoint(packages_of(type(value)))


# The others reopen a file exactly, change only the loader, or are meant to change the samples.
_REPLACING = (Fix.FIELD, Fix.STAND_IN, Fix.GLOBAL, Fix.SHARE, Fix.KEEP_ITEMS)
_MOST = 8  # each takes a process


def worth_trying(findings: list[Finding]) -> list[str]:
    fixes = dict.fromkeys(finding.fix for finding in findings)
    return [fix for fix in fixes if Fix.of(fix) in _REPLACING and not has_blank(fix)][:_MOST]


def withheld(finding: Finding, trials: TrialResults) -> Finding:
    """The finding, with its fix in comments if that has done harm."""
    outcome = trials.fixed.get(finding.fix)
    if outcome and trials.expected and (harm := difference(trials.expected, outcome)):
        advice = f"The usual one was tried on a copy of this dataset, and then {harm}. Adapt it:"
        return dataclasses.replace(finding, fix=no_fix(advice, finding.fix))
    return finding
