"""An object's attributes as they are stored, and the descriptor that resolves a stand-in there."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable
from types import MemberDescriptorType
from typing import Any

from lazyres.core.cell import Slot
from lazyres.core.field import Field
from lazyres.core.inherited import release_inherited_handles
from lazyres.core.worker import Scope, stamp
from lazyres.retrofit.links import Derived, Link, link_of, links_in, resolve

_MISSING: Any = NotImplemented  # a sentinel that is itself after a pickle


def instance_dict(owner: object) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return attributes


def slots_of(kind: type) -> dict[str, Any]:
    """The member descriptors of a class's `__slots__`, also those that an `Attribute` covers."""
    slots: dict[str, Any] = {}
    for base in kind.__mro__:
        for name, member in list(vars(base).items()) if "__slots__" in vars(base) else ():
            member = member.covered if type(member) is Attribute else member
            if type(member) is MemberDescriptorType:
                slots.setdefault(name, member)
    return slots


def slot_values(owner: object, slots: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, member in slots.items():
        with contextlib.suppress(AttributeError):
            values[name] = member.__get__(owner)
    return values


def stored(owner: object) -> dict[str, Any]:
    """Every attribute of the instance, with stand-ins unresolved."""
    return {**instance_dict(owner), **slot_values(owner, slots_of(type(owner)))}


def discard(owner: object, name: str) -> None:
    instance_dict(owner).pop(name, None)
    with contextlib.suppress(KeyError, AttributeError):
        slots_of(type(owner))[name].__delete__(owner)


def can_cover(kind: type, name: str) -> bool:
    """False where a property of the class's own looks after the attribute."""
    covered = type(inspect.getattr_static(kind, name, None))
    return covered in (Attribute, MemberDescriptorType) or not hasattr(covered, "__set__")


def cover(kind: type, name: str) -> None:
    covered = inspect.getattr_static(kind, name, _MISSING)
    if type(covered) is not Attribute:
        setattr(kind, name, Attribute(name, covered))


class Attribute(Field):
    """An ordinary attribute, except that a stand-in in it reads as its value.

    It is a field so that `lazyres.close` and `lazyres.stats` find it.
    """

    def __init__(self, name: str, covered: Any) -> None:
        #: What the class had under this name: a slot, a default value or a cached property.
        self.name, self.covered, self.closer = name, covered, None
        self.factory = resolve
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
            # `resolve`, spelled out: a second call would double the cost of a read.
            if type(item) is not Link:
                return item.value if type(item) is Derived else item
            try:
                if (cell := item.cell).stamp == stamp.value:
                    return cell.value
            except AttributeError:
                pass
            return item.value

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
        value = link_of(value) or value
        if type(self.covered) is MemberDescriptorType:
            self.covered.__set__(owner, value)
        else:
            instance_dict(owner)[self.name] = value

    def _delete(self, owner: object) -> None:
        release_inherited_handles()
        if instance_dict(owner).pop(self.name, _MISSING) is _MISSING:
            raise AttributeError(self.name)

    def find_cell(self, owner: object) -> Any:
        return _Cells(links_in([stored(owner).get(self.name)]))

    def _is_open(self, cell: Any) -> bool:
        return any(link.open_values() for link in cell.links)


class _Cells:
    """The cells of all the links in an attribute, as `close` and `stats` use a single one."""

    def __init__(self, links: Iterable[Link]) -> None:
        self.links = set(links)
        cells = [cell for link in self.links if (cell := link.find_cell())]
        self.builds = sum(cell.builds for cell in cells)
        self.build_seconds = sum(cell.build_seconds for cell in cells)
        self._pending: list[Any] = []

    def all_slots(self) -> list[tuple[Scope, Slot]]:
        self._pending = [cell for link in _closing_with(self.links) if (cell := link.find_cell())]
        return [slot for cell in self._pending for slot in cell.all_slots()]

    def retract(self) -> None:
        while self._pending:
            self._pending.pop().retract()


def _closing_with(links: set[Link]) -> set[Link]:
    """These links, those that rest on them, and those that are open only for their sake."""
    family, pending = set(), list(links)
    while pending:
        if (link := pending.pop()) not in family:
            family.add(link)
            pending += link.dependants
    for base in {base for link in family for base in links_in(link.args)}:
        if base.implied and all(d in family or not d.open_values() for d in base.dependants):
            family.add(base)
    return family
