"""What `share` and `pickle_dict` have in common: they are read-only, and each lookup is a new copy.

So an edit of a row may be lost. Rows stay plain dicts, lists and arrays, and cannot notice an edit
themselves. Instead the caller's bytecode is inspected, once for each call site.
"""

from __future__ import annotations

import abc
import itertools
import sys
from collections.abc import Hashable, ItemsView, Iterator, Mapping, ValuesView
from types import CodeType, FrameType
from typing import Any

from lazyres._fields import per_worker
from lazyres._fields.values import ReachesWorkers
from lazyres._objects.edits import loop_variables_losing_edits, loses_edit_of_result
from lazyres._runtime.errors import warn_once
from lazyres._stored import stored

#: A value is huge if it has this many bytes, and a twentieth of the whole mapping's. That fits
#: {"meta": ..., "infos": [...]}, but no value in a dict of many large samples.
HUGE_BYTES = 1 << 20
_HUGE_FRACTION = 20
# A dataset may well look a huge value up once or twice, to keep it.
_HUGE_LOOKUPS = 3

# The functions of these modules only hand a row on to their caller.
_FORWARDING_MODULES = {per_worker.__name__, "collections.abc", "tqdm.std", "tqdm.notebook"}
_IMMUTABLE = (str, bytes, int, float, bool, type(None))

_harmless: dict[int, CodeType] = {}
#: Gives the last code whose lookup at a bytecode offset loses no edit. `__getitem__` compares that
#: with its caller's code by itself, since a call of `check_lookup` would slow a lookup by 10%.
harmless_at = _harmless.get


class ReadOnlyMapping(ReachesWorkers, Mapping[Any, Any]):
    """A dict whose values are stored as bytes. Each subclass has a `__getitem__` for its layout."""

    def __init__(self) -> None:
        self._huge_lookups: dict[Hashable, int] = {}

    def values(self) -> ValuesView[Any]:
        return SharedValues(self)

    def items(self) -> ItemsView[Any, Any]:
        return SharedItems(self)

    @abc.abstractmethod
    def _values(self) -> Iterator[Any]:
        """Load the values in order, which is quicker than looking each key up."""

    @abc.abstractmethod
    def _huge_warning(self, entry: Hashable, size: int) -> str: ...

    def _count_huge_lookup(self, entry: Hashable, size: int, total_size: int) -> None:
        """Count a lookup of `HUGE_BYTES` or more, and warn if the same value keeps being loaded."""
        if size < total_size // _HUGE_FRACTION:
            return
        self._huge_lookups[entry] = self._huge_lookups.get(entry, 0) + 1
        if self._huge_lookups[entry] == _HUGE_LOOKUPS:
            warn_once(self._huge_warning(entry, size))


@stored
class SharedValues(ReachesWorkers, ValuesView[Any]):
    _mapping: ReadOnlyMapping

    def __iter__(self) -> Iterator[Any]:
        return checked_loop(self._mapping._values())


@stored
class SharedItems(ReachesWorkers, ItemsView[Any, Any]):
    _mapping: ReadOnlyMapping

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping, self._mapping.values(), strict=True)


def check_lookup(caller: FrameType, row: object) -> None:
    """Raise if `caller`, which has just looked `row` up, is going to edit it and drop it."""
    frame = _receiving_frame(caller)
    if harmless_at(frame.f_lasti) is frame.f_code:
        return
    if not loses_edit_of_result(frame.f_code, frame.f_lasti):
        _harmless[frame.f_lasti] = frame.f_code
    elif type(row) not in _IMMUTABLE:
        raise _lost_edit(frame)


def checked_loop(rows: Iterator[Any]) -> Iterator[Any]:
    """Pass the rows on. Asking for the second raises, if the loop edits each row and drops it."""
    return itertools.chain(_checked_first_row(rows), rows)


def _checked_first_row(rows: Iterator[Any]) -> Iterator[Any]:
    for row in itertools.islice(rows, 1):
        yield row
        loop_frame = sys._getframe().f_back
        if loop_frame is None or type(row) in _IMMUTABLE:
            return
        # In `for a, b in zip(rows, others)`, only the variables' values tell which has the row.
        frame = _receiving_frame(loop_frame)
        for name in loop_variables_losing_edits(frame.f_code, frame.f_lasti):
            if frame.f_locals.get(name) is row:
                raise _lost_edit(frame)


def _receiving_frame(frame: FrameType) -> FrameType:
    while frame.f_globals.get("__name__") in _FORWARDING_MODULES and frame.f_back:
        frame = frame.f_back
    return frame


def _lost_edit(frame: FrameType) -> TypeError:
    return TypeError(
        f"{frame.f_code.co_filename}, line {frame.f_lineno}, takes a row of lazyres.share or "
        "pickle_dict, edits it and drops it. Each row is a new copy, so the edit would be lost. "
        "Edit the data before it is shared or saved, or keep the copies, as in "
        'rows = lazyres.share([{**row, "label": 1} for row in rows]). To edit a large list '
        "inside a row, take copy.deepcopy(rows[i])."
    )
