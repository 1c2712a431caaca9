"""What a field keeps in its owner's `__dict__`: a `FieldState`, and perhaps an `Assignment`.

The state holds the values that were built in this process. It lives on the owner, and not in a
table, so that a value which refers back to its owner (as any generator method does) is still
collected with it. No copy or pickle of the owner has those values, but each has the assignment.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, ParamSpec

from lazyres._fields.values import ConnectionWatch, is_array
from lazyres._objects.bases import ValueKeeper
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import (
    ManagedValue,
    Scope,
    current_process,
    current_worker,
    release_all,
)
from lazyres._stored import stored

P = ParamSpec("P")

#: `(get, key, value)`: a field's value was built while `get(key)` gave `value`. Each read of the
#: field unpacks these, which is slower for a `NamedTuple`.
Input = tuple[Callable[[Any], Any], Any, Any]

#: Whether values are being released because the user has called `lazyres.close`.
explicit_close = ContextVar("lazyres_explicit_close", default=False)

# The dicts of the owners that cannot hold their own states, by the owner's id.
_storage_by_owner_id: dict[int, dict[str, Any]] = {}


class FieldValue(ManagedValue[Any]):
    """A field's value, with what may make it the wrong one to hand out later."""

    #: The attributes that the value was built from.
    inputs: tuple[Input, ...] = ()
    #: Set if the value holds a connection, or may come to.
    watch: ConnectionWatch | None = None

    def rest_on(self, base: object) -> None:
        """Name a handle that the value hides, so that a forked child can find and release it."""
        self._base = ManagedValue(base, None, self.process, user_assigned=True)


class OverlappedBuild:
    """A build that runs inside a wait, for all the samples that need the field meanwhile."""

    def __init__(self, argument: object, inputs: tuple[Input, ...]) -> None:
        #: What the factory is called with, in the place of the owner.
        self.argument = argument
        self.inputs = inputs
        self.lock = threading.Lock()
        self.held: FieldValue | None = None


class ScopeEntry:
    """A field's value in one scope: the process, a thread worker or a thread."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_building = False
        self.overlapped: OverlappedBuild | None = None
        self.current: FieldValue | None = None
        #: Built values that an assignment has replaced. They stay open: it may be a view of them.
        self.replaced: list[FieldValue] = []

    def set_aside(self) -> None:
        """Make room for an assigned value."""
        with self.lock:
            if self.current is not None and not self.current.user_assigned:
                self.replaced.append(self.current)
            self.current = None
            self.overlapped = None

    def take(self) -> list[FieldValue]:
        """Empty the entry, and return its values for the caller to release."""
        unclaimed = None if self.overlapped is None else self.overlapped.held
        values = [*self.replaced, self.current, unclaimed]
        self.current = None
        self.overlapped = None
        self.replaced = []
        return [held for held in values if held is not None]


class FieldState(ValueKeeper):
    """The values of one field, on one owner, in one process."""

    __slots__ = (
        "__weakref__",
        "build_seconds",
        "builds",
        "can_undo",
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
        "previous_assignment",
        "process",
        "valid_in_generation",
        "value",
        "versions",
    )

    #: The process's value, which a read of the field returns without looking up its scope. It is
    #: unset unless `cache_value` has set it.
    value: Any

    def __init__(self, field: object, owner_dict: dict[str, Any], key: str) -> None:
        self.field = field
        self.key = key
        #: A shallow copy of the owner gets this state too, and this dict tells the two apart.
        self.owner_dict = owner_dict
        #: Keeps alive the weak reference whose callback is `release_with_owner`.
        self.owner_ref: object = None
        self.process = current_process()
        self.entries: dict[Scope, ScopeEntry] = {}
        self.builds = 0
        self.build_seconds = 0.0
        #: The value holds a connection, so the samples of a concurrent batch each have their own.
        self.is_per_sample = False
        #: The versions of the files that the field has opened, by their identity or path.
        self.versions: dict[str, Any] = {}

        #: The process's generation when `value` was set, or -1. `value` may be handed out while
        #: this equals `scopes.live_generation`, and `conditions` hold.
        self.valid_in_generation = -1
        self.conditions: tuple[Input, ...] = ()
        #: `if_no_input` is `field` if there is no condition. `if_one_input` is `field` if the only
        #: one is `owner_dict[input_name] is input_value`. Otherwise they are None.
        self.if_no_input: object = None
        self.if_one_input: object = None
        self.input_name = ""
        self.input_value: object = None

        #: What the last value was built from, and what running workers may therefore still have.
        self.last_inputs: tuple[Input, ...] = ()
        self.last_versions: dict[str, Any] = {}
        #: What the last assignment has replaced, for the end of a `mock.patch`.
        self.previous_assignment: Assignment | None = None
        self.can_undo = False

    @property
    def assignment(self) -> Assignment | None:
        return self.owner_dict.get(assignment_key(self.key))

    @assignment.setter
    def assignment(self, assignment: Assignment | None) -> None:
        if assignment is None:
            self.owner_dict.pop(assignment_key(self.key), None)
        else:
            self.owner_dict[assignment_key(self.key)] = assignment

    def entry(self, scope: Scope) -> ScopeEntry:
        entry = self.entries.get(scope)
        if entry is None:
            with self.process.lock:
                entry = self.entries.setdefault(scope, ScopeEntry())
                scope.dependents.add(self)
        return entry

    def hand_over(self, held: FieldValue, scope: Scope, successor: Scope) -> None:
        """Make a value that was built in `scope` the current one of `successor` instead."""
        scope.hand_over(held, successor)
        self.entry(scope).current = None
        self.entry(successor).current = held

    def require_expected_length(self, label: str, built: object) -> None:
        expected = self.assignment
        if isinstance(expected, ExpectedLength) and length_of(built) not in (0, expected.length):
            raise ResourceError(
                f"{label} has {expected.length} rows as the dataset made it, but its field builds "
                f"{length_of(built)}, so workers would read other samples. Make the field select "
                "the same rows, or split the dataset with a Subset."
            )

    def all_entries(self) -> list[tuple[Scope, ScopeEntry]]:
        return list(self.entries.copy().items())

    def all_values(self) -> list[tuple[str, object]]:
        # The labels are empty, so that a random generator in a value gets the same path, and so the
        # same seed, in every thread.
        built = [entry.current for _, entry in self.all_entries()]
        return [("", held.value) for held in built if held is not None]

    def shared_value(self) -> object:
        entry = self.entries.get(current_worker())
        held = None if entry is None else entry.current
        return None if held is None else held.value

    def forget(self, scope: Scope) -> None:
        """Called by a scope as it ends."""
        if scope is self.process:
            self.invalidate()
        self.entries.pop(scope, None)

    def cache_value(self, value: object, conditions: tuple[Input, ...]) -> None:
        """Let the field's quick read hand out this value for as long as the conditions hold."""
        self.value = value
        self.conditions = conditions
        self.if_no_input = None if conditions else self.field
        self.if_one_input = None
        if len(conditions) == 1:
            get, self.input_name, self.input_value = conditions[0]
            if get == self.owner_dict.get and self.input_name in self.owner_dict:
                self.if_one_input = self.field
        self.valid_in_generation = self.process.generation

    def invalidate(self) -> None:
        """Send the field's next read the slow way."""
        self.valid_in_generation = -1
        with contextlib.suppress(AttributeError):
            del self.value

    def inherit_versions(self, other: object) -> None:
        """Take over the versions of the parent's state, forked or pickled. A copy starts afresh."""
        if type(other) is not FieldState:
            return
        was_pickled = other.field is None
        if was_pickled or other.owner_dict is self.owner_dict:
            self.versions = other.versions

    def release_with_owner(
        self, _: object = None, is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """Release the values of all fields of an owner that is gone, the newest first."""
        # A global dataset dies while Python sets the globals of all modules to None, also this
        # module's. Its values were released before that, by `Process.end_at_exit`.
        if is_finalizing():
            return
        values = []
        for state in self._states_of_owner():
            state.owner_dict = {}
            state.owner_ref = None
            state.invalidate()
            # These refer to the owner's attributes, or to its dict.
            state.input_value = None
            state.conditions = ()
            state.last_inputs = ()
            for entry in state.entries.copy().values():
                values += entry.take()
        # The garbage collector may have started this in the middle of an explicit close.
        run_finalizer(release_values, values, is_explicit=False)

    # When owner and state die in one cycle, the weak reference's callback is not called.
    __del__ = release_with_owner

    def _states_of_owner(self) -> list[FieldState]:
        if self.owner_dict.get(self.key) is not self:  # the owner has a newer state, or none
            return [self]
        states = [value for value in list(self.owner_dict.values()) if type(value) is FieldState]
        return [state for state in states if state.owner_dict is self.owner_dict]

    def __reduce__(self) -> tuple[Any, ...]:
        if belongs_in_pickle(self):  # the worker gets a state of no field, with only the versions
            return FieldState, (None, {}, self.key), (None, {"versions": dict(self.versions)})
        return UnsetField, ()

    def __repr__(self) -> str:
        return "<lazy field>"


@stored
class UnsetField:
    """What a `FieldState` becomes in a pickle or a deep copy."""


def belongs_in_pickle(attribute: object) -> bool:
    """For a `__getstate__`: false for a field's state, unless that has versions for a worker."""
    if type(attribute) is not FieldState:
        return True
    return bool(attribute.versions) and is_pickling_for_worker()


def release_values(values: list[FieldValue], is_explicit: bool) -> list[Exception]:
    """Like `release_all`, and tell the cleanups through `explicit_close` why they run."""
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


@stored
@dataclasses.dataclass(frozen=True, eq=False)
class AssignedData:
    """Data that was assigned to the field, and is its value in every worker and copy."""

    value: Any


@stored
@dataclasses.dataclass(frozen=True, eq=False)
class AssignedHandle:
    """Something open was assigned to the field. It cannot be sent, so workers and copies raise."""

    type_name: str


@stored
@dataclasses.dataclass(frozen=True, eq=False)
class ExpectedLength:
    """The class's own code has assigned so many rows, and workers build theirs with the factory.

    If they build another number, the assigned rows were a selection.
    """

    length: int


Assignment = AssignedData | AssignedHandle | ExpectedLength


def assignment_key(name: str) -> str:
    return f"{name}@assigned"


def length_of(value: Any) -> int:
    """Return the number of rows of a list or an array, and 0 for anything else."""
    if type(value) in (list, tuple):
        return len(value)
    if is_array(value) and value.shape:
        return int(value.shape[0])
    return 0


def can_hold_states(owner: object) -> bool:
    """Whether the owner has a writable `__dict__`, and takes a weak reference."""
    kind = type(owner)
    return bool(kind.__dictoffset__ and kind.__weakrefoffset__) and not isinstance(owner, type)


def storage_of(owner: object) -> dict[str, Any]:
    """Return the dict that holds this owner's field states, or an empty one if it has none yet."""
    if can_hold_states(owner):
        return owner.__dict__
    return _storage_by_owner_id.get(id(owner), {})


def new_state(owner: object, field: object, key: str) -> FieldState:
    """Give the owner a new state for this field, in the place of any that it has inherited."""
    if can_hold_states(owner):
        state = FieldState(field, owner.__dict__, key)
        state.owner_ref = weakref.ref(owner, state.release_with_owner)
    else:
        _evict_on_del(type(owner))
        state = FieldState(field, _storage_by_owner_id.setdefault(id(owner), {}), key)
    state.inherit_versions(state.owner_dict.get(key))
    state.owner_dict[key] = state
    return state


def _evict_on_del(kind: Any) -> None:
    """Give the class a `__del__`. Without weak references, only that tells when an id is free."""
    previous = getattr(kind, "__del__", None)
    if hasattr(previous, "evicts_field_states"):
        return
    is_finalizing = sys.is_finalizing  # see `FieldState.release_with_owner`

    def __del__(self: object) -> None:
        try:
            if previous is not None:
                previous(self)
        finally:
            if not is_finalizing():
                evict_field_states(id(self))

    vars(__del__)["evicts_field_states"] = True
    kind.__del__ = __del__


@stored
def evict_field_states(owner_id: int) -> None:
    for state in list(_storage_by_owner_id.pop(owner_id, {}).values()):
        state.release_with_owner()
