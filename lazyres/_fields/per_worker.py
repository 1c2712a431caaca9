"""`per_worker`: a field for a global or a class attribute, and the object that stands in for it."""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, TypeVar, overload

from lazyres._fields.assignments import is_loading
from lazyres._fields.factory import Opener, require_signature
from lazyres._fields.field import Field, StandIn
from lazyres._fields.resource import LazyResource, Per
from lazyres._fields.values import ReachesWorkers
from lazyres._fields.version_log import share_versions
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import worker_id
from lazyres._stored import stored

T = TypeVar("T")

# By token, so that a process which unpickles a stand-in twice still builds one value.
_known: weakref.WeakValueDictionary[str, PerWorker] = weakref.WeakValueDictionary()
_pickling: ContextVar[tuple[str, ...]] = ContextVar("lazyres_pickling", default=())
# The open `with` blocks, innermost last: each stand-in with the value that it has entered.
_entered: ContextVar[tuple[tuple[PerWorker, Any], ...]] = ContextVar("lazyres_with", default=())


@overload
def per_worker(field_or_function: LazyResource[T], *, per: Per = ...) -> T: ...
@overload
def per_worker(
    field_or_function: Callable[[], Generator[T, None, Any]], *, per: Per = ...
) -> T: ...
@overload
def per_worker(field_or_function: Callable[[], T], *, per: Per = ...) -> T: ...
def per_worker(field_or_function: Any, *, per: Per = "worker") -> Any:
    """Stand in for a value that each worker builds once, where there is no instance for a field.

        Boto.s3_client = lazyres.per_worker(lazyres.s3_client())
        db = lazyres.per_worker(lambda: sqlite3.connect("captions.db"))

    `field_or_function` is a field, or a function without arguments. A generator cleans up after
    its `yield`. With `per="thread"` each thread has a value of its own. Assign a global or a class
    attribute at import, or spawned workers will not have it.
    """
    given = field_or_function
    if type(given) is PerWorker:
        given = given._lazyres_field
    if not issubclass(type(given), Field):
        require_signature(given, role="The argument of per_worker")
        field: Any = LazyResource(FactoryWithoutOwner(given), per=per)
    elif per == "worker":
        field = copy.copy(given)
    elif isinstance(given, LazyResource):
        field = LazyResource(given.factory, close=given.closer, per=per)
    else:
        raise ValueError(f"A pool belongs to a whole worker, so it cannot take per={per!r}.")
    stand_in = find_stand_in(uuid.uuid4().hex)
    stand_in.__setstate__((field, None))
    if isinstance(field.factory, Opener):
        share_versions(stand_in._lazyres_inner, sys._getframe(1))
    return stand_in


@stored
class FactoryWithoutOwner:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, owner: object) -> Any:
        return self.__wrapped__()


class _Owner:
    """Each stand-in has a subclass, with its field under the name `value`."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"under per_worker a field has no instance, so its `self` has no {name!r}. "
            "Give the field the value itself."
        )


def _forward(operation: Callable[..., Any]) -> Any:
    return lambda self, /, *args: operation(self._lazyres_inner.value, *args)


def _forward_change(operation: Callable[..., Any]) -> Any:
    def change(self: PerWorker, /, *args: Any) -> None:
        if worker_id() is None and not is_loading():
            raise ResourceError(
                f"A change of {self!r} would not reach workers, which build their own value. "
                "Make it in the function that builds the value."
            )
        operation(self._lazyres_inner.value, *args)

    return change


class PerWorker(StandIn, ReachesWorkers):
    """Passes each use on to this worker's value. `repr`, `hash`, copies and pickles build none."""

    __slots__ = ("__weakref__", "_lazyres_token")
    _lazyres_token: str

    @property
    def _lazyres_field(self) -> Field:
        field: Field = type(self._lazyres_inner).value
        return field

    def __getattr__(self, name: str) -> Any:
        # Python and libraries probe objects for such names: `abc` asks every attribute of a new
        # class for `__isabstractmethod__`. That must not build a client at import.
        if name.startswith(("__", "_lazyres_")) and name != "__array__":
            raise AttributeError(f"A per_worker stand-in has no {name!r}.")
        return getattr(self._lazyres_inner.value, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._lazyres_inner.value(*args, **kwargs)

    def __getitem__(self, key: object) -> Any:  # a hot path, and `_forward` is slower
        return self._lazyres_inner.value[key]

    __setattr__ = _forward_change(setattr)
    __delattr__ = _forward_change(delattr)
    __setitem__ = _forward_change(operator.setitem)
    __delitem__ = _forward_change(operator.delitem)
    __contains__ = _forward(operator.contains)
    __len__ = _forward(len)
    __iter__ = _forward(iter)
    __reversed__ = _forward(reversed)
    __next__ = _forward(next)
    __bool__ = _forward(bool)
    __str__ = _forward(str)
    __format__ = _forward(format)
    __eq__ = _forward(operator.eq)
    __ne__ = _forward(operator.ne)
    __hash__ = object.__hash__

    def __enter__(self) -> Any:
        value = self._lazyres_inner.value
        if not isinstance(value, contextlib.AbstractContextManager):
            raise TypeError(f"The value of {self!r}, a {type(value).__name__}, has no `with`.")
        result = value.__enter__()
        _entered.set((*_entered.get(), (self, value)))
        return result

    def __exit__(self, *error: Any) -> Any:
        # After a `lazyres.close` inside the block, the field would give another value.
        blocks = list(_entered.get())
        mine = [at for at, (stand_in, _) in enumerate(blocks) if stand_in is self]
        value = blocks.pop(mine[-1])[1] if mine else self._lazyres_inner.value
        _entered.set(tuple(blocks))
        return value.__exit__(*error)

    def __repr__(self) -> str:
        return f"<lazyres.{type(self._lazyres_inner).__name__}>"

    def __copy__(self) -> PerWorker:
        return self

    def __deepcopy__(self, memo: object) -> PerWorker:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from lazyres._objects.pickling import ByValue

        token = self._lazyres_token
        if token in _pickling.get():  # its function leads back to it
            return find_stand_in, (token,)
        outer = _pickling.set((*_pickling.get(), token))
        try:
            field = ByValue(self._lazyres_field, self._is_held_by)
        except ResourceError:
            raise
        except Exception as error:
            raise ResourceError(
                f"{self!r} cannot be pickled: {error}. Its function should build what it needs, "
                "not capture it."
            ) from error
        finally:
            _pickling.reset(outer)
        # The owner's attributes bring a worker the versions of the files that have been opened.
        return find_stand_in, (token,), (field, dict(vars(self._lazyres_inner)))

    def _is_held_by(self, candidate: object) -> bool:
        """True of the dataset in `self.db = per_worker(lambda: connect(self.url))`."""
        kind = type(candidate)
        if not kind.__dictoffset__ or issubclass(kind, type | types.ModuleType):
            return False
        return any(value is self for value in getattr(candidate, "__dict__", {}).values())

    def __setstate__(self, state: tuple[Field, object]) -> None:
        if hasattr(self, "_lazyres_inner"):
            return
        field, attributes = state
        function = inspect.unwrap(field.factory)
        name = getattr(function, "__qualname__", type(function).__name__)
        field.name = ""
        owner = type(f"per_worker({name})", (_Owner,), {"value": field})()
        if isinstance(attributes, dict):  # not in a pickle of an earlier release
            vars(owner).update(attributes)
        object.__setattr__(self, "_lazyres_inner", owner)


@stored
def find_stand_in(token: str) -> PerWorker:
    new = PerWorker()
    object.__setattr__(new, "_lazyres_token", token)
    return _known.setdefault(token, new)
