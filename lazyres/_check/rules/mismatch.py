"""`sample-mismatch`: a sample that differs in a worker, under `Concurrent`, or in a later epoch.

No number of equal reads proves that a sample is deterministic, since an augmentation may be rare.
But augmentation does not care where it runs. So the test is how unlikely it is that all the odd
reads, those unlike the reference's, happened in workers by chance.

The same comparison judges the fixes that have been tried.
"""

import dataclasses
import math
import mmap
from collections.abc import Iterator
from typing import Any

from lazyres._adopt.recipes import lazy_field
from lazyres._check import graph
from lazyres._check.advice import Fix, has_blank, loader_fix, no_fix
from lazyres._check.events import Outcome
from lazyres._check.evidence import Evidence, Reads, SampleReading, TrialResults
from lazyres._check.measures import column, parts_of
from lazyres._check.report import Finding, finding, listed
from lazyres._objects.code import ENTRY_METHODS, attributes_named, is_subclass, packages_of
from lazyres._objects.walk import ATOMS, Node

# By the `repr` of an index, whether each read of one part of its sample was odd.
_OddReads = dict[str, list[bool]]

# A difference counts if chance would cause it less often than this.
_SIGNIFICANCE = 1e-7
# So many different items do not turn up in one order by chance.
_TELLING_RUN = 8
# The other fixes reopen a file exactly, change only the loader, or are meant to change the samples.
_FIXES_TO_TRY = (Fix.FIELD, Fix.STAND_IN, Fix.GLOBAL, Fix.SHARE, Fix.KEEP_ITEMS)
_MOST_FIXES_TRIED = 8  # each takes a process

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


def find_sample_mismatch(evidence: Evidence) -> Iterator[Finding]:
    difference = field_difference(evidence.trials)
    if difference:
        fields = evidence.inventory.assigned
        message = (
            f"This process still uses the value that the field {' or '.join(fields[:3])} replaced. "
            f"With the value that the field builds in workers, {difference}."
        )
        path = fields[0] if len(fields) == 1 else "dataset"
        yield finding("sample-mismatch", path, message, _FIELD_FIX)
    yield from _mismatches(evidence.trials)
    yield from _mismatches(evidence.retrial)


def field_difference(trials: TrialResults) -> str | None:
    """Say how the samples change when fields take the place of the caller's own values."""
    as_caller = trials.as_caller.last(SampleReading) if trials.as_caller else None
    if as_caller is None or trials.reference is None:
        return None
    return _difference(as_caller, trials.reference)


def doubtful_sample(trials: TrialResults) -> tuple[str, str] | None:
    """Return a start method and an index that look wrong, on too few reads to be sure."""
    expected = trials.expected
    if expected is None or any(_mismatches(trials)):
        return None
    seeded = _seeded_parts(trials)
    for method, readings in trials.readings().items():
        for reading in readings:
            for odd_reads in _odd_reads_by_part(expected, reading.samples, seeded).values():
                for index, odd in odd_reads.items():
                    if all(odd):
                        return method, index
    return None


def fixes_to_try(findings: list[Finding]) -> list[str]:
    """Return the fixes that could change the samples, and so are tried before they are printed.

    The line that reopens a handle does not know of a `row_factory` that was set on it afterwards,
    and a shared list cannot be added to another.
    """
    fixes = dict.fromkeys(each.fix for each in findings)
    risky = [fix for fix in fixes if Fix.of(fix) in _FIXES_TO_TRY and not has_blank(fix)]
    return risky[:_MOST_FIXES_TRIED]


def without_harmful_fix(found: Finding, trials: TrialResults) -> Finding:
    """Return the finding, with its fix in comments if that changed the samples in its trial."""
    outcome = trials.fixed.get(found.fix)
    if outcome is None or trials.expected is None:
        return found
    difference = _difference(trials.expected, outcome)
    if difference is None:
        return found
    prose = f"The usual one was tried on a copy of this dataset, and then {difference}. Adapt it:"
    return dataclasses.replace(found, fix=no_fix(prose, found.fix))


def _difference(expected: SampleReading, outcome: Outcome) -> str | None:
    """Say in a clause how another process's samples differ. Both have read without workers."""
    reading = outcome.last(SampleReading)
    if reading is None:
        if outcome.failure is None:
            return None
        first_line = str(outcome.failure).splitlines()[0].strip()
        return f"reading fails with {first_line:.120}"
    if expected.streams and reading.streams:
        what = _differing_item(expected, reading)
    elif reading.samples.keys() != expected.samples.keys():
        what = "len(dataset)"
    else:
        what = _differing_sample(expected, [reading.samples], set())
    return f"{what} differs" if what else None


def _differing_item(expected: SampleReading, reading: SampleReading) -> str | None:
    """Name a part of a stream's item that differs between two processes, and is not random."""
    for part in parts_of(expected.streams[0] + reading.streams[0]):
        ours = column(expected.streams[0], part)
        theirs = column(reading.streams[0], part)
        if _repeats_in_second_pass(expected, part) and _repeats_in_second_pass(reading, part):
            for number, (own, other) in enumerate(zip(ours, theirs, strict=False)):
                if own != other:
                    return f"item {number}{part}"
        # A stream over one open file goes on in its second pass, so nothing repeats. But if one
        # process skips the file's header and the other does not, the same items come later there.
        start = ours[:_TELLING_RUN]
        later_runs = (theirs[shift : shift + _TELLING_RUN] for shift in range(1, len(theirs)))
        if len(set(start)) == _TELLING_RUN and start in later_runs:
            return f"item 0{part}"
    return None


def _repeats_in_second_pass(reading: SampleReading, part: str) -> bool:
    pairs = zip(*reading.streams, strict=False)
    return all(first.get(part) == second.get(part) for first, second in pairs)


def _mismatches(trials: TrialResults) -> Iterator[Finding]:
    expected = trials.expected
    if expected is None:
        return
    seeded = _seeded_parts(trials)
    by_method = {}
    for method, readings in trials.readings().items():
        sample = _differing_sample(expected, [reading.samples for reading in readings], seeded)
        if sample:
            by_method[method] = sample
    if by_method:
        message = (
            f"{next(iter(by_method.values()))} is the same at every read without workers, but "
            f"differs in a worker under {listed(by_method)}."
        )
        yield finding("sample-mismatch", "dataset", message, _WORKER_FIX)
    sample = _differing_sample(expected, [expected.overlapped], set())
    if sample:
        message = f"{sample} is the same at every read on its own, but differs under Concurrent."
        yield finding("sample-mismatch", "dataset", message, _CONCURRENT_FIX)


def _seeded_parts(trials: TrialResults) -> set[str]:
    parts: set[str] = set()
    for readings in trials.readings().values():
        for reading in readings:
            parts |= reading.seeded
    return parts


def _differing_sample(
    expected: SampleReading, processes: list[Reads], ignored_parts: set[str]
) -> str | None:
    """Name a part of a sample whose odd reads in these processes chance cannot explain."""
    by_part: dict[str, list[tuple[str, list[bool]]]] = {}
    for reads in processes:
        for part, odd_reads in _odd_reads_by_part(expected, reads, ignored_parts).items():
            by_part.setdefault(part, []).extend(odd_reads.items())
    passes = len(expected.drew)
    for part, samples in sorted(by_part.items()):
        # One sample may be wrong at every read in one worker.
        for index, odd in samples:
            if _chance(odd, passes) < _SIGNIFICANCE:
                return f"dataset[{index}]{part}"
        # Or many samples may be wrong now and then.
        pooled = [is_odd for _, odd in samples for is_odd in odd]
        if _chance(pooled, passes * len(expected.samples)) < _SIGNIFICANCE:
            index = next(index for index, odd in samples if any(odd))
            return f"dataset[{index}]{part}"
    return None


def _odd_reads_by_part(
    expected: SampleReading, reads: Reads, ignored_parts: set[str]
) -> dict[str, _OddReads]:
    """Compare the parts that are the same in all of the reference's passes."""
    if expected.drew and expected.drew[0] and not any(expected.drew[1:]):
        return {}  # the samples are random once in each process, and then cached
    reference = expected.samples
    # If the dataset's length differs, so do the indices.
    reads = {index: passes for index, passes in reads.items() if index in reference}
    first_reads = [passes[0] for passes in (*reference.values(), *reads.values())]
    by_part: dict[str, _OddReads] = {}
    for part in set(parts_of(first_reads)) - ignored_parts:
        if all(len(set(column(passes, part))) == 1 for passes in reference.values()):
            by_part[part] = {}
            for index, passes in reads.items():
                right = reference[index][0].get(part)
                by_part[part][index] = [read.get(part) != right for read in passes]
    return by_part


def _chance(odd: list[bool], reference_reads: int) -> float:
    """Fisher's test: the chance that no odd read falls to the reference, if all are alike."""
    count = sum(odd)
    return math.comb(len(odd), count) / math.comb(len(odd) + reference_reads, count)


def find_stale_epoch(evidence: Evidence) -> Iterator[Finding]:
    """Find a `set_epoch` that persistent workers never see."""
    setters = evidence.inventory.epoch_setters
    keeps_workers = evidence.loader is not None and evidence.loader.persistent_workers
    if setters and keeps_workers and not evidence.starts_no_processes:
        message = (
            "Its set_epoch changes only this process's copy. Persistent workers keep the one that "
            "they started with, so every epoch is like the first."
        )
        fix = loader_fix(Fix.NEW_WORKERS, evidence.loader, persistent_workers=False)
        yield finding("sample-mismatch", setters[0], message, fix)


def epoch_setters(nodes: list[Node]) -> list[str]:
    """Return the paths of the objects whose `set_epoch` changes what their other methods read.

    This goes by their code. A call would change the caller's epoch, where that is in shared memory.
    """
    from torch.utils.data import IterableDataset, Sampler

    is_stream = isinstance(nodes[0].value, IterableDataset)
    paths = []
    for node in nodes:
        kind = type(node.value)
        if not hasattr(kind, "set_epoch"):
            continue
        if issubclass(kind, Sampler) and not is_stream:  # it runs in the main process
            continue
        if not any(map(_sets_epoch_in_workers, node.lineage())) and _keeps_epoch_private(
            node.value
        ):
            paths.append(node.path)
    return paths


def _sets_epoch_in_workers(node: Node) -> bool:
    """True of a dataset whose `__getitem__` gets the epoch with the index, and sets it."""
    return "set_epoch" in attributes_named(type(node.value), ENTRY_METHODS)


def _keeps_epoch_private(value: object) -> bool:
    """Whether `set_epoch` and a worker's methods have an attribute in common that is not shared."""
    kind = type(value)
    entries = set(ENTRY_METHODS)
    if not any(hasattr(kind, name) for name in entries):  # a helper may be entered by any method
        entries = set(dir(kind)) - {"set_epoch", "__init__"}
    in_setter = attributes_named(kind, ["set_epoch"])
    in_both = in_setter & attributes_named(kind, entries)
    attributes = graph.attributes(value)
    common = [attributes.get(name) for name in in_both if not callable(getattr(kind, name, None))]
    if any(map(_is_shared_memory, common)):
        return False
    if "set_epoch" in in_setter:  # it passes the epoch on, to objects that are judged themselves
        return any(type(attribute) in ATOMS for attribute in common)
    return bool(common)


def _is_shared_memory(value: Any) -> bool:
    kind = type(value)
    if is_subclass(kind, "torch", "Tensor"):
        return bool(value.is_shared())
    if is_subclass(kind, "numpy", "ndarray"):
        return value.base is not None and _is_shared_memory(value.base)
    if kind in (mmap.mmap, memoryview):
        return True
    return not {"multiprocessing", "_ctypes"}.isdisjoint(packages_of(kind))
