"""`shared-handle`: an open file, socket or client that forked workers would share."""

import contextlib
import dis
import io
import socket
import sys
from collections.abc import Iterator
from typing import Any

from lazyres.diagnose import loaders, replacing
from lazyres.diagnose.advice import Advice, Fix, no_fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.inspection import graph, methods
from lazyres.diagnose.inspection.graph import handle_of
from lazyres.diagnose.report import Finding, finding
from lazyres.diagnose.worker_runs.holders import Shared
from lazyres.loading import code
from lazyres.retrofit.objects import Node, packages_of
from lazyres.retrofit.recipes.base import HandleInfo
from lazyres.system.private.python import can_subclass

_EDGES = {"class": ", kept on the class", "variable": ", which the dataset's code names"}
_HARM = "would all use this very one, and can get errors or each other's bytes from it."


def find(evidence: Evidence) -> Iterator[Finding]:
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
    by_path = {each.path: each for outcome in forked for each in outcome.all(Shared)}
    for path, shared in by_path.items():
        what = "sends on a connection to" if shared.touched.is_socket else "moves the position in"
        message = (
            f"Reading a sample {what} {shared.touched.name}, which this process has open. "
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
    is_reachable = root is not node and graph.public(node) is node
    can_adopt = replacing.is_on_instance(node) and can_subclass(type(root.value))
    if handle.reopenable and is_reachable and can_adopt and owner:
        return Fix.ADOPT(owner=owner)
    return replacing.per_worker(node, handle)


def _is_reopened_by_hand(node: Node, worker_init_fn: object) -> bool:
    """Whether `worker_init_fn` assigns it, or a method names both it and `getpid`.

    If workers read through the inherited one all the same, `find_touched` sees that.
    """
    anchor = graph.public(node).anchor()
    if anchor.parent is None:
        return False
    name, holder = anchor.name, anchor.parent.value
    kind: type = type(holder)
    at_start = list(code.functions_in(worker_init_fn))
    at_start += methods.reached(kind, [n for f in at_start for n in code.names_in(f.__code__)[1]])
    steps = (step for function in at_start for step in dis.get_instructions(function))
    if any(s.opname in ("STORE_ATTR", "STORE_GLOBAL") and s.argval == name for s in steps):
        return True
    functions = [*code.methods(kind), *code.functions_in(holder)]
    return any({"getpid", name} <= set().union(*code.names_in(f.__code__)) for f in functions)
