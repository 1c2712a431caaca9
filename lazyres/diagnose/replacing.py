"""Fixes that put something in the place of one of the dataset's objects, and how they name it."""

import sys
import threading
from typing import Any

from lazyres.diagnose.advice import Advice, Fix, no_fix
from lazyres.diagnose.inspection import graph
from lazyres.loading import code
from lazyres.retrofit.fixes import attribute_for_field, field_for
from lazyres.retrofit.objects import ATOMS, Node, is_dataset
from lazyres.retrofit.recipes.base import HandleInfo
from lazyres.system.private.python import can_subclass

#: For an object of which only the user knows how to make another.
UNKNOWN = HandleInfo("an object", "...")


def home(dataset: Any) -> dict[str, Any]:
    """The globals of the dataset's module, where a fix runs. A Subset is looked through."""
    pending = [dataset]
    for each in pending:
        if code.own_bases(type(each)):
            return getattr(sys.modules.get(type(each).__module__), "__dict__", {})
        if is_dataset(type(each)):
            held = vars(each)
            pending += [held.get("dataset"), *held.get("datasets", ())]
    return {}


def _home_of(node: Node) -> dict[str, Any]:
    return _home_of(node.parent) if node.parent else home(node.value)


def _global(module: str, name: str, scope: dict[str, Any]) -> str:
    found = sys.modules[module]
    if vars(found) is scope:
        return name
    aliases = [alias for alias, value in scope.items() if value is found and alias != "dataset"]
    return f"{aliases[0] if aliases else f'sys.modules[{module!r}]'}.{name}"


def class_name(kind: type, node: Node) -> str | None:
    """How a fix about `node` can name a class. None if it is defined inside a function."""
    scope = _home_of(node)
    found: object = sys.modules.get(kind.__module__)
    if kind is scope.get(name := kind.__name__):
        return name
    for part in kind.__qualname__.split("."):
        found = getattr(found, part, None)
    return _global(kind.__module__, kind.__qualname__, scope) if found is kind else None


def expression(node: Node) -> str | None:
    """Code that gives the object. None for what is in a closure, a set or a function's cache."""
    if node.parent is None:
        return str(node.key) if node.key != "worker_init_fn" else None
    holder = node.parent.value
    if node.edge == "variable":
        module, _, name = node.key.rpartition(".")
        is_global = module in sys.modules and name in vars(sys.modules[module])
        return _global(module, name, _home_of(node)) if is_global else None
    if node.edge == "class":
        kind = holder if issubclass(type(holder), type) else type(holder)
        outer = class_name(next(base for base in kind.__mro__ if node.key in vars(base)), node)
    else:
        outer = expression(node.parent)
    if outer and node.edge == "item":
        is_known = type(node.key) in ATOMS and not issubclass(type(holder), set | frozenset)
        return f"{outer}[{node.key!r}]" if is_known else None
    return f"{outer}.{node.key}" if outer and str(node.key).isidentifier() else None


def target(node: Node) -> str | None:
    """The same, if it can be assigned to."""
    holder = type(node.parent.value) if node.parent else None
    if node.edge == "item" and not hasattr(holder, "__setitem__"):
        return None
    is_frozen = getattr(getattr(holder, "__dataclass_params__", None), "frozen", False)
    return None if is_frozen and node.edge == "attribute" else expression(node)


def is_on_instance(node: Node) -> bool:
    """Whether it travels with the dataset, unlike what is in a global or a class attribute."""
    return all(step.edge not in ("variable", "class") for step in node.lineage())


def per_worker(node: Node, handle: HandleInfo) -> Advice:
    """Let each worker make its own of what `node` holds, as `handle.source` does."""
    whole = graph.made_by_user(node)
    if whole is not node:
        node, handle = whole, UNKNOWN
    if node.parent and type(node.parent.value) is threading.local:
        node, handle = node.parent, HandleInfo("a threading.local", "threading.local()")
    if node.parent is None:
        return no_fix("Keep it in a field of a Dataset class:", f"resource = {field_for(handle)}")
    owner, kind = expression(node.parent), type(node.parent.value)
    takes_field = attribute_for_field(node) is node and can_subclass(kind)
    if is_on_instance(node) and takes_field and owner and expression(node):
        return Fix.FIELD(owner=owner, name=node.key, field=field_for(handle))
    field = handle.source
    if handle.per:
        source = "..." if handle.source.startswith("self.") else handle.source
        field = f"lambda: {source}" + ', per="thread"' * (handle.per == "thread")
    if name := target(node):
        return (Fix.STAND_IN if is_on_instance(node) else Fix.GLOBAL)(target=name, field=field)
    advice = "It cannot be replaced from outside. Where your code makes it, write instead:"
    return no_fix(advice, f"lazyres.per_worker({field})")
