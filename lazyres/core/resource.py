"""`LazyResource` and `@resource`: one value for each owner and worker."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, overload

from lazyres.core import hooks
from lazyres.core.assignments import (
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
from lazyres.core.connection_watch import ConnectionWatch
from lazyres.core.errors import ResourceError
from lazyres.core.factory import Opener, default_close, require_signature
from lazyres.core.field import Field, close, release_after, release_taken
from lazyres.core.inputs import are_identical, have_changed, inputs_of
from lazyres.core.state import (
    FieldState,
    OverlappedBuild,
    ScopeEntry,
    UnsetField,
    can_hold_states,
)
from lazyres.core.worker import (
    Input,
    ManagedValue,
    Scope,
    cache_epoch,
    current_thread,
    current_worker,
    in_thread_worker,
)

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
Per = Literal["worker", "thread"]


class LazyResource(Field, Generic[T]):
    """A field that `factory(owner)` builds at first use, once in each worker.

        class Captions(lazyres.LazyDataset):
            db = lazyres.LazyResource(lambda self: sqlite3.connect(self.path))

    The value is never pickled, copied or shared with a forked child. `close(value)` releases it, by
    default the value's own `close()`. With `per="thread"` each thread has a value of its own.
    It is built again when an attribute that the factory reads, such as `self.path`, has changed.
    """

    def __init__(
        self,
        factory: Callable[[Any], T],
        *,
        close: Callable[[T], object] | None = None,
        per: Per = "worker",
    ) -> None:
        require_signature(factory, "self")
        if per not in ("worker", "thread"):
            raise ValueError(f'per must be "worker" or "thread", not {per!r}.')
        self.per = per
        super().__init__(factory, close)

    if TYPE_CHECKING:

        @overload
        def __get__(self, owner: None, kind: type | None = None) -> Self: ...
        @overload
        def __get__(self, owner: object, kind: type | None = None) -> T: ...
        def __get__(self, owner: object, kind: type | None = None) -> Self | T: ...
        def __set__(self, owner: object, value: T) -> None: ...
        def __delete__(self, owner: object) -> None: ...

    def _accessors(self) -> tuple[Callable[..., Any], ...]:
        name, resolve = self.name, self._resolve

        def read(owner: Any) -> Any:
            try:
                owner_dict = owner.__dict__
                state = owner_dict[name]
                if (
                    state.cache_epoch == cache_epoch.value
                    and state.owner_dict is owner_dict
                    and state.field is self
                ):
                    if not state.conditions:
                        return state.value
                    for get, key, value in state.conditions:
                        if get(key) is not value:
                            break
                    else:
                        return state.value
            except (AttributeError, KeyError):
                pass
            return resolve(owner)

        return read, self._assign, self._delete

    def _scope(self, state: FieldState) -> Scope:
        if self.per == "thread" or (state.is_per_sample and hooks.current_sample()):
            return current_thread()
        return current_worker()

    def _inputs(self, owner: object) -> tuple[Input, ...]:
        return inputs_of(self, owner)

    def current(self, owner: object) -> ManagedValue[T] | None:
        """The value that the field has for the caller, if it has one already."""
        state = self.find_state(owner)
        entry = state.entries.get(self._scope(state)) if state else None
        return entry.current if entry else None

    def _resolve(self, owner: object) -> Any:
        state = self.state(owner)
        scope = self._scope(state)
        entry = state.entry(scope)
        latest = entry.current or entry.overlapped
        if latest and latest.inputs and not are_identical(latest.inputs):
            self._follow_inputs(owner, state, scope, latest)
        held = entry.current
        if held is None or (scope is state.process and state.cache_epoch < 0):
            held = self._obtain(owner, state, scope)
        if held.watch is None or hooks.current_sample() is None or scope is not current_worker():
            return held.value
        if held.watch.may_share():
            return held.value
        state.is_per_sample = True
        return self._resolve(owner)

    def _follow_inputs(
        self,
        owner: object,
        state: FieldState,
        scope: Scope,
        latest: ManagedValue[Any] | OverlappedBuild,
    ) -> None:
        """Drop the value, since an attribute that it was built from is no longer the same."""
        inputs = latest.inputs
        if isinstance(latest, ManagedValue) and latest.user_assigned:
            # `__init__` may set `self.path` only after it has assigned the handle.
            inputs = tuple((get, key, old) for get, key, old in inputs if old is not None)
        state.invalidate()
        if not have_changed(inputs):
            latest.inputs = self._inputs(owner)
            return
        if type(self._assignment(state)) is StoodIn:
            self._set_assignment(state, None)
        if is_loading(owner):  # with a file for each sample, the versions would pile up
            self.forget_versions(owner)
        entry = state.entry(scope)
        with entry.lock:
            if (
                type(self._assignment(state)) is AssignedData
            ):  # which may be a view of a built value
                entry.set_aside()
                return
            taken = entry.take()
        release_taken({scope: taken})

    def _obtain(self, owner: object, state: FieldState, scope: Scope) -> ManagedValue[Any]:
        if scope is state.process or not (process_wide := hooks.process_wide_types()):
            return self._fill(owner, state, scope)
        # The value may turn out to be one that a process can open only once. So threads build one
        # at a time, and such a value moves to the process's scope, where the others find it.
        common = state.entry(state.process)
        with hooks.no_yield(), common.lock:
            if common.current and type(common.current.value) in process_wide:
                if have_changed(common.current.inputs):
                    self._follow_inputs(owner, state, state.process, common.current)
                if common.current:
                    return common.current
            held = self._fill(owner, state, scope)
            if type(held.value) in process_wide and not (held.user_assigned or common.current):
                state.process.held[held.serial] = scope.held.pop(held.serial)
                state.entry(scope).current, common.current = None, held
            return held

    def _fill(self, owner: object, state: FieldState, scope: Scope) -> ManagedValue[Any]:
        entry, argument = state.entry(scope), owner
        if entry.current is None:
            self._take_assigned(owner, state, scope)
        if entry.current is None and (sample := hooks.current_sample()) and sample.may_yield:
            if entry.overlapped is None:
                argument = self._plan_build(owner, entry)
            if entry.overlapped is not None:
                return self._build_in_wait(owner, state, scope, entry.overlapped)
        with hooks.no_yield(), entry.lock:
            held = entry.current
            if held is None:
                held = self._build_now(owner, state, scope, argument)
                if self._moves_to_sample(owner, state, scope, held):
                    return held
                entry.current = held
            if scope is state.process:
                # Whether a sample may have it is not decided by a cached read.
                no_sample = ((hooks.context_sample.get, None, None),) if held.watch else ()
                state.cache_value(held.value, held.inputs + no_sample)
            return held

    def _build_now(
        self, owner: object, state: FieldState, scope: Scope, argument: object
    ) -> ManagedValue[Any]:
        entry, label = state.entry(scope), self.label(owner)
        if entry.building:
            raise ResourceError(f"The factory of {label} reads its own field.")
        if have_changed(state.last_inputs):
            require_no_workers(owner, f"An attribute that {label} is built from has changed")
        entry.building = True
        try:
            mine = None if scope is current_worker() else lambda: current_thread() is scope
            held = self._build(owner, scope, label, argument, is_sole_user=mine)
        finally:
            entry.building = False
        assignment = self._assignment(state)
        if isinstance(assignment, StoodIn):
            assignment.require_same_length(label, held.value)
        self._observe(owner, held)
        state.last_inputs = held.inputs
        return held

    def _observe(self, owner: object, held: ManagedValue[Any]) -> None:
        held.inputs = self._inputs(owner)
        if self.per == "worker" and hooks.may_hold_connection(held.value):
            held.watch = ConnectionWatch(self.label(owner), held.value, owner)

    def _moves_to_sample(
        self, owner: object, state: FieldState, scope: Scope, held: ManagedValue[Any]
    ) -> bool:
        """A connection that a sample has just opened is its thread's, as with per="thread"."""
        if not (held.watch and hooks.current_sample() and scope is current_worker()):
            return False
        if not hooks.holds_connection(held.value, id(owner)):
            return False
        state.is_per_sample = True
        thread = current_thread()
        thread.held[held.serial] = scope.held.pop(held.serial)
        state.entry(thread).current = held
        return True

    def _plan_build(self, owner: object, entry: ScopeEntry) -> object:
        """What to call the factory with. Sets `entry.overlapped` if that call may be a wait."""
        if not isinstance(self.factory, Opener):
            return owner
        with hooks.no_yield():
            argument, is_wait = self.factory.plan(owner)
        if is_wait:
            entry.overlapped = OverlappedBuild(argument, self._inputs(owner))
        return argument

    def _build_in_wait(
        self, owner: object, state: FieldState, scope: Scope, build: OverlappedBuild
    ) -> ManagedValue[Any]:
        """Let other samples run during a build that makes requests and runs no code of the user's.

        A dataset may have a remote file for each sample. The value is put in place with the turn
        held, or it would depend on timing whether the next sample waits too.
        """
        entry = state.entry(scope)
        try:
            with hooks.waiting_if_safe(), build.lock:
                if build.held is None:
                    build.held = self._build(owner, scope, self.label(owner), build.argument)
                    build.held.inputs = build.inputs
        except BaseException:
            if entry.overlapped is build and build.held is None:
                entry.overlapped = None  # the next attempt resolves the arguments anew
            raise
        with entry.lock:
            if entry.overlapped is build:
                entry.current, entry.overlapped = entry.current or build.held, None
            if entry.current is not build.held:
                # Another sample has closed the field meanwhile, perhaps to point it at the next
                # shard. This one must still get the file that it asked for.
                release_after(hooks.current_sample().scheduler.beside(None), [build.held])
        assignment = self._assignment(state)
        if isinstance(assignment, StoodIn):
            assignment.require_same_length(self.label(owner), build.held.value)
        return build.held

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
            hooks.built(held.value)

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
        if hooks.holds_connection(value, id(owner)) and is_loading(owner):
            state.is_per_sample = True
            return True
        if in_thread_worker() or (value is None and not can_hold_states(owner)):
            return True
        if self.per == "worker":
            return False
        if hooks.current_sample() is not None:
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
        return hooks.is_mapped(data)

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


class _Decorator(Protocol):
    @overload
    def __call__(self, method: Callable[[Any], Generator[T, None, Any]], /) -> LazyResource[T]: ...
    @overload
    def __call__(self, method: Callable[[Any], T], /) -> LazyResource[T]: ...


@overload
def resource(method: Callable[[Any], Generator[T, None, Any]], /) -> LazyResource[T]: ...
@overload
def resource(method: Callable[[Any], T], /) -> LazyResource[T]: ...
@overload
def resource(*, per: Per = ..., close: Callable[[Any], object] | None = ...) -> _Decorator: ...
def resource(
    method: Callable[[Any], Any] | None = None,
    /,
    *,
    per: Per = "worker",
    close: Callable[[Any], object] | None = None,
) -> Any:
    """Turn a `method` into a lazy field. A generator cleans up after its `yield`.

        @lazyres.resource
        def archive(self):
            with zipfile.ZipFile(self.path) as archive:
                yield archive

    `per` and `close` are as for `LazyResource`.
    """
    declare = functools.partial(LazyResource, per=per, close=close)
    return declare if method is None else declare(method)
