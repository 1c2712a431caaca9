"""Why one object does not pickle, in plain words, and what to do about it."""

import inspect
import sys
import threading
import types
from typing import Any

from lazyres.diagnose import loaders, replacing
from lazyres.diagnose.advice import Advice, Fix, no_fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.inspection.graph import handle_of, holds_handle
from lazyres.diagnose.inspection.pickling import (
    NotImportable,
    PickleFailure,
    kept_alive,
)
from lazyres.diagnose.processes import stacks
from lazyres.diagnose.rules import shared_handle
from lazyres.loading import code
from lazyres.retrofit.objects import Node
from lazyres.retrofit.recipes.base import HandleInfo
from lazyres.system.private.python import can_subclass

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
        remedy = loaders.changed(Fix.SEND_DEFINITIONS, evidence.loader)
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
    if (line := stacks.culprit(failed.failure.frames)) and stacks.users([line]):
        cause += f" ({line.function}, line {line.line} of {line.file})"
    if node.parent is None:
        advice = f"Repair the pickling of {name} until this works:"
        return cause, no_fix(advice, f"pickle.loads(pickle.dumps({node.path}))")
    return cause, replacing.per_worker(node, replacing.UNKNOWN)
