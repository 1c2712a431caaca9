"""Refusing an edit of a row that can only be lost, since each lookup gives a new copy.

Rows stay plain dicts, lists and arrays, so they cannot notice an edit themselves. Instead the code
that asks for a row is read, once for each place.
"""

import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from lazyres.fields.pickles import dataflow

_harmless: dict[int, CodeType] = {}
#: For a lookup's offset: the code that last made one there and loses no edit. Lookups compare that
#: with their caller's themselves, since calling `check_lookup` would cost them a tenth.
harmless_at = _harmless.get

# Code of these modules only hands a row on to its caller.
_FORWARDERS = {
    __name__,
    "lazyres.retrofit.stand_in",
    "collections.abc",
    "tqdm.std",
    "tqdm.notebook",
}
_NEVER_EDITED = (str, bytes, int, float, bool, type(None))

_loses_edit_of_result = functools.lru_cache(4096)(dataflow.loses_edit_of_result)
_variables_losing_edits = functools.lru_cache(4096)(dataflow.loop_variables_losing_edits)


def check_lookup(caller: FrameType, row: object) -> None:
    """Raise if `caller`, which has just looked `row` up, is going to edit it and drop it."""
    frame = _users_frame(caller)
    if harmless_at(frame.f_lasti) is frame.f_code:
        return
    if not _loses_edit_of_result(frame.f_code, frame.f_lasti):
        _harmless[frame.f_lasti] = frame.f_code
    elif type(row) not in _NEVER_EDITED:
        raise _lost_edit(frame)


def checked_loop(rows: Iterator[Any]) -> Iterator[Any]:
    """The same rows. Asking for the second raises, if the loop edits each row and drops it."""
    return itertools.chain(_first_row(rows), rows)


def _first_row(rows: Iterator[Any]) -> Iterator[Any]:
    for row in itertools.islice(rows, 1):
        yield row
        if type(row) in _NEVER_EDITED:
            return
        # Only now can we see which variable has the row, as in `for a, b in zip(rows, others)`.
        frame = _users_frame(sys._getframe())
        for name in _variables_losing_edits(frame.f_code, frame.f_lasti):
            if frame.f_locals.get(name) is row:
                raise _lost_edit(frame)


def _users_frame(frame: FrameType) -> FrameType:
    while frame.f_globals.get("__name__") in _FORWARDERS and frame.f_back:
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
