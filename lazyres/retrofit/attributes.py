"""An object's attributes as they are stored, and the descriptor that resolves a placeholder."""

import contextlib
import inspect
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

from lazyres.core.field import Field
from lazyres.core.inherited import release_inherited_handles
from lazyres.core.state import FieldState
from lazyres.retrofit.placeholders import (
    PLACEHOLDERS,
    LazyHandle,
    lazy_handle_of,
    lazy_handles_in,
    resolve,
)

_MISSING: Any = NotImplemented  # a sentinel that is itself after a pickle


def instance_dict(owner: object) -> dict[str, Any]:
    with contextlib.suppress(AttributeError, TypeError):
        attributes: dict[str, Any] = object.__getattribute__(owner, "__dict__")
        if issubclass(type(attributes), dict):
            return attributes
    return {}


def slots_of(kind: type) -> dict[str, Any]:
    """The member descriptors of a class's `__slots__`, also those behind an `Attribute`."""
    slots: dict[str, Any] = {}
    for base in kind.__mro__:
        for name, member in list(vars(base).items()) if "__slots__" in vars(base) else ():
            member = member.covered if type(member) is Attribute else member
            if type(member) is MemberDescriptorType:
                slots.setdefault(name, member)
    return slots


def slot_values(owner: object) -> dict[str, Any]:
    values = {}
    for name, member in slots_of(type(owner)).items():
        with contextlib.suppress(AttributeError):
            values[name] = member.__get__(owner)
    return values


def stored(owner: object) -> dict[str, Any]:
    """Every attribute of the instance, with placeholders unresolved."""
    named = {name: item for name, item in dict.items(instance_dict(owner)) if type(name) is str}
    return named | slot_values(owner)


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
        return set(lazy_handles_in([stored(owner).get(self.name)]))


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
