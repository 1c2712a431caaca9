"""`@pool`: values by key, of which a worker keeps only the most recently used open.

A sample may seek in a leased file and then wait, so another sample that asks for the same key
meanwhile gets a second value. To make it wait instead would end the overlap, and could deadlock.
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
from lazyres._fields.state import FieldState, UnsetField
from lazyres._fields.values import is_stateless
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import ManagedValue, Scope, current_worker, release_all
from lazyres._runtime.waits import no_yield
from lazyres._stored import stored

if TYPE_CHECKING:
    from typing_extensions import Self

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# An open data file costs a descriptor and up to 0.5 MB; the usual descriptor limit is 1,024.
DEFAULT_MAX_OPEN = 128


class _Entry:
    def __init__(self, owned: OwnerEntries, key: Hashable) -> None:
        self.owned, self.key = owned, key
        self.held: ManagedValue[Any] | None = None
        self.leases = 0
        #: While it is leased: the sample that took it first, or None outside a concurrent batch.
        self.user: object = None
        self.ref = weakref.ref(self)
        self.lock = threading.RLock()

    def suits(self, user: object) -> bool:
        # One that is still being built may prove to be of a type that opens only once.
        if not self.leases or self.user is user or self.held is None:
            return True
        return is_stateless(self.held.value)


def _is_user_of(entry: weakref.ref[_Entry]) -> bool:
    return getattr(entry(), "user", None) is current_sample()


def _choose(alike: list[_Entry], user: object) -> _Entry | None:
    chosen = None
    for entry in alike:
        if entry.leases and entry.user is user:  # a nested lease gets the same value
            return entry
        if chosen is None and entry.suits(user):
            chosen = entry
    return chosen


class _Lru:
    """One pool's open values in one worker, over all owners.

    It knows entries weakly, so that it keeps no owner alive. The worker's process lock guards it.
    """

    def __init__(self, max_open: int) -> None:
        self.max_open = max_open
        self.count = 0
        self.idle: OrderedDict[weakref.ref[_Entry], None] = OrderedDict()

    def remove(self, entry: _Entry) -> list[ManagedValue[Any]]:
        """Forget an entry that nobody has leased. Returns its value, to be released unlocked."""
        self.idle.pop(entry.ref, None)
        if entry not in (alike := entry.owned.entries.get(entry.key, [])):
            return []  # the garbage collector has just ended its owner
        alike.remove(entry)
        if not alike:
            del entry.owned.entries[entry.key]
        self.count -= 1
        return [entry.held] if entry.held else []

    def trim(self) -> list[ManagedValue[Any]]:
        evicted = []
        while self.count > self.max_open and self.idle:
            # A collected entry is skipped: its `OwnerEntries` is about to close, and uncount it.
            if entry := self.idle.popitem(last=False)[0]():
                evicted += self.remove(entry)
        return evicted


class OwnerEntries:
    """One owner's entries in one worker."""

    def __init__(self, lru: _Lru, scope: Scope) -> None:
        self.lru, self.lock = lru, scope.process.lock
        self.entries: dict[Hashable, list[_Entry]] = {}
        self.closed = False

    def acquire(self, key: Hashable, user: object) -> _Entry:
        with self.lock:
            alike = self.entries.setdefault(key, [])
            entry = _choose(alike, user)
            if entry is None:
                alike.append(entry := _Entry(self, key))
                self.lru.count += 1
            if not entry.leases:
                entry.user = user
            entry.leases += 1
            self.lru.idle.pop(entry.ref, None)
            evicted = self.lru.trim()  # before the new value opens, so the bound is never passed
        release_all(evicted)
        return entry

    def release(self, entry: _Entry) -> None:
        with self.lock:
            entry.leases -= 1
            if entry.leases:
                return
            entry.user = None
            if self.closed or entry.held is None:
                evicted = self.lru.remove(entry)
            else:
                self.lru.idle[entry.ref] = None
                evicted = self.lru.trim()
        release_all(evicted)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            unleased = [e for alike in list(self.entries.values()) for e in alike if not e.leases]
            evicted = [held for entry in unleased for held in self.lru.remove(entry)]
        if errors := release_all(evicted):
            raise errors[0]


@stored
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
        if type(value) in (FieldState, UnsetField):  # from a `__setstate__` that uses setattr
            self.state(owner).inherit_versions(value)
        elif value is not self:
            raise AttributeError(
                f"{self.label(owner)} is a pool and cannot be assigned. Override it in a subclass."
            )

    def _entries_of(self, owner: object, state: FieldState, scope: Scope) -> OwnerEntries:
        scoped = state.entry(scope)
        if (held := scoped.current) and not are_identical(held.inputs):
            if have_changed(held.inputs):
                release_all(scoped.take())  # a leased value is closed when its block ends
            else:
                held.inputs = inputs_of(self, owner)
        with state.process.lock:
            if scoped.current is None:
                owned = OwnerEntries(scope.shared.setdefault(self, _Lru(self.max_open)), scope)
                scoped.current = ManagedValue(owned, owned.close, scope)
                scoped.current.inputs = inputs_of(self, owner)
            current: OwnerEntries = scoped.current.value
            return current

    @contextlib.contextmanager
    def _lease(self, owner: object, key: K) -> Iterator[T]:
        state, scope = self.state(owner), current_worker()
        owned = self._entries_of(owner, state, scope)
        user = current_sample()
        while True:
            entry = owned.acquire(key, user)
            try:
                if entry.held is None:
                    with no_yield(), entry.lock:
                        if entry.held is None:
                            label = f"{self.label(owner)}({key!r})"
                            mine = functools.partial(_is_user_of, entry.ref)
                            entry.held = self._build(
                                owner, scope, label, owner, key, is_sole_user=mine
                            )
                if entry.suits(user):
                    yield entry.held.value
                    return
            finally:
                owned.release(entry)

    def _is_open(self, state: FieldState) -> bool:
        return any(
            scoped.current and scoped.current.value.entries for _, scoped in state.all_entries()
        )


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

        @lazyres.pool(max_open=64)
        def part(self, number):
            return zipfile.ZipFile(f"part-{number}.zip")

    All instances of the class in a worker share `max_open`. A leased value is never closed: when
    all are leased, the pool overflows rather than blocks. Under `Concurrent`, samples that lease
    one key at the same time get a value each, unless it has no state, as bytes have none.
    `close(value)` releases a value, by default its own `close()`.
    """
    if callable(max_open):
        return Pool(max_open, DEFAULT_MAX_OPEN, close)
    if not isinstance(max_open, int) or max_open < 1:
        raise ValueError(f"max_open must be a whole number of at least 1, not {max_open!r}.")
    return functools.partial(Pool, max_open=max_open, close=close)
