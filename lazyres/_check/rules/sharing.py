"""What all workers have in common, though each needs its own.

`shared-handle` is an open file, socket or client. `repeated-randomness` is a generator's state.
"""

import contextlib
import io
import itertools
import socket
import sys
from collections.abc import Iterator

from lazyres._adopt.recipes import HandleInfo
from lazyres._check import advice, graph
from lazyres._check.advice import Fix, no_fix
from lazyres._check.descriptors import DescriptorHolder
from lazyres._check.evidence import Evidence, SampleReading, is_lazyres_loader
from lazyres._check.report import MOST_ALIKE, Advice, Finding, finding, listed
from lazyres._objects import code
from lazyres._objects.bytecode import assigned_names, names_in
from lazyres._objects.walk import Node

_WHERE_KEPT = {"class": ", kept on the class", "variable": ", which the dataset's code names"}
_HARM = "would all use this very one, and can get errors or each other's bytes from it."

# Code that seeded each generator from `torch.initial_seed()` would make them all draw alike.
SEED_IN_WORKER = no_fix(
    "Build the generator in each worker, in a field. Make its seed from torch.initial_seed() and "
    "from a number that no other generator is given: two with the same seed draw the same numbers, "
    "and the global ones have torch.initial_seed() itself. But leave alone a generator that "
    "orders a stream before it is split: that one must be alike in all workers."
)


def find_shared_handle(evidence: Evidence) -> Iterator[Finding]:
    """Find handles by their type. That needs no sample, and no client has to have connected."""
    for node in evidence.nodes:
        handle = graph.handle_of(node.value)
        if not handle or not _is_shared(node.value, handle, evidence):
            continue
        if not evidence.uses_threads and _is_reopened_by_hand(node, evidence.plan.worker_init_fn):
            continue
        holder = graph.made_by_user(node)
        what = handle.kind
        if holder is not node:
            what = f"a {type(holder.value).__name__} with {handle.kind} inside"
        where = _WHERE_KEPT.get(holder.anchor().edge, "")
        workers = "Thread workers" if evidence.uses_threads else "Forked workers"
        message = f"It is {what}{where}. {workers} {_HARM}"
        yield finding("shared-handle", holder.path, message, advice.handle_fix(node, handle))


def _is_shared(value: object, handle: HandleInfo, evidence: Evidence) -> bool:
    if not handle.shared or _is_sqlite_in_memory(value):
        return False
    if evidence.uses_threads:  # h5py, zipfile and most clients have locks of their own
        return handle.per == "thread" or issubclass(type(value), io.IOBase)
    if evidence.starts_no_processes:
        return False
    # Of all handles, only a socket arrives in a spawned worker as the very same one.
    is_forked = not evidence.methods or "fork" in evidence.methods
    return is_forked or issubclass(type(value), socket.socket)


def _is_sqlite_in_memory(value: object) -> bool:
    """A fork copies such a database, and no field could build it again."""
    with contextlib.suppress(Exception):  # a connection may refuse any thread but its own
        if "sqlite3" in code.packages_of(type(value)):
            connection = getattr(value, "connection", value)
            # The connection's own cursors may have a `row_factory`, so a plain one is made.
            databases = sys.modules["sqlite3"].Cursor(connection).execute("PRAGMA database_list")
            return not any(path for *_, path in databases)
    return False


def _is_reopened_by_hand(node: Node, worker_init_fn: object) -> bool:
    """Whether `worker_init_fn` assigns the handle's attribute, or a method tests it with `getpid`.

    If workers read through the inherited handle all the same, `find_used_descriptor` sees that.
    """
    anchor = graph.public_holder(node).anchor()
    if anchor.parent is None:
        return False
    holder = anchor.parent.value
    if _assigns(worker_init_fn, type(holder), anchor.name):
        return True
    for function in (*code.methods(type(holder)), *code.functions_in(holder)):
        names = names_in(function.__code__)
        if {"getpid", anchor.name} <= names.globals | names.attributes:
            return True
    return False


def _assigns(worker_init_fn: object, kind: type, name: str) -> bool:
    """Whether `worker_init_fn`, or a method of `kind` that it calls, assigns to `name`."""
    functions = list(code.functions_in(worker_init_fn))
    called: set[str] = set()
    for function in functions:
        called |= names_in(function.__code__).attributes
    functions += code.methods_reached(kind, called)
    return any(name in assigned_names(function.__code__) for function in functions)


def find_used_descriptor(evidence: Evidence) -> Iterator[Finding]:
    """Find handles of no known type, by what a forked worker's reads did to their descriptors."""
    holders: dict[str, DescriptorHolder] = {}
    for outcome in evidence.trials.workers.get("fork", ()):
        holders |= {holder.path: holder for holder in outcome.all(DescriptorHolder)}
    for path, holder in holders.items():
        does = "sends on a connection to" if holder.use.is_socket else "moves the position in"
        message = (
            f"Reading a sample {does} {holder.use.name}, which this process has open. "
            f"Forked workers {_HARM}"
        )
        # A bare descriptor's number would mean nothing in a spawned worker.
        if evidence.can_spawn and not holder.is_number:
            fix = advice.with_spawn(evidence.loader)
        else:
            fix = holder.fix or no_fix("Open it in a field, or close it before workers start.")
        yield finding("shared-handle", path, message, fix)


def find_repeated_randomness(evidence: Evidence) -> Iterator[Finding]:
    from lazyres._loader.seeded import seed_of

    paths = repeated_generators(evidence)
    if paths:
        first, *others = paths
        also = f" and from {listed(others[:MOST_ALIKE])}" if others else ""
        message = (
            f"Every worker draws the same numbers from this generator{also}, and again in each "
            "epoch. The stock loader seeds only the global generators of random, NumPy and torch."
        )
        yield finding("repeated-randomness", first, message, _reseeding_fix(evidence))
    # A loader with a seed sets the global generators anew after `worker_init_fn`.
    can_matter = evidence.plan.worker_init_fn and seed_of(evidence.loader) is None
    if can_matter and any(map(_start_alike, evidence.trials.readings().values())):
        message = (
            "It leaves a global generator in the same state in every worker, so they all draw the "
            "same numbers, and again in each epoch."
        )
        fix = no_fix(
            "Take the seeding out of it. The loader has already seeded random, NumPy and torch, "
            "for each worker and epoch. To repeat a run, call torch.manual_seed in the main "
            "process."
        )
        yield finding("repeated-randomness", evidence.worker_init_fn.path, message, fix)


def repeated_generators(evidence: Evidence) -> list[str]:
    """Return the paths of the dataset's own generators that give all workers the same numbers."""
    paths = []
    for readings in evidence.trials.readings().values():
        if len(readings) > 1:
            paths += [path for path in readings[0].states if _is_repeated(path, readings)]
    return [path for path in dict.fromkeys(paths) if not _is_reseeded(path, evidence)]


def _is_repeated(path: str, readings: list[SampleReading]) -> bool:
    # What comes before `shard` has to be alike in all workers.
    if any(path in source.generators for source in readings[0].sources):
        return False
    histories = [reading.states.get(path, []) for reading in readings]
    # A generator that comes back to an earlier state is seeded for each sample, from the index say.
    if any(len(set(states)) < len(states) for states in histories):
        return False
    steps = [set(itertools.pairwise(states)) for states in histories]
    # One common step is a stream's shuffle before it is split, or a rare seeding by chance.
    return len(set.intersection(*steps)) > 1


def _is_reseeded(path: str, evidence: Evidence) -> bool:
    """Whether `lazyres.DataLoader` seeds a generator. A trial has no batches to show that."""
    from torch.utils.data import IterableDataset

    from lazyres._loader.seeded import seed_of

    if not is_lazyres_loader(evidence.loader):
        return False
    if path.startswith("loader."):
        return True
    if isinstance(evidence.dataset, IterableDataset):
        return False  # the loader leaves alone those that may order the stream
    return seed_of(evidence.loader) is not None or not _forbids_reseeding(evidence.dataset)


def _forbids_reseeding(dataset: object) -> bool:
    from lazyres._loader.concurrent import Concurrent, options_of

    return isinstance(dataset, Concurrent) and not options_of(dataset).reseed


def _start_alike(readings: list[SampleReading]) -> bool:
    """Whether samples depend on a global generator that starts alike in all workers."""
    first, *others = readings
    # Later passes have other seeds. If they give the same samples, each sample seeds itself.
    is_random = any(read != reads[0] for reads in first.samples.values() for read in reads)
    return is_random and any(first.first_states & other.first_states for other in others)


def _reseeding_fix(evidence: Evidence) -> Advice:
    if _forbids_reseeding(evidence.dataset):
        return no_fix("Unless you want the same numbers, take reseed=False out of Concurrent.")
    if is_lazyres_loader(evidence.loader) or not advice.has_stock_class(evidence.loader):
        return SEED_IN_WORKER
    if evidence.inventory.torch_generators and evidence.with_pickling:
        return SEED_IN_WORKER  # a torch.Generator does not even reach such workers
    return advice.loader_fix(Fix.RESEED, evidence.loader)
