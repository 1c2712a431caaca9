"""`sample-mismatch`: a deterministic sample that differs in a worker, or under `Concurrent`.

No number of equal reads proves that a sample is deterministic, since an augmentation may be rare.
But augmentation does not care where it runs. So the test is how unlikely it is that all the odd
reads happened in workers by chance.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from lazyres.diagnose.fixes import comment
from lazyres.diagnose.reading.outcome import Trials
from lazyres.diagnose.reading.reader import Reading, Reads
from lazyres.diagnose.report import Finding, listed

_CHANCE = 1e-7

_WORKER_FIX = comment(
    "Make the sample depend on the index and the dataset's attributes alone. Spawned workers do "
    "not see globals or class attributes that were set after import, and their sets have another "
    "order. So in __init__:"
) + ("\nself.setting = SETTING\nself.classes = sorted(set(labels))")
_CONCURRENT_FIX = comment(
    "Other samples run during a wait. Keep a sample's state in local variables, not on self, and "
    "give each sample in flight its own cursor, file or buffer:"
) + ('\nbuffer = lazyres.LazyResource(lambda self: ..., per="thread")')

# For each part of a sample and each index, whether each read was an odd one.
_Odd = dict[str, dict[int, list[bool]]]


def find(trials: Trials) -> Iterator[Finding]:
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
        yield Finding("sample-mismatch", "dataset", message, _WORKER_FIX)
    if expected.overlapped and (found := _mismatch(expected, [expected.overlapped], set())):
        message = f"{found} is the same at every read on its own, but differs under Concurrent."
        yield Finding("sample-mismatch", "dataset", message, _CONCURRENT_FIX)


def doubt(trials: Trials) -> tuple[str, int] | None:
    """A start method and an index that look wrong, on too few reads to be sure."""
    if expected := trials.expected:
        for method, readings in trials.readings().items():
            for reading in readings:
                for by_index in _odd_reads(expected, reading.samples, _seeded(trials)).values():
                    for index, odd in by_index.items():
                        if all(odd):
                            return method, index
    return None


def _seeded(trials: Trials) -> set[str]:
    return {part for each in trials.readings().values() for r in each for part in r.seeded}


def _mismatch(expected: Reading, processes: list[Reads], seeded: set[str]) -> str | None:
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


def _odd_reads(expected: Reading, reads: Reads, seeded: set[str]) -> _Odd:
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
    """That so many odd reads all miss the reference, were they as likely there (Fisher's test)."""
    count = sum(odd)
    return math.comb(len(odd), count) / math.comb(len(odd) + reference_reads, count)
