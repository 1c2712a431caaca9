"""What an assignment to a field means for workers and copies of its owner.

An `Assignment` is an ordinary entry of the owner's `__dict__`, so every fork, copy and pickle has
it. There are three cases:

1. Data, as in `self.rows = self.rows[80:]`, is the field's value everywhere.
2. A handle that `__init__` opens only stands in for the field's value here. Workers build theirs.
3. Any other handle cannot be sent, and workers would build something else. So they raise.
"""

from __future__ import annotations

import dataclasses
import pickle
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType, FunctionType
from typing import Any

from lazyres._fields.values import is_array, is_bulk_data, is_client, is_in_workers
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import current_sample

#: The methods in which a class opens its handles.
CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__setstate__"})
LOADING = frozenset({"__getitem__", "__getitems__", "__iter__", "__next__"})


@dataclasses.dataclass(frozen=True, eq=False)
class AssignedData:
    value: Any


@dataclasses.dataclass(frozen=True, eq=False)
class StoodIn:
    """Rows that stood in for the field's value. It must have as many, or they were a selection."""

    length: int

    def require_same_length(self, label: str, built: object) -> None:
        length = length_of(built)
        if length not in (0, self.length):
            raise ResourceError(
                f"{label} has {self.length} rows as the dataset made it, but its field builds "
                f"{length}, so workers would read other samples. Make the field select the same "
                "rows, or split the dataset with a Subset."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class AssignedHandle:
    type_name: str

    def error(self, label: str, name: str) -> ResourceError:
        return ResourceError(
            f"{label} was assigned a {self.type_name}, which is or holds something open, so it "
            "cannot reach a worker, another thread or a copy. Let the field build it: assign the "
            "attributes that its factory reads, such as a path, or override the field in a "
            f"subclass. `del dataset.{name}` undoes the assignment."
        )


Assignment = AssignedData | StoodIn | AssignedHandle


def assignment_key(name: str) -> str:
    return f"{name}@assigned"


def length_of(value: Any) -> int:
    """The number of rows of a list or an array, and 0 for anything else."""
    if type(value) in (list, tuple):
        return len(value)
    if is_array(value) and value.shape:
        return int(value.shape[0])
    return 0


def is_data(value: Any) -> bool:
    """Whether every worker can have a copy: it pickles, and nothing in it has to be closed."""
    if type(value) in (list, tuple):  # a million rows would take seconds, and they are alike
        value = value[:: len(value) // 256 + 1]
    try:
        _Trial(_Nowhere()).dump(value)
    except Exception:
        return False
    return True


class _Nowhere:
    def write(self, data: object) -> None:
        pass


class _Trial(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is tuple:
            return NotImplemented
        # A lambda, a local class or a path is no handle, and large data need not be gone through.
        if issubclass(kind, type | FunctionType | PurePath) or is_bulk_data(value):
            return tuple, ()
        if hasattr(kind, "close") or hasattr(kind, "__exit__") or is_client(value):
            raise TypeError(f"a {kind.__name__} is a handle")
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        # Only its parts matter, and pickle would insist on the real class that it names.
        return tuple, (), [list(part) if isinstance(part, Iterator) else part for part in reduced]


def running_methods(owner: object) -> set[str]:
    """The names of the owner's methods that this thread is in."""
    names = set()
    for frame in _frames():
        code = frame.f_code
        is_method = code.co_argcount > 0 and hasattr(type(owner), code.co_name)
        if is_method and frame.f_locals.get(code.co_varnames[0]) is owner:
            names.add(code.co_name)
    return names


def is_loading(owner: object = None) -> bool:
    """Whether this code runs for a sample of `owner`, or else of any dataset."""
    if current_sample() is not None:
        return True
    if owner is None:
        return any(frame.f_code.co_name in LOADING for frame in _frames())
    return not LOADING.isdisjoint(running_methods(owner))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def require_no_workers(owner: object, what_happened: str) -> None:
    """Refuse a change that a loader's running workers would not get."""
    if is_in_workers(owner):
        raise ResourceError(
            f"{what_happened}, but a loader's workers are running with their own copy of the "
            "dataset, and would go on with the old value. Delete that loader and its iterator "
            "first, or leave out persistent_workers and make the change between epochs."
        )
