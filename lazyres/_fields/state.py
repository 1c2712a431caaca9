"""Where a field keeps its values: a `FieldState` in the owner's `__dict__`.

The state lives on the owner, not in a table, so that a value which refers back to its owner (any
generator method does) is still collected with it.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, ParamSpec

from lazyres._fields.assignments import Assignment
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.scopes import Input, ManagedValue, Scope, current_process, release_all
from lazyres._stored import stored

P = ParamSpec("P")

#: While a factory runs: what `opened_versions` returns.
build_versions: ContextVar[dict[str, Any]] = ContextVar("lazyres_build_versions")
#: While a factory runs: when its owner was built or last closed, by `time.perf_counter_ns`.
owner_built_at: ContextVar[int] = ContextVar("lazyres_owner_built_at")
#: While a factory runs whose value goes to one sample at a time, as a pool's does: a function that
#: tells later whether its caller is that sample.
sole_user: ContextVar[Callable[[], bool] | None] = ContextVar("lazyres_sole_user", default=None)
#: Whether values are being released because the user called `lazyres.close`.
explicit_close = ContextVar("lazyres_explicit_close", default=False)


def opened_versions() -> dict[str, Any]:
    """For a factory: the versions of the files that its field has opened on this owner.

    A worker's build starts with what its parent's build put here, until `lazyres.close`. Outside
    a factory this is a new, empty dict.
    """
    return build_versions.get({})


def release(values: list[ManagedValue[Any]], is_explicit: bool) -> list[Exception]:
    token = explicit_close.set(is_explicit)
    try:
        return release_all(values)
    finally:
        explicit_close.reset(token)


def run_finalizer(job: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    """Run cleanup that the garbage collector may have started, in a copy of the context.

    Before Python 3.12 a collection can interrupt `ContextVar.set`. Setting any variable of the
    same context then frees memory that is in use (CPython issue 148891).
    """
    copy_context().run(job, *args, **kwargs)


class OverlappedBuild:
    """A build that runs inside a wait, for all the samples that need the field meanwhile."""

    def __init__(self, argument: object, inputs: tuple[Input, ...]) -> None:
        self.argument, self.inputs = argument, inputs
        self.lock = threading.Lock()
        self.held: ManagedValue[Any] | None = None


class ScopeEntry:
    """A field's value in one scope: the process, a thread worker or a thread."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.building = False
        self.overlapped: OverlappedBuild | None = None
        self.current: ManagedValue[Any] | None = None
        #: Built values that an assignment replaced. The new value may wrap them.
        self.replaced: list[ManagedValue[Any]] = []

    def set_aside(self) -> None:
        """Make room for an assigned value."""
        with self.lock:
            if self.current and not self.current.user_assigned:
                self.replaced.append(self.current)
            self.current = self.overlapped = None

    def take(self) -> list[ManagedValue[Any]]:
        unclaimed = self.overlapped.held if self.overlapped else None
        taken = [held for held in (*self.replaced, self.current, unclaimed) if held]
        self.current, self.overlapped, self.replaced = None, None, []
        return taken


@stored
class UnsetField:
    """What a `FieldState` becomes in a pickle or a deep copy."""


class FieldState:
    """The values of one field, on one owner, in one process."""

    __slots__ = (
        "__weakref__",
        "build_seconds",
        "builds",
        "cache_epoch",
        "conditions",
        "entries",
        "field",
        "if_no_input",
        "if_one_input",
        "input_name",
        "input_value",
        "is_per_sample",
        "key",
        "last_inputs",
        "last_versions",
        "owner_dict",
        "owner_ref",
        "process",
        "undo",
        "value",
        "versions",
    )

    value: Any

    def __init__(self, field: object, owner_dict: dict[str, Any], key: str) -> None:
        self.field, self.key = field, key
        # A shallow copy of the owner gets this state too, and `owner_dict` tells the two apart.
        self.owner_dict = owner_dict
        self.process = current_process()
        self.entries: dict[Scope, ScopeEntry] = {}
        self.builds, self.build_seconds = 0, 0.0
        #: `value` may be handed out while this equals `worker.cache_epoch`, and `conditions` hold.
        self.cache_epoch = -1
        self.conditions: tuple[Input, ...] = ()
        #: `field` if there are no conditions, or only one on an attribute of the owner. Else None.
        self.if_no_input: object = None
        self.if_one_input: object = None
        self.input_name, self.input_value = "", None
        #: The value holds a connection, so the samples of a concurrent batch each have their own.
        self.is_per_sample = False
        #: What the last value was built from, and what running workers may therefore still have.
        self.last_inputs: tuple[Input, ...] = ()
        self.last_versions: dict[str, Any] = {}
        #: After an assignment: the one that it replaced, or None, as the only item.
        self.undo: list[Assignment | None] = []
        self.owner_ref: object = None
        self.versions: dict[str, Any] = {}

    def entry(self, scope: Scope) -> ScopeEntry:
        entry = self.entries.get(scope)
        if entry is None:
            with self.process.lock:
                entry = self.entries.setdefault(scope, ScopeEntry())
                scope.states.add(self)
        return entry

    def all_entries(self) -> list[tuple[Scope, ScopeEntry]]:
        return list(self.entries.copy().items())

    def forget(self, scope: Scope) -> None:
        if scope is self.process:
            self.invalidate()
        self.entries.pop(scope, None)

    def cache_value(self, value: Any, conditions: tuple[Input, ...]) -> None:
        self.value, self.conditions = value, conditions
        self.if_no_input = None if conditions else self.field
        self.if_one_input = None
        if len(conditions) == 1:
            get, self.input_name, self.input_value = conditions[0]
            if get == self.owner_dict.get and self.input_name in self.owner_dict:
                self.if_one_input = self.field
        self.cache_epoch = self.process.generation

    def invalidate(self) -> None:
        self.cache_epoch = -1
        with contextlib.suppress(AttributeError):
            del self.value

    def release_values(
        self, _: object = None, is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """The owner is gone: release its values, those of its other fields included."""
        # A global dataset dies while Python sets the globals of all modules to None, these too. Its
        # values were released before that, by `Process.end_at_exit`.
        if is_finalizing():
            return
        owner_dict, states = self.owner_dict, [self]
        if owner_dict.get(self.key) is self:
            states = [
                c
                for c in list(owner_dict.values())
                if type(c) is FieldState and c.owner_dict is owner_dict
            ]
        values = []
        for state in states:
            state.owner_dict, state.owner_ref = {}, None
            state.invalidate()
            state.input_value = None
            state.conditions = state.last_inputs = ()  # they refer to the owner's dict
            values += [held for _, entry in state.all_entries() for held in entry.take()]
        run_finalizer(release, values, is_explicit=False)  # though a `close` may be running

    # When owner and state die in one cycle, the weak reference's callback is not called.
    __del__ = release_values

    def inherit_versions(self, other: object) -> None:
        """Take them from the parent's state, forked or pickled, but not from a copied owner's."""
        if type(other) is FieldState and (
            other.field is None or other.owner_dict is self.owner_dict
        ):
            self.versions = other.versions

    def __reduce__(self) -> tuple[Any, ...]:
        if belongs_in_pickle(self):  # it arrives as a state of no field, with only the versions
            return FieldState, (None, {}, self.key), (None, {"versions": dict(self.versions)})
        return UnsetField, ()

    def __repr__(self) -> str:
        return "<lazy field>"


def belongs_in_pickle(attribute: object) -> bool:
    """For a `__getstate__`: false for a field's state, unless it has versions for a worker."""
    if type(attribute) is not FieldState:
        return True
    return bool(attribute.versions) and is_pickling_for_worker()


# Holds the states of owners that have no `__dict__`, or to which no weak reference can be made.
_storage_by_owner_id: dict[int, dict[str, Any]] = {}


def can_hold_states(owner: object) -> bool:
    kind = type(owner)
    return bool(kind.__dictoffset__ and kind.__weakrefoffset__) and not isinstance(owner, type)


def storage_of(owner: object) -> dict[str, Any]:
    """The dict that holds this owner's field states; an empty one if it has none yet."""
    return owner.__dict__ if can_hold_states(owner) else _storage_by_owner_id.get(id(owner), {})


def new_state(owner: object, field: object, key: str) -> FieldState:
    if can_hold_states(owner):
        state = FieldState(field, owner.__dict__, key)
        state.owner_ref = weakref.ref(owner, state.release_values)
    else:
        _evict_on_del(type(owner))
        state = FieldState(field, _storage_by_owner_id.setdefault(id(owner), {}), key)
    state.inherit_versions(state.owner_dict.get(key))
    state.owner_dict[key] = state
    return state


def _evict_on_del(kind: Any) -> None:
    """Without weak references only `__del__` tells that an id is about to be reused."""
    previous, is_finalizing = getattr(kind, "__del__", None), sys.is_finalizing
    if hasattr(previous, "evicts_field_states"):
        return

    def __del__(self: object) -> None:
        try:
            if previous is not None:
                previous(self)
        finally:
            if not is_finalizing():  # see `release_values`
                _evict(id(self))

    vars(__del__)["evicts_field_states"] = True
    kind.__del__ = __del__


def _evict(owner_id: int) -> None:
    for state in list(_storage_by_owner_id.pop(owner_id, {}).values()):
        state.release_values()
