"""Handles in globals and class attributes. `adopt` changes one instance, so it can only warn."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from lazyres.retrofit.attributes import stored
from lazyres.retrofit.handles import recognise
from lazyres.system.private.python import names_in

# What only these name is of no concern to a worker, which never runs them.
_PARENT_ONLY = {"__init__", "__post_init__", "__new__", "__del__"}

_names_in = functools.lru_cache(maxsize=1024)(names_in)


def shared_outside(dataset: object) -> Iterator[str]:
    """A line for each handle that the dataset's methods reach by a global or through a class."""
    for path, value in dict(_named_by(dataset)).items():
        if (handle := recognise(value)) and handle.shared:
            yield (
                f"{path} holds {handle.kind}, and is not the instance's. Wrap the code that makes "
                "it in lazyres.per_worker(lambda: ...)."
            )


def _named_by(dataset: object) -> Iterator[tuple[str, Any]]:
    kind, own = type(dataset), stored(dataset)
    for function in _methods(kind):
        variables, attributes = _names_in(function.__code__)
        if "getpid" in attributes:  # as in `if pid != os.getpid():`, where it reopens by hand
            continue
        yield from _attributes(kind, attributes - own.keys())
        for name in sorted(variables & function.__globals__.keys()):
            value = function.__globals__[name]
            if issubclass(type(value), type | types.ModuleType):  # `Boto.s3_client`
                yield from _attributes(value, attributes)
            else:
                yield f"The global {name}", value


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
