"""Reading in a forked child, without workers: what workers, fields and fixes are compared with.

What a process of a trial does once it has the dataset: as a worker, or to be compared with one.

A worker reads in `worker_init_fn`, and records that in an event log. Through the loader's own queue
an error or a sample that cannot be pickled would be lost, and the loader would hang.

Which of a dataset's objects is behind a descriptor that a read has used.
"""

import gc
import os
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import lazyres
from lazyres._check import advice as replacing
from lazyres._check import descriptors, graph
from lazyres._check.advice import Advice
from lazyres._check.events import EventLog, Mark, Step, Touched
from lazyres._check.plan import Plan
from lazyres._check.report import ALIKE
from lazyres._check.samples import SampleReader, Watch
from lazyres._fields.inherited import RELEASERS
from lazyres._objects import code
from lazyres._objects.walk import Node, container_type, packages_of, values
from lazyres._os import processes as forking
from lazyres._os.private.multiprocessing import run_exit_calls
from lazyres._runtime.sample import Traffic, traffic
from lazyres._runtime.scopes import current_process

# Compiled readers of memory, not of files.
_IN_MEMORY = {"builtins", "collections", "array", "mmap", "_io", "re", "numpy", "torch", "pandas"}
_READS = ("__getitem__", "read", "fetch")


class Shared(NamedTuple):
    touched: Touched
    path: str = "dataset"
    fix: Advice | None = None
    #: The holder is the descriptor's number, which means nothing in a spawned worker.
    is_number: bool = False


def holder_of(touched: Touched, nodes: list[Node]) -> Shared:
    """The attribute with its number, else an object that names its file, else a compiled reader."""
    attributes = [part for node in nodes for part in graph.attribute_nodes(node)]
    numbers = [
        part
        for part in attributes
        if type(part.value) is int and part.value == touched.number and _may_be_descriptor(part.key)
    ]
    named = [node for node in nodes if graph.public(node) is not node and _names(node, touched)]
    compiled = [node for node in nodes if not touched.is_socket and _is_compiled_reader(node.value)]
    for found in (numbers, named, compiled):
        if holders := list(dict.fromkeys(map(graph.made_by_user, found))):
            # With several candidates, a fix could replace the wrong one.
            if len({holder.anchor() for holder in holders}) > 1:
                break
            fix = replacing.per_worker(holders[0], replacing.UNKNOWN)
            return Shared(touched, holders[0].path, fix, found is numbers)
    return Shared(touched)


def _may_be_descriptor(name: str) -> bool:
    return any(word in name.lower() for word in ("fd", "file", "desc", "handle"))


def _names(node: Node, touched: Touched) -> bool:
    held = (
        values(node.value) if container_type(node.value) else graph.attributes(node.value).values()
    )
    name = os.path.basename(touched.name)
    return any(type(item) is str and os.path.basename(item) == name for item in held)


def _is_compiled_reader(value: Any) -> bool:
    kind = type(value)
    if code.own_bases(kind) or not _IN_MEMORY.isdisjoint(packages_of(kind)[:-1] or ["builtins"]):
        return False
    methods = [vars(base)[name] for base in kind.__mro__ for name in _READS if name in vars(base)]
    return any(type(method) is not types.FunctionType for method in methods)


def read_in_worker(plan: Plan, log: EventLog, watch: Callable[[], Watch] | None = None) -> NoReturn:
    with log.catching():
        log.watch()  # torch has just installed crash handlers of its own
        gc.freeze()  # measuring memory collects garbage, and need not go through all of torch
        _read(plan, watch() if watch else None, log)
        log.add(Step("closing its fields"))
    with log.catching():
        run_exit_calls()
        log.add(Mark.FINISHED)
    os._exit(0)


def _read(plan: Plan, watch: Watch | None, log: EventLog) -> None:
    from torch.utils.data import get_worker_info

    info: Any = get_worker_info()
    reader = SampleReader(info.dataset, plan, log, info, watch)
    try:
        if plan.worker_init_fn is not None:
            log.add(Step("running worker_init_fn"))
            plan.worker_init_fn(info.id)
        traffic.set(counts := Traffic())
        reader.run()
        if counts.requests or counts.cache_hits:
            log.add(Mark.READ_OBJECTS)
    finally:  # an error may be only the effect of a shared descriptor
        if watch:
            watch.look()
            for touched in watch.touched[:ALIKE]:
                log.add(holder_of(touched, reader.nearby()))
    if not (watch and watch.touched):
        reader.follow_growth()


def read_without_workers(dataset: Any, plan: Plan, log: EventLog, overlaps: bool = False) -> None:
    """It sees through an outermost `Concurrent`."""
    from lazyres._loader.concurrent import Concurrent

    wrapped = isinstance(dataset, Concurrent)
    inner = dataset.dataset if wrapped else dataset
    reader, started = SampleReader(inner, plan, log, in_batches=not wrapped), time.monotonic()
    with log.catching():
        if len(reader.run().samples) > 1 and overlaps:
            if not wrapped and plan.concurrent_options is None:
                # Nobody has asked it to work under Concurrent, so a deadlock is no finding.
                threading.Timer(3 + 2 * (time.monotonic() - started), os._exit, [1]).start()
            options = plan.concurrent_options or {}
            reader.overlap(dataset if wrapped else Concurrent(dataset, **options))
    run_exit_calls()  # the fields that were built here


assert sys.platform != "win32"


def read_with_fields(has_handles: bool, dataset: Any, plan: Plan, log: EventLog) -> None:
    """As a worker's fields make it: each builds a new value. Also under `Concurrent`."""
    if has_handles:
        descriptors.detach(log.path.parent)
    else:
        descriptors.hang_up()
    read_without_workers(dataset, plan, log, overlaps=True)


def read_as_caller(dataset: Any, plan: Plan, log: EventLog) -> None:
    """As the caller would: a field that has replaced an attribute keeps that attribute's value."""
    descriptors.detach(log.path.parent)
    process = current_process()
    for node in _objects(dataset):
        for field, held in list(graph.field_values(node)):
            if held.user_assigned and held in process.inherited:
                process.inherited.remove(held)  # or building another field would close it
                setattr(node.value, field.key, held.value)
    read_without_workers(dataset, plan, log)


def read_after(fix: str, loader: Any, dataset: Any, plan: Plan, log: EventLog) -> None:
    """Paste a fix, and read in a process that is forked after that, as a worker is."""
    descriptors.detach(log.path.parent)
    # What the fix replaces must not be freed here: a temporary file would delete itself.
    before = {id(node.value): node.value for node in _objects(dataset)}
    scope = replacing.home(dataset)
    given = {"dataset": dataset, "lazyres": lazyres, "loader": loader}
    hidden = {name: scope[name] for name in given if name in scope}
    scope.update(given)
    try:
        exec(fix, scope)
    except lazyres.ResourceError:  # `adopt` needs the fix of another handle first
        return
    dataset = scope["dataset"]
    scope.update(hidden)
    replaced = before.keys() - {id(node.value) for node in _objects(dataset)}
    for release in RELEASERS:
        release(before[key] for key in replaced)
    os.waitpid(forking.fork(lambda: read_without_workers(dataset, plan, log)), 0)


def _objects(dataset: Any) -> list[Node]:
    return list(graph.walk(Node(dataset), graph.MOST_OBJECTS, graph.handle_of))
