"""What a class's methods name, read from their bytecode."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from lazyres.core.field import Field
from lazyres.diagnose.sandbox.stacks import is_library_file

# What only these name is of no concern to a worker, which never runs them.
_PARENT_ONLY = {"__init__", "__post_init__", "__new__", "__del__"}


class Names(NamedTuple):
    globals: set[str]
    loaded: set[str]  # attributes
    stored: set[str]


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is installed or built in, and so not the user's to edit."""
    if module in ("__main__", "__mp_main__"):
        return False
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__")
    return is_library_file(file) if file else module in sys.builtin_module_names or not module


def is_dataset(kind: type) -> bool:
    from torch.utils.data import Dataset

    return Dataset in kind.__mro__  # issubclass would ask a DataPipe's metaclass


def own_bases(kind: type) -> list[type]:
    """The classes whose code is the user's, or a dataset's from an installed package."""
    return [
        base
        for base in kind.__mro__
        if not is_library(module := str(base.__module__))
        or (is_dataset(base) and module.partition(".")[0] not in ("torch", "lazyres"))
    ]


@functools.cache
def methods(kind: type) -> list[tuple[str, types.FunctionType]]:
    """The functions of a class that a worker may run, by attribute name."""
    return [
        (name, function)
        for base in own_bases(kind)
        for name, member in vars(base).items()
        if name not in _PARENT_ONLY
        for function in functions_in(member)
    ]


def functions_in(member: Any, depth: int = 8) -> Iterator[types.FunctionType]:
    """The plain functions behind a method, a property, a field or a decorator."""
    kind, inner = type(member), []
    if issubclass(kind, Field):
        inner = [member.factory]
    elif kind is property:
        inner = [member.fget]
    elif kind in (staticmethod, classmethod, types.MethodType):
        inner = [member.__func__]
    elif kind in (functools.cached_property, functools.partial):
        inner = [member.func]
    elif kind is types.FunctionType or kind is functools._lru_cache_wrapper:
        inner = [vars(member).get("__wrapped__")]
        if kind is types.FunctionType:
            yield member
    for wrapped in inner if depth else ():
        yield from functions_in(wrapped, depth - 1)


@functools.cache
def names_in(code: types.CodeType) -> Names:
    names = Names(set(), set(), set())
    into = {
        "LOAD_GLOBAL": names.globals,
        "LOAD_ATTR": names.loaded,
        "LOAD_METHOD": names.loaded,
        "STORE_ATTR": names.stored,
    }
    for instruction in dis.get_instructions(code):
        if instruction.opname in into:
            into[instruction.opname].add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a lambda, a comprehension, an inner function
            for mine, theirs in zip(names, names_in(constant), strict=True):
                mine.update(theirs)
    return names


def names_reached(kinds: set[type], entries: set[str]) -> Names:
    """What the methods called `entries` name, and the methods that those name, and so on."""
    reached = Names(set(), set(entries), set())
    waiting = [method for kind in kinds for method in methods(kind)]
    while called := [method for method in waiting if method[0] in reached.loaded]:
        waiting = [method for method in waiting if method[0] not in reached.loaded]
        for _, function in called:
            for mine, theirs in zip(reached, names_in(function.__code__), strict=True):
                mine.update(theirs)
    return reached


def variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals, closed-over variables and defaults of a function, each with a dotted name."""
    names, module = names_in(function.__code__), function.__globals__.get("__name__")
    for name in sorted(names.globals & function.__globals__.keys()):
        value = function.__globals__[name]
        if type(value) is types.ModuleType and not is_library(value.__name__):
            for attribute in sorted(names.loaded & vars(value).keys()):
                yield f"{value.__name__}.{attribute}", vars(value)[attribute]
        else:
            yield f"{module}.{name}", value
    prefix, code = f"{module}.{function.__qualname__}", function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not set yet
            yield f"{prefix}.{name}", cell.cell_contents
    parameters = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    for name, value in {**defaults, **(function.__kwdefaults__ or {})}.items():
        yield f"{prefix}.{name}", value
