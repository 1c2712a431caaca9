"""`@pool`: values by key, of which a worker keeps only the most recently used open."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

from lazyres.core.cell import Cell, Vacant
from lazyres.core.factory import require_signature
from lazyres.core.field import Field
from lazyres.core.turns import keeping_turn
from lazyres.core.worker import Held, Scope, current_worker, release_all

if TYPE_CHECKING:
    from typing_extensions import Self

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# An open h5py file costs a descriptor and about 0.5 MB; the usual descriptor limit is 1,024.
DEFAULT_MAX_OPEN = 128


class _Entry:
    def __init__(self, shelf: _Shelf, key: Hashable) -> None:
        self.shelf, self.key = shelf, key
        self.held: Held[Any] | None = None
        self.leases = 0
        self.ref = weakref.ref(self)
        self.lock = threading.RLock()


class _Usage:
    """One pool's open values in one worker, over all owners.

    It knows entries weakly, so that it keeps no owner alive. The worker's process lock guards it.
    """

    def __init__(self, max_open: int) -> None:
        self.max_open = max_open
        self.count = 0
        self.idle: OrderedDict[weakref.ref[_Entry], None] = OrderedDict()

    def remove(self, entry: _Entry) -> list[Held[Any]]:
        """Forget an entry that nobody has leased. Returns its value, to be released unlocked."""
        self.idle.pop(entry.ref, None)
        if entry.shelf.entries.get(entry.key) is entry:
            del entry.shelf.entries[entry.key]
        self.count -= 1
        return [entry.held] if entry.held else []

    def trim(self) -> list[Held[Any]]:
        evicted = []
        while self.count > self.max_open and self.idle:
            # A dead entry is about to be counted out by its own shelf.
            if entry := self.idle.popitem(last=False)[0]():
                evicted += self.remove(entry)
        return evicted


class _Shelf:
    """One owner's entries in one worker."""

    def __init__(self, usage: _Usage, scope: Scope) -> None:
        self.usage, self.lock = usage, scope.process.lock
        self.entries: dict[Hashable, _Entry] = {}
        self.closed = False

    def borrow(self, key: Hashable) -> _Entry:
        with self.lock:
            entry = self.entries.get(key)
            if entry is None:
                entry = self.entries[key] = _Entry(self, key)
                self.usage.count += 1
            entry.leases += 1
            self.usage.idle.pop(entry.ref, None)
            evicted = self.usage.trim()  # before the new value opens, so the bound is never passed
        release_all(evicted)
        return entry

    def give_back(self, entry: _Entry) -> None:
        with self.lock:
            entry.leases -= 1
            if entry.leases:
                return
            if self.closed or entry.held is None:
                evicted = self.usage.remove(entry)
            else:
                self.usage.idle[entry.ref] = None
                evicted = self.usage.trim()
        release_all(evicted)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            unleased = [entry for entry in list(self.entries.values()) if not entry.leases]
            evicted = [held for entry in unleased for held in self.usage.remove(entry)]
        if errors := release_all(evicted):
            raise errors[0]


class Pool(Field, Generic[K, T]):
    """A field that is called with a key and leases the value for a `with` block."""

    def __init__(
        self, factory: Callable[[Any, K], T], max_open: int, close: Callable[[T], object] | None
    ) -> None:
        require_signature(factory, "self", "key")
        self.max_open = max_open
        super().__init__(factory, close)

    if TYPE_CHECKING:

        @overload
        def __get__(self, owner: None, kind: type | None = None) -> Self: ...
        @overload
        def __get__(
            self, owner: object, kind: type | None = None
        ) -> Callable[[K], contextlib.AbstractContextManager[T]]: ...
        def __get__(self, owner: object, kind: type | None = None) -> Any: ...

    def _accessors(self) -> tuple[Callable[..., Any], ...]:
        return (lambda owner: functools.partial(self._lease, owner)), self._refuse_assignment

    def _refuse_assignment(self, owner: object, value: object) -> None:
        if value is not self and type(value) not in (Cell, Vacant):
            raise AttributeError(
                f"{self.label(owner)} is a pool and cannot be assigned. Override it in a subclass."
            )

    def _shelf(self, cell: Cell, scope: Scope) -> _Shelf:
        slot = cell.slot(scope)
        with cell.process.lock:
            if slot.current is None:
                shelf = _Shelf(scope.state.setdefault(self, _Usage(self.max_open)), scope)
                slot.current = Held(shelf, shelf.close, scope)
            current: _Shelf = slot.current.value
            return current

    @contextlib.contextmanager
    def _lease(self, owner: object, key: K) -> Iterator[T]:
        cell, scope = self.cell(owner), current_worker()
        shelf = self._shelf(cell, scope)
        entry = shelf.borrow(key)
        try:
            if entry.held is None:
                with keeping_turn(), entry.lock:
                    if entry.held is None:
                        label = f"{self.label(owner)}({key!r})"
                        entry.held = self._build(cell, scope, label, owner, key)
            yield entry.held.value
        finally:
            shelf.give_back(entry)

    def _is_open(self, cell: Cell) -> bool:
        return any(slot.current and slot.current.value.entries for _, slot in cell.all_slots())


class _Decorator(Protocol):
    @overload
    def __call__(self, method: Callable[[Any, K], Generator[T, None, Any]], /) -> Pool[K, T]: ...
    @overload
    def __call__(self, method: Callable[[Any, K], T], /) -> Pool[K, T]: ...


@overload
def pool(max_open: int = ..., close: Callable[[Any], object] | None = ...) -> _Decorator: ...
@overload
def pool(method: Callable[[Any, K], Generator[T, None, Any]], /) -> Pool[K, T]: ...
@overload
def pool(method: Callable[[Any, K], T], /) -> Pool[K, T]: ...
def pool(max_open: Any = DEFAULT_MAX_OPEN, close: Callable[[Any], object] | None = None) -> Any:
    """Turn a method `(self, key)` into a pool, used as `with self.part(key) as file:`.

    All instances of the class in a worker share `max_open`. A leased value is never closed: when
    all are leased, the pool overflows rather than blocks.
    """
    if callable(max_open):
        return Pool(max_open, DEFAULT_MAX_OPEN, close)
    if not isinstance(max_open, int) or max_open < 1:
        raise ValueError(f"max_open must be a whole number of at least 1, not {max_open!r}.")
    return functools.partial(Pool, max_open=max_open, close=close)
