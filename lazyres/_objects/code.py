"""What a class's methods name, read from their bytecode."""

import contextlib
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from lazyres._fields.field import Field
from lazyres._os.private import python

# What only these name is of no concern to a worker, which never runs them.
PARENT_ONLY = {"__init__", "__post_init__", "__new__", "__del__"}

names_in = functools.cache(python.names_in)

_NOT_THE_USERS = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,  # lazyres
    "<frozen ",
)


def is_library_file(file: str) -> bool:
    return file.startswith(_NOT_THE_USERS) or "-packages" + os.sep in file


def is_dataset(kind: type) -> bool:
    # Not issubclass, which would ask a DataPipe's metaclass.
    return getattr(sys.modules.get("torch.utils.data"), "Dataset", None) in kind.__mro__


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is installed or built in, and so not the user's to edit."""
    if module in ("__main__", "__mp_main__"):
        return False
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__")
    return is_library_file(file) if file else module in sys.builtin_module_names or not module


def own_bases(kind: type) -> list[type]:
    """The classes whose code is the user's, or a dataset's from an installed package."""
    return [
        base
        for base in kind.__mro__
        if not is_library(module := str(base.__module__))
        or (is_dataset(base) and module.partition(".")[0] not in ("torch", "lazyres"))
    ]


@functools.cache
def methods(kind: type) -> list[types.FunctionType]:
    """The functions of a class that a worker may run."""
    return [
        function
        for base in own_bases(kind)
        for name, member in vars(base).items()
        if name not in PARENT_ONLY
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
    elif kind is types.FunctionType or kind is python.CACHED_FUNCTION:
        inner = [vars(member).get("__wrapped__")]
        if kind is types.FunctionType:
            yield member
    for wrapped in inner if depth else ():
        yield from functions_in(wrapped, depth - 1)


def variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals, closed-over variables and defaults of a function, each with a dotted name."""
    (names, attributes), module = names_in(function.__code__), function.__globals__.get("__name__")
    for name in sorted(names & function.__globals__.keys()):
        value = function.__globals__[name]
        if type(value) is types.ModuleType and not is_library(value.__name__):
            for attribute in sorted(attributes & vars(value).keys()):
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
