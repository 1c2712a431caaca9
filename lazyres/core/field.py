"""What every field shares: its name, its cell on each owner, `close` and `stats`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyres.core.cell import Cell, find_home, new_cell
from lazyres.core.errors import ResourceError
from lazyres.core.factory import build
from lazyres.core.worker import (
    Held,
    Scope,
    current_process,
    current_thread,
    current_worker,
    release_all,
    worker_id,
)

# A property calls its getter faster than Python calls `__get__`. Type checkers would take any
# property for an untyped one, so they are not told.
if TYPE_CHECKING:
    _Descriptor = object
else:
    _Descriptor = property


class FieldStats(NamedTuple):
    """What one field of one owner has done in this process."""

    builds: int
    build_seconds: float
    is_open: bool
    worker_id: int | None


class Field(_Descriptor):
    """A class attribute whose values are built by `factory`, where they are used."""

    def __init__(self, factory: Callable[..., Any], close: Callable[[Any], object] | None) -> None:
        if close is not None and not callable(close):
            raise TypeError(f"close must be a function that takes the value, not {close!r}.")
        self.factory, self.closer = factory, close
        self.name = ""
        self._bind()

    def _accessors(self) -> tuple[Callable[..., Any] | None, ...]:
        """The getter, setter and deleter, for the current name."""
        raise NotImplementedError

    def _bind(self) -> None:
        super().__init__(*self._accessors())
        self.__doc__ = getattr(self.factory, "__doc__", None)

    def __set_name__(self, owner: type, name: str) -> None:
        if self.name not in ("", name):
            raise TypeError(
                f"One field cannot be both `{self.name}` and `{name}`. Declare a field for each."
            )
        self.name = name
        self._bind()
        # An annotation would make a dataclass pass the value to __init__, repr and replace.
        vars(owner).get("__annotations__", {}).pop(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        # A class defined in a notebook travels by value, with its fields.
        return type(self).__new__, (type(self),), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()

    def __repr__(self) -> str:
        return f"<lazyres field {self.name or '(unnamed)'}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(
                f"This is a lazyres field, not its value, so it has no {name!r}. Declare it in the "
                "class body (not on `self`), and read it from an instance."
            )

    def label(self, owner: object) -> str:
        return f"{type(owner).__name__}.{self.name}"

    def _key(self, owner: object) -> str:
        """The cell's key: the field's name, unless a subclass has put another field over it."""
        if not self.name:  # attached with setattr, which does not call __set_name__
            for kind in type(owner).__mro__:
                for name, attribute in list(vars(kind).items()):
                    if attribute is self:
                        self.__set_name__(kind, name)
        for depth, kind in enumerate(type(owner).__mro__):
            if vars(kind).get(self.name) is self:
                visible = getattr(type(owner), self.name) is self
                return self.name if visible else f"{self.name}@{depth}"
        raise ResourceError(f"{self!r} is not declared on {type(owner).__name__}.")

    def find_cell(self, owner: object) -> Cell | None:
        home = find_home(owner)
        cell = home.get(self.name)
        if type(cell) is not Cell or cell.field is not self:
            cell = home.get(self._key(owner))
        if type(cell) is not Cell or cell.field is not self:
            return None
        return cell if cell.home is home and cell.process is current_process() else None

    def cell(self, owner: object) -> Cell:
        cell = self.find_cell(owner)
        if cell is None:
            with current_process().lock:  # racing threads must end up with the same cell
                cell = self.find_cell(owner) or new_cell(owner, self, self._key(owner))
        return cell

    def _build(self, cell: Cell, scope: Scope, label: str, *arguments: Any) -> Held[Any]:
        started = time.perf_counter()
        held = build(self.factory, arguments, self.closer, scope, label)
        with cell.process.lock:
            cell.builds += 1
            cell.build_seconds += time.perf_counter() - started
        return held

    def _is_open(self, cell: Cell) -> bool:
        return any(slot.current for _, slot in cell.all_slots())


def fields_of(kind: type) -> Iterator[tuple[str, Field]]:
    """Every field of a class by name, subclasses first. Overridden fields are included."""
    for base in kind.__mro__:
        for name, attribute in list(vars(base).items()):
            if issubclass(type(attribute), Field):
                yield name, attribute


def _with_wrapped(owner: Any) -> list[Any]:
    """The owner, then what it wraps: `close` and `stats` see through `Concurrent`."""
    wraps = hasattr(type(owner), "_lazyres_inner")
    return [owner, *_with_wrapped(owner._lazyres_inner)] if wraps else [owner]


def close(owner: object, *names: str) -> None:
    """Release this process's values of the named fields, or of all. The next use rebuilds."""
    fields = [(o, *named) for o in _with_wrapped(owner) for named in fields_of(type(o))]
    known = sorted({name for _, name, _ in fields})
    if unknown := [name for name in names if name not in known]:
        raise AttributeError(
            f"{type(owner).__name__} has no lazy field {unknown[0]!r}. "
            f"Its fields: {', '.join(known) or 'none'}."
        )
    mine: list[Held[Any]] = []
    others: list[Held[Any]] = []
    here = (current_process(), current_worker(), current_thread())
    for holder, name, field in fields:
        if (not names or name in names) and (cell := field.find_cell(holder)):
            for scope, slot in cell.all_slots():
                with slot.lock:  # waits for a build in progress, which may have read stale state
                    cell.retract()
                    (mine if scope in here else others).extend(slot.take())
    for held in others + mine:
        held.is_borrowed = False
    # Another thread's handle may refuse to be closed from this one; dropping it is all we can do.
    release_all(others)
    if errors := release_all(mine):
        raise errors[0]


def stats(owner: object) -> dict[str, FieldStats]:
    """What each field of `owner` has done in this process. Builds nothing."""
    owner = _with_wrapped(owner)[-1]
    result: dict[str, FieldStats] = {}
    for name, field in fields_of(type(owner)):
        cell = field.find_cell(owner)
        counts = (
            (cell.builds, cell.build_seconds, field._is_open(cell)) if cell else (0, 0.0, False)
        )
        result.setdefault(name, FieldStats(*counts, worker_id()))
    return result
