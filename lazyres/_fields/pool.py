"""`@pool`: values by key, of which a worker keeps only the most recently used open.

A sample may seek in a leased file and then wait, so another sample that asks for the same key
meanwhile gets a second value. To make it wait instead would end the overlap, and could deadlock.

The process's lock guards all bookkeeping here. Values are built and released outside that lock.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

from lazyres._fields.factory import require_signature
from lazyres._fields.field import Field
from lazyres._fields.inputs import are_identical, have_changed, inputs_of
from lazyres._fields.state import FieldState, FieldValue, UnsetField
from lazyres._fields.values import is_stateless
from lazyres._objects.bases import ValueKeeper
from lazyres._runtime.sample import Sample, current_sample
from lazyres._runtime.scopes import Scope, current_worker, release_all, worker_local
from lazyres._runtime.waits import no_yield
from lazyres._stored import stored

if TYPE_CHECKING:
    from typing_extensions import Self

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# An open data file costs a descriptor and up to 0.5 MB; the usual descriptor limit is 1,024.
DEFAULT_MAX_OPEN = 128


class _PoolDecorator(Protocol):
    @overload
    def __call__(self, method: Callable[[Any, K], Generator[T, None, Any]], /) -> Pool[K, T]: ...
    @overload
    def __call__(self, method: Callable[[Any, K], T], /) -> Pool[K, T]: ...


@overload
def pool(max_open: int = ..., close: Callable[[Any], object] | None = ...) -> _PoolDecorator: ...
@overload
def pool(method: Callable[[Any, K], Generator[T, None, Any]], /) -> Pool[K, T]: ...
@overload
def pool(method: Callable[[Any, K], T], /) -> Pool[K, T]: ...
def pool(max_open: Any = DEFAULT_MAX_OPEN, close: Callable[[Any], object] | None = None) -> Any:
    """Turn a method `(self, key)` into a pool, used as `with self.part(key) as file:`.

        @lazyres.pool(max_open=64)
        def part(self, number):
            return zipfile.ZipFile(f"part-{number}.zip")

    All instances of the class in a worker share `max_open`. A leased value is never closed: when
    all are leased, the pool overflows rather than blocks. Under `Concurrent`, samples that lease
    one key at the same time get a value each, unless it has no state, as bytes have none.
    `close(value)` releases a value, by default its own `close()`.
    """
    if callable(max_open):  # the decorator was used without parentheses
        return Pool(max_open, DEFAULT_MAX_OPEN, close)
    if not isinstance(max_open, int) or max_open < 1:
        raise ValueError(f"max_open must be a whole number of at least 1, not {max_open!r}.")
    return functools.partial(Pool, max_open=max_open, close=close)


@stored
class Pool(Field, Generic[K, T]):
    """A field that is called with a key, and leases that key's value for a `with` block."""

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
        def read(owner: object) -> Callable[[K], contextlib.AbstractContextManager[T]]:
            return functools.partial(self._lease, owner)

        return read, self._refuse_assignment

    def _refuse_assignment(self, owner: object, value: object) -> None:
        if type(value) in (FieldState, UnsetField):  # from a `__setstate__` that uses `setattr`
            self.state(owner).inherit_versions(value)
        elif value is not self:  # a dataclass's `__init__` passes the field as its own default
            raise AttributeError(
                f"{self.label(owner)} is a pool and cannot be assigned. Override it in a subclass."
            )

    def is_open(self, state: FieldState) -> bool:
        values = [entry.current for _, entry in state.all_entries()]
        return any(held.value.entries for held in values if held is not None)

    @contextlib.contextmanager
    def _lease(self, owner: object, key: K) -> Iterator[T]:
        scope = current_worker()
        owned = self._entries_of(owner, scope)
        user = current_sample()
        while True:
            entry = owned.acquire(key, user)
            try:
                held = entry.held or self._build_entry(owner, scope, entry)
                # If another sample was building the value and it has state, take another entry.
                if entry.suits(user):
                    yield held.value
                    return
            finally:
                owned.release(entry)

    def _entries_of(self, owner: object, scope: Scope) -> OwnerEntries:
        """Return the owner's entries in this worker, which its state keeps as the field's value."""
        scope_entry = self.state(owner).entry(scope)
        held = scope_entry.current
        if held is not None and not are_identical(held.inputs):
            if have_changed(held.inputs):
                release_all(scope_entry.take())  # a leased value is closed when its block ends
            else:
                held.inputs = inputs_of(self, owner)
        with scope.process.lock:
            if scope_entry.current is None:
                fresh = OwnerEntries(_lru_of(self), scope)
                scope_entry.current = FieldValue(fresh, fresh.close, scope)
                scope_entry.current.inputs = inputs_of(self, owner)
            owned: OwnerEntries = scope_entry.current.value
            return owned

    def _build_entry(self, owner: object, scope: Scope, entry: _PoolEntry) -> FieldValue:
        with no_yield(), entry.lock:
            if entry.held is None:
                label = f"{self.label(owner)}({entry.key!r})"
                is_sole_user = functools.partial(_is_leased_by_caller, entry.ref)
                entry.held = self._build(
                    owner, scope, label, owner, entry.key, is_sole_user=is_sole_user
                )
            return entry.held


class _PoolEntry:
    """One value for one key, and its leases."""

    def __init__(self, owned: OwnerEntries, key: Hashable) -> None:
        self.owned = owned
        self.key = key
        #: None until the value is built, which happens under `lock`.
        self.held: FieldValue | None = None
        self.lock = threading.RLock()
        self.leases = 0
        #: While it is leased: the sample that took it first, or None outside a concurrent batch.
        self.user: Sample | None = None
        self.ref = weakref.ref(self)

    def suits(self, user: Sample | None) -> bool:
        """Whether this user may have the value."""
        if not self.leases or self.user is user:
            return True
        # A value that is still being built may prove to be of a type that opens only once.
        return self.held is None or is_stateless(self.held.value)


def _is_leased_by_caller(reference: weakref.ref[_PoolEntry]) -> bool:
    entry = reference()
    user = None if entry is None else entry.user
    return user is current_sample()


class OwnerEntries(ValueKeeper):
    """The entries of one pool, for one owner, in one worker."""

    def __init__(self, lru: _Lru, scope: Scope) -> None:
        self.entries: dict[Hashable, list[_PoolEntry]] = {}
        self._lru = lru
        self._lock = scope.process.lock
        self._is_closed = False

    def all_values(self) -> Iterator[tuple[str, object]]:
        for key, of_key in list(self.entries.items()):
            for entry in of_key:
                if entry.held is not None:
                    yield repr(key), entry.held.value

    def acquire(self, key: Hashable, user: Sample | None) -> _PoolEntry:
        """Lease an entry for this key. Its value may have yet to be built."""
        with self._lock:
            of_key = self.entries.setdefault(key, [])
            entry = _choose_entry(of_key, user)
            if entry is None:
                entry = _PoolEntry(self, key)
                of_key.append(entry)
                self._lru.count += 1
            if not entry.leases:
                entry.user = user
            entry.leases += 1
            self._lru.idle.pop(entry.ref, None)
            evicted = self._lru.trim()  # before the new value opens, so the bound is never passed
        release_all(evicted)
        return entry

    def release(self, entry: _PoolEntry) -> None:
        with self._lock:
            entry.leases -= 1
            if entry.leases:
                return
            entry.user = None
            if self._is_closed or entry.held is None:  # or the build has failed
                evicted = self._lru.remove(entry)
            else:
                self._lru.idle[entry.ref] = None
                evicted = self._lru.trim()
        release_all(evicted)

    def close(self) -> None:
        """Release the idle values. Each leased one is released when its lease ends."""
        evicted = []
        with self._lock:
            self._is_closed = True
            for of_key in list(self.entries.values()):
                for entry in list(of_key):
                    if not entry.leases:
                        evicted += self._lru.remove(entry)
        errors = release_all(evicted)
        if errors:
            raise errors[0]


def _choose_entry(of_key: list[_PoolEntry], user: Sample | None) -> _PoolEntry | None:
    chosen = None
    for entry in of_key:
        if entry.leases and entry.user is user:  # a nested lease gets the same value
            return entry
        if chosen is None and entry.suits(user):
            chosen = entry
    return chosen


class _Lru:
    """Counts the entries of one pool in one worker, over all owners, and picks those to evict.

    It knows entries only weakly, so that it keeps no owner alive.
    """

    def __init__(self, max_open: int) -> None:
        self.max_open = max_open
        self.count = 0
        #: The entries that nobody has leased, the least recently used first.
        self.idle: OrderedDict[weakref.ref[_PoolEntry], None] = OrderedDict()

    def remove(self, entry: _PoolEntry) -> list[FieldValue]:
        """Forget an entry that nobody has leased. Returns its value, for the caller to release."""
        self.idle.pop(entry.ref, None)
        of_key = entry.owned.entries.get(entry.key, [])
        if entry not in of_key:  # the garbage collector has just closed the entries of its owner
            return []
        of_key.remove(entry)
        if not of_key:
            del entry.owned.entries[entry.key]
        self.count -= 1
        return [] if entry.held is None else [entry.held]

    def trim(self) -> list[FieldValue]:
        """Remove idle entries down to `max_open`. Returns their values, as `remove` does."""
        evicted = []
        while self.count > self.max_open and self.idle:
            reference, _ = self.idle.popitem(last=False)
            entry = reference()
            # If the entry was collected, its `OwnerEntries` is about to close, and will uncount it.
            if entry is not None:
                evicted += self.remove(entry)
        return evicted


@worker_local
def _lru_of(pool: Pool[Any, Any]) -> _Lru:
    return _Lru(pool.max_open)
