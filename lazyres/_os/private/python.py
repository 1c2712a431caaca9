"""The undocumented parts of CPython that lazyres uses.

After an upgrade of Python, `tests/system/test_private_python.py` names the one that has changed.
"""

import ctypes
import dis
import functools
import importlib
import inspect
import io
import random
import struct
import sys
import warnings
from _multiprocessing import SemLock  # type: ignore[import-not-found]
from _thread import LockType, RLock
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zipfile import ZipFile

#: The type of a function under `functools.cache` or `lru_cache`.
CACHED_FUNCTION: Any = type(functools.cache(len))

# The C struct of a `random.Random`: the position, then the words of the Mersenne Twister.
_RANDOM_LAYOUT = "i624I"
# Py_TPFLAGS_HEAPTYPE and Py_TPFLAGS_BASETYPE, in `type.__flags__`.
_HEAP_AND_BASE_TYPE = 1 << 9 | 1 << 10
# Py_TPFLAGS_IMMUTABLETYPE
_IMMUTABLE_TYPE = 1 << 8

_warnings: Any = warnings  # its stubs lack the private names


def warning_state() -> tuple[Any, ...]:
    """Return the three globals that `warnings.catch_warnings` replaces."""
    return _warnings.filters, _warnings.showwarning, _warnings._showwarnmsg_impl


def set_warning_state(*state: Any) -> None:
    _warnings.filters, _warnings.showwarning, _warnings._showwarnmsg_impl = state
    _warnings._filters_mutated()


def is_mutex(value: Any) -> bool:
    """Whether this is a lock of `threading`, or the C object inside one of `multiprocessing`."""
    if type(value) is SemLock:
        return bool(value.maxvalue == 1)
    return type(value) in (LockType, RLock)


def is_taken(value: Any) -> bool:
    """Whether this is a lock or semaphore, written in C, that a thread would have to wait for."""
    if type(value) is SemLock:
        return bool(value._is_zero())
    return type(value) in (LockType, RLock) and repr(value).startswith("<locked")


def global_random() -> random.Random:
    """Return the generator behind the functions of `random`."""
    generator: random.Random = vars(random)["_inst"]
    return generator


def random_memory() -> "ctypes.Array[ctypes.c_char] | None":
    """Return a live view of the state of `global_random()`, or None if its layout is unknown.

    The view must never be written to.
    """
    if sys.implementation.name != "cpython" or type(vars(random).get("_inst")) is not random.Random:
        return None
    header_size = object.__basicsize__
    c_class = random.Random.__mro__[1]
    view_type = ctypes.c_char * (c_class.__basicsize__ - header_size)

    probe = random.Random(1)
    *words, position = probe.getstate()[1]
    expected = struct.pack(_RANDOM_LAYOUT, position, *words)
    if not view_type.from_address(id(probe) + header_size).raw.startswith(expected):
        return None
    return view_type.from_address(id(global_random()) + header_size)


def thread_frames() -> dict[int, FrameType]:
    """Return the innermost frame of every thread, by `threading.get_ident()`."""
    return sys._current_frames()


def result_goes_to_with(package: str) -> bool:
    """Whether the running call into `package` stands in `with call():`.

    The result may get there through functions that only return it, as `Path.open` does. A
    generator's `with` does not count, since the generator may yield what it has opened.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    while frame is not None:
        following = _next_two_operations(frame.f_code, frame.f_lasti)
        if following[:1] != ["RETURN_VALUE"]:
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            enters_with = following[:1] in (["SETUP_WITH"], ["BEFORE_WITH"])
            enters_with_from_3_14 = following == ["COPY", "LOAD_SPECIAL"]
            return not is_generator and (enters_with or enters_with_from_3_14)
        frame = frame.f_back
    return False


@functools.lru_cache(256)
def _next_two_operations(code: CodeType, offset: int) -> list[str]:
    later = (step.opname for step in dis.get_instructions(code) if step.offset > offset)
    return [name for name in later if name != "EXTENDED_ARG"][:2]


def can_subclass(kind: type) -> bool:
    """Whether an instance of `kind` can be moved to a subclass, by assigning its `__class__`."""
    return kind.__flags__ & _HEAP_AND_BASE_TYPE == _HEAP_AND_BASE_TYPE


def is_mutable_class(kind: type) -> bool:
    """Whether a method of `kind` can be replaced."""
    return not kind.__flags__ & _IMMUTABLE_TYPE


def buffer_size(file: "io.BufferedReader[Any]") -> int | None:
    """Return the size of a reader's buffer, or None if this Python does not show it."""
    probe = io.BufferedReader(io.BytesIO(), 123)
    return _size_beyond_struct(file) if _size_beyond_struct(probe) == 123 else None


def _size_beyond_struct(value: object) -> int:
    return value.__sizeof__() - type(value).__basicsize__


def zip_on_other_file(archive: "ZipFile", file: io.BufferedIOBase) -> "ZipFile":
    """Return a `ZipFile` that shares the directory of `archive`, but neither its file nor its lock.

    `file` is closed once the result and all members opened from it are.
    """
    # A subclass may have a `close` or a `__del__` that is meant for the original.
    other: ZipFile = object.__new__(importlib.import_module("zipfile").ZipFile)
    vars(other).update(vars(archive), fp=file, _lock=RLock(), _fileRefCnt=1, _filePassed=False)
    return other


def native_copy() -> Callable[..., None] | None:
    """Return what `shutil.copy2` and `Path.copy` copy with on Windows, from Python 3.12."""
    return getattr(importlib.import_module("_winapi"), "CopyFile2", None)
