"""`LazyResource` and `@resource`: one value for each owner and worker.

A read goes the quick way, in `_accessors`, while the process's value is cached in the state. Any
other read goes through `_resolve`, which finds the caller's scope and builds the value if need be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

from lazyres._fields.assignable import Assignable
from lazyres._fields.assignable import Per as Per
from lazyres._fields.closing import release_after, release_taken
from lazyres._fields.factory import Opener, require_signature
from lazyres._fields.field import is_loading
from lazyres._fields.inherited import process_wide_types
from lazyres._fields.inputs import changed_by_sample, have_changed, inputs_of
from lazyres._fields.running_workers import require_no_workers
from lazyres._fields.state import (
    AssignedData,
    ExpectedLength,
    FieldState,
    FieldValue,
    Input,
    OverlappedBuild,
    ScopeEntry,
)
from lazyres._fields.values import holds_connection
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.held_locks import must_keep_turn
from lazyres._runtime.sample import context_sample, current_sample, other_samples
from lazyres._runtime.scopes import Scope, current_thread, current_worker, live_generation
from lazyres._runtime.waits import no_yield, waiting
from lazyres._stored import public

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

# A condition of the quick read, which holds where `context_sample.get(None) is None`.
_OUTSIDE_SAMPLES: Input = (context_sample.get, None, None)


@public
class LazyResource(Assignable, Generic[T]):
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
        name = self.name
        resolve = self._resolve

        # Every read of every field runs this, so it calls no function if it can. A loop would
        # double its time, which is why no condition and a single one have branches of their own.
        def read(owner: Any) -> Any:
            try:
                owner_dict = owner.__dict__
                state = owner_dict[name]
                if (
                    state.valid_in_generation == live_generation.value
                    and state.owner_dict is owner_dict
                ):
                    if state.if_no_input is self:
                        return state.value
                    if state.if_one_input is self:
                        if owner_dict[state.input_name] is state.input_value:
                            return state.value
                    elif state.field is self:
                        for get, key, value in state.conditions:
                            if get(key) is not value:
                                break
                        else:
                            return state.value
            except (AttributeError, KeyError):  # the owner has no dict, no state or no value
                pass
            return resolve(owner)

        return read, self._assign, self._delete

    def _resolve(self, owner: object) -> Any:
        # Each read in a thread worker, or with per="thread", comes here. So the `or`s and the loop
        # save calls that `state`, `entry` and `are_identical` would add.
        state = self.find_state(owner) or self.state(owner)
        scope = self._scope(state)
        entry = state.entries.get(scope) or state.entry(scope)
        latest = entry.current or entry.overlapped
        if latest is not None:
            for get, key, value in latest.inputs:
                if get(key) is not value:
                    self._follow_inputs(owner, state, scope, latest)
                    break
        held = entry.current
        if held is None or (scope is state.process and state.valid_in_generation < 0):
            held = self._obtain(owner, state, scope)  # which also caches it for the quick read
        if held.watch is None or current_sample() is None or scope is not current_worker():
            return held.value
        if held.watch.may_share():
            return held.value
        state.is_per_sample = True  # the worker's value holds a connection
        return self._resolve(owner)

    def _follow_inputs(
        self, owner: object, state: FieldState, scope: Scope, latest: FieldValue | OverlappedBuild
    ) -> None:
        """Drop the latest value if an attribute that it was built from has really changed."""
        inputs = latest.inputs
        if isinstance(latest, FieldValue) and latest.user_assigned:
            # `__init__` may set `self.path` only after it has assigned the handle.
            inputs = tuple((get, key, old) for get, key, old in inputs if old is not None)
        state.invalidate()
        if not have_changed(inputs):  # the attributes are other objects, but equal ones
            latest.inputs = inputs_of(self, owner)
            return
        if type(state.assignment) is ExpectedLength:
            state.assignment = None
        if is_loading(owner):  # with a file for each sample, the versions would pile up
            self.forget_versions(owner)
        entry = state.entry(scope)
        with entry.lock:
            if type(state.assignment) is AssignedData:
                entry.set_aside()  # the data may be a view of a built value
                return
            taken = entry.take()
        release_taken({scope: taken})

    def _obtain(self, owner: object, state: FieldState, scope: Scope) -> FieldValue:
        """Like `_fill`, but all threads get the same value if a process can open it only once."""
        if scope is state.process:
            return self._fill(owner, state, scope)
        process_wide = process_wide_types()
        if not process_wide:
            return self._fill(owner, state, scope)
        # Only the built value shows its type. So threads build one at a time, and a value of such a
        # type moves to the process's scope, where the others find it.
        common = state.entry(state.process)
        with no_yield(), common.lock:
            if common.current is not None and issubclass(type(common.current.value), process_wide):
                if have_changed(common.current.inputs):
                    self._follow_inputs(owner, state, state.process, common.current)
                if common.current is not None:
                    return common.current
            held = self._fill(owner, state, scope)
            is_process_wide = issubclass(type(held.value), process_wide) and not held.user_assigned
            if is_process_wide and common.current is None:
                state.hand_over(held, scope, state.process)
            return held

    def _fill(self, owner: object, state: FieldState, scope: Scope) -> FieldValue:
        """Return the scope's value: the one that it has, the assigned one, or a new one."""
        entry = state.entry(scope)
        if entry.current is None:
            self._take_assigned(owner, state, scope)
        argument = owner
        sample = current_sample()
        if entry.current is None and sample is not None and sample.may_yield:
            if entry.overlapped is None:
                argument = self._plan_build(owner, entry)
            if entry.overlapped is not None:
                return self._build_in_wait(owner, state, scope, entry.overlapped)
        with no_yield(), entry.lock:
            held = entry.current
            if held is None:
                held = self._build_now(owner, state, scope, argument)
                if _is_samples_connection(owner, scope, held):
                    state.is_per_sample = True  # samples use the field as if it had per="thread"
                    state.hand_over(held, scope, current_thread())
                    return held
                entry.current = held
            if scope is state.process:
                conditions = held.inputs
                if held.watch is not None:  # only `_resolve` can tell whether a sample may have it
                    conditions += (_OUTSIDE_SAMPLES,)
                state.cache_value(held.value, conditions)
            return held

    def _build_now(
        self, owner: object, state: FieldState, scope: Scope, argument: object
    ) -> FieldValue:
        """Build a value without giving up the turn. The caller holds the entry's lock."""
        entry = state.entry(scope)
        label = self.label(owner)
        if entry.is_building:
            raise ResourceError(f"The factory of {label} reads its own field.")
        if have_changed(state.last_inputs) and not changed_by_sample(owner, state.last_inputs):
            require_no_workers(owner, f"An attribute that {label} is built from has changed")
        # A thread's own value has one user, since a thread runs one sample at a time.
        is_sole_user = None if scope is current_worker() else lambda: current_thread() is scope
        entry.is_building = True
        try:
            held = self._build(owner, scope, label, argument, is_sole_user=is_sole_user)
        finally:
            entry.is_building = False
        state.require_expected_length(label, held.value)
        self._observe(owner, held)
        state.last_inputs = held.inputs
        return held

    def _plan_build(self, owner: object, entry: ScopeEntry) -> object:
        """Return what to call the factory with. Sets `entry.overlapped` if that may be a wait."""
        if not isinstance(self.factory, Opener):
            return owner
        with no_yield():
            argument, is_wait = self.factory.plan(owner)
        if is_wait:
            entry.overlapped = OverlappedBuild(argument, inputs_of(self, owner))
        return argument

    def _build_in_wait(
        self, owner: object, state: FieldState, scope: Scope, build: OverlappedBuild
    ) -> FieldValue:
        """Let other samples run during a build that makes requests and runs no code of the user's.

        That matters to a dataset with a remote file for each sample. The value is put in place with
        the turn held, or it would depend on timing whether the next sample waits too.
        """
        entry = state.entry(scope)
        try:
            wait = no_yield() if must_keep_turn() else waiting()
            with wait, build.lock:
                if build.held is None:
                    build.held = self._build(owner, scope, self.label(owner), build.argument)
                    build.held.inputs = build.inputs
        except BaseException:
            if entry.overlapped is build and build.held is None:
                entry.overlapped = None  # the next attempt resolves the arguments anew
            raise
        with entry.lock:
            if entry.overlapped is build:
                entry.current = entry.current or build.held
                entry.overlapped = None
            if entry.current is not build.held:
                # Another sample has closed the field meanwhile, perhaps to point it at the next
                # shard. This sample must still get the file that it asked for.
                release_after([current_sample(), *other_samples()], [build.held])
        state.require_expected_length(self.label(owner), build.held.value)
        return build.held


def _is_samples_connection(owner: object, scope: Scope, held: FieldValue) -> bool:
    """Whether a sample has just opened a connection, in a field that samples would share."""
    if held.watch is None or current_sample() is None or scope is not current_worker():
        return False
    return holds_connection(held.value, id(owner))


class _ResourceDecorator(Protocol):
    @overload
    def __call__(self, method: Callable[[Any], Generator[T, None, Any]], /) -> LazyResource[T]: ...
    @overload
    def __call__(self, method: Callable[[Any], T], /) -> LazyResource[T]: ...


@overload
def resource(method: Callable[[Any], Generator[T, None, Any]], /) -> LazyResource[T]: ...
@overload
def resource(method: Callable[[Any], T], /) -> LazyResource[T]: ...
@overload
def resource(
    *, per: Per = ..., close: Callable[[Any], object] | None = ...
) -> _ResourceDecorator: ...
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
