"""Placeholders: what an adopted object stores in the place of a handle.

A `LazyHandle` stands for one handle, and a `ComputedValue` for something that is made of handles.
While a class's own `close`, `__del__` or `__getstate__` runs, neither opens anything: that code
gets an `Unopened` for a handle that this worker has not used.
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
from lazyres._objects import walk
from lazyres._runtime.scopes import Scope, live_generation
from lazyres._stored import stored

_Reason = Literal["closing", "pickling"]

# Methods that only end or flush what is open, and so have nothing to do on an unopened value.
_ENDINGS = {"close", "abort", "commit", "flush", "sync", "release", "disconnect", "shutdown"}
# These lead on to what gets closed, as in `self.data.file.close()` and `self.array._mmap.close()`.
_WAYS_TO_THE_FILE = {"file", "_mmap"}

_suppressed_for: ContextVar[_Reason | None] = ContextVar("lazyres_suppressed_for", default=None)
# Keyed by `id(handle)`, and by `HandleInfo.identity`, which is equal for two objects on one open
# file. Datasets that share a handle share its entry.
_lazy_handles: weakref.WeakValueDictionary[Hashable, LazyHandle] = weakref.WeakValueDictionary()
_with_positions: weakref.WeakSet[LazyHandle] = weakref.WeakSet()


@contextlib.contextmanager
def suppress_opening(reason: _Reason | None) -> Iterator[None]:
    """In this block, a value that is not open yet reads as an `Unopened`. None lifts that."""
    token = _suppressed_for.set(reason)
    try:
        yield
    finally:
        _suppressed_for.reset(token)


class Unopened:
    """A value that this worker has not opened. Closing it does nothing, and other uses open it."""

    def __init__(self, open: Callable[[], Any], owner: object) -> None:
        self._open = open
        self._owner = owner  # private, because a public name could hide one of the value's

    def _opened(self) -> Any:
        with suppress_opening(None):
            return self._open()

    def __getattr__(self, name: str) -> Any:
        if name in _ENDINGS:
            return lambda *args, **kwargs: None
        if name in _WAYS_TO_THE_FILE:
            return Unopened(lambda: getattr(self._opened(), name), None)
        if _suppressed_for.get() == "closing":
            if name == "closed":
                return False
            if name in ("values", "items"):  # a field's dict of handles has none to close
                return lambda: ()
        return getattr(self._opened(), name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._opened())

    def __iter__(self) -> Iterator[Any]:
        items: Iterable[Any] = () if _suppressed_for.get() == "closing" else self._opened()
        return iter(items)

    def __getitem__(self, key: object) -> Any:
        return self._opened()[key]

    def __exit__(self, *error: object) -> None:
        pass


def placeholder_behind(unopened: Unopened) -> object:
    """Return the placeholder whose value was read, or None if it was a field's."""
    return unopened._owner if is_adopted(unopened._owner) else None


@stored
class NoOpenResource(LazyResource[Any]):
    """A field that builds nothing just to have it closed or pickled."""

    def _resolve(self, owner: object) -> Any:
        if _suppressed_for.get() and self.current(owner) is None:
            return Unopened(lambda: self._resolve(owner), owner)
        return super()._resolve(owner)

    def _is_callers_own(self, owner: object, state: FieldState, value: Any) -> bool:
        # `self.file = None` in the class's `close` or `__getstate__` is not meant for workers.
        if value is None and _suppressed_for.get():
            return True
        return super()._is_callers_own(owner, state, value)

    def _is_rebuilt(self, data: object) -> bool:
        return True  # the field was declared in order to replace what `__init__` assigns


def resources_of(kind: type) -> list[LazyResource[Any]]:
    return [field for _, field in fields_of(kind) if isinstance(field, LazyResource)]


class Placeholder:
    """Gives `function(*args)` as its `value`, with the placeholders among `args` resolved.

    It also acts as that value, for code that goes round the descriptor with `self.__dict__[name]`.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any

    def compute(self) -> Any:
        return self.function(*map(resolve, self.args))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("function", "args", "value"):
            raise AttributeError(name)
        return getattr(self.value, name)

    def __getitem__(self, key: object) -> Any:
        return self.value[key]

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        yield from self.value

    def __bool__(self) -> bool:
        return True  # or Python would open the value to ask its length


@stored
class ComputedValue(Placeholder):
    """A cheap value that is put together at each read: a tuple of handles, a handle's method."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self.function = function
        self.args = args

    @property
    def value(self) -> Any:
        if _suppressed_for.get() == "pickling":
            return Unopened(self.compute, self)
        return self.compute()

    def __reduce__(self) -> tuple[Any, ...]:
        return ComputedValue, (self.function, *self.args)

    def __repr__(self) -> str:
        parts = [repr(argument) for argument in self.args if isinstance(argument, Placeholder)]
        return f"<adopted {', '.join(parts)}>"


@stored
class HandleFlags(NamedTuple):
    """The name that errors call a `LazyHandle` by, and what it keeps of its `HandleInfo`."""

    label: str
    #: It is a file with a position, which is the last of its recipe's arguments.
    seeks: bool = False
    #: Other code in this process may use the same handle, so it is never closed.
    shared_in_process: bool = False


class _HandleField(NoOpenResource):
    """The field behind `LazyHandle.value`. Each `owner` here is a `LazyHandle`."""

    def label(self, owner: Any) -> str:
        return str(owner.flags.label)

    def _observe(self, owner: object, held: FieldValue) -> None:
        """Other fields watch for changed inputs and shared connections. A recipe has neither."""

    def _resolve(self, owner: Any) -> Any:
        value = super()._resolve(owner)
        owner.state = self.state(owner)
        return value

    def _build(
        self, owner: Any, scope: Scope, label: str, *arguments: Any, **options: Any
    ) -> FieldValue:
        held = super()._build(owner, scope, label, *arguments, **options)
        # After `file, self.file = self.file, None` the class's code may go on using `file`. So it
        # counts as assigned, and is not closed when its placeholder is freed.
        held.user_assigned = scope is scope.process  # only the process's value, not a thread's
        owner.register(held)
        return held


@stored
class LazyHandle(Placeholder):
    """One handle: the original in the process that adopted it, and a new one in each worker."""

    value = _HandleField(Placeholder.compute)
    #: The `FieldState` of `value`, once that has been read. It lets `resolve` skip the descriptor.
    state: Any = types.SimpleNamespace(valid_in_generation=-1)
    #: No attribute holds it. It is only the base of other handles, as a file is of HDF5 datasets.
    implied = False
    #: It is held in several places, not all of which a shallow copy of one owner can reach.
    aliased = False

    def __init__(self, flags: HandleFlags, function: Callable[..., Any], *args: object) -> None:
        self.flags = flags
        self.function = function
        self.args = args
        #: The handles that are opened from this one.
        self.dependants: weakref.WeakSet[LazyHandle] = weakref.WeakSet()
        for base in lazy_handles_in(args):
            base.dependants.add(self)
        if flags.seeks:
            _with_positions.add(self)

    def hold(self, handle: object, identity: Hashable = None) -> None:
        """Let an open handle serve this process."""
        _HANDLE_FIELD.stand_in(self, handle)
        held = _HANDLE_FIELD.current(self)
        if held is not None:
            self.register(held)
        if identity is not None:
            _lazy_handles[identity] = self

    def register(self, held: FieldValue) -> None:
        """Let `lazy_handle_of` find this placeholder by a value of its own."""
        _lazy_handles[id(held.value)] = self
        if self.flags.shared_in_process:
            held.skip_cleanup()

    def states(self) -> list[FieldState]:
        return _HANDLE_FIELD.states(self)

    def open_values(self) -> list[object]:
        """Return the handles that are open for this process and its thread workers."""
        values = []
        for state in self.states():
            values += [entry.current.value for _, entry in state.all_entries() if entry.current]
        return values

    def note_position(self) -> None:
        """Have copies of a file start where the caller's open one stands."""
        if not self.flags.seeks:
            return
        held = _HANDLE_FIELD.current(self)
        if held is not None:
            with contextlib.suppress(ValueError):  # closed
                self.args = (*self.args[:-1], held.value.tell())

    def with_args(self, convert: Callable[[Any], object]) -> LazyHandle:
        """Return an unopened copy, with each argument passed through `convert`."""
        self.note_position()
        twin = LazyHandle(self.flags, self.function, *map(convert, self.args))
        twin.implied = self.implied
        twin.aliased = self.aliased
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> LazyHandle:
        # `__reduce__` would leave the secrets out of the copy.
        return self.with_args(lambda argument: copy.deepcopy(argument, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        self.note_position()
        state = {"implied": self.implied, "aliased": self.aliased}
        return LazyHandle, (self.flags, self.function, *for_pickle(self.args)), state

    def __repr__(self) -> str:
        return f"<adopted {self.flags.label}>"


_HANDLE_FIELD: _HandleField = vars(LazyHandle)["value"]
#: Test `type(item)` against these. `isinstance` would read `__class__`, which a proxy may compute.
PLACEHOLDERS = (LazyHandle, ComputedValue)


class LazyContainer:
    """The base of the containers that store placeholders and hand out their values."""

    __slots__ = ()
    #: The built-in type that it stands for.
    plain: Any

    __ne__ = object.__ne__  # which negates our `__eq__`, where the built-in type's would not


@stored
def resolve(item: Any) -> Any:
    """Return the real value of what an attribute or a container stores."""
    if type(item) is not LazyHandle:
        return item.value if type(item) is ComputedValue else item
    # Every sample comes through here, and `item.value` would cost 3% of a small one.
    try:
        state = item.state
        if state.valid_in_generation == live_generation.value:
            return state.value
    except AttributeError:  # another thread has just closed it
        pass
    return item.value


def is_adopted(item: object) -> bool:
    """Whether `item` is a placeholder or a container of them."""
    return type(item) in PLACEHOLDERS or issubclass(type(item), LazyContainer)


def lazy_handle_of(handle: object, identity: Hashable = None) -> LazyHandle | None:
    """Return the placeholder that has this handle open, or another object with this identity."""
    lazy = _lazy_handles.get(id(handle))
    # The id may be that of a handle that has been closed and freed.
    if lazy is not None and any(value is handle for value in lazy.open_values()):
        return lazy
    if identity is None:
        return None
    lazy = _lazy_handles.get(identity)
    return lazy if lazy is not None and lazy.open_values() else None


def lazy_handles_in(items: Iterable[Any]) -> Iterator[LazyHandle]:
    for item in items:
        if type(item) is LazyHandle:
            yield item
        elif type(item) is ComputedValue:
            yield from lazy_handles_in(item.args)
        elif issubclass(type(item), LazyContainer):
            yield from lazy_handles_in(walk.values(item))


def note_positions() -> None:
    for lazy in list(_with_positions):
        lazy.note_position()
