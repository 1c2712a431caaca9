"""Placeholders: what an adopted object stores in the place of a handle.

Running a class's own `close`, `__del__` or `__getstate__` without opening anything for it.
"""

from __future__ import annotations

import contextlib
import copy
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from lazyres._fields.field import fields_of
from lazyres._fields.resource import LazyResource
from lazyres._fields.secrets import for_pickle
from lazyres._fields.state import FieldState, FieldValue
from lazyres._objects import walk as objects
from lazyres._runtime.scopes import Scope, cache_epoch
from lazyres._stored import stored

Reason = Literal["closing", "pickling"]

suppressed_for: ContextVar[Reason | None] = ContextVar("lazyres_suppressed_for", default=None)

# Methods that only end or flush what is open, and so have nothing to do on an unopened value.
_ENDINGS = {"close", "abort", "commit", "flush", "sync", "release", "disconnect", "shutdown"}
# These lead on to what gets closed, as in `self.data.file.close()` and `self.array._mmap.close()`.
_WAYS_TO_THE_FILE = {"file", "_mmap"}


@contextlib.contextmanager
def suppress_opening(reason: Reason | None) -> Iterator[None]:
    token = suppressed_for.set(reason)
    try:
        yield
    finally:
        suppressed_for.reset(token)


class Unopened:
    """A value that this worker has not opened. Closing it does nothing; other uses open it."""

    def __init__(self, open: Callable[[], Any], owner: object) -> None:
        self._open, self._owner = open, owner

    def _opened(self) -> Any:
        with suppress_opening(None):
            return self._open()

    def __getattr__(self, name: str) -> Any:
        if name in _ENDINGS:
            return lambda *args, **kwargs: None
        if name in _WAYS_TO_THE_FILE:
            return Unopened(lambda: getattr(self._opened(), name), None)
        if suppressed_for.get() == "closing":
            if name == "closed":
                return False
            if name in ("values", "items"):  # a field whose value is a dict of handles
                return tuple
        return getattr(self._opened(), name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._opened())

    def __iter__(self) -> Iterator[Any]:
        return iter(() if suppressed_for.get() == "closing" else self._opened())

    def __getitem__(self, key: Any) -> Any:
        return self._opened()[key]

    def __exit__(self, *_: object) -> None:
        pass


@stored
class NoOpenResource(LazyResource[Any]):
    """A field that builds nothing just to have it closed or pickled."""

    def _resolve(self, owner: object) -> Any:
        if suppressed_for.get() and self.current(owner) is None:
            return Unopened(lambda: self._resolve(owner), owner)
        return super()._resolve(owner)

    def _is_callers_own(self, owner: object, state: FieldState, value: Any) -> bool:
        if value is None and suppressed_for.get():  # the class's `close` or `__getstate__`
            return True
        return super()._is_callers_own(owner, state, value)

    def _is_rebuilt(self, data: object) -> bool:
        return True  # the field was declared in order to replace it


def resources_of(kind: type) -> list[LazyResource[Any]]:
    return [field for _, field in fields_of(kind) if isinstance(field, LazyResource)]


class Placeholder:
    """Gives `function(*args)` as its `value`, with the placeholders among `args` resolved."""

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


@stored
class ComputedValue(Placeholder):
    """A cheap value that is put together at each read: a tuple of handles, a handle's method."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    @property
    def value(self) -> Any:
        is_pickling = suppressed_for.get() == "pickling"
        return Unopened(self.compute, self) if is_pickling else self.compute()

    def __reduce__(self) -> tuple[Any, ...]:
        return ComputedValue, (self.function, *self.args)

    def __repr__(self) -> str:
        return f"<adopted {', '.join(repr(a) for a in self.args if isinstance(a, Placeholder))}>"


@stored
class HandleFlags(NamedTuple):
    """What a `LazyHandle` keeps of a `HandleInfo`, and the name that errors call it by."""

    label: str
    seeks: bool
    shared_in_process: bool


class _Reopened(NoOpenResource):
    def label(self, owner: Any) -> str:
        return str(owner.flags.label)

    def _observe(self, owner: object, held: FieldValue) -> None:
        pass  # a recipe never changes, and reopens no connection

    def _resolve(self, owner: Any) -> Any:
        value = super()._resolve(owner)
        owner.state = self.state(owner)
        return value

    def _build(
        self, owner: object, scope: Scope, label: str, *arguments: Any, **options: Any
    ) -> FieldValue:
        held = super()._build(owner, scope, label, *arguments, **options)
        # After `file, self.file = self.file, None` the class's code may go on using `file`. So it
        # counts as assigned, and is not closed when its placeholder is freed.
        held.user_assigned = scope is scope.process
        arguments[0].register(held)
        return held


@stored
class LazyHandle(Placeholder):
    """One handle: the original in the process that adopted it, and a new one in each worker."""

    value = _Reopened(Placeholder.compute)
    #: `value`'s state, once it has been read. It lets `resolve` skip the descriptor.
    state: Any = types.SimpleNamespace(cache_epoch=-1)
    #: No attribute holds it. Another handle rests on it, as an HDF5 dataset does on its file.
    implied = False
    #: It is held in several places, not all of which a shallow copy of one owner can reach.
    aliased = False

    def __init__(self, flags: HandleFlags, function: Callable[..., Any], *args: Any) -> None:
        self.flags, self.function, self.args = flags, function, args
        self.dependants: weakref.WeakSet[LazyHandle] = weakref.WeakSet()
        for base in lazy_handles_in(args):
            base.dependants.add(self)
        if flags.seeks:
            _seeking.add(self)

    def hold(self, handle: object, identity: Hashable = None) -> None:
        """Let an open handle serve this process."""
        _FIELD.stand_in(self, handle)
        if held := _FIELD.current(self):
            self.register(held)
        if identity is not None:
            _known[identity] = self

    def register(self, held: FieldValue) -> None:
        _known[id(held.value)] = self
        if self.flags.shared_in_process:
            held.skip_cleanup()

    def states(self) -> list[FieldState]:
        return _FIELD.states(self)

    def open_values(self) -> list[Any]:
        entries = [entry for state in self.states() for _, entry in state.all_entries()]
        return [entry.current.value for entry in entries if entry.current]

    def note_position(self) -> None:
        if self.flags.seeks and (held := _FIELD.current(self)):
            with contextlib.suppress(ValueError):  # closed
                self.args = (*self.args[:-1], held.value.tell())

    def with_args(self, convert: Callable[[Any], Any]) -> LazyHandle:
        """An unopened copy, with each argument passed through `convert`."""
        self.note_position()
        twin = LazyHandle(self.flags, self.function, *map(convert, self.args))
        twin.implied, twin.aliased = self.implied, self.aliased
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> LazyHandle:
        return self.with_args(lambda arg: copy.deepcopy(arg, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        self.note_position()
        marks = {"implied": self.implied, "aliased": self.aliased}
        return LazyHandle, (self.flags, self.function, *for_pickle(self.args)), marks

    def __repr__(self) -> str:
        return f"<adopted {self.flags.label}>"


# Their exact types: `isinstance` would read `__class__`, which a proxy may compute.
PLACEHOLDERS = (LazyHandle, ComputedValue)
_FIELD: _Reopened = vars(LazyHandle)["value"]
# By the id of an open handle, or by its identity. Datasets that share a handle share its entry.
_known: weakref.WeakValueDictionary[Hashable, LazyHandle] = weakref.WeakValueDictionary()
_seeking: weakref.WeakSet[LazyHandle] = weakref.WeakSet()


def lazy_handle_of(handle: object, identity: Hashable = None) -> LazyHandle | None:
    lazy = _known.get(id(handle))
    if lazy is not None and any(value is handle for value in lazy.open_values()):
        return lazy
    lazy = None if identity is None else _known.get(identity)
    return lazy if lazy is not None and lazy.open_values() else None


def note_positions() -> None:
    for lazy in list(_seeking):
        lazy.note_position()


@stored
def resolve(item: Any) -> Any:
    """The real value of what an attribute or a container stores."""
    if type(item) is not LazyHandle:
        return item.value if type(item) is ComputedValue else item
    try:  # every sample comes through here, and `item.value` would cost 3% of a small one
        if (state := item.state).cache_epoch == cache_epoch.value:
            return state.value
    except AttributeError:  # closed by another thread just now
        pass
    return item.value


def lazy_handles_in(items: Iterable[Any]) -> Iterator[LazyHandle]:
    for item in items:
        if type(item) is LazyHandle:
            yield item
        elif type(item) is ComputedValue:
            yield from lazy_handles_in(item.args)
        elif issubclass(type(item), LazyContainer):
            yield from lazy_handles_in(objects.values(item))


class LazyContainer:
    """A container that stores placeholders and hands out their values."""

    __slots__ = ()
    #: The built-in type that it stands for.
    plain: Any

    __ne__ = object.__ne__  # the opposite of `__eq__`, where the built-in type has its own
