"""`unpicklable`: the deepest attribute that fails to dump or to load."""

from __future__ import annotations

import copyreg
import itertools
import pickle
import types
from collections.abc import Iterator
from typing import Any

from lazyres.diagnose.inspection import graph
from lazyres.diagnose.inspection.graph import Node
from lazyres.diagnose.inspection.handles import handle_of
from lazyres.diagnose.inspection.pickling import Courier, Refusal
from lazyres.diagnose.report import ALIKE, Finding
from lazyres.diagnose.rules.pickle_advice import answer_to_dunder, explain
from lazyres.retrofit.hooks import own_state

_DEPTH = 40
_FINDINGS = 50

_Trusted = dict[int, Any]


def find(root: Node, courier: Courier) -> Iterator[Finding]:
    if refusal := courier.send(root.value):
        for node, cause in itertools.islice(_blame(root, refusal, courier, {}), _FINDINGS):
            if len(links := node.lineage()) >= _DEPTH:
                # A chain that is too long for pickle fails at every link. Name its first.
                kinds = {type(link.value) for link in links[_DEPTH // 2 :]}
                first = next(link for link in links if type(link.value) in kinds)
                yield Finding("unpicklable", first.path, *explain(first, cause))
                return
            if answer_to_dunder(kind := type(node.value)):  # a config's sections are configs too
                node = next(link for link in links if type(link.value) is kind)
            yield Finding("unpicklable", node.path, *explain(node, cause))


def _blame(
    node: Node, refusal: Refusal, courier: Courier, trusted: _Trusted
) -> Iterator[tuple[Node, Refusal]]:
    """The parts of `node` that fail on their own, then `node` if it still fails without them.

    `trusted` holds the objects above, to which a cycle may lead back, and those already blamed.
    """
    value, blamed, items = node.value, False, 0
    trusted[id(value)] = value
    if not handle_of(value) and len(node.lineage()) < _DEPTH:
        for run in _parts(node, courier):
            if len(run) > 1 and not courier.send([part.value for part in run], trusted):
                continue
            for part in run:
                if cause := courier.send(part.value, trusted):
                    blamed, items = True, items + (part.place == "item")
                    yield from _blame(part, cause, courier, trusted)
                    if items > ALIKE:
                        return
    if blamed or len(trusted) > len(node.lineage()):
        del trusted[id(value)]
        still = courier.send(value, trusted)
        trusted[id(value)] = value
        if still is None:
            return
        refusal = still
    yield node, refusal


def _parts(node: Node, courier: Courier) -> Iterator[list[Node]]:
    """What pickle would take from an object, in runs that can be tested at once."""
    value = node.value
    if issubclass(type(value), type | types.FunctionType | types.ModuleType):
        return  # these travel by name
    if graph.container_type(value):
        for chunk in courier.doubtful(value):
            yield [Node(item, key, "item", node) for key, item in chunk]
    if type(value).__name__ == "ndarray" and value.dtype.hasobject and value.ndim == 1:
        yield [Node(item, index, "item", node) for index, item in enumerate(value)]
    yield [
        Node(item, name, "attribute", node)
        for name, item in _state(value).items()
        if not graph.is_private(value, name) or name == "__self__"
    ]


def _state(value: Any) -> dict[str, Any]:
    """The attributes that travel, which the class's own `__getstate__` may have chosen."""
    stored = dict(graph.attributes(value))
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        recipe: Any = reduce(value) if reduce else value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        arguments, state = recipe[1], own_state(recipe[2]) if len(recipe) > 2 else None
        pieces = [*arguments, *(state if type(state) is tuple else [state])]
    except Exception:
        return {}  # the object's own fault
    chosen = {id(piece) for piece in pieces}
    travelling = {name: item for name, item in stored.items() if id(item) in chosen}
    for name, item in itertools.chain(*(p.items() for p in pieces if type(p) is dict)):
        if type(name) is str and (name in stored or type(state) is dict):
            travelling[name] = item
    return travelling
