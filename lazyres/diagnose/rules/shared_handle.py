"""`shared-handle`: an open file, socket or client that forked workers would share."""

from __future__ import annotations

from collections.abc import Iterator

from lazyres.diagnose import fixes
from lazyres.diagnose.inspection import code
from lazyres.diagnose.inspection.graph import Node
from lazyres.diagnose.inspection.handles import Handle, handle_of
from lazyres.diagnose.report import Finding

_PLACES = {"class": ", kept on the class", "variable": ", which the dataset's code names"}


def find(nodes: list[Node]) -> Iterator[Finding]:
    for node in nodes:
        handle = handle_of(node.value)
        if handle is None or not handle.shared or _is_reopened_by_hand(node):
            continue
        holder = node.public()
        what = handle.kind
        if holder is not node:
            what = f"a {type(holder.value).__name__} with {handle.kind} inside"
        message = (
            f"It is {what}{_PLACES.get(holder.anchor().place, '')}. Forked workers would all use "
            "this very one, and can get errors or each other's bytes from it."
        )
        yield Finding("shared-handle", holder.path, message, fix(node, handle))


def fix(node: Node, handle: Handle) -> str:
    holder = node.public()
    if holder is not node:
        advice = "Build it in each worker. Fill in the dots with the code that makes it:"
        return fixes.declare(holder, fixes.lazily(fixes.UNKNOWN), advice)
    if handle.reopenable and all(n.place not in _PLACES for n in node.lineage()):
        return f"{fixes.comment('Let each worker open its own:')}\nlazyres.adopt(dataset)"
    return fixes.declare(node, handle.field, "Let each worker open its own:")


def _is_reopened_by_hand(node: Node) -> bool:
    """Whether a function of its holder both compares the pid and names it."""
    anchor = node.public().anchor()
    if anchor.parent is None:
        return False
    name, holder = str(anchor.key).rpartition(".")[2], anchor.parent.value
    kind: type = type(holder)
    methods = [function for _, function in code.methods(kind)]
    for function in (*methods, *code.functions_in(holder)):
        if {"getpid", name} <= set().union(*code.names_in(function.__code__)):
            return True
    return False
