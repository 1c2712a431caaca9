"""Assigning to a field, and what that means for the workers and copies of its owner.

1. A sample or a thread that reconnects assigns for itself alone.
2. A handle that the class's own `__init__` opens serves only here. Workers build theirs.
3. Data, as in `self.rows = self.rows[80:]`, is the field's value everywhere.
4. Any other handle cannot be sent, and workers would build something else. So they raise.
"""

import functools
import pickle
import threading
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType
from typing import Any, Literal

from lazyres._fields.closing import close
from lazyres._fields.factory import default_close
from lazyres._fields.field import Field, is_loading, running_methods
from lazyres._fields.inputs import inputs_of
from lazyres._fields.running_workers import require_no_workers
from lazyres._fields.state import (
    AssignedData,
    AssignedHandle,
    Assignment,
    ExpectedLength,
    FieldState,
    FieldValue,
    UnsetField,
    assignment_key,
    can_hold_states,
    length_of,
)
from lazyres._fields.values import (
    ConnectionWatch,
    holds_connection,
    is_bulk_data,
    may_hold_connection,
)
from lazyres._objects.code import is_subclass
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import Scope, current_thread, current_worker, in_thread_worker
from lazyres._runtime.waits import notice_built

Per = Literal["worker", "thread"]

# The methods in which a class opens its handles.
_CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__setstate__"})
# `_is_data` tries about this many items of a list. A million would take seconds, and are alike.
_ITEMS_TRIED = 256


class Assignable(Field):
    """A field that has one value in each scope, which an assignment can replace."""

    per: Per

    def _scope(self, state: FieldState) -> Scope:
        """Return the scope whose value the caller gets."""
        if self.per == "thread" or (state.is_per_sample and current_sample() is not None):
            return current_thread()
        return current_worker()

    def current(self, owner: object) -> FieldValue | None:
        """Return the value that the field has for the caller, if it has one already."""
        state = self.find_state(owner)
        if state is None:
            return None
        entry = state.entries.get(self._scope(state))
        return None if entry is None else entry.current

    def _observe(self, owner: object, held: FieldValue) -> None:
        """Note on a new value what may later make it the wrong one to hand out."""
        held.inputs = inputs_of(self, owner)
        if self.per == "worker" and may_hold_connection(held.value):
            held.watch = ConnectionWatch(self.label(owner), held.value, owner)

    def _assign(self, owner: object, value: Any) -> None:
        if value is self:  # a dataclass's `__init__` passes the field as its own default
            return
        if issubclass(type(value), Field):
            raise TypeError(
                f"A field cannot be assigned to {self.label(owner)}. Declare it on the class, "
                f"or call lazyres.adopt(dataset, {self.name}=...)."
            )
        state = self.state(owner)
        if type(value) in (FieldState, UnsetField):
            self._undo_assignment(state, value)
        elif self._is_callers_own(owner, state, value):
            self._keep_for_caller(owner, state, value)
        elif self._is_opened_by_class(owner, state, value):
            self.stand_in(owner, value)
        elif _is_data(value):
            self._assign_everywhere(owner, state, AssignedData(value))
            self._take_assigned(owner, state, self._scope(state))
        else:
            self._assign_everywhere(owner, state, AssignedHandle(type(value).__name__))
            self._keep_for_caller(owner, state, value)

    def _is_callers_own(self, owner: object, state: FieldState, value: Any) -> bool:
        """Whether a thread or a sample assigns for itself, as when it reconnects.

        A sample that assigns a connection also gives each later sample a value of its own.
        """
        if holds_connection(value, id(owner)) and is_loading(owner):
            state.is_per_sample = True
            return True
        if in_thread_worker() or (value is None and not can_hold_states(owner)):
            return True
        if self.per == "worker":
            return False
        if current_sample() is not None:
            return True
        return threading.current_thread() is not threading.main_thread() and not _is_data(value)

    def _is_opened_by_class(self, owner: object, state: FieldState, value: Any) -> bool:
        """Whether the class's own code has opened what the field would build."""
        methods = running_methods(owner)
        current = self.current(owner)
        if methods & _CONSTRUCTORS and not state.builds:
            is_first_value = current is None or current.value is None
            return (is_first_value and self._is_rebuilt(value)) or not _is_data(value)
        # A method may open on demand, as in `if self.file is None: self.file = ...`.
        replaces_none = current is not None and current.value is None
        return bool(methods) and replaces_none and not _is_data(value)

    def _is_rebuilt(self, data: object) -> bool:
        """Whether workers build their own in the place of this first value from `__init__`."""
        return is_subclass(type(data), "numpy", "memmap")

    def stand_in(self, owner: object, value: object) -> None:
        """Let `value` serve the caller in the place of a built one. Workers and copies build."""
        state = self.state(owner)
        length = length_of(value)
        state.assignment = ExpectedLength(length) if length else None
        self._keep_for_caller(owner, state, value)

    def unset(self, owner: object) -> None:
        """Forget what the caller has assigned, and close nothing."""
        state = self.state(owner)
        state.assignment = None
        state.entry(self._scope(state)).set_aside()
        state.invalidate()

    def _keep_for_caller(self, owner: object, state: FieldState, value: object) -> None:
        scope = self._scope(state)
        cleanup = None if value is None else functools.partial(self.closer or default_close, value)
        held = FieldValue(value, cleanup, scope, user_assigned=True)
        self._observe(owner, held)
        if type(state.assignment) is AssignedHandle:  # it stays when the factory's inputs change
            held.inputs = ()
        entry = state.entry(scope)
        with entry.lock:
            state.invalidate()
            entry.set_aside()
            entry.current = held

    def _assign_everywhere(self, owner: object, state: FieldState, assignment: Assignment) -> None:
        if not can_hold_states(owner):
            raise TypeError(
                f"An assignment to {self.label(owner)} could not reach workers. Add '__dict__' and "
                "'__weakref__' to the class's __slots__, or override the field in a subclass."
            )
        if not is_loading(owner):  # what a sample assigns, it assigns in each worker too
            require_no_workers(owner, f"{self.label(owner)} is being assigned")
        state.previous_assignment = state.assignment
        state.can_undo = True
        state.assignment = assignment
        for _, entry in state.all_entries():
            entry.set_aside()
        state.invalidate()

    def _take_assigned(self, owner: object, state: FieldState, scope: Scope) -> None:
        """Give `scope` what was assigned in another thread or process, or to a copy's original."""
        assignment = state.assignment
        if isinstance(assignment, AssignedHandle):
            raise ResourceError(
                f"{self.label(owner)} was assigned a {assignment.type_name}, which is or holds "
                "something open, so it cannot reach a worker, another thread or a copy. Let the "
                "field build it: assign the attributes that its factory reads, such as a path, or "
                f"override the field in a subclass. `del dataset.{self.name}` undoes the "
                "assignment."
            )
        if isinstance(assignment, AssignedData):
            held = FieldValue(assignment.value, None, scope, user_assigned=True)
            held.inputs = ((state.owner_dict.get, assignment_key(state.key), assignment),)
            state.entry(scope).current = held
            notice_built(held.value)

    def _undo_assignment(self, state: FieldState, found: object) -> None:
        """Handle the assignment of a field's own state, which means "as it was before".

        A `__setstate__` that uses `setattr` assigns whatever was in `__dict__`, and so does
        `mock.patch` as it ends.
        """
        state.inherit_versions(found)
        if state.can_undo:
            state.assignment = state.previous_assignment
            state.previous_assignment = None
            state.can_undo = False
        uses_built_values = not isinstance(state.assignment, AssignedData | AssignedHandle)
        for _, entry in state.all_entries():
            with entry.lock:
                entry.set_aside()
                if uses_built_values and entry.replaced:
                    entry.current = entry.replaced.pop()
        state.invalidate()

    def _delete(self, owner: object) -> None:
        self.state(owner).assignment = None
        close(owner, self.name)


def _is_data(value: Any) -> bool:
    """Whether every worker can have a copy: it pickles, and nothing in it has to be closed."""
    if type(value) in (list, tuple):
        step = len(value) // _ITEMS_TRIED + 1
        value = value[::step]
    try:
        _HandleFinder(_NullFile()).dump(value)
    except Exception:
        return False
    return True


class _NullFile:
    def write(self, data: object) -> None:
        pass


class _HandleFinder(pickle.Pickler):
    """Goes through all that a pickle of a value would hold, and raises at a handle."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:  # which the reductions below name, so it must pickle as usual
            return NotImplemented
        kind = type(value)
        # A lambda, a local class or a path is no handle, and large data need not be gone through.
        if issubclass(kind, type | FunctionType | PurePath) or is_bulk_data(value):
            return tuple, ()
        # An fsspec filesystem pickles and has no `close`, but a fork must not share it.
        is_filesystem = is_subclass(kind, "fsspec", "AbstractFileSystem")
        if is_filesystem or hasattr(kind, "close") or hasattr(kind, "__exit__"):
            raise TypeError(f"a {kind.__name__} is a handle")
        # The real reduction would make pickle look its class up by name, which fails for a local
        # class. Only its parts matter, so they become the state of an empty tuple.
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        return tuple, (), parts
