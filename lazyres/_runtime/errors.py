"""The library's own error, notes and warnings, and errors that must leave a worker whole.

The stock loader pickles only an error's class and its traceback as text, and calls `cls(text)` in
the parent. Attributes are lost, and a class that cannot be pickled hangs the loader. So in a worker
`raise_faithfully` raises a *substitute*, whose class is made for that one error. The class is a
subclass, so `except` clauses still match. It pickles as an `ErrorFactory`, which rebuilds the
original error when the loader calls it. `lazyres.DataLoader` sends such a factory for any error.
"""

import contextlib
import copyreg
import functools
import io
import pickle
import types
from typing import Any, NamedTuple, NoReturn

from lazyres._objects.pickling import reduce_class
from lazyres._runtime.scopes import logger, worker_info
from lazyres._stored import public, stored

# Python's own bookkeeping, and the object that lacked an attribute: often the whole dataset.
_SLOTS_LEFT_BEHIND = {"__suppress_context__", "__weakref__", "obj"}
# The attribute of a substitute's class that holds the substitute.
_SUBSTITUTE = "_lazyres_error"


@public
class ResourceError(RuntimeError):
    """A field could not be built, or a handle cannot be made safe for workers.

    Example:
        try:
            lazyres.adopt(dataset)
        except lazyres.ResourceError as error:
            print(error)  # it shows the field to declare
    """


class WorkerTraceback(Exception):
    """The cause attached to a worker's error. Its text is the traceback in that worker."""


def add_note(error: BaseException, note: str) -> None:
    """Like `BaseException.add_note`, but also on Python 3.10, and never the same note twice."""
    with contextlib.suppress(AttributeError, TypeError):
        notes = vars(error).setdefault("__notes__", [])
        if note not in notes:
            notes.append(note)


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process or the parent that forked it has logged the same."""
    logger.warning(message)


@stored
def raise_faithfully(error: Exception) -> NoReturn:
    """Raise `error` so that it survives the trip from a worker process. Call it in `except`."""
    substitute: BaseException = error
    if worker_info() is not None and not _is_substitute_class(type(error)):
        # A class that refuses subclasses is left to the stock loader.
        with contextlib.suppress(Exception):
            substitute = _make_substitute(error)
    context = substitute.__context__
    try:
        raise substitute
    finally:
        substitute.__context__ = context  # `raise` has chained the substitute to its original
        del error, substitute, context  # the traceback holds this frame, which would be a cycle


def _is_substitute_class(kind: type) -> bool:
    return _SUBSTITUTE in vars(kind)


def _make_substitute(error: Exception) -> BaseException:
    kind = type(error)
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__reduce_ex__": _reduce_substitute,
        _SUBSTITUTE: None,
    }
    metaclass = _substitute_metaclass(kind.__class__)
    subclass = metaclass(kind.__name__, (kind,), namespace)
    substitute = _assemble(subclass, error.args, _attributes_of(error))
    setattr(subclass, _SUBSTITUTE, substitute)
    substitute.__cause__ = error.__cause__
    substitute.__context__ = error.__context__
    substitute.__suppress_context__ = error.__suppress_context__
    return substitute.with_traceback(error.__traceback__)


@functools.cache
def _substitute_metaclass(base: type) -> Any:
    """Return a metaclass whose classes pickle by a reducer, and not by their name."""
    metaclass = type("PicklableErrorType", (base,), {"__call__": _call_substitute_class})
    copyreg.pickle(metaclass, _reduce_substitute_class)
    return metaclass


def _call_substitute_class(kind: type, *args: Any, **kwargs: Any) -> BaseException:
    """Serve `raise type(error)(...)`, where the new error needs a class of its own to carry it."""
    original_class = kind.__bases__[0]
    return _make_substitute(original_class(*args, **kwargs))


def _reduce_substitute(error: BaseException, protocol: int) -> tuple[Any, ...]:
    return _unpack, (_pack(error),)


def _reduce_substitute_class(kind: Any) -> tuple[Any, ...]:
    # Packing this late lets the notes that were added on the error's way up travel too.
    return ErrorFactory, (kind.__name__, _pack(vars(kind)[_SUBSTITUTE]))


def _attributes_of(error: BaseException) -> dict[str, Any]:
    """Return the instance's attributes, and those that are kept in slots, as `errno` is."""
    attributes = {}
    for kind in type(error).__mro__:
        for name, member in vars(kind).items():
            if not isinstance(member, types.MemberDescriptorType) or name in _SLOTS_LEFT_BEHIND:
                continue
            with contextlib.suppress(AttributeError):  # the slot is empty
                value = member.__get__(error)
                # An unset slot of a built-in error reads as None. Assigning that None would make
                # OSError print it as its `filename2`.
                if value is not None or kind.__module__ != "builtins":
                    attributes[name] = value
    return attributes | vars(error)


def _assemble(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    """Make an error without its `__init__`, whose arguments need not be its `args`."""
    constructors = (base.__new__ for base in kind.__mro__)
    builtin_new = next(new for new in constructors if isinstance(new, types.BuiltinFunctionType))
    try:
        error: BaseException = builtin_new(kind)
    except TypeError:  # an exception group needs its members
        error = builtin_new(kind, *args)
    vars(BaseException)["args"].__set__(error, args)
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError, TypeError):  # the slot is read-only
            object.__setattr__(error, name, value)
    return error


class _PackedValue(NamedTuple):
    """A value that is pickled on its own, so that its failure spares the rest of the error."""

    #: Empty if the value has no pickle.
    pickled: bytes
    #: Takes the place of a value that does not load.
    description: str

    def load(self) -> Any:
        try:
            return pickle.loads(self.pickled)
        except Exception:
            return self.description


class _PackedClass(NamedTuple):
    pickled: _PackedValue
    module: str
    name: str
    #: Tells classes of one name apart, if the worker is a fork.
    address: int

    def load(self) -> type | None:
        """A class without a pickle may yet exist here: a local one, or an extension's."""
        loaded = self.pickled.load()
        if isinstance(loaded, type):
            return loaded
        kinds: list[type] = [BaseException]
        for kind in kinds:  # the list grows, so this reaches subclasses at any depth
            kinds += type.__subclasses__(kind)
        named = {
            id(kind): kind
            for kind in kinds
            if (kind.__module__, kind.__qualname__) == (self.module, self.name)
        }
        return named.popitem()[1] if len(named) == 1 else named.get(self.address)


class _PackedError(NamedTuple):
    #: The error's class and then its bases, for a parent that does not have the class.
    classes: list[_PackedClass]
    text: str | None
    args: list[_PackedValue]
    attributes: dict[str, _PackedValue]


def _pack(error: BaseException, enclosing_ids: tuple[int, ...] = ()) -> _PackedError:
    """`enclosing_ids` are those of the errors that hold this one, and are being packed."""

    def pack_value(value: object) -> _PackedValue:
        description = f"<{type(value).__name__} that could not leave the worker>"
        file = io.BytesIO()
        try:
            _ErrorPickler(file, (*enclosing_ids, id(error))).dump(value)
        except Exception:
            return _PackedValue(b"", description)
        return _PackedValue(file.getvalue(), description)

    classes = [
        _PackedClass(pack_value(kind), str(kind.__module__), kind.__qualname__, id(kind))
        for kind in type(error).__mro__
        if issubclass(kind, BaseException) and not _is_substitute_class(kind)
    ]
    return _PackedError(
        classes,
        _text_of(error),
        [pack_value(argument) for argument in _args_of(error)],
        {name: pack_value(value) for name, value in _attributes_of(error).items()},
    )


def _args_of(error: BaseException) -> tuple[Any, ...]:
    """A class may have put something else in the place of `args`."""
    args: tuple[Any, ...] = vars(BaseException)["args"].__get__(error)
    return args


def _text_of(error: BaseException) -> str | None:
    try:
        return str(error)
    except Exception:
        return None


class _ErrorPickler(pickle.Pickler):
    """Packs the errors inside an error in the same way."""

    def __init__(self, file: io.BytesIO, enclosing_ids: tuple[int, ...]) -> None:
        super().__init__(file)
        self._enclosing_ids = enclosing_ids

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return reduce_class(value)
        if not isinstance(value, BaseException):
            return NotImplemented
        if id(value) in self._enclosing_ids:
            raise pickle.PicklingError("an error that contains itself")
        return _unpack, (_pack(value, self._enclosing_ids),)


def _unpack(packed: _PackedError) -> BaseException:
    args = tuple(argument.load() for argument in packed.args)
    attributes = {name: value.load() for name, value in packed.attributes.items()}
    for kind in packed.classes:
        with contextlib.suppress(Exception):
            error = _assemble(kind.load(), args, attributes)
            is_base = kind is not packed.classes[0]
            if is_base and packed.text is not None and _text_of(error) != packed.text:
                error.args = (packed.text,)  # the class that is missing here has its own `__str__`
            return error
    raise AssertionError("BaseException itself always assembles")


class ErrorFactory:
    """Arrives in the parent where the loader expects the error's class."""

    def __init__(self, name: str, packed: _PackedError) -> None:
        self.__name__ = name
        self._packed = packed

    @classmethod
    def of(cls, error: BaseException) -> "ErrorFactory":
        return cls(type(error).__name__, _pack(error))

    def __call__(self, text: str) -> BaseException:
        error = _unpack(self._packed)
        if isinstance(error, StopIteration):
            error = RuntimeError("A sample raised StopIteration, which would end the epoch early.")
        # Python 3.10 prints no notes, so they join the text of the cause.
        notes = [note for note in vars(error).get("__notes__", ()) if note not in text]
        cause = WorkerTraceback("\n".join([text.rstrip(), *notes]))
        object.__setattr__(error, "__cause__", cause)  # it may be a frozen dataclass
        return error
