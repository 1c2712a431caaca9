"""Too little room in /dev/shm, which is an `unsafe-host`. Docker's default is 64 MB."""

import math
import shutil
from collections.abc import Iterator

from lazyres._check.advice import Fix, loader_fix
from lazyres._check.evidence import Evidence
from lazyres._check.report import Finding, finding
from lazyres._runtime.sizes import format_size

_FOLDER = "/dev/shm"
_DEFAULT_PREFETCH = 2
# For a dataset without its loader. Huge samples come in smaller batches, so there is a cap too.
_ASSUMED_BATCH_SIZE = 32
_MOST_ASSUMED_BYTES = 10**9


def find_small_shared_memory(evidence: Evidence) -> Iterator[Finding]:
    if evidence.starts_no_processes or evidence.plan.has_lazyres_loader:
        return
    free = free_shared_memory()
    held = evidence.inventory.tensor_bytes if evidence.with_pickling else 0
    if held > free:
        message = (
            f"{_FOLDER} has {format_size(free)} free. The dataset holds {format_size(held)} of "
            "tensors, which the stock DataLoader sends through it to spawn and forkserver workers."
        )
        yield finding("unsafe-host", "dataset", message, loader_fix(Fix.NO_SHM, evidence.loader))
        return
    in_flight, reason = _batches_in_flight(evidence)
    if held + in_flight > free:
        message = (
            f"{_FOLDER} has {format_size(free)} free, and the stock DataLoader needs about "
            f"{format_size(held + in_flight)} there: {reason}. When it runs out, workers fail or "
            "die of a bus error."
        )
        yield finding("unsafe-host", "dataset", message, loader_fix(Fix.NO_SHM, evidence.loader))


def free_shared_memory() -> float:
    try:
        return shutil.disk_usage(_FOLDER).free
    except OSError:  # only Linux has this folder
        return math.inf


def _batches_in_flight(evidence: Evidence) -> tuple[int, str]:
    """Return the bytes of the batches that exist at once, and how that figure comes about."""
    loader = evidence.loader
    readings = [each for readings in evidence.trials.readings().values() for each in readings]
    # A loader without workers is checked for what it would do with some.
    workers = getattr(loader, "num_workers", 0) or evidence.plan.num_workers
    prefetch = getattr(loader, "prefetch_factor", None) or _DEFAULT_PREFETCH
    count = workers * prefetch + 1  # the training loop holds one more
    settings = f"num_workers={workers} and prefetch_factor={prefetch}"
    if loader is None:
        size = _ASSUMED_BATCH_SIZE * max((each.sample_bytes for each in readings), default=0)
        reason = f"this assumes batch_size={_ASSUMED_BATCH_SIZE}, {settings}, so check the loader"
        return min(count * size, _MOST_ASSUMED_BYTES), reason
    size = max((each.batch_bytes for each in readings), default=0)
    count = min(count, evidence.inventory.batch_count or count)
    return count * size, f"with {settings}, it keeps {count} batches of {format_size(size)}"
