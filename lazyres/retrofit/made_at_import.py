"""The versions of files for a stand-in that is a global or a class attribute.

A spawned worker gets no pickle of it, but makes its own as it imports the module. The two are
matched by the line that made them, and the versions go with multiprocessing's own settings.
"""

import collections
import inspect
import os
import weakref
from types import FrameType
from typing import Any, NamedTuple

from lazyres.system.private.multiprocessing import passed_to_children


class _Place(NamedTuple):
    file: str
    line: int
    #: Among the stand-ins that a loop makes on this line.
    number: int


_counts: collections.Counter[tuple[str, int]] = collections.Counter()
_owners: weakref.WeakValueDictionary[_Place, Any] = weakref.WeakValueDictionary()
#: The attributes of the parent's owners, for modules that this process has yet to import.
_inherited: dict[_Place, dict[str, Any]] = {}


def share_versions(owner: object, caller: FrameType) -> None:
    """`owner` has the field of a new stand-in."""
    if caller.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function, which a worker may never call
        return
    line = os.path.abspath(caller.f_code.co_filename), caller.f_lineno
    _counts[line] += 1
    place = _Place(*line, _counts[line])
    _owners[place] = owner
    vars(owner).update(_inherited.pop(place, {}))
    passed_to_children()[__name__] = _Versions()


class _Versions:
    def __reduce__(self) -> tuple[Any, ...]:
        own = {place: dict(vars(owner)) for place, owner in _owners.items()}
        return _receive, (_inherited | own,)


def _receive(attributes: dict[_Place, dict[str, Any]]) -> _Versions:
    _inherited.update(attributes)
    for place, owner in _owners.items():
        vars(owner).update(_inherited.pop(place, {}))
    return _Versions()
