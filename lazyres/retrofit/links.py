"""Stand-ins: what an adopted object stores in the place of a handle."""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from lazyres.core.cell import Cell
from lazyres.core.worker import Held, Scope, stamp
from lazyres.retrofit.quiet import QuietResource, Unopened, held_by, purpose


class StandIn:
    """Gives `function(*args)` as its `value`, with the stand-ins among `args` resolved."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any

    def compute(self) -> Any:
        return self.function(*map(resolve, self.args))

    # For code that goes round the descriptor, as in `getattr(self.__dict__["file"], name)`.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("function", "args", "value"):
            raise AttributeError(name)
        return getattr(self.value, name)

    def __getitem__(self, key: Any) -> Any:
        return self.value[key]

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        yield from self.value

    def __bool__(self) -> bool:
        return True  # without opening it to ask its length


class Derived(StandIn):
    """A cheap value that is put together at each read: a tuple of handles, a handle's method."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    @property
    def value(self) -> Any:
        return Unopened(self.compute, self) if purpose.get() == "pickling" else self.compute()

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, (self.function, *self.args)

    def __repr__(self) -> str:
        return f"<adopted {', '.join(repr(a) for a in self.args if isinstance(a, StandIn))}>"


class Traits(NamedTuple):
    """What a link keeps of a `Handle`, and the name that errors call it by."""

    label: str
    seeks: bool
    communal: bool


class _Reopened(QuietResource):
    def label(self, owner: Any) -> str:
        return str(owner.traits.label)

    def _resolve(self, owner: Any) -> Any:
        value = super()._resolve(owner)
        owner.cell = self.cell(owner)
        return value

    def _build(self, cell: Cell, scope: Scope, label: str, *arguments: Any) -> Held[Any]:
        held = super()._build(cell, scope, label, *arguments)
        # The class's code may drop the attribute and go on using the handle, as it always could.
        held.is_borrowed = scope is scope.process
        arguments[0].enrol(held)
        return held


class Link(StandIn):
    """One handle: the original in the process that adopted it, and a new one in each worker."""

    value = _Reopened(StandIn.compute)
    #: `value`'s cell, for readers that cannot afford a second descriptor.
    cell: Any = types.SimpleNamespace(stamp=-1)
    #: No attribute holds it; it is here because another handle rests on it.
    implied = False
    #: It is held in several places, not all of which a shallow copy of one owner can reach.
    aliased = False

    def __init__(self, traits: Traits, function: Callable[..., Any], *args: Any) -> None:
        self.traits, self.function, self.args = traits, function, args
        self.dependants: weakref.WeakSet[Link] = weakref.WeakSet()
        for base in links_in(args):
            base.dependants.add(self)
        if traits.seeks:
            _seeking.add(self)

    def hold(self, handle: object, identity: Hashable = None) -> None:
        """Let an open handle serve this process."""
        self.value = handle
        self.enrol(held_by(_FIELD, self))
        if identity is not None:
            _known[identity] = self

    def enrol(self, held: Held[Any]) -> None:
        _known[id(held.value)] = self
        if self.traits.communal:
            held._cleanups.clear()

    def find_cell(self) -> Cell | None:
        return _FIELD.find_cell(self)

    def open_values(self) -> list[Any]:
        cell = self.find_cell()
        return [slot.current.value for _, slot in cell.all_slots() if slot.current] if cell else []

    def note_position(self) -> None:
        if self.traits.seeks and (held := held_by(_FIELD, self)):
            with contextlib.suppress(ValueError):  # closed
                self.args = (*self.args[:-1], held.value.tell())

    def __reduce__(self) -> tuple[Any, ...]:
        self.note_position()
        marks = {"implied": self.implied, "aliased": self.aliased}
        return Link, (self.traits, self.function, *self.args), marks

    def __repr__(self) -> str:
        return f"<adopted {self.traits.label}>"


_FIELD: _Reopened = vars(Link)["value"]
# By the id of an open handle, or by its identity: one handle has one link, whoever holds it.
_known: weakref.WeakValueDictionary[Hashable, Link] = weakref.WeakValueDictionary()
_seeking: weakref.WeakSet[Link] = weakref.WeakSet()


def link_of(handle: object, identity: Hashable = None) -> Link | None:
    link = _known.get(id(handle))
    if link is not None and any(value is handle for value in link.open_values()):
        return link
    link = None if identity is None else _known.get(identity)
    return link if link is not None and link.open_values() else None


def note_positions() -> None:
    for link in list(_seeking):
        link.note_position()


def resolve(item: Any) -> Any:
    """The real value of what an attribute or a container stores."""
    if type(item) is Link:
        try:
            cell = item.cell
            if cell.stamp == stamp.value:
                return cell.value
        except AttributeError:  # closed by another thread just now
            pass
        return item.value
    return item.value if type(item) is Derived else item


def links_in(items: Iterable[Any]) -> Iterator[Link]:
    for item in items:
        if type(item) is Link:
            yield item
        elif type(item) is Derived:
            yield from links_in(item.args)
        elif issubclass(type(item), Linked):
            yield from links_in(item.stored_values())


class Linked:
    """A container that stores stand-ins and hands out their values."""

    __slots__ = ()

    def stored_values(self) -> Iterator[Any]:
        raise NotImplementedError
