"""One value for many owners: an S3 client, say, for all fields with equal arguments.

Calling a user's factory: its signature, its cleanup and its failures.
"""

import abc
import contextlib
import functools
import gc
import inspect
import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar

from lazyres._fields.inherited import release_inherited_handles
from lazyres._fields.state import explicit_close
from lazyres._runtime.errors import ResourceError, add_note, raise_faithfully
from lazyres._runtime.scopes import (
    ManagedValue,
    Scope,
    current_process,
    current_worker,
    describe_worker,
    worker_info,
)
from lazyres._runtime.waits import no_yield

# Python reads these as "no such attribute" or "end of the data", and the failure would vanish.
_SWALLOWED = (AttributeError, IndexError, StopIteration)


class Opener(abc.ABC):
    """The factory of a built-in field. It computes its arguments from the owner, and opens."""

    @abc.abstractmethod
    def __call__(self, owner: object) -> Any: ...

    @abc.abstractmethod
    def computed_arguments(self) -> list[Callable[[Any], Any]]:
        """The arguments that are functions of the owner."""

    @abc.abstractmethod
    def plan(self, owner: object) -> tuple[object, bool]:
        """What to call it with in the place of the owner, and whether that call may be a wait."""


def captured_by(function: FunctionType) -> dict[str, Any]:
    """The globals and the closure's variables that a function names."""
    scope, code = function.__globals__, function.__code__
    captured = {name: scope[name] for name in _names_in(code) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            captured[name] = cell.cell_contents
    return captured


def _names_in(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def require_signature(function: object, *parameters: str, role: str = "A factory") -> None:
    """Refuse a function that cannot be called with these positional arguments."""
    advice = f"Write it as `lambda {', '.join(parameters)}: ...`."
    if not callable(function):
        raise TypeError(f"{role} must be callable, not a {type(function).__name__}. {advice}")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{role} cannot be async: nothing would await it. {advice}")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # some builtins do not tell
    try:
        signature.bind(*parameters)
    except TypeError:
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(
            f"{role} is called with ({', '.join(parameters)}), which {name} cannot take. {advice}"
        ) from None


def default_close(value: Any) -> None:
    # Asked of the type: a proxy would forward `close` to the remote object that it stands for.
    if callable(getattr(type(value), "close", None)) or "close" in getattr(value, "__dict__", ()):
        value.close()


def build(
    factory: Callable[..., Any],
    arguments: tuple[Any, ...],
    close: Callable[[Any], object] | None,
    scope: Scope,
    label: str,
) -> ManagedValue[Any]:
    """Run `factory(*arguments)` and give the value to `scope`. `label` names it in errors."""
    release_inherited_handles()
    scope.process.end_at_exit()
    if not scope.process.is_frozen and worker_info() is not None:
        # Building a client sets off a full collection, which writes to every object that the
        # worker has inherited, and so copies most of the parent's heap.
        scope.process.is_frozen = True
        gc.freeze()
    cleanup: Callable[[], object]
    try:
        value = factory(*arguments)
        if inspect.isgenerator(value) and inspect.isgeneratorfunction(inspect.unwrap(factory)):
            generator, value = value, _first(value, label)
            cleanup = functools.partial(_finish, generator, value, close, label)
        else:
            cleanup = functools.partial(close or default_close, value)
    except _SWALLOWED as error:
        message = f"Building {label} in {describe_worker()} raised {type(error).__name__}: {error}"
        raise ResourceError(message) from error
    except Exception as error:
        add_note(error, f"while building {label} in {describe_worker()}")
        raise_faithfully(error)
    return ManagedValue(value, cleanup, scope)


def _first(generator: Generator[Any, Any, Any], label: str) -> Any:
    for value in generator:
        return value
    raise ResourceError(f"The factory of {label} ended without a `yield`. Yield the value once.")


def _finish(
    generator: Generator[Any, Any, Any],
    value: Any,
    close: Callable[[Any], object] | None,
    label: str,
) -> None:
    try:
        if close is not None:
            close(value)
    finally:
        for _ in generator:
            generator.close()
            raise ResourceError(f"The factory of {label} yields twice. Yield the value once.")


T = TypeVar("T")


class _Share:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users = 0
        self.held: ManagedValue[Any] | None = None


@contextlib.contextmanager
def shared(
    key: Hashable, build: Callable[[], T], close: Callable[[T], object] = default_close
) -> Iterator[T]:
    """Use this worker's value for `key`. The first user builds it and the last one closes it.

    Meant for a generator factory: `with shared(...) as value: yield value`. `lazyres.close`
    promises a new value, so once a user has left that way the old one takes no new users.
    """
    scope, key = current_worker(), (shared, key)
    with scope.process.lock:
        share = scope.shared.setdefault(key, _Share())
        share.users += 1
    try:
        with no_yield(), share.lock:
            if share.held is None:
                release_inherited_handles()
                value = build()
                share.held = ManagedValue(value, functools.partial(close, value), scope)
        yield share.held.value
    finally:
        if scope.process is current_process():
            unused = None
            with scope.process.lock:
                share.users -= 1
                if not share.users:
                    unused, share.held = share.held, None
                if (not share.users or explicit_close.get()) and scope.shared.get(key) is share:
                    del scope.shared[key]
            if unused is not None:
                unused.release()


def renew_shared() -> None:
    """Have this worker's next users build new values. The present users keep theirs."""
    scope = current_worker()
    with scope.process.lock:
        for key, share in list(scope.shared.items()):
            if type(share) is _Share:
                del scope.shared[key]
