"""Where a field keeps its values: a cell in the owner's `__dict__` that cannot travel.

The cell lives on the owner, not in a table, so that a value which refers back to its owner (any
generator method does) is still collected with it.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any

from lazyres.core.worker import Held, Scope, current_process, release_all


class Slot:
    """One scope's place in a cell."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.building = False
        self.current: Held[Any] | None = None
        #: Built values that an assignment replaced. The new value may wrap them.
        self.replaced: list[Held[Any]] = []

    def take(self) -> list[Held[Any]]:
        taken = self.replaced + ([self.current] if self.current else [])
        self.current, self.replaced = None, []
        return taken


class Vacant:
    """What a cell becomes in a pickle or a deep copy."""


class Cell:
    """The values of one field, on one owner, in one process."""

    __slots__ = (
        "__weakref__",
        "build_seconds",
        "builds",
        "field",
        "home",
        "key",
        "process",
        "slots",
        "stamp",
        "value",
        "watch",
    )

    value: Any

    def __init__(self, field: object, home: dict[str, Any], key: str) -> None:
        self.field, self.key = field, key
        # A shallow copy of the owner gets this cell too, and `home` tells the two apart.
        self.home = home
        self.process = current_process()
        self.slots: dict[Scope, Slot] = {}
        self.builds, self.build_seconds = 0, 0.0
        #: `value` may be handed out with no further check while this equals the worker's stamp.
        self.stamp = -1
        self.watch: object = None

    def slot(self, scope: Scope) -> Slot:
        slot = self.slots.get(scope)
        if slot is None:
            with self.process.lock:
                slot = self.slots.setdefault(scope, Slot())
                scope.cells.add(self)
        return slot

    def all_slots(self) -> list[tuple[Scope, Slot]]:
        return list(self.slots.copy().items())

    def forget(self, scope: Scope) -> None:
        if scope is self.process:
            self.retract()
        self.slots.pop(scope, None)

    def publish(self, value: Any) -> None:
        self.value, self.stamp = value, self.process.generation

    def retract(self) -> None:
        self.stamp = -1
        with contextlib.suppress(AttributeError):
            del self.value

    def abandon(self, _: object = None) -> None:
        """The owner is gone: release its values, those of its other fields included."""
        home, cells = self.home, [self]
        if home.get(self.key) is self:
            cells = [c for c in list(home.values()) if type(c) is Cell and c.home is home]
        values = []
        for cell in cells:
            cell.home, cell.watch = {}, None
            cell.retract()
            values += [held for _, slot in cell.all_slots() for held in slot.take()]
        release_all(values)

    # When owner and cell die in one cycle, the weak reference's callback is not called.
    __del__ = abandon

    def __reduce__(self) -> tuple[type[Vacant], tuple[()]]:
        return Vacant, ()

    def __repr__(self) -> str:
        return "<lazy field>"


# Homes of owners that have no `__dict__` or cannot be watched by a weak reference, by id.
_lodgings: dict[int, dict[str, Any]] = {}


def _has_own_home(owner: object) -> bool:
    kind = type(owner)
    return bool(kind.__dictoffset__ and kind.__weakrefoffset__) and not isinstance(owner, type)


def find_home(owner: object) -> dict[str, Any]:
    """The dict that holds this owner's cells; an empty one if it has none yet."""
    return owner.__dict__ if _has_own_home(owner) else _lodgings.get(id(owner), {})


def new_cell(owner: object, field: object, key: str) -> Cell:
    if _has_own_home(owner):
        cell = Cell(field, owner.__dict__, key)
        cell.watch = weakref.ref(owner, cell.abandon)
    else:
        _evict_on_del(type(owner))
        cell = Cell(field, _lodgings.setdefault(id(owner), {}), key)
    cell.home[key] = cell
    return cell


def _evict_on_del(kind: Any) -> None:
    """Without weak references only `__del__` tells that an id is about to be reused."""
    previous = getattr(kind, "__del__", None)
    if hasattr(previous, "evicts_cells"):
        return

    def __del__(self: object) -> None:
        try:
            if previous is not None:
                previous(self)
        finally:
            _evict(id(self))

    vars(__del__)["evicts_cells"] = True
    kind.__del__ = __del__


def _evict(owner_id: int) -> None:
    for cell in list(_lodgings.pop(owner_id, {}).values()):
        cell.abandon()
