"""`duplicate-samples`: a stream that yields the same samples in every worker."""

from __future__ import annotations

from collections.abc import Iterator

from lazyres.diagnose.fixes import comment
from lazyres.diagnose.reading.fingerprint import Fingerprint
from lazyres.diagnose.reading.outcome import Trials
from lazyres.diagnose.reading.reader import Reading
from lazyres.diagnose.report import Finding

_FIX = (
    comment("Rename the present __iter__ to _samples, whose order must not be random, and add:")
    + "\ndef __iter__(self):\n    return lazyres.shard(self._samples())"
)


def find(trials: Trials, has_repeated_randomness: bool) -> Iterator[Finding]:
    for readings in trials.readings().values():
        if len(readings) > 1 and all(reading.streams for reading in readings):
            # Samples that are alike only because their generators are have another fix.
            alike = not has_repeated_randomness and _are_alike(readings, None)
            if alike or (trials.expected and _all_read_everything(readings, trials.expected)):
                message = (
                    "Every worker yields the same samples, so an epoch has each sample once for "
                    "each worker. An IterableDataset must split its stream itself."
                )
                yield Finding("duplicate-samples", "dataset", message, _FIX)


def _all_read_everything(readings: list[Reading], expected: Reading) -> bool:
    """Whether each worker read what a single process does, random parts and order aside."""
    first, second = expected.streams
    if expected.stream_ended and all(reading.stream_ended for reading in readings):
        streams = [second, *(reading.streams[0] for reading in readings)]
        fixed = [p for p in _parts(first) if _column(first, p, True) == _column(second, p, True)]
        # A constant beside random data does not show that the data repeats.
        telling = len(fixed) == len(_parts(first)) or any(_varies(first, part) for part in fixed)
        same = all(_column(s, p, True) == _column(first, p, True) for s in streams for p in fixed)
        return bool(first) and telling and same
    count = min(len(first), len(second))
    fixed = [p for p in _parts(first) if _column(first[:count], p) == _column(second[:count], p)]
    # Few values tell enough when whole samples come in the very order of an unsplit stream.
    cycles = first[:count] == second[:count] and any(item != first[0] for item in first[:count])
    if cycles and all(reading.streams[0][:count] == first[:count] for reading in readings):
        return True
    return _are_alike([*readings, expected], fixed)


def _are_alike(readings: list[Reading], parts: list[str] | None) -> bool:
    streams = [reading.streams[0] for reading in readings]
    count = min(map(len, streams))
    first, *others = (stream[:count] for stream in streams)
    parts = _parts(first) if parts is None else parts
    return any(_varies(first, part) for part in parts) and all(
        _column(other, part) == _column(first, part) for other in others for part in parts
    )


def _parts(stream: list[Fingerprint]) -> list[str]:
    return sorted({part for item in stream for part in item})


def _column(stream: list[Fingerprint], part: str, in_any_order: bool = False) -> list[str]:
    digests = [item.get(part, "") for item in stream]
    return sorted(digests) if in_any_order else digests


def _varies(stream: list[Fingerprint], part: str) -> bool:
    """Whether a part tells samples apart. Two shares of a stream may well have equal labels."""
    return len(set(_column(stream, part))) > max(1, len(stream) // 2)
