"""`per_worker`: a field for a global or a class attribute, and the *stand-in* for its value."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, TypeVar, overload

from lazyres._fields.factory import Opener, require_signature
from lazyres._fields.field import Field, is_loading
from lazyres._fields.resource import LazyResource, Per
from lazyres._fields.values import ReachesWorkers
from lazyres._fields.version_log import share_versions
from lazyres._objects.bases import StandIn
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import worker_id
from lazyres._stored import stored

T = TypeVar("T")

# By token, so that a process which unpickles a stand-in twice still builds one value.
_stand_ins: weakref.WeakValueDictionary[str, PerWorker] = weakref.WeakValueDictionary()
# The tokens of the stand-ins whose fields are being pickled.
_being_pickled: ContextVar[tuple[str, ...]] = ContextVar("lazyres_being_pickled", default=())
# The `with` blocks that this code is in, the innermost last. Each has the stand-in and the value
# that was entered: after a `lazyres.close` in the block, the field has another.
_open_blocks: ContextVar[tuple[tuple[PerWorker, Any], ...]] = ContextVar("lazyres_with", default=())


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
    field = _as_new_field(field_or_function, per)
    stand_in = find_stand_in(uuid.uuid4().hex)
    stand_in.__setstate__((field, None))
    if isinstance(field.factory, Opener):
        share_versions(stand_in._lazyres_inner, sys._getframe(1))
    return stand_in


def _as_new_field(given: Any, per: Per) -> Field:
    if type(given) is PerWorker:
        given = field_of(given)
    if not issubclass(type(given), Field):
        require_signature(given, role="The argument of per_worker")
        return LazyResource(FactoryWithoutOwner(given), per=per)
    if per == "worker":  # the default, which leaves the field's own `per` as it is
        field: Field = copy.copy(given)
        return field
    if isinstance(given, LazyResource):
        return LazyResource(given.factory, close=given.closer, per=per)
    raise ValueError(f"A pool belongs to a whole worker, so it cannot take per={per!r}.")


@stored
class FactoryWithoutOwner:
    """Makes a factory of a function that takes no arguments."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, owner: object) -> Any:
        return self.__wrapped__()


@stored
def find_stand_in(token: str) -> PerWorker:
    """Return this process's stand-in for the token. A new one has no field until `__setstate__`."""
    new = PerWorker()
    object.__setattr__(new, "_lazyres_token", token)
    return _stand_ins.setdefault(token, new)


def field_of(stand_in: PerWorker) -> Field:
    field: Field = type(stand_in._lazyres_inner).value
    return field


class _Owner:
    """Owns a stand-in's field. Each stand-in has a subclass, with the field named `value`."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"under per_worker a field has no instance, so its `self` has no {name!r}. "
            "Give the field the value itself."
        )


def _forward(operation: Callable[..., Any]) -> Any:
    """Return a method that applies `operation` to the stand-in's value."""

    def method(self: PerWorker, /, *args: Any) -> Any:
        return operation(self._lazyres_inner.value, *args)

    return method


def _forward_change(operation: Callable[..., Any]) -> Any:
    """Like `_forward`, for a change. Only a worker or a sample may make one."""

    def method(self: PerWorker, /, *args: Any) -> None:
        if worker_id() is None and not is_loading():
            raise ResourceError(
                f"A change of {self!r} would not reach workers, which build their own value. "
                "Make it in the function that builds the value."
            )
        operation(self._lazyres_inner.value, *args)

    return method


class PerWorker(StandIn, ReachesWorkers):
    """Passes each use on to this worker's value. `repr`, `hash`, copies and pickles build none.

    Any name of its own would hide that attribute of the value. So its slots have a prefix, and its
    helpers are functions.
    """

    __slots__ = ("__weakref__", "_lazyres_token")
    _lazyres_token: str

    def __getattr__(self, name: str) -> Any:
        # Python and libraries probe objects for such names: `abc` asks every attribute of a new
        # class for `__isabstractmethod__`. That must not build a client at import.
        if name.startswith(("__", "_lazyres_")) and name != "__array__":
            raise AttributeError(f"A per_worker stand-in has no {name!r}.")
        return getattr(self._lazyres_inner.value, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._lazyres_inner.value(*args, **kwargs)

    def __getitem__(self, key: object) -> Any:  # a hot path, where `_forward` is slower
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
        _open_blocks.set((*_open_blocks.get(), (self, value)))
        return result

    def __exit__(self, *error: Any) -> Any:
        blocks = _open_blocks.get()
        for position in reversed(range(len(blocks))):
            stand_in, value = blocks[position]
            if stand_in is self:
                _open_blocks.set(blocks[:position] + blocks[position + 1 :])
                return value.__exit__(*error)
        return self._lazyres_inner.value.__exit__(*error)  # it was entered in another context

    def __repr__(self) -> str:
        return f"<lazyres.{type(self._lazyres_inner).__name__}>"

    def __copy__(self) -> PerWorker:
        return self

    def __deepcopy__(self, memo: object) -> PerWorker:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        token = self._lazyres_token
        if token in _being_pickled.get():  # the field's function leads back to this stand-in
            return find_stand_in, (token,)
        # The owner's attributes bring a worker the versions of the files that have been opened.
        state = _field_by_value(self), dict(vars(self._lazyres_inner))
        return find_stand_in, (token,), state

    def __setstate__(self, state: tuple[Field, object]) -> None:
        if hasattr(self, "_lazyres_inner"):  # this process has had the stand-in before
            return
        field, attributes = state
        function = inspect.unwrap(field.factory)
        name = getattr(function, "__qualname__", type(function).__name__)
        field.name = ""  # so that it can take the name `value`
        owner_class = type(f"per_worker({name})", (_Owner,), {"value": field})
        owner = owner_class()
        if isinstance(attributes, dict):  # a new stand-in and a pickle of 0.1.0 have none
            vars(owner).update(attributes)
        object.__setattr__(self, "_lazyres_inner", owner)


def _field_by_value(stand_in: PerWorker) -> object:
    """Return an object that unpickles as the stand-in's field, even if that has a lambda."""
    from lazyres._objects.pickling import ByValue

    outer = _being_pickled.set((*_being_pickled.get(), stand_in._lazyres_token))
    try:
        return ByValue(field_of(stand_in), functools.partial(_is_held_by, stand_in))
    except ResourceError:
        raise
    except Exception as error:
        raise ResourceError(
            f"{stand_in!r} cannot be pickled: {error}. Its function should build what it needs, "
            "not capture it."
        ) from error
    finally:
        _being_pickled.reset(outer)


def _is_held_by(stand_in: PerWorker, candidate: object) -> bool:
    """True of the dataset in `self.db = per_worker(lambda: connect(self.url))`."""
    kind = type(candidate)
    if not kind.__dictoffset__ or issubclass(kind, type | types.ModuleType):
        return False
    return any(value is stand_in for value in getattr(candidate, "__dict__", {}).values())
