"""The versions of files for a stand-in that is a global or a class attribute.

A spawned worker gets no pickle of it, but makes its own as it imports the module. The two are
matched by the line that made them, and the versions go with multiprocessing's own settings.

The versions of the files that a field's workers were the first to open.

Workers start from the versions that their parent has opened. If it has opened none, they must
agree among themselves, and with the workers of later epochs. So they share a small temporary file,
whose name the owner has from its creation on: the parent may never touch the field.

The name also tells when the owner was created or last closed. The disk cache gives it no version
that was last confirmed before then.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import os
import pickle
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from lazyres._os.private.multiprocessing import (
    call_at_exit,
    is_pickling_for_worker,
    is_worker_starting,
    passed_to_children,
)
from lazyres._runtime.scopes import Process, current_process, in_thread_worker, logger

_numbers = itertools.count()
# The time of this process's latest log, or of its parent's as it started this process.
_LATEST = f"{__name__} latest"


class VersionLog(str):
    """The file's name below the temporary folder. Each line has versions, and earlier lines win.

    It is text, so that code which saves `vars(dataset)` as JSON or compares it goes on working.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        if is_pickling_for_worker():
            return VersionLog, (str(self),)
        return new_log, ()  # a deep copy or a stored dataset starts afresh

    def read(self) -> dict[str, Any]:
        versions: dict[str, Any] = {}
        if not os.path.dirname(self):
            return versions
        with contextlib.suppress(OSError), open(self._path(), "rb") as file:
            _require_own(file.fileno())
            for line in file:
                if line.endswith(b"\n"):  # else it is being written
                    versions = pickle.loads(bytes.fromhex(line.decode())) | versions
        return versions

    def add(self, versions: dict[str, Any]) -> dict[str, Any]:
        """Offer these versions, and return those that hold: another worker may be first."""
        if not os.path.dirname(self) or not self._has_other_readers():
            return versions
        try:
            folder = os.path.dirname(self._path())
            os.makedirs(folder, mode=0o700, exist_ok=True)
            _require_own(folder)
            with open(self._path(), "ab", buffering=0) as file:
                line = pickle.dumps(versions).hex().encode() + b"\n"
                file.write(line)
                if file.tell() == len(line):  # the first line wins, so there is nothing to read
                    return versions
        except OSError:
            logger.debug("Could not tell other workers which versions were opened", exc_info=True)
        return versions | self.read()

    def _path(self) -> str:
        return os.path.join(tempfile.gettempdir(), self)

    def _has_other_readers(self) -> bool:
        """Workers that start later get the versions with the field's state."""
        if in_thread_worker() or os.path.dirname(self) != _folder_of(current_process()):
            return True
        from multiprocessing import active_children

        return bool(active_children())


def _require_own(file: int | str) -> None:
    """Lines are unpickled, so none may come from another user of the temporary folder."""
    if sys.platform != "win32" and os.stat(file).st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")


def new_log(has_file: bool = True) -> VersionLog:
    # A spawned worker's imports make the parent's globals a second time. Their time is unknown.
    created = 0 if is_worker_starting() else time.perf_counter_ns()
    if created:
        passed_to_children()[_LATEST] = created
    folder = _folder_of(current_process()) if has_file else ""
    return VersionLog(os.path.join(folder, f"{next(_numbers)}-{created}"))


def built_at(owner: object, log: VersionLog | None) -> int:
    """A time of `perf_counter_ns` that is not before the owner's creation or its last `close`.

    It is the same for the workers of every epoch, unless the owner has lost its log.
    """
    now = time.perf_counter_ns()
    if log is None and type(owner).__dictoffset__:
        return now
    created = 0 if log is None else int(log.rpartition("-")[2])
    if created:
        return created
    latest: int = passed_to_children().get(_LATEST, now)
    return latest


@functools.cache
def _folder_of(process: Process) -> str:
    name = f"lazyres-versions-{os.urandom(8).hex()}"
    call_at_exit(functools.partial(_remove, name), priority=-1)  # after the workers have ended
    return name


def _remove(name: str) -> None:
    with contextlib.suppress(OSError):  # there may be no temporary folder
        shutil.rmtree(os.path.join(tempfile.gettempdir(), name))


def log_key(name: str) -> str:
    return f"{name}@versions"


def give_log(owner: object, name: str) -> None:
    attributes = getattr(owner, "__dict__", None) if type(owner).__dictoffset__ else None
    log = new_log()  # for an owner with only slots too, so that it counts as the latest
    if isinstance(attributes, dict):
        attributes.setdefault(log_key(name), log)


def give_logs_to_instances(kind: Any, name: str) -> None:
    """Have each new instance of `kind` start with a log for its field `name`."""
    new = vars(kind).get("__new__")
    if not isinstance(new, _New):
        new = _New(kind, new)
        kind.__new__ = new
    new.names.add(name)


class _New:
    """A class's `__new__`. A plain function would hide `__init__` from `inspect.signature`."""

    def __init__(self, kind: type, own: Any) -> None:
        self.kind, self.own = kind, own
        self.names: set[str] = set()

    def __set_name__(self, kind: type, name: str) -> None:
        self.kind = kind  # `dataclass(slots=True)` makes the class a second time

    def __get__(self, instance: object, kind: Any) -> Callable[..., Any]:
        @functools.wraps(kind.__init__, assigned=(), updated=())
        def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.own is None:
                create = super(self.kind, cls).__new__  # type: ignore[arg-type]
            else:
                create = self.own.__get__(None, cls)
            owner = create(cls) if create is object.__new__ else create(cls, *args, **kwargs)
            for name in self.names:
                give_log(owner, name)
            return owner

        return __new__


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
