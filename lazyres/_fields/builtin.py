"""What built-in fields share: arguments that may be lambdas, and the cache's arguments."""

import contextlib
import os
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast, overload

from lazyres._fields.factory import Opener, require_signature
from lazyres._fields.resource import LazyResource
from lazyres._fields.secrets import function_for_pickle, leave_out_secrets, say_left_out
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.sizes import parse_cache_size
from lazyres._storage.cache.opening import require_no_cache_dir
from lazyres._storage.urls import is_local
from lazyres._stored import stored

T = TypeVar("T")

#: An argument of a built-in field: a value, or a `lambda self: ...` that gives one.
Argument: TypeAlias = T | Callable[[Any], T]
CacheSize: TypeAlias = int | float | str | None
CacheDir: TypeAlias = str | os.PathLike[str] | None
Options: TypeAlias = Mapping[str, Any] | None


def _is_lambda(argument: object) -> bool:
    return callable(argument) and not isinstance(argument, type)


def _resolve(argument: Any, owner: object) -> Any:
    return argument(owner) if _is_lambda(argument) else argument


def _argument_for_pickle(argument: Any) -> Any:
    return function_for_pickle(argument) if _is_lambda(argument) else argument


class _Resolved(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


@stored
class BuiltinOpener(Opener):
    """A factory that resolves its arguments against the owner, and then lets go of the owner."""

    #: The secrets that its pickle has left out.
    left_out: tuple[str, ...] = ()

    def __init__(self, open: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.__wrapped__, self.args, self.kwargs = open, args, kwargs
        for argument in self.computed_arguments():
            require_signature(argument, "self", role="A field's argument that is a function")

    def __call__(self, owner: object) -> Any:
        if self.left_out:
            say_left_out(list(self.left_out))
        args, kwargs = owner if type(owner) is _Resolved else self._resolved(owner)
        return self.__wrapped__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        if is_pickling_for_worker():
            return vars(self)
        left_out = list(self.left_out)
        args, kwargs = leave_out_secrets((self.args, self.kwargs), left_out)
        args = tuple(map(_argument_for_pickle, args))
        kwargs = {name: _argument_for_pickle(argument) for name, argument in kwargs.items()}
        return vars(self) | {"args": args, "kwargs": kwargs, "left_out": tuple(left_out)}

    def computed_arguments(self) -> list[Callable[[Any], Any]]:
        return list(filter(_is_lambda, (*self.args, *self.kwargs.values())))

    def _resolved(self, owner: object) -> _Resolved:
        kwargs = {name: _resolve(argument, owner) for name, argument in self.kwargs.items()}
        return _Resolved([_resolve(argument, owner) for argument in self.args], kwargs)

    def plan(self, owner: object) -> tuple[object, bool]:
        if getattr(self.__wrapped__, "_lazyres_makes_requests", False):
            with contextlib.suppress(Exception):  # the ordinary build raises it again
                args, kwargs = resolved = self._resolved(owner)
                return resolved, kwargs.get("cache") is not None or not is_local(args[0])
        return owner, False


def makes_requests(open: T) -> T:
    """Mark an `open` whose first argument is a URL as one that may run beside other samples."""
    setattr(open, "_lazyres_makes_requests", True)  # noqa: B010
    return open


@overload
def builtin_field(
    open: Callable[..., Generator[T, None, None]], /, *args: Any, **kwargs: Any
) -> LazyResource[T]: ...
@overload
def builtin_field(open: Callable[..., T], /, *args: Any, **kwargs: Any) -> LazyResource[T]: ...
def builtin_field(open: Callable[..., Any], /, *args: Any, **kwargs: Any) -> LazyResource[Any]:
    """A field whose value is `open(*args, **kwargs)`, or what that generator yields."""
    return LazyResource(BuiltinOpener(open, args, kwargs))


def with_cache(
    field: LazyResource[T], cache: Argument[CacheSize], cache_dir: Argument[CacheDir]
) -> LazyResource[T]:
    """A `builtin_field` whose first argument is a URL, with these two as further arguments."""
    if cache is None and not _is_lambda(cache_dir):
        require_no_cache_dir(cache_dir)
        return field
    if cache is not None and not _is_lambda(cache):
        parse_cache_size(cache)
    opener = cast(BuiltinOpener, field.factory)
    kwargs = {**opener.kwargs, "cache": cache, "cache_dir": cache_dir}
    return builtin_field(opener.__wrapped__, *opener.args, **kwargs)


def with_hedge(options: Argument[Options], hedge: Argument[bool]) -> Argument[Options]:
    """A file's `storage_options`, with its field's `hedge` among them."""
    return options if hedge is True else BuiltinOpener(add_hedge, (options, hedge), {})


@stored
def add_hedge(options: Options, hedge: bool) -> Options:
    return options if hedge else {**(options or {}), "hedge": False}
