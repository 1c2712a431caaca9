"""What built-in fields share: arguments that may be lambdas, and the cache's arguments."""

import contextlib
import os
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast, overload

from lazyres.core.factory import require_signature
from lazyres.core.resource import LazyResource
from lazyres.core.sizes import parse_cache_size
from lazyres.storage.cache.job import distrust
from lazyres.storage.urls import is_local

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


class _Resolved(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


class _Opener:
    """A factory that resolves its arguments against the owner, and then lets go of the owner."""

    def __init__(self, open: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        for argument in filter(_is_lambda, (*args, *kwargs.values())):
            require_signature(argument, "self", role="A field's argument that is a function")
        self.__wrapped__, self.args, self.kwargs = open, args, kwargs

    def __call__(self, owner: object) -> Any:
        args, kwargs = owner if type(owner) is _Resolved else self._resolved(owner)
        return self.__wrapped__(*args, **kwargs)

    def _resolved(self, owner: object) -> _Resolved:
        kwargs = {name: _resolve(argument, owner) for name, argument in self.kwargs.items()}
        return _Resolved([_resolve(argument, owner) for argument in self.args], kwargs)

    def _lazyres_resolve(self, owner: object) -> tuple[object, bool]:
        """What to call it with in the place of the owner, and whether that call may be a wait."""
        if getattr(self.__wrapped__, "_lazyres_makes_requests", False):
            with contextlib.suppress(Exception):  # the ordinary build raises it again
                args, kwargs = resolved = self._resolved(owner)
                return resolved, kwargs.get("cache") is not None or not is_local(args[0])
        return owner, False

    def _lazyres_forget_versions(self, owner: object) -> None:
        """`lazyres.close` calls this, also in a parent that has never opened the field."""
        if "cache" in self.kwargs:
            try:
                distrust(os.fspath(_resolve(self.args[0], owner)))
            except Exception:  # it may need what only a worker has
                distrust(None)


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
    return LazyResource(_Opener(open, args, kwargs))


def with_cache(
    field: LazyResource[T], cache: Argument[CacheSize], cache_dir: Argument[CacheDir]
) -> LazyResource[T]:
    """A `builtin_field` whose first argument is a URL, with these two as further arguments."""
    if cache is None:
        return field
    if not _is_lambda(cache):
        parse_cache_size(cache)
    opener = cast(_Opener, field.factory)
    kwargs = {**opener.kwargs, "cache": cache, "cache_dir": cache_dir}
    return builtin_field(opener.__wrapped__, *opener.args, **kwargs)


def with_hedge(options: Argument[Options], hedge: Argument[bool]) -> Argument[Options]:
    """A file's `storage_options`, with its field's `hedge` among them."""
    return options if hedge is True else _Opener(_add_hedge, (options, hedge), {})


def _add_hedge(options: Options, hedge: bool) -> Options:
    return options if hedge else {**(options or {}), "hedge": False}
