"""`unpicklable`: the deepest attribute that fails to dump or to load."""

import copyreg
import itertools
import pickle
import threading
import types
from collections.abc import Iterator
from typing import Any

from lazyres.diagnose.advice import Fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.inspection import graph
from lazyres.diagnose.inspection.graph import handle_of
from lazyres.diagnose.inspection.pickling import PickleFailure, PickleTester
from lazyres.diagnose.report import ALIKE, Finding, finding
from lazyres.diagnose.rules.pickle_advice import answer_to_dunder, explain
from lazyres.retrofit.methods import own_state
from lazyres.retrofit.objects import Node, container_type

_DEPTH = 40
_FINDINGS = 50
_REPLACING = (Fix.ADOPT, Fix.FIELD, Fix.STAND_IN, Fix.GLOBAL)

_Trusted = dict[int, Any]


def find(evidence: Evidence) -> Iterator[Finding]:
    yield from _find_below(Node(evidence.dataset), evidence)
    yield from _find_below(Node(evidence.plan.collate_fn, "loader.collate_fn"), evidence)
    yield from _find_below(evidence.worker_init_fn, evidence)


def _find_below(root: Node, evidence: Evidence) -> Iterator[Finding]:
    tester = evidence.tester
    if failed := tester.send(root.value):
        for node, cause in itertools.islice(_blame(root, failed, tester, {}), _FINDINGS):
            if len(steps := node.lineage()) >= _DEPTH:
                # A chain that is too long for pickle fails at every step. Name its first.
                kinds = {type(step.value) for step in steps[_DEPTH // 2 :]}
                first = next(step for step in steps if type(step.value) in kinds)
                yield finding("unpicklable", first.path, *explain(first, cause, evidence))
                return
            # A config object with a bad `__getattr__` often nests others. Name the outermost.
            if answer_to_dunder(kind := type(node.value)):
                node = next(step for step in steps if type(step.value) is kind)
            elif not cause.at_dump and graph.holds_handle(node):
                # It reopens the handle as it is loaded, which lmdb refuses here, where that is open
                # already. Only a real worker can tell whether such an object loads.
                continue
            yield _finding(node, cause, evidence)


def _finding(node: Node, cause: PickleFailure, evidence: Evidence) -> Finding:
    """Its path is that of the object which the fix replaces."""
    message, fix = explain(node, cause, evidence)
    whole = graph.made_by_user(node)
    if whole is node or Fix.of(fix) not in _REPLACING:
        return finding("unpicklable", node.path, message, fix)
    part = f"The {type(whole.value).__name__} has a part, {node.path}."
    return finding("unpicklable", whole.path, f"{part} {message}", fix)


def _blame(
    node: Node, failed: PickleFailure, tester: PickleTester, trusted: _Trusted
) -> Iterator[tuple[Node, PickleFailure]]:
    """The parts of `node` that fail on their own, then `node` if it still fails without them.

    `trusted` holds the objects above, to which a cycle may lead back, and those already blamed.
    """
    value, blamed, items = node.value, False, 0
    trusted[id(value)] = value
    if not handle_of(value) and len(node.lineage()) < _DEPTH:
        for run in _parts(node, tester):
            if len(run) > 1 and not tester.send([part.value for part in run], trusted):
                continue
            for part in run:
                if cause := tester.send(part.value, trusted):
                    blamed, items = True, items + (part.edge == "item")
                    yield from _blame(part, cause, tester, trusted)
                    if items > ALIKE:
                        return
    if blamed or len(trusted) > len(node.lineage()):
        del trusted[id(value)]
        still = tester.send(value, trusted)
        trusted[id(value)] = value
        if still is None:
            return
        failed = still
    yield node, failed


def _parts(node: Node, tester: PickleTester) -> Iterator[list[Node]]:
    """What pickle would take from an object, in runs that can be tested at once."""
    value = node.value
    if issubclass(type(value), type | types.FunctionType | types.ModuleType):
        return  # these travel by name
    if type(value) is threading.Condition:
        return  # its `acquire` and `release` are only its lock again
    if container_type(value):
        for chunk in tester.untested_items(value):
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
    stored = graph.attributes(value)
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
