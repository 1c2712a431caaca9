"""Fixes that put something in the place of one of the dataset's objects, and how they name it.

Every fix that `check` can print. tests/diagnose/test_fixes.py fails for one that has no proof.

A fix is Python, with its prose in comments. It writes no file and changes no sample. It runs as
printed with `dataset`, `lazyres` and the globals of the dataset's module, and `loader` if that was
checked. Where no such code is known, `no_fix` says so.
"""

from __future__ import annotations

import ast
import enum
import re
import sys
import textwrap
import threading
from typing import Any, NewType

from lazyres._adopt.recipes.base import (
    HandleInfo,
    attribute_for_field,
    call,
    field_for,
    imports_for,
)
from lazyres._check import graph
from lazyres._objects import code
from lazyres._objects.code import is_dataset
from lazyres._objects.walk import ATOMS, Node
from lazyres._os.private.python import can_subclass

Advice = NewType("Advice", str)

_AT_IMPORT = "It must run at import, at the top level of a module, to reach spawned workers"
_LOADER = "loader = lazyres.DataLoader({arguments})"
_GUARDED = """\
def guarded_getattr(self, name, lookup={kind}.__getattr__):
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(name)
    return lookup(self, name)

{kind}.__getattr__ = guarded_getattr"""
_SHARDED = """\
class {name}({kind}):
    def __iter__(self):
        return lazyres.shard(super().__iter__())

# Or make the dataset from that class:
dataset.__class__ = {name}"""
_LOCAL_COPY = """\
import os
store = lazyres.per_worker({store})

with store.path(os.path.relpath(path, {root!r}).replace(os.sep, "/")) as copy:
    sample = read(copy)"""


class Fix(enum.Enum):
    """Its prose, and the template of its code."""

    ADOPT = "Let each worker open its own:", "lazyres.adopt({owner})"
    FIELD = "Let each worker make its own:", "lazyres.adopt({owner}, {name}={field})"
    STAND_IN = "Let each worker build its own:", "{target} = lazyres.per_worker({field})"
    GLOBAL = (
        f"Assign this in the place of the present value. {_AT_IMPORT}:",
        "{target} = lazyres.per_worker({field})",
    )
    SHARE = "Keep one read-only copy for all workers:", "{assignments}"
    RESEED = (
        "This loader seeds those generators anew for each worker and epoch. If a framework builds "
        "the loader, give it lazyres.Concurrent(dataset) instead:",
        _LOADER,
    )
    SHARD = (
        "Give each worker its share. In a distributed run, shard also asks for rank and "
        "world_size: pass the real ones, or 0 and 1 if each rank has its own data already. "
        f"The class goes below the dataset's. {_AT_IMPORT}:",
        _SHARDED,
    )
    GETATTR = f"Raise AttributeError for dunder names. {_AT_IMPORT}:", _GUARDED
    KEEP_ITEMS = "Keep the items themselves:", "{target} = list({target})"
    DETACH = "Keep only the numbers:", "{target} = {target}.detach()"
    SEND_LAMBDAS = "An adopted dataset takes its lambdas along:", "lazyres.adopt(dataset)"
    SEND_DEFINITIONS = (
        "Define it at the top level of a module, or let this loader send it to the workers:",
        _LOADER,
    )
    SPAWN = (
        "Spawned workers inherit no threads, locks or open files. They import the script, so make "
        'the loader under `if __name__ == "__main__":`, and then check it:',
        _LOADER,
    )
    NO_WORKERS = (
        'Where processes cannot start, this loader reads without workers. Add concurrency="auto" '
        "to overlap remote reads:",
        _LOADER,
    )
    NEW_WORKERS = "Start new workers for each epoch, after set_epoch:", _LOADER

    def __call__(self, **values: str) -> Advice:
        prose, template = self.value
        code = template.format(**values)
        imports = imports_for(f"field({values.get('field', '')})") + ["import sys"] * (
            "sys.modules[" in code
        )
        blank = ["# Fill in the dots with the code that makes it."] * has_blank(code)
        return Advice("\n".join([_comment(prose), *blank, *imports, code]))

    @classmethod
    def of(cls, text: str) -> Fix | None:
        return next((fix for fix in cls if text.startswith(_comment(fix.value[0]))), None)


def with_fields_together(fixes: list[str]) -> dict[str, Advice]:
    """For each fix that gives an object a field, one with all its fields: `adopt` refuses fewer."""
    by_owner: dict[str, dict[str, str]] = {}
    for fix in fixes:
        if Fix.of(fix) is Fix.FIELD:
            match = re.search(r"^lazyres\.adopt\((.+?), (\w+=.*)\)$", fix, re.MULTILINE)
            if match is not None:
                by_owner.setdefault(match[1], {})[fix] = match[2]
    together: dict[str, Advice] = {}
    for owner, fields in by_owner.items():
        name, _, field = ", ".join(fields.values()).partition("=")
        together |= dict.fromkeys(fields, Fix.FIELD(owner=owner, name=name, field=field))
    return together


def no_fix(prose: str, example: str = "") -> Advice:
    """Only comments: what to do by hand, and perhaps code to start from."""
    shown = [f"#     {line}" for line in example.splitlines() if not line.startswith("#")]
    return Advice("\n".join([_comment(f"No safe fix is known. {prose}"), *shown]))


def local_copy(root: str, url: str, options: dict[str, object]) -> Advice:
    """Only the user can change the line that calls the library."""
    example = _LOCAL_COPY.format(store=call("lazyres.object_store", url, **options), root=root)
    prose = "Give it a local copy by hand. Put the first lines at the top level of the module"
    blanks = ", and fill in the dots as for `mount`" * has_blank(example)
    return no_fix(f"{prose}{blanks}. Put the block where the file is read:", example)


def has_blank(code: str) -> bool:
    """Whether it has `...` where only the user knows the code."""
    return any(isinstance(n, ast.Constant) and n.value is ... for n in ast.walk(ast.parse(code)))


def _comment(prose: str) -> str:
    return textwrap.fill(prose, 92, initial_indent="# ", subsequent_indent="# ")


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
