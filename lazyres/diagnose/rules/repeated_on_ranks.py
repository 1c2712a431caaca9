"""`duplicate-samples`: a stream that gives every rank of a process group the same samples.

A rank may have been given its own files, so its code does not tell whether the stream is divided.
Ranks therefore compare digests of what their workers read. They do so through the group's store,
because a collective call would hang when only one rank calls `check`.
"""

import json
import sys
import time
from typing import Any

import xxhash

from lazyres.diagnose.advice import no_fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.report import Finding, finding
from lazyres.diagnose.rules.duplicate_samples import column, parts_of, varies
from lazyres.diagnose.worker_runs.fingerprint import Fingerprint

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

    from lazyres.system.private.torch import process_group_store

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
