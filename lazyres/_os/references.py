"""The objects that some running code could get at. None of their own code is run to find them."""

import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

MAX_OBJECTS = 200_000
_ATOMS = (str, bytes, int, float, CodeType, ModuleType)
_METHODS = (FunctionType, classmethod, staticmethod, property)


def reachable(roots: Iterable[Any], opaque: type, max_items: int = 1000) -> Iterator[list[Any]]:
    """The roots, then what they refer to, and so on, a level at a time, to about MAX_OBJECTS.

    It does not look into an `opaque` object, nor into a container of over `max_items`: a dataset's
    rows would use up the count, and looking at them copies their pages in a forked worker.
    """
    seen = {id(root): root for root in roots}
    level = list(seen.values())
    while level:
        yield level
        parents, level = level, []
        for parent in parents:
            too_long = type(parent) in (list, tuple, dict, set) and len(parent) > max_items
            if len(seen) < MAX_OBJECTS and type(parent) is not opaque and not too_long:
                for child in _referents(parent):
                    if not issubclass(type(child), _ATOMS) and id(child) not in seen:
                        seen[id(child)] = child
                        level.append(child)


def package_of(namespace: dict[str, Any]) -> str:
    """The top-level package of the module that has these globals."""
    return str(namespace.get("__name__")).partition(".")[0]


def _referents(value: Any) -> list[Any]:
    if type(value) is FrameType:
        return _used_by(value.f_code, value.f_globals, list(value.f_locals.values()))
    if type(value) is FunctionType:
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        return _used_by(value.__code__, value.__globals__, own)
    if issubclass(type(value), type):
        # Only the methods that some code names count. A Dataset's others lead to all of torch.
        attributes = list(vars(value).values())
        return [
            *value.__bases__,
            *(each for each in attributes if not issubclass(type(each), _METHODS)),
        ]
    return gc.get_referents(value)


def _used_by(code: CodeType, namespace: dict[str, Any], own: list[Any]) -> list[Any]:
    """`own`, with the globals, the attributes of modules and the methods that the code names."""
    # Their globals list every thread, process and field, and so would lead to everything.
    if (package := package_of(namespace)) in sys.stdlib_module_names or package == "lazyres":
        return own
    names = {*code.co_names, "__exit__"}
    used, searched = own + [namespace.get(name) for name in names], {id(sys)}  # for `sys.modules`
    for value in used:  # which grows, for `package.module.lock`
        kind = value if issubclass(type(value), type) else type(value)
        for home in [value] if issubclass(type(value), ModuleType) else kind.__mro__:
            if id(home) not in searched:
                searched.add(id(home))
                used += [vars(home).get(name) for name in names]
    return used
