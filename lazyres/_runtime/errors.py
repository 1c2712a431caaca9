"""Errors that reach the training loop whole, through the stock DataLoader.

The loader pickles only an error's class and its traceback as text, and calls `cls(text)` in the
parent. Attributes are lost, and a class that cannot be pickled hangs it. So in a worker an error
is swapped for a substitute whose class is made on the spot. That is a subclass, so `except` clauses
still match; and it pickles as an `_ErrorFactory`, which rebuilds the original when it is called.

Warnings that would otherwise come with every sample.

The library's own error, and notes on other people's.
"""

import contextlib
import copyreg
import functools
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from lazyres._runtime.scopes import logger, worker_info
from lazyres._stored import public, stored


@public
class ResourceError(RuntimeError):
    """A field could not be built, or a handle cannot be made safe for workers.

    Example:
        try:
            lazyres.adopt(dataset)
        except lazyres.ResourceError as error:
            print(error)  # it shows the field to declare
    """


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, also on Python 3.10, and never the same note twice."""
    with contextlib.suppress(AttributeError, TypeError):
        notes = vars(error).setdefault("__notes__", [])
        if note not in notes:
            notes.append(note)


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process or the parent that forked it has logged the same."""
    logger.warning(message)


# Python's own bookkeeping, and the object that lacked an attribute: often the whole dataset.
_LEFT_BEHIND = {"__suppress_context__", "__weakref__", "obj"}


class WorkerTraceback(Exception):
    """The cause attached to a worker's error. Its text is the traceback in that worker."""


@stored
def raise_faithfully(error: Exception) -> NoReturn:
    """Raise `error` so that it survives the trip from a worker process. Call it in `except`."""
    substitute: BaseException = error
    if worker_info() is not None and not _is_picklable_subclass(type(error)):
        # A class that refuses subclasses is left to the stock loader.
        with contextlib.suppress(Exception):
            substitute = _with_picklable_class(error)
    context = substitute.__context__
    try:
        raise substitute
    finally:
        substitute.__context__ = context  # `raise` has chained it to its own original
        del error, substitute, context  # the traceback holds this frame


def _is_picklable_subclass(kind: type) -> bool:
    return "_lazyres_error" in vars(kind)


def _with_picklable_class(error: Exception) -> BaseException:
    kind: Any = type(error)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    subclass = _metaclass(kind.__class__)(
        kind.__name__, (kind,), {**names, "_lazyres_error": None, "__reduce_ex__": _reduce_error}
    )
    substitute = _assemble(subclass, error.args, dict(_attributes(error)))
    subclass._lazyres_error = substitute
    substitute.__cause__, substitute.__context__ = error.__cause__, error.__context__
    substitute.__suppress_context__ = error.__suppress_context__
    return substitute.with_traceback(error.__traceback__)


@functools.cache
def _metaclass(base: type) -> Any:
    meta = type("PicklableErrorType", (base,), {"__call__": _call_subclass})
    copyreg.pickle(meta, _reduce_subclass)
    return meta


def _call_subclass(kind: type, *args: Any, **kwargs: Any) -> BaseException:
    """For `raise type(error)(...)`: each error needs a class of its own to carry it."""
    return _with_picklable_class(kind.__bases__[0](*args, **kwargs))


def _reduce_error(error: BaseException, protocol: int) -> tuple[Any, ...]:
    return _unpack, (_pack(error),)


def _reduce_subclass(kind: Any) -> tuple[Any, ...]:
    # Packed only now, so that what a wrapper added to the error on its way up travels too.
    substitute = vars(kind)["_lazyres_error"]
    return _ErrorFactory, (kind.__name__, _pack(substitute))


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    """Instance attributes, and those kept in slots, as `OSError.errno` is."""
    for kind in type(error).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and name not in _LEFT_BEHIND:
                with contextlib.suppress(AttributeError):
                    # OSError prints a `filename2` that was set to None, but not an unset one.
                    if (
                        value := member.__get__(error)
                    ) is not None or kind.__module__ != "builtins":
                        yield name, value
    yield from list(vars(error).items())


def _assemble(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    """Make an error without its `__init__`, whose arguments need not be its `args`."""
    for base in kind.__mro__:
        if isinstance(base.__new__, types.BuiltinFunctionType):
            break
    try:
        error: BaseException = base.__new__(kind)
    except TypeError:  # an exception group needs its members
        error = base.__new__(kind, *args)
    object.__setattr__(error, "args", args)
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError, TypeError):
            object.__setattr__(error, name, value)
    return error


class _Pickler(pickle.Pickler):
    """Errors inside errors are packed the same way. `open` holds those on the way down."""

    open: tuple[int, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, BaseException):
            return NotImplemented
        if id(value) in self.open:
            raise pickle.PicklingError("an error that contains itself")
        return _unpack, (_pack(value, self.open),)


# One value: its pickle, if it has one, and the text to stand in for it where that will not load.
_Part = tuple[bytes, str]
_Packed = tuple[list[_Part], list[_Part], dict[str, _Part]]


def _pack(error: BaseException, open_errors: tuple[int, ...] = ()) -> _Packed:
    def part(value: Any) -> _Part:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.open = (*open_errors, id(error))
        try:
            pickler.dump(value)
        except Exception:
            file = io.BytesIO()
        return file.getvalue(), f"<{type(value).__name__} that could not leave the worker>"

    kinds = [
        k
        for k in type(error).__mro__
        if issubclass(k, BaseException) and not _is_picklable_subclass(k)
    ]
    attributes = {name: part(value) for name, value in _attributes(error)}
    return [part(kind) for kind in kinds], [part(arg) for arg in error.args], attributes


def _load(part: _Part) -> Any:
    try:
        return pickle.loads(part[0])
    except Exception:
        return part[1]


def _unpack(packed: _Packed) -> BaseException:
    kinds, args, attributes = packed
    values = tuple(map(_load, args)), {name: _load(part) for name, part in attributes.items()}
    for kind in map(_load, kinds):
        with contextlib.suppress(Exception):
            return _assemble(kind, *values)
    raise AssertionError("BaseException itself always assembles")


class _ErrorFactory:
    """Stands where the loader expects the error's class."""

    def __init__(self, name: str, packed: _Packed) -> None:
        self.__name__, self.packed = name, packed

    def __call__(self, text: str) -> BaseException:
        error = _unpack(self.packed)
        if isinstance(error, StopIteration):
            error = RuntimeError("A sample raised StopIteration, which would end the epoch early.")
        notes = [note for note in vars(error).get("__notes__", ()) if note not in text]
        error.__cause__ = WorkerTraceback("\n".join([text.rstrip(), *notes]))  # for Python 3.10
        return error
