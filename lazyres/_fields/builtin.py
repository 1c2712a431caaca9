"""The factory of every built-in field, whose arguments are values or `lambda self: ...`."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

from lazyres._fields.factory import Opener, require_signature
from lazyres._fields.resource import LazyResource
from lazyres._fields.secrets import function_for_pickle, leave_out_secrets, say_left_out
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._stored import stored

T = TypeVar("T")

#: An argument of a built-in field: a value, or a `lambda self: ...` that gives one.
Argument: TypeAlias = T | Callable[[Any], T]


@overload
def builtin_field(
    open: Callable[..., Generator[T, None, None]], /, *args: Any, **kwargs: Any
) -> LazyResource[T]: ...
@overload
def builtin_field(open: Callable[..., T], /, *args: Any, **kwargs: Any) -> LazyResource[T]: ...
def builtin_field(open: Callable[..., Any], /, *args: Any, **kwargs: Any) -> LazyResource[Any]:
    """Make a field whose value is `open(*args, **kwargs)`, or what that generator yields."""
    return LazyResource(BuiltinOpener(open, args, kwargs))


class ResolvedArguments(NamedTuple):
    """A field's arguments, with the result of each lambda in its place."""

    args: list[Any]
    kwargs: dict[str, Any]


@stored
class BuiltinOpener(Opener):
    """A factory that resolves its arguments against the owner, and calls `open` with them.

    `open` never sees the owner, so the field's value cannot keep the owner alive.
    """

    #: The secrets that were left out of the pickle that this opener was loaded from.
    left_out: tuple[str, ...] = ()

    def __init__(self, open: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        # Under this name `inspect.unwrap` finds it, and so tells whether it is a generator.
        self.__wrapped__ = open
        self.args = args
        self.kwargs = kwargs
        for argument in self.computed_arguments():
            require_signature(argument, "self", role="A field's argument that is a function")

    def __call__(self, owner: object) -> Any:
        """Open the value. A subclass's `plan` may pass resolved arguments as `owner`."""
        if self.left_out:
            say_left_out(list(self.left_out))
        args, kwargs = owner if type(owner) is ResolvedArguments else self.resolve(owner)
        return self.__wrapped__(*args, **kwargs)

    def computed_arguments(self) -> list[Callable[[Any], Any]]:
        arguments = (*self.args, *self.kwargs.values())
        return [argument for argument in arguments if is_computed(argument)]

    def plan(self, owner: object) -> tuple[object, bool]:
        return owner, False

    def resolve(self, owner: object) -> ResolvedArguments:
        kwargs = {name: _resolve(argument, owner) for name, argument in self.kwargs.items()}
        args = [_resolve(argument, owner) for argument in self.args]
        return ResolvedArguments(args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        if is_pickling_for_worker():
            return vars(self)
        left_out = list(self.left_out)
        args, kwargs = leave_out_secrets((self.args, self.kwargs), left_out)
        args = tuple(_for_pickle(argument) for argument in args)
        kwargs = {name: _for_pickle(argument) for name, argument in kwargs.items()}
        return vars(self) | {"args": args, "kwargs": kwargs, "left_out": tuple(left_out)}


def is_computed(argument: object) -> bool:
    """Whether an argument is a function of the owner. A class counts as a plain value."""
    return callable(argument) and not isinstance(argument, type)


def _resolve(argument: Any, owner: object) -> Any:
    return argument(owner) if is_computed(argument) else argument


def _for_pickle(argument: Any) -> Any:
    return function_for_pickle(argument) if is_computed(argument) else argument
