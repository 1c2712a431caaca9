"""`unpicklable`: the deepest attribute that fails to dump or to load.

Why one object does not pickle, in plain words, and what to do about it.
"""

import copyreg
import inspect
import itertools
import pickle
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from lazyres._adopt.methods import own_state
from lazyres._adopt.recipes.base import HandleInfo
from lazyres._check import advice as replacing
from lazyres._check import events as stacks
from lazyres._check import evidence as loaders
from lazyres._check import graph
from lazyres._check.advice import Advice, Fix, no_fix
from lazyres._check.evidence import Evidence
from lazyres._check.graph import handle_of, holds_handle
from lazyres._check.pickling import NotImportable, PickleFailure, PickleTester, kept_alive
from lazyres._check.report import ALIKE, Finding, finding
from lazyres._check.rules import sharing as shared_handle
from lazyres._objects import code
from lazyres._objects.walk import Node, container_type
from lazyres._os.private.python import can_subclass

_WORKERS = "spawn and forkserver workers"
_SHORT = 256
_REBUILT = {
    type(threading.Lock()): "threading.Lock()",
    type(threading.RLock()): "threading.RLock()",
    threading.Condition: "threading.Condition()",
    threading.Event: "threading.Event()",
    threading.local: "threading.local()",
}


def explain(node: Node, failed: PickleFailure, evidence: Evidence) -> tuple[str, Advice]:
    """The message and the fix."""
    if handle := handle_of(node.value):
        cause = f"It cannot be pickled for {_WORKERS}"
        remedy = shared_handle.fix_for(node, handle)
    else:
        cause, remedy = (
            _definition(node, failed, evidence)
            or _getattr(node)
            or _known(node, failed)
            or _other(node, failed)
        )
    if failed.failure.kind == NotImportable.__name__:
        return f"{cause}.", remedy
    return f"{cause}:\n{failed.failure}", remedy


def _definition(node: Node, failed: PickleFailure, evidence: Evidence) -> tuple[str, Advice] | None:
    """A function or a class that workers cannot import, or an instance of such a class."""
    thing, failure = node.value, failed.failure
    if type(thing) is not types.FunctionType:
        thing = thing if issubclass(type(thing), type) else type(thing)
        is_unfound = failure.kind in (NotImportable.__name__, "PicklingError")
        if thing.__module__ == "builtins" or thing.__qualname__ not in failure.text:
            return None
        if not is_unfound and "local object" not in failure.text:
            return None
    name = thing.__name__
    if name == "<lambda>":
        cause = "It is a lambda, which has no name"
    elif failure.kind == NotImportable.__name__:
        cause = failure.text
    elif "<locals>" in thing.__qualname__:
        cause = f"{name} is defined inside a function"
    else:
        cause = f"{thing.__module__}.{thing.__qualname__} is missing or has been defined anew"
    if not evidence.tester.can_send_by_value(thing):
        remedy = no_fix(
            f"Define {name} at the top level of a module that workers can import through sys.path, "
            "and keep what it needs in attributes or arguments."
        )
    elif _is_sent_by_adopt(node):
        remedy = Fix.SEND_LAMBDAS()
    else:
        remedy = loaders.loader_fix(Fix.SEND_DEFINITIONS, evidence.loader)
    return f"{cause}, so {_WORKERS} cannot import it", remedy


def _is_sent_by_adopt(node: Node) -> bool:
    """`adopt` looks for them near the top of a dataset, and only at the start of a long list."""
    root, *steps = node.lineage()
    if root.key != "dataset" or not steps or not can_subclass(type(root.value)):
        return False
    holders = [step.parent.value for step in steps if step.edge == "item" and step.parent]
    is_lambda = type(node.value) is types.FunctionType and "<" in node.value.__qualname__
    return is_lambda and all(len(holder) <= _SHORT for holder in holders)


def _getattr(node: Node) -> tuple[str, Advice] | None:
    kind = type(node.value)
    if (behaviour := answer_to_dunder(kind)) is None:
        return None
    cause = (
        f"{kind.__name__}.__getattr__ {behaviour} when pickle asks for a method that is missing, "
        "such as __setstate__"
    )
    if code.is_library(kind.__module__) and holds_handle(node):  # such as a temporary file
        return cause, replacing.per_worker(node, replacing.UNKNOWN)
    if name := replacing.class_name(
        next(b for b in kind.__mro__ if "__getattr__" in vars(b)), node
    ):
        return cause, Fix.GETATTR(kind=name)
    return cause, no_fix("Make it raise AttributeError for names that start and end with __.")


def answer_to_dunder(kind: Any) -> str | None:
    """What `__getattr__` does on a blank instance, which is what pickle has while it loads.

    None if it behaves, or if there is no `__getattr__`.
    """
    if inspect.getattr_static(kind, "__getattr__", None) is None:
        return None
    try:
        base = next(b for b in kind.__mro__ if isinstance(b.__new__, types.BuiltinFunctionType))
        blank = base.__new__(kind)
    except TypeError:
        return None
    kept_alive.append(blank)
    try:
        answer = kind.__getattr__(blank, "__missing_method__")
    except AttributeError:
        return None
    except RecursionError:
        return "calls itself without end"
    except Exception as error:
        return f"raises {type(error).__name__}"
    return "returns None" if answer is None else f"returns a {type(answer).__name__}"


def _known(node: Node, failed: PickleFailure) -> tuple[str, Advice] | None:
    value, kind, target = node.value, type(node.value), replacing.target(node)
    cause = f"It is a {kind.__name__} object, which cannot be pickled for {_WORKERS}"
    made = _REBUILT.get(kind)
    if kind is types.ModuleType:
        made = f"importlib.import_module({value.__name__!r})"
    if made and not (kind is threading.Event and value.is_set()):
        return cause, replacing.per_worker(node, HandleInfo(kind.__name__, made))
    if kind.__name__ in ("dict_keys", "dict_values", "dict_items") and target:
        return cause, Fix.KEEP_ITEMS(target=target)
    if kind is types.GeneratorType:
        return cause, no_fix("Keep a list of its items, or make the generator in __iter__.")
    if issubclass(kind, sys.modules["torch"].Tensor) and value.requires_grad and target:
        cause = f"It is part of an autograd graph, which cannot be sent to {_WORKERS}"
        return cause, Fix.DETACH(target=target)
    if "fork context" in failed.failure.text:
        cause = f"It holds a lock that was made for fork, which {_WORKERS} cannot use"
        advice = "Make it from this context, which serves every start method:"
        return cause, no_fix(advice, 'multiprocessing.get_context("spawn")')
    return None


def _other(node: Node, failed: PickleFailure) -> tuple[str, Advice]:
    name = type(node.value).__name__
    does = "cannot be pickled for" if failed.at_dump else "pickles, but then fails to load in"
    cause = f"This {name} {does} {_WORKERS}"
    if (line := stacks.culprit(failed.failure.frames)) and stacks.user_frames([line]):
        cause += f" ({line.function}, line {line.line} of {line.file})"
    if node.parent is None:
        advice = f"Repair the pickling of {name} until this works:"
        return cause, no_fix(advice, f"pickle.loads(pickle.dumps({node.path}))")
    return cause, replacing.per_worker(node, replacing.UNKNOWN)


_DEPTH = 40
_FINDINGS = 50
_REPLACING = (Fix.ADOPT, Fix.FIELD, Fix.STAND_IN, Fix.GLOBAL)

_Trusted = dict[int, Any]


def find_unpicklable(evidence: Evidence) -> Iterator[Finding]:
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
