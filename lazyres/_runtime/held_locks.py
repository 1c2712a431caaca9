"""Finding out whether a sample holds a lock, so that a wait would deadlock it with the others.

Code that was written for h5py or tarfile expects no wait in a call, and often takes a lock for it.
Python keeps no list of a thread's locks. So this looks for one that is taken among the objects
that the calling functions and their context managers name, and among the items of those.
A lock that it misses is left to the watchdog.
"""

import inspect
import itertools
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType

from lazyres._objects.bases import ValueKeeper
from lazyres._objects.code import package_of
from lazyres._objects.walk import instance_dict
from lazyres._os import gevent
from lazyres._os.private.python import is_taken
from lazyres._runtime.errors import warn_once
from lazyres._runtime.sample import current_sample

# Enough attributes in a row for `self.shared.lock`, and for a context manager's own.
_MAX_DEPTH = 3
_MAX_ITEMS = 100_000

# Whether a lock is held, by the id of the calling code and the offset of the call. The search is
# slow, and a function that holds a lock during some call does so each time. The code is kept alive
# here, so that no other code gets its id.
_call_sites: dict[tuple[int, int], tuple[bool, CodeType]] = {}


def must_keep_turn() -> bool:
    """Whether a wait could deadlock the samples, in a call whose caller expects no wait."""
    # gevent replaces the locks of `threading` with its own, which `is_taken` does not know.
    if gevent.is_patched("threading"):
        return True
    sample = current_sample()
    if sample is None or not sample.may_yield:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        key = (id(frame.f_code), frame.f_lasti)
        if key not in _call_sites:
            _call_sites[key] = (_holds_lock(frame), frame.f_code)
        holds_lock, _ = _call_sites[key]
        if holds_lock:
            return True
        frame = frame.f_back
    return False


def _holds_lock(frame: FrameType) -> bool:
    """Whether a lock that the frame's function names is taken. If so, this warns."""
    if package_of(frame.f_globals) in ("lazyres", "threading"):
        return False
    names = set(frame.f_code.co_names)
    named = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    for _ in range(_MAX_DEPTH):
        names |= {name for value in named for name in _names_on_entering(value)}
        found = [value for holder in named for value in _attribute_values(holder, names)]
        named = list({id(value): value for value in named + found}.values())
    named += [item for value in named for item in _items_of(value)]
    if not any(map(is_taken, named)):
        return False
    warn_once(
        f"{frame.f_code.co_name} in {frame.f_code.co_filename} holds a lock while it reads "
        "a remote file, so those reads do not overlap. The file needs no lock."
    )
    return True


def _names_on_entering(value: object) -> tuple[str, ...]:
    """The names in the code of a context manager, which takes its lock in a frame of its own."""
    if type(value) is FunctionType:
        function = vars(value).get("__wrapped__")  # as under `contextlib.contextmanager`
    else:
        function = inspect.getattr_static(type(value), "__enter__", None)
    return function.__code__.co_names if type(function) is FunctionType else ()


def _items_of(value: object) -> list[object]:
    """A dataset may have a lock for each of its files."""
    items: Iterable[object] = ()
    if issubclass(type(value), dict):
        items = dict.values(value)  # type: ignore[arg-type]
    elif type(value) in (list, tuple):
        items = value  # type: ignore[assignment]
    return list(itertools.islice(items, _MAX_ITEMS))


def _attribute_values(holder: object, names: set[str]) -> list[object]:
    """Read these attributes without running the holder's code. A field gives its built value."""
    found = [inspect.getattr_static(holder, name, None) for name in names]
    for stored in map(instance_dict(holder).get, names):
        if stored is not None and issubclass(type(stored), ValueKeeper):
            found.append(stored.shared_value())
    return [value for value in found if value is not None]
