"""Whether a sample's code holds a lock, so that a wait there would deadlock the samples.

Python keeps no list of a thread's locks. This looks for one that is taken, among the objects that
the calling functions name. One that it misses is left to the watchdog.
"""

import inspect
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any

from lazyres._fields.state import FieldState
from lazyres._objects.walk import package_of
from lazyres._os import gevent
from lazyres._os.private.python import is_taken
from lazyres._runtime.errors import warn_once
from lazyres._runtime.sample import current_sample
from lazyres._runtime.waits import no_yield, waiting

#: Looking is slow, and a function that holds a lock at some call does so each time. By the id of
#: its code, which is kept so that no other gets that id, and the place in it.
_verdicts: dict[tuple[int, int], tuple[bool, CodeType]] = {}


def waiting_if_safe() -> AbstractContextManager[None]:
    """Let the other samples run during the block, unless this one holds a lock."""
    return no_yield() if must_keep_turn() else waiting()


def must_keep_turn() -> bool:
    """For a call that a program may take for no wait, as those of h5py are."""
    if gevent.is_patched("threading"):  # where the watchdog cannot see what a sample is blocked on
        return True
    sample = current_sample()
    frame = inspect.currentframe() if sample and sample.may_yield else None
    while frame := frame and frame.f_back:
        if (place := (id(frame.f_code), frame.f_lasti)) not in _verdicts:
            _verdicts[place] = _holds_lock(frame), frame.f_code
        if _verdicts[place][0]:
            return True
    return False


def _holds_lock(frame: FrameType) -> bool:
    if package_of(frame.f_globals) in ("lazyres", "threading"):
        return False
    names = frame.f_code.co_names
    found = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    for _ in range(2):  # as far as `self.shared.lock`
        found += [value for holder in found for value in _attributes(holder, names)]
    if holds := any(map(is_taken, found)):
        warn_once(
            f"{frame.f_code.co_name} in {frame.f_code.co_filename} holds a lock while it reads "
            "remote HDF5, so those reads do not overlap. The file needs no lock."
        )
    return holds


def _attributes(holder: Any, names: tuple[str, ...]) -> list[Any]:
    """Without running any of the holder's code. A field counts with the value that it has built."""
    found = [inspect.getattr_static(holder, name, None) for name in names]
    if any(issubclass(type(value), property) for value in found) and type(holder).__dictoffset__:
        states = map(object.__getattribute__(holder, "__dict__").get, names)
        found += [getattr(state, "value", None) for state in states if type(state) is FieldState]
    return [value for value in found if value is not None]
