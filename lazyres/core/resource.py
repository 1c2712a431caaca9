"""`LazyResource` and `@resource`: one value for each owner and worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, overload

from lazyres.core import hooks
from lazyres.core.errors import ResourceError
from lazyres.core.factory import default_close, require_signature
from lazyres.core.field import Field, close, release_after
from lazyres.core.state import FieldState, OverlappedBuild, ScopeEntry, UnsetField
from lazyres.core.worker import ManagedValue, Scope, cache_epoch, current_thread, current_worker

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
                    return state.value
            except (AttributeError, KeyError):
                pass
            return resolve(owner)

        return read, self._assign, lambda owner: close(owner, name)

    def _scope(self) -> Scope:
        return current_thread() if self.per == "thread" else current_worker()

    def current(self, owner: object) -> ManagedValue[T] | None:
        """What a read of the field would give, if that is built already."""
        state = self.find_state(owner)
        entry = state.entries.get(self._scope()) if state else None
        return entry.current if entry else None

    def _resolve(self, owner: object) -> Any:
        state, scope = self.state(owner), self._scope()
        entry = state.entry(scope)
        if (held := entry.current) and (scope is not state.process or state.cache_epoch > 0):
            return held.value
        if scope is state.process or not (process_wide := hooks.process_wide_types()):
            return self._fill(owner, state, scope).value
        # The value may turn out to be one that a process can open only once. So threads build one
        # at a time, and such a value moves to the process's scope, where the others find it.
        common = state.entry(state.process)
        with hooks.no_yield(), common.lock:
            if common.current and type(common.current.value) in process_wide:
                return common.current.value
            held = self._fill(owner, state, scope)
            if type(held.value) in process_wide and not (held.user_assigned or common.current):
                state.process.held[held.serial] = scope.held.pop(held.serial)
                entry.current, common.current = None, held
            return held.value

    def _fill(self, owner: object, state: FieldState, scope: Scope) -> ManagedValue[Any]:
        entry, argument = state.entry(scope), owner
        if entry.current is None and (sample := hooks.current_sample()) and sample.may_yield:
            if entry.overlapped is None:
                argument = self._plan_build(owner, entry)
            if entry.overlapped is not None:
                return self._build_in_wait(owner, state, scope, entry.overlapped)
        with hooks.no_yield(), entry.lock:
            if entry.current is None:
                if entry.building:
                    raise ResourceError(f"The factory of {self.label(owner)} reads its own field.")
                entry.building = True
                try:
                    mine = (lambda: current_thread() is scope) if self.per == "thread" else None
                    label = self.label(owner)
                    entry.current = self._build(state, scope, label, argument, is_sole_user=mine)
                finally:
                    entry.building = False
            if scope is state.process:
                state.cache_value(entry.current.value)
            return entry.current

    def _plan_build(self, owner: object, entry: ScopeEntry) -> object:
        """What to call the factory with. Sets `entry.overlapped` if that call may be a wait."""
        if (resolve := getattr(type(self.factory), "_lazyres_resolve", None)) is None:
            return owner
        with hooks.no_yield():
            argument, is_wait = resolve(self.factory, owner)
        if is_wait:
            entry.overlapped = OverlappedBuild(argument)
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
                    build.held = self._build(state, scope, self.label(owner), build.argument)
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
        return build.held

    def _assign(self, owner: object, value: Any) -> None:
        if value is self:  # a dataclass's __init__ passes the field as its own default
            return
        if issubclass(type(value), Field):
            raise TypeError(
                f"A field cannot be assigned to {self.label(owner)}. Declare it on the class, "
                f"or call lazyres.adopt(dataset, {self.name}=...)."
            )
        state, scope = self.state(owner), self._scope()
        entry = state.entry(scope)
        with entry.lock:
            state.invalidate()
            if entry.current and not entry.current.user_assigned:
                entry.replaced.append(entry.current)
            entry.current = None
            # A `__setstate__` that uses setattr, or mock.patch as it ends, assigns what it found in
            # `__dict__`. That is the field's own state, and means "as before", not a new value.
            if type(value) in (FieldState, UnsetField):
                state.inherit_versions(value)
                entry.current = entry.replaced.pop() if entry.replaced else None
                return
            cleanup = functools.partial(self.closer or default_close, value)
            entry.current = ManagedValue(
                value, None if value is None else cleanup, scope, user_assigned=True
            )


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
