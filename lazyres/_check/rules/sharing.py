"""`shared-handle`: an open file, socket or client that forked workers would share.

`repeated-randomness`: generators that give every worker the same numbers.
"""

import contextlib
import io
import itertools
import socket
import sys
from collections.abc import Iterator
from typing import Any

from lazyres._adopt.recipes.base import HandleInfo
from lazyres._check import advice as replacing
from lazyres._check import evidence as loaders
from lazyres._check import graph
from lazyres._check.advice import Advice, Fix, no_fix
from lazyres._check.descriptors import DescriptorHolder
from lazyres._check.evidence import Evidence, SampleReading
from lazyres._check.graph import handle_of
from lazyres._check.report import ALIKE, Finding, finding, listed
from lazyres._objects import code
from lazyres._objects.bytecode import instructions, names_in
from lazyres._objects.code import packages_of
from lazyres._objects.walk import Node
from lazyres._os.private.python import can_subclass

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


def find_repeated_randomness(evidence: Evidence) -> Iterator[Finding]:
    paths = repeated(evidence)
    if paths:
        others = f" and from {listed(paths[1 : ALIKE + 1])}" if paths[1:] else ""
        message = _MESSAGE.format(others=others)
        yield finding("repeated-randomness", paths[0], message, _fix(evidence))
    can_matter = evidence.plan.worker_init_fn and loaders.seed_of(evidence.loader) is None
    if can_matter and any(map(_start_alike, evidence.trials.readings().values())):
        path = evidence.worker_init_fn.path
        yield finding("repeated-randomness", path, _SEEDED_ALIKE, _DO_NOT_SEED)


def _start_alike(readings: list[SampleReading]) -> bool:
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

    if not loaders.is_lazyres_loader(evidence.loader):
        return False
    if path.startswith("loader."):
        return True
    if isinstance(evidence.dataset, IterableDataset):
        return False  # it leaves alone those that may order the stream
    return loaders.seed_of(evidence.loader) is not None or not _keeps_copies(evidence.dataset)


def _is_repeated(path: str, readings: list[SampleReading]) -> bool:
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
    if loaders.is_lazyres_loader(evidence.loader) or not loaders.has_stock_class(evidence.loader):
        return SEED_IN_WORKER
    if evidence.inventory.torch_generators and evidence.with_pickling:
        return SEED_IN_WORKER  # a torch.Generator does not even reach such workers
    return loaders.loader_fix(Fix.RESEED, evidence.loader)


def _keeps_copies(dataset: object) -> bool:
    from lazyres._loader.concurrent import Concurrent, options_of

    return isinstance(dataset, Concurrent) and not options_of(dataset).reseed


_EDGES = {"class": ", kept on the class", "variable": ", which the dataset's code names"}
_HARM = "would all use this very one, and can get errors or each other's bytes from it."


def find_shared_handle(evidence: Evidence) -> Iterator[Finding]:
    """By type. That needs no sample, and holds also for a client that has not connected yet."""
    for node in evidence.nodes:
        handle = handle_of(node.value)
        if not (handle and handle.shared and _is_shared(evidence, node.value, handle)):
            continue
        if _is_reopened_by_hand(node, evidence.plan.worker_init_fn) and not evidence.uses_threads:
            continue
        holder = graph.made_by_user(node)
        what = handle.kind
        if holder is not node:
            what = f"a {type(holder.value).__name__} with {handle.kind} inside"
        workers = "Thread workers" if evidence.uses_threads else "Forked workers"
        message = f"It is {what}{_EDGES.get(holder.anchor().edge, '')}. {workers} {_HARM}"
        yield finding("shared-handle", holder.path, message, fix_for(node, handle))


def _is_shared(evidence: Evidence, value: Any, handle: HandleInfo) -> bool:
    if _is_sqlite_in_memory(value):
        return False
    if evidence.uses_threads:  # h5py, zipfile and most clients have locks of their own
        return handle.per == "thread" or issubclass(type(value), io.IOBase)
    if evidence.starts_no_processes:
        return False
    # Of all handles, only a socket arrives in a spawned worker as the very same one.
    is_forked = not evidence.methods or "fork" in evidence.methods
    return is_forked or issubclass(type(value), socket.socket)


def _is_sqlite_in_memory(value: Any) -> bool:
    """A fork copies such a database, and no field could build it again."""
    with contextlib.suppress(Exception):  # a connection may refuse any thread but its own
        if "sqlite3" in packages_of(type(value)):
            # A plain cursor, since the connection's own may have a `row_factory`.
            cursor = sys.modules["sqlite3"].Cursor(getattr(value, "connection", value))
            return not any(path for *_, path in cursor.execute("PRAGMA database_list"))
    return False


def find_touched(evidence: Evidence) -> Iterator[Finding]:
    """By what a forked worker's reads did, for handles of no known type."""
    forked = evidence.trials.workers.get("fork", ())
    by_path = {each.path: each for outcome in forked for each in outcome.all(DescriptorHolder)}
    for path, shared in by_path.items():
        what = "sends on a connection to" if shared.use.is_socket else "moves the position in"
        message = (
            f"Reading a sample {what} {shared.use.name}, which this process has open. "
            f"Forked workers {_HARM}"
        )
        if evidence.can_spawn and not shared.is_number:
            fix = loaders.with_spawn(evidence.loader)
        else:
            fix = shared.fix or no_fix("Open it in a field, or close it before workers start.")
        yield finding("shared-handle", path, message, fix)


def fix_for(node: Node, handle: HandleInfo) -> Advice:
    root = node.lineage()[0]
    owner = replacing.expression(root)
    is_reachable = root is not node and graph.public_holder(node) is node
    can_adopt = replacing.is_on_instance(node) and can_subclass(type(root.value))
    if handle.reopenable and is_reachable and can_adopt and owner:
        return Fix.ADOPT(owner=owner)
    return replacing.per_worker(node, handle)


def _is_reopened_by_hand(node: Node, worker_init_fn: object) -> bool:
    """Whether `worker_init_fn` assigns it, or a method names both it and `getpid`.

    If workers read through the inherited one all the same, `find_touched` sees that.
    """
    anchor = graph.public_holder(node).anchor()
    if anchor.parent is None:
        return False
    name, holder = anchor.name, anchor.parent.value
    kind: type = type(holder)
    at_start = list(code.functions_in(worker_init_fn))
    at_start += code.methods_reached(kind, [n for f in at_start for n in names_in(f.__code__)[1]])
    steps = (step for function in at_start for step in instructions(function.__code__))
    if any(s.opname in ("STORE_ATTR", "STORE_GLOBAL") and s.argval == name for s in steps):
        return True
    functions = [*code.methods(kind), *code.functions_in(holder)]
    return any({"getpid", name} <= set().union(*names_in(f.__code__)) for f in functions)
