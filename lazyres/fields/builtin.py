"""What built-in fields share: arguments that may be lambdas, and extras imported at first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar, overload

from lazyres.core.factory import require_signature
from lazyres.core.resource import LazyResource

T = TypeVar("T")

#: An argument of a built-in field: a value, or a `lambda self: ...` that gives one.
Argument: TypeAlias = T | Callable[[Any], T]


def require(module: str, extra: str) -> Any:
    """Import a backend, or say what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or package).partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed. Install lazyres with its extra, "
            f"lazyres[{extra}], or run: pip install {package}",
            name=package,
        ) from None


def _is_lambda(argument: object) -> bool:
    return callable(argument) and not isinstance(argument, type)


class _Opener:
    """A factory that resolves its arguments against the owner, and then lets go of the owner."""

    def __init__(self, open: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        for argument in filter(_is_lambda, (*args, *kwargs.values())):
            require_signature(argument, "self", role="A field's argument that is a function")
        self.__wrapped__, self.args, self.kwargs = open, args, kwargs

    def __call__(self, owner: object) -> Any:
        def resolve(argument: Any) -> Any:
            return argument(owner) if _is_lambda(argument) else argument

        kwargs = {name: resolve(argument) for name, argument in self.kwargs.items()}
        return self.__wrapped__(*map(resolve, self.args), **kwargs)


@overload
def builtin_field(
    open: Callable[..., Generator[T, None, None]], /, *args: Any, **kwargs: Any
) -> LazyResource[T]: ...
@overload
def builtin_field(open: Callable[..., T], /, *args: Any, **kwargs: Any) -> LazyResource[T]: ...
def builtin_field(open: Callable[..., Any], /, *args: Any, **kwargs: Any) -> LazyResource[Any]:
    """A field whose value is `open(*args, **kwargs)`, or what that generator yields."""
    return LazyResource(_Opener(open, args, kwargs))
