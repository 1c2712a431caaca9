"""The subclass that `adopt` gives an object, and the fields that a class was given.

`declare` changes a class itself. `adopt` must leave other instances alone, so it makes a subclass
that has the same name and layout.
"""

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from lazyres.core.errors import ResourceError
from lazyres.core.field import Field

Fields = Mapping[str, Field]

# Attributes of a class: the fields that `declare` gave it, those that `adopt` gave a subclass,
# and what tells one such subclass from another.
DECLARED, _ADDED, TOKEN = "_lazyres_declared", "_lazyres_added", "_lazyres_token"

_dumping: ContextVar[tuple[int, ...]] = ContextVar("lazyres_dumping", default=())


def is_declared(kind: type) -> bool:
    return hasattr(kind, DECLARED)


def original_class(kind: type) -> type:
    return kind.__bases__[0] if TOKEN in vars(kind) else kind


def declared_fields(kind: type) -> dict[str, Field]:
    layers = (vars(base).get(DECLARED, {}) for base in reversed(kind.__mro__))
    return {name: field for layer in layers for name, field in layer.items()}


def added_fields(kind: type) -> dict[str, Field]:
    return dict(vars(kind).get(_ADDED, {}))


class _SkipInitSubclass:
    """Comes before the user's class, whose `__init_subclass__` may register each subclass."""

    __slots__ = ()

    def __init_subclass__(cls, **_: Any) -> None:
        pass


# The user's code may loop over `self.__slots__`, and must find its own.
delattr(_SkipInitSubclass, "__slots__")


@functools.cache
def _metaclass(base: Any) -> Any:
    # `_SkipInitSubclass` goes straight into the MRO. As a base class it would change the instances'
    # layout, and then `__class__` could not be assigned.
    def mro(kind: type) -> list[type]:
        order = base.mro(kind)
        return order if _SkipInitSubclass in order else [kind, _SkipInitSubclass, *order[1:]]

    return type(base.__name__, (base,), {"mro": mro})


def new_subclass(base: type, fields: Fields, token: str) -> type:
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace = {**names, "__slots__": (), _ADDED: dict(fields), TOKEN: token}
    kind: type = _metaclass(type(base))(base.__name__, (base,), namespace)
    delattr(kind, "__slots__")
    return kind


def dump_fields(kind: type, fields: Fields) -> bytes:
    import cloudpickle

    if not fields:
        return b""
    advice = "A factory should reach what it needs through `self`, not capture it."
    if id(kind) in _dumping.get():
        raise ResourceError(f"A field of {kind.__name__} has captured the dataset. {advice}")
    token = _dumping.set((*_dumping.get(), id(kind)))
    try:
        return bytes(cloudpickle.dumps(fields))
    except ResourceError:
        raise
    except Exception as error:
        names = f"{kind.__name__} ({', '.join(fields)})"
        raise ResourceError(
            f"The fields of {names} cannot be pickled: {error}. {advice}"
        ) from error
    finally:
        _dumping.reset(token)
