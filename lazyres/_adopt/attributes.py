"""An object's attributes as they are stored, and the descriptor that resolves a placeholder.

The subclass that `adopt` gives an object, and the fields that a class was given.

`declare` changes a class itself. `adopt` must leave other instances alone, so it makes a subclass
that has the same name and layout.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MemberDescriptorType
from typing import Any

from lazyres._adopt.placeholders import (
    PLACEHOLDERS,
    LazyHandle,
    lazy_handle_of,
    lazy_handles_in,
    resolve,
)
from lazyres._fields.field import Field
from lazyres._fields.inherited import release_inherited_handles
from lazyres._fields.state import FieldState
from lazyres._objects.walk import instance_dict, slots_of, stored_attributes
from lazyres._runtime.errors import ResourceError
from lazyres._stored import stored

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


_MISSING: Any = NotImplemented  # a sentinel that is itself after a pickle


def discard(owner: object, name: str) -> None:
    instance_dict(owner).pop(name, None)
    with contextlib.suppress(KeyError, AttributeError):
        slots_of(type(owner))[name].__delete__(owner)


def can_install_descriptor(kind: type, name: str) -> bool:
    """False where a property of the class's own looks after the attribute."""
    covered = type(inspect.getattr_static(kind, name, None))
    return covered in (Attribute, MemberDescriptorType) or not hasattr(covered, "__set__")


def install_descriptor(kind: type, name: str) -> None:
    covered = inspect.getattr_static(kind, name, _MISSING)
    if type(covered) is not Attribute:
        setattr(kind, name, Attribute(name, covered))


@stored
class Attribute(Field):
    """An ordinary attribute, except that a placeholder in it reads as its value.

    It is a field so that `lazyres.close` and `lazyres.stats` find it.
    """

    def __init__(self, name: str, covered: Any) -> None:
        #: What the class had under this name: a slot, a default value or a cached property.
        self.name, self.covered, self.closer = name, covered, None
        self.factory = repr  # never called, and it has no code that reads the owner
        self._bind()

    def _accessors(self) -> tuple[Callable[..., Any], ...]:
        name, covered, default = self.name, self.covered, self._default
        if type(covered) is MemberDescriptorType:
            return lambda owner: resolve(covered.__get__(owner)), self._store, covered.__delete__

        def read(owner: Any) -> Any:
            try:
                item = owner.__dict__[name]
            except KeyError:
                return default(owner)
            return resolve(item) if type(item) in PLACEHOLDERS else item

        return read, self._store, self._delete

    def _default(self, owner: object) -> Any:
        if self.covered is _MISSING:
            message = f"{type(owner).__name__!r} object has no attribute {self.name!r}"
            raise AttributeError(message) from None
        bind = getattr(type(self.covered), "__get__", None)
        return self.covered if bind is None else bind(self.covered, owner, type(owner))

    def _store(self, owner: object, value: Any) -> None:
        # In `self.env = None; self.env = lmdb.open(...)` a child must be rid of the old one.
        release_inherited_handles()
        value = lazy_handle_of(value) or value
        if type(self.covered) is MemberDescriptorType:
            self.covered.__set__(owner, value)
        else:
            instance_dict(owner)[self.name] = value

    def _delete(self, owner: object) -> None:
        release_inherited_handles()
        if instance_dict(owner).pop(self.name, _MISSING) is _MISSING:
            raise AttributeError(self.name)

    def states(self, owner: object) -> list[FieldState]:
        return [state for lazy in self._handles(owner) for state in lazy.states()]

    def states_to_close(self, owner: object) -> list[FieldState]:
        return [state for lazy in _closing_with(self._handles(owner)) for state in lazy.states()]

    def _handles(self, owner: object) -> set[LazyHandle]:
        return set(lazy_handles_in([stored_attributes(owner).get(self.name)]))


def _closing_with(handles: set[LazyHandle]) -> set[LazyHandle]:
    """These handles, those that rest on them, and those that are open only for their sake."""
    family, pending = set(), list(handles)
    while pending:
        if (lazy := pending.pop()) not in family:
            family.add(lazy)
            pending += lazy.dependants
    for base in {base for lazy in family for base in lazy_handles_in(lazy.args)}:
        if base.implied and all(d in family or not d.open_values() for d in base.dependants):
            family.add(base)
    return family
