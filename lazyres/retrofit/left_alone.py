"""Handles in globals and class attributes. `adopt` changes one instance, so it refuses them."""

import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Set
from typing import Any

from lazyres.retrofit import objects
from lazyres.retrofit.attributes import stored
from lazyres.retrofit.handles import recognise
from lazyres.system.private.python import names_in

# What only these name is of no concern to a worker, which never runs them.
_PARENT_ONLY = {"__init__", "__post_init__", "__new__", "__del__"}

_names_in = functools.lru_cache(maxsize=1024)(names_in)


def shared_outside(dataset: object, declared: Set[str]) -> Iterator[str]:
    """A line for each handle that the dataset's methods reach by a global or through a class.

    `declared` names the attributes that are about to become fields.
    """
    for path, value in dict(_named_by(dataset, declared)).items():
        for item in _with_items(value):
            if (handle := recognise(item)) and handle.shared:
                yield (
                    f"{path} holds {handle.kind}, which is not the instance's, so forked workers "
                    "would share it. Where it is assigned, wrap the code that makes it: "
                    "lazyres.per_worker(lambda: ...)."
                )
                break


def is_reopened_by_hand(owner: object, name: str) -> bool:
    """As in `if self.pid != os.getpid(): self.db = ...`."""
    named = (_names_in(function.__code__)[1] for function in _methods(type(owner)))
    return any({"getpid", name} <= attributes for attributes in named)


def _with_items(value: object) -> list[object]:
    if objects.container_type(value) is None:
        return [value]
    return list(itertools.islice(objects.values(value), 16))


def _named_by(dataset: object, declared: Set[str]) -> Iterator[tuple[str, Any]]:
    kind, own = type(dataset), stored(dataset).keys() | declared
    functions = list(_methods(kind))
    for function in functions:
        variables, attributes = _names_in(function.__code__)
        if "getpid" in attributes:  # as in `if pid != os.getpid():`, where it reopens by hand
            continue
        yield from _attributes(kind, attributes - own)
        for name in sorted(variables & function.__globals__.keys()):
            value = function.__globals__[name]
            if issubclass(type(value), type | types.ModuleType):  # `Boto.s3_client`
                yield from _attributes(value, attributes)
            elif not _is_function(value):
                yield f"The global {name}", value
            elif value.__globals__ is function.__globals__ and value not in functions:
                functions.append(value)  # a helper in the same module


def _methods(kind: type) -> Iterator[types.FunctionType]:
    for base in kind.__mro__:
        if str(base.__module__).partition(".")[0] not in ("builtins", "typing", "torch"):
            members = (member for name, member in vars(base).items() if name not in _PARENT_ONLY)
            yield from filter(_is_function, map(inspect.unwrap, filter(_is_function, members)))


def _is_function(member: object) -> bool:
    return type(member) is types.FunctionType


def _attributes(holder: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    bases = holder.__mro__[::-1] if isinstance(holder, type) else [holder]
    found = {name: vars(base)[name] for base in bases for name in names & vars(base).keys()}
    return ((f"{holder.__name__}.{name}", found[name]) for name in sorted(found))
