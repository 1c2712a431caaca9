"""Descriptors (`worker-error`) or memory (`large-object`) that grow with each sample."""

import math
from collections.abc import Iterator

from lazyres.core.sizes import format_size
from lazyres.diagnose.advice import no_fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.inspection.sizes import LARGE
from lazyres.diagnose.report import Finding, finding
from lazyres.diagnose.worker_runs.growth import Growth

# After fewer samples, it may still be a pool or an `lru_cache` of the usual size that is filling.
_ENOUGH_SAMPLES = 300
# Below this, what the allocator keeps for itself could explain it.
_LEAST_BYTES = 8 * 10**6

_FIX = no_fix(
    "Bound what a worker keeps. Close each file after its sample, or open files and HDF5 datasets "
    "(each has a chunk cache) in a lazyres.pool. Give a cache a size, as functools.lru_cache does."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    if found := next(filter(_is_certain, _all(evidence)), None):
        yield from _judged(found, evidence)


def doubts(evidence: Evidence) -> Iterator[str]:
    if (every := _all(evidence)) and not any(map(_is_certain, every)):
        yield from (f"{f.message} It may also level off." for f in _judged(every[0], evidence))


def _all(evidence: Evidence) -> list[Growth]:
    return [each for _, outcome in evidence.trials.outcomes() for each in outcome.all(Growth)]


def _is_certain(found: Growth) -> bool:
    is_much = found.total.memory >= LARGE or found.total.files >= found.file_limit / 2
    return is_much or found.samples >= _ENOUGH_SAMPLES


def _judged(found: Growth, evidence: Evidence) -> Iterator[Finding]:
    samples, length, total, rate, limit, path = found
    workers = getattr(evidence.loader, "num_workers", 0) or evidence.plan.num_workers
    files = rate.files * (length or math.inf) / workers
    if rate.files > 0 and files >= limit:
        count = f"{files:.0f} in an epoch" if length else "ever more"
        message = (
            f"A worker opened {total.files:.0f} files in {samples} samples and kept them. At that "
            f"rate each has {count}, and fails at a limit of {limit}."
        )
        yield finding("worker-error", path, message, _FIX)
    elif total.memory >= (_LEAST_BYTES if length else LARGE):
        message = (
            f"A worker's memory grew by {format_size(total.memory)} in {samples} samples, and "
            f"still by {format_size(rate.memory)} with each."
        )
        if length is not None:
            size = format_size(rate.memory * length)
            message += f" At that rate the workers take {size} in an epoch of {length} samples."
        if length is None or rate.memory * length >= LARGE:
            yield finding("large-object", path, message, _FIX)
