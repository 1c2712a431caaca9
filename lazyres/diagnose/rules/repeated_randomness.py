"""`repeated-randomness`: generators that give every worker the same numbers."""

import itertools
from collections.abc import Iterator

from lazyres.diagnose import loaders
from lazyres.diagnose.advice import Advice, Fix, no_fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.report import ALIKE, Finding, finding, listed
from lazyres.diagnose.worker_runs.plan import Reading

_MESSAGE = (
    "Every worker draws the same numbers from this generator{others}, and again in each epoch. The "
    "stock loader seeds only the global generators of random, NumPy and torch."
)
# Code that seeded each generator from `torch.initial_seed()` would make them all draw alike.
SEED_IN_WORKER = no_fix(
    "Build the generator in each worker, in a field. Make its seed from torch.initial_seed() and "
    "from a number that no other generator is given: two with the same seed draw the same numbers, "
    "and the global ones have torch.initial_seed() itself. But leave alone a generator that "
    "orders a stream before it is split: that one must be alike in all workers."
)
_ALLOW_RESEEDING = no_fix("Unless you want the same numbers, take reseed=False out of Concurrent.")
_SEEDED_ALIKE = (
    "It leaves a global generator in the same state in every worker, so they all draw the same "
    "numbers, and again in each epoch."
)
_DO_NOT_SEED = no_fix(
    "Take the seeding out of it. The loader has already seeded random, NumPy and torch, for each "
    "worker and epoch. To repeat a run, call torch.manual_seed in the main process."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    paths = repeated(evidence)
    if paths:
        others = f" and from {listed(paths[1 : ALIKE + 1])}" if paths[1:] else ""
        message = _MESSAGE.format(others=others)
        yield finding("repeated-randomness", paths[0], message, _fix(evidence))
    can_matter = evidence.plan.worker_init_fn and loaders.seed_of(evidence.loader) is None
    if can_matter and any(map(_start_alike, evidence.trials.readings().values())):
        path = evidence.worker_init_fn.path
        yield finding("repeated-randomness", path, _SEEDED_ALIKE, _DO_NOT_SEED)


def _start_alike(readings: list[Reading]) -> bool:
    """Later passes have other seeds. If they give the same samples, each sample seeds itself."""
    first, *others = readings
    is_random = any(read != reads[0] for reads in first.samples.values() for read in reads)
    return is_random and any(first.first_states & other.first_states for other in others)


def repeated(evidence: Evidence) -> list[str]:
    found = [
        path
        for readings in evidence.trials.readings().values()
        for path in (readings[0].states if len(readings) > 1 else ())
        if _is_repeated(path, readings) and not _is_reseeded(path, evidence)
    ]
    return list(dict.fromkeys(found))


def _is_reseeded(path: str, evidence: Evidence) -> bool:
    """Whether `lazyres.DataLoader` seeds it. It does so for batches, of which a trial has none."""
    from torch.utils.data import IterableDataset

    if not loaders.is_ours(evidence.loader):
        return False
    if path.startswith("loader."):
        return True
    if isinstance(evidence.dataset, IterableDataset):
        return False  # it leaves alone those that may order the stream
    return loaders.seed_of(evidence.loader) is not None or not _keeps_copies(evidence.dataset)


def _is_repeated(path: str, readings: list[Reading]) -> bool:
    # What comes before `shard` has to be alike in all workers.
    if any(path in source.generators for source in readings[0].sources):
        return False
    histories = [reading.states.get(path, []) for reading in readings]
    # One that comes back to an earlier state is seeded for each sample, from the index say.
    if any(len(set(states)) < len(states) for states in histories):
        return False
    # One common step is a stream's shuffle before it is split, or a rare seeding by chance.
    return len(set.intersection(*(set(itertools.pairwise(each)) for each in histories))) > 1


def _fix(evidence: Evidence) -> Advice:
    if _keeps_copies(evidence.dataset):
        return _ALLOW_RESEEDING
    if loaders.is_ours(evidence.loader) or not loaders.is_plain(evidence.loader):
        return SEED_IN_WORKER
    if evidence.inventory.torch_generators and evidence.with_pickling:
        return SEED_IN_WORKER  # a torch.Generator does not even reach such workers
    return loaders.changed(Fix.RESEED, evidence.loader)


def _keeps_copies(dataset: object) -> bool:
    from lazyres.loading.concurrent import Concurrent

    return isinstance(dataset, Concurrent) and not dataset._lazyres_reseed
