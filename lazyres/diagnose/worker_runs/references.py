"""Reading in a forked child, without workers: what workers, fields and fixes are compared with."""

import os
import sys
from typing import Any

import lazyres
from lazyres.core.inherited import RELEASERS
from lazyres.core.worker import current_process
from lazyres.diagnose import replacing
from lazyres.diagnose.inspection import graph
from lazyres.diagnose.processes import descriptors
from lazyres.diagnose.processes.events import EventLog
from lazyres.diagnose.worker_runs.plan import Plan
from lazyres.diagnose.worker_runs.probe import read_without_workers
from lazyres.retrofit.objects import Node
from lazyres.system import forking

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
