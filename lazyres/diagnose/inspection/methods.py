"""Which of a class's methods a worker enters, and what they change."""

import ast
import inspect
import textwrap
import types
from collections.abc import Iterable

from lazyres.loading.code import PARENT_ONLY, functions_in, names_in

_CHANGES = {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse"}
_CHANGES |= {"update", "setdefault", "move_to_end"}
#: The methods through which a worker enters a dataset, a transform or a sampler.
ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__", "forward")


def reached(kind: type, entries: Iterable[str]) -> list[types.FunctionType]:
    """The methods of these names, and those of the same class that they name in turn."""
    names, found = list(entries), []
    for name in names:
        for base in kind.__mro__:
            for function in functions_in(vars(base).get(name)):
                found.append(function)
                names += names_in(function.__code__)[1] - {*names, *PARENT_ONLY}
    return found


def named(kind: type, entries: Iterable[str]) -> set[str]:
    """The attributes that those methods name."""
    return {name for function in reached(kind, entries) for name in names_in(function.__code__)[1]}


def changes_in_place(function: types.FunctionType, name: str) -> bool:
    """Whether it has `x.name[key] = ...`, `x.name.append(...)`, `shuffle(x.name)` or the like."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return False
    changed: list[ast.expr] = []
    for node in ast.walk(tree):
        if (isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)) or (
            isinstance(node, ast.Attribute) and node.attr in _CHANGES
        ):
            changed.append(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("shuffle"):
            changed += node.args
    return any(ast.unparse(target).partition("[")[0].split(".")[-1] == name for target in changed)
