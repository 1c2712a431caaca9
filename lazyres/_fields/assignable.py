"""Assigning to a field. `assignments.py` has the three cases, and this tells them apart."""

from __future__ import annotations

import functools
import threading
from typing import Any, Literal

from lazyres._fields.assignments import (
    CONSTRUCTORS,
    AssignedData,
    AssignedHandle,
    Assignment,
    StoodIn,
    assignment_key,
    is_data,
    is_loading,
    length_of,
    require_no_workers,
    running_methods,
)
from lazyres._fields.factory import default_close
from lazyres._fields.field import Field, close
from lazyres._fields.inputs import inputs_of
from lazyres._fields.state import FieldState, UnsetField, can_hold_states
from lazyres._fields.values import ConnectionWatch, holds_connection, is_mapped, may_hold_connection
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import (
    ManagedValue,
    Scope,
    current_thread,
    current_worker,
    in_thread_worker,
)
from lazyres._runtime.waits import notice_built

Per = Literal["worker", "thread"]


class Assignable(Field):
    """A field that has one value in each scope, which an assignment can replace."""

    per: Per

    def _scope(self, state: FieldState) -> Scope:
        if self.per == "thread" or (state.is_per_sample and current_sample()):
            return current_thread()
        return current_worker()

    def current(self, owner: object) -> ManagedValue[Any] | None:
        """The value that the field has for the caller, if it has one already."""
        state = self.find_state(owner)
        entry = state.entries.get(self._scope(state)) if state else None
        return entry.current if entry else None

    def _observe(self, owner: object, held: ManagedValue[Any]) -> None:
        """Note what may later make a new value the wrong one to hand out."""
        held.inputs = inputs_of(self, owner)
        if self.per == "worker" and may_hold_connection(held.value):
            held.watch = ConnectionWatch(self.label(owner), held.value, owner)

    def _assignment(self, state: FieldState) -> Assignment | None:
        return state.owner_dict.get(assignment_key(state.key))

    def _set_assignment(self, state: FieldState, assignment: Assignment | None) -> None:
        if assignment is None:
            state.owner_dict.pop(assignment_key(state.key), None)
        else:
            state.owner_dict[assignment_key(state.key)] = assignment

    def _take_assigned(self, owner: object, state: FieldState, scope: Scope) -> None:
        """Give `scope` what was assigned in another thread or process, or to the original."""
        assignment = self._assignment(state)
        if isinstance(assignment, AssignedHandle):
            raise assignment.error(self.label(owner), self.name)
        if isinstance(assignment, AssignedData):
            held = ManagedValue(assignment.value, None, scope, user_assigned=True)
            held.inputs = ((state.owner_dict.get, assignment_key(state.key), assignment),)
            state.entry(scope).current = held
            notice_built(held.value)

    def _assign(self, owner: object, value: Any) -> None:
        if value is self:  # a dataclass's __init__ passes the field as its own default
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
            self._keep(owner, state, value)
        elif self._stands_in(owner, state, value):
            self.stand_in(owner, value)
        elif is_data(value):
            self._assign_everywhere(owner, state, AssignedData(value))
            self._take_assigned(owner, state, self._scope(state))
        else:
            self._assign_everywhere(owner, state, AssignedHandle(type(value).__name__))
            self._keep(owner, state, value)

    def _is_callers_own(self, owner: object, state: FieldState, value: Any) -> bool:
        """Whether a thread or a sample assigns for itself, as when it reconnects."""
        if holds_connection(value, id(owner)) and is_loading(owner):
            state.is_per_sample = True
            return True
        if in_thread_worker() or (value is None and not can_hold_states(owner)):
            return True
        if self.per == "worker":
            return False
        if current_sample() is not None:
            return True
        return threading.current_thread() is not threading.main_thread() and not is_data(value)

    def _stands_in(self, owner: object, state: FieldState, value: Any) -> bool:
        """Whether the class's own code has opened what the field would build."""
        methods = running_methods(owner)
        current = self.current(owner)
        is_empty = current is None or current.value is None
        if methods & CONSTRUCTORS and not state.builds:
            return (is_empty and self._is_rebuilt(value)) or not is_data(value)
        # As in `if self.file is None: self.file = ...`.
        return bool(methods) and current is not None and is_empty and not is_data(value)

    def _is_rebuilt(self, data: object) -> bool:
        """Whether workers build their own in the place of this first value from `__init__`."""
        return is_mapped(data)

    def stand_in(self, owner: object, value: object) -> None:
        """Let `value` serve the caller. Workers and copies build their own."""
        state, length = self.state(owner), length_of(value)
        self._set_assignment(state, StoodIn(length) if length else None)
        self._keep(owner, state, value)

    def unset(self, owner: object) -> None:
        """Forget what the caller has assigned, and close nothing."""
        state = self.state(owner)
        self._set_assignment(state, None)
        state.entry(self._scope(state)).set_aside()
        state.invalidate()

    def _keep(self, owner: object, state: FieldState, value: object) -> None:
        scope = self._scope(state)
        cleanup = None if value is None else functools.partial(self.closer or default_close, value)
        held = ManagedValue(value, cleanup, scope, user_assigned=True)
        self._observe(owner, held)
        if type(self._assignment(state)) is AssignedHandle:  # the factory has no part in it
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
        if not is_loading(owner):  # else each worker does the same for itself
            require_no_workers(owner, f"{self.label(owner)} is being assigned")
        state.undo = [self._assignment(state)]
        self._set_assignment(state, assignment)
        for _, entry in state.all_entries():
            entry.set_aside()
        state.invalidate()

    def _undo_assignment(self, state: FieldState, found: object) -> None:
        """A `__setstate__` that uses setattr, or mock.patch as it ends, assigns what it found.

        In `__dict__` that is the field's own state, which means "as before".
        """
        state.inherit_versions(found)
        if state.undo:
            self._set_assignment(state, state.undo.pop())
        is_built = not isinstance(self._assignment(state), AssignedData | AssignedHandle)
        for _, entry in state.all_entries():
            with entry.lock:
                entry.set_aside()
                if is_built and entry.replaced:
                    entry.current = entry.replaced.pop()
        state.invalidate()

    def _delete(self, owner: object) -> None:
        self._set_assignment(self.state(owner), None)
        close(owner, self.name)
