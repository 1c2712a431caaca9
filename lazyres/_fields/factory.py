"""Running a field's factory, and what a running factory can use: its context and shared values."""

import abc
import contextlib
import functools
import gc
import inspect
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from lazyres._fields.inherited import release_inherited_handles
from lazyres._fields.state import FieldValue, explicit_close
from lazyres._runtime.errors import ResourceError, add_note, raise_faithfully
from lazyres._runtime.scopes import (
    ManagedValue,
    Scope,
    current_process,
    current_worker,
    describe_worker,
    process_local,
    worker_info,
    worker_local,
)
from lazyres._runtime.waits import no_yield

T = TypeVar("T")

# Python reads these as "no such attribute" or "end of the data", and the failure would vanish.
_SWALLOWED_ERRORS = (AttributeError, IndexError, StopIteration)


class Opener(abc.ABC):
    """The factory of a built-in field. It computes its arguments from the owner, and then opens."""

    @abc.abstractmethod
    def __call__(self, owner: object) -> Any: ...

    @abc.abstractmethod
    def computed_arguments(self) -> list[Callable[[Any], Any]]:
        """Return the arguments that are functions of the owner."""

    @abc.abstractmethod
    def plan(self, owner: object) -> tuple[object, bool]:
        """Return what to pass in the place of the owner, and whether that call may be a wait."""


class BuildContext(NamedTuple):
    """What a running factory can learn of its field and its owner."""

    #: The versions of the files that the field has opened on this owner, by their place. A factory
    #: must keep to these, and adds those that it is the first to open. Workers start with their
    #: parent's, until `lazyres.close`.
    versions: dict[str, Any]
    #: When the owner was created or last closed, by `time.perf_counter_ns`.
    owner_built_at: int
    #: Set if the value goes to one sample at a time, as a pool's does. It tells later whether its
    #: caller is that sample.
    is_sole_user: Callable[[], bool] | None


_build_context: ContextVar[BuildContext | None] = ContextVar("lazyres_build", default=None)


def current_build() -> BuildContext:
    """Return the context of the running factory, or outside any that of a brand-new owner."""
    return _build_context.get() or BuildContext({}, time.perf_counter_ns(), None)


def run_factory(
    factory: Callable[..., Any],
    arguments: tuple[Any, ...],
    close: Callable[[Any], object] | None,
    scope: Scope,
    label: str,
    context: BuildContext,
) -> FieldValue:
    """Run `factory(*arguments)` and give the value to `scope`. `label` names it in errors."""
    release_inherited_handles()
    scope.process.end_at_exit()
    if worker_info() is not None:
        _freeze_heap_once()
    cleanup: Callable[[], object]
    token = _build_context.set(context)
    try:
        value = factory(*arguments)
        if inspect.isgenerator(value) and inspect.isgeneratorfunction(inspect.unwrap(factory)):
            generator = value
            value = _start_generator(generator, label)
            cleanup = functools.partial(_finish_generator, generator, value, close, label)
        else:
            cleanup = functools.partial(close or default_close, value)
    except _SWALLOWED_ERRORS as error:
        message = f"Building {label} in {describe_worker()} raised {type(error).__name__}: {error}"
        raise ResourceError(message) from error
    except Exception as error:
        add_note(error, f"while building {label} in {describe_worker()}")
        raise_faithfully(error)
    finally:
        _build_context.reset(token)
    return FieldValue(value, cleanup, scope)


@process_local
def _freeze_heap_once() -> None:
    # Building a client sets off a full collection, which writes to every object that the worker
    # has inherited, and so copies most of the parent's heap.
    gc.freeze()


def _start_generator(generator: Generator[Any, Any, Any], label: str) -> Any:
    for value in generator:
        return value
    raise ResourceError(f"The factory of {label} ended without a `yield`. Yield the value once.")


def _finish_generator(
    generator: Generator[Any, Any, Any],
    value: object,
    close: Callable[[Any], object] | None,
    label: str,
) -> None:
    try:
        if close is not None:
            close(value)
    finally:
        for _ in generator:  # which runs the code after the `yield`, and should then end
            generator.close()
            raise ResourceError(f"The factory of {label} yields twice. Yield the value once.")


def default_close(value: Any) -> None:
    """Call the value's `close`, if it has one."""
    # `hasattr` would not do: a proxy forwards any name to the remote object that it stands for.
    if callable(getattr(type(value), "close", None)) or "close" in getattr(value, "__dict__", ()):
        value.close()


def require_signature(function: object, *parameters: str, role: str = "A factory") -> None:
    """Refuse a function that cannot be called with these positional arguments."""
    listed = ", ".join(parameters)
    advice = f"Write it as `lambda {listed}: ...`."
    if not callable(function):
        raise TypeError(f"{role} must be callable, not a {type(function).__name__}. {advice}")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{role} cannot be async: nothing would await it. {advice}")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # some built-in functions have no signature
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(
            f"{role} is called with ({listed}), which {name} cannot take. {advice}"
        ) from None


@contextlib.contextmanager
def shared(
    key: Hashable, build: Callable[[], T], close: Callable[[T], object] = default_close
) -> Iterator[T]:
    """Use this worker's value for `key`, such as one S3 client for all fields with equal options.

    It is meant for a generator factory: `with shared(...) as value: yield value`. The first user
    builds the value and the last one closes it. `lazyres.close` promises a new value, so once a
    user has left that way, the old value takes no new users.
    """
    scope = current_worker()
    values = _shared_values()
    with scope.process.lock:
        entry = values.setdefault(key, _SharedValue())
        entry.users += 1
    try:
        with no_yield(), entry.lock:
            if entry.held is None:
                release_inherited_handles()
                value = build()
                entry.held = ManagedValue(value, functools.partial(close, value), scope)
        yield entry.held.value
    finally:
        if scope.process is current_process():  # a forked child leaves its parent's value alone
            _leave_shared(values, key, entry)


def renew_shared() -> None:
    """Have this worker's next users of `shared` build new values. Present users keep theirs."""
    with current_process().lock:
        _shared_values().clear()


class _SharedValue:
    def __init__(self) -> None:
        #: Held while the value is built.
        self.lock = threading.RLock()
        self.users = 0
        self.held: ManagedValue[Any] | None = None


@worker_local
def _shared_values() -> dict[Hashable, _SharedValue]:
    """Return the values that take new users. The process's lock guards them."""
    return {}


def _leave_shared(values: dict[Hashable, _SharedValue], key: Hashable, entry: _SharedValue) -> None:
    unused = None
    with current_process().lock:
        entry.users -= 1
        if entry.users == 0:
            unused = entry.held
            entry.held = None
        if (entry.users == 0 or explicit_close.get()) and values.get(key) is entry:
            del values[key]
    if unused is not None:
        unused.release()
