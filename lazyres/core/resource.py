"""`LazyResource` and `@resource`: one value for each owner and worker."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar, overload

from lazyres.core.cell import Cell, Vacant
from lazyres.core.errors import ResourceError
from lazyres.core.factory import default_close, require_signature
from lazyres.core.field import Field, close
from lazyres.core.turns import keeping_turn
from lazyres.core.worker import Held, Scope, current_thread, current_worker, stamp

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
Per = Literal["worker", "thread"]


class LazyResource(Field, Generic[T]):
    """A field that `factory(owner)` builds at first use, once in each worker.

    The value is never pickled, copied or shared with a forked child. `close(value)` releases it,
    by default the value's own `close()`. With `per="thread"` each thread has a value of its own.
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
                home = owner.__dict__
                cell = home[name]
                if cell.stamp == stamp.value and cell.home is home and cell.field is self:
                    return cell.value
            except (AttributeError, KeyError):
                pass
            return resolve(owner)

        return read, self._assign, lambda owner: close(owner, name)

    def _scope(self) -> Scope:
        return current_thread() if self.per == "thread" else current_worker()

    def _resolve(self, owner: object) -> Any:
        cell, scope = self.cell(owner), self._scope()
        slot = cell.slot(scope)
        if (held := slot.current) and (scope is not cell.process or cell.stamp > 0):
            return held.value
        lmdb = sys.modules.get("lmdb")
        if lmdb is None or scope is cell.process:
            return self._fill(owner, cell, scope).value
        # lmdb opens a path only once in a process, so threads share an environment after all.
        common = cell.slot(cell.process)
        with keeping_turn(), common.lock:
            if common.current and type(common.current.value) is lmdb.Environment:
                return common.current.value
            held = self._fill(owner, cell, scope)
            if type(held.value) is lmdb.Environment and not (held.is_borrowed or common.current):
                cell.process.held[held.serial] = scope.held.pop(held.serial)
                slot.current, common.current = None, held
            return held.value

    def _fill(self, owner: object, cell: Cell, scope: Scope) -> Held[Any]:
        slot = cell.slot(scope)
        with keeping_turn(), slot.lock:
            if slot.current is None:
                if slot.building:
                    raise ResourceError(f"The factory of {self.label(owner)} reads its own field.")
                slot.building = True
                try:
                    slot.current = self._build(cell, scope, self.label(owner), owner)
                finally:
                    slot.building = False
            if scope is cell.process:
                cell.publish(slot.current.value)
            return slot.current

    def _assign(self, owner: object, value: Any) -> None:
        if value is self:  # a dataclass's __init__ passes the field as its own default
            return
        if issubclass(type(value), Field):
            raise TypeError(
                f"A field cannot be assigned to {self.label(owner)}. Declare it on the class, "
                f"or call lazyres.adopt(dataset, {self.name}=...)."
            )
        cell, scope = self.cell(owner), self._scope()
        slot = cell.slot(scope)
        with slot.lock:
            cell.retract()
            if slot.current and not slot.current.is_borrowed:
                slot.replaced.append(slot.current)
            slot.current = None
            # A cell comes back through `setattr` from a __setstate__ or mock.patch. It is no value.
            if type(value) in (Cell, Vacant):
                slot.current = slot.replaced.pop() if slot.replaced else None
                return
            cleanup = functools.partial(self.closer or default_close, value)
            slot.current = Held(value, None if value is None else cleanup, scope, borrowed=True)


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
    """Turn a method into a lazy field. A generator cleans up after its `yield`."""
    declare = functools.partial(LazyResource, per=per, close=close)
    return declare if method is None else declare(method)
