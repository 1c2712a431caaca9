"""The versions of the files that a field's workers were the first to open.

Workers start from the versions that their parent has opened. If it has opened none, they must
agree among themselves, and with the workers of later epochs. So they share a small temporary file,
whose name the owner has from its creation on: the parent may never touch the field.

The name also tells when the owner was created or last closed. The disk cache gives the owner no
version that was last confirmed before then.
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
from typing import Any

from lazyres._os.private.multiprocessing import (
    PassedToChildren,
    call_at_exit,
    is_pickling_for_worker,
    is_worker_starting,
)
from lazyres._runtime.scopes import in_thread_worker, logger, process_local
from lazyres._stored import stored

#: When this process made its latest log. A worker starts with its parent's time.
_latest_log_time = PassedToChildren[int](f"{__name__} latest")
#: The name of the first folder of logs in this process or its ancestors.
_job_folder_name = PassedToChildren[str](f"{__name__} job folder")
_passed_owners = PassedToChildren["_GlobalOwners"](f"{__name__} global owners")

_log_numbers = itertools.count()


class VersionLog(str):
    """The log's path below the temporary folder, as in "FOLDER/NUMBER-TIME".

    Each line of the file is a pickled dict of versions, in hex, and earlier lines win. A log with
    no FOLDER has no file. The class is a string so that code which saves `vars(dataset)` as JSON,
    or compares it, goes on working.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        if is_pickling_for_worker():
            return VersionLog, (str(self),)
        return new_version_log, ()  # a deep copy or a stored dataset starts afresh

    def created_at(self) -> int:
        """Return the time by `perf_counter_ns`, or 0 if it is unknown."""
        return int(self.rpartition("-")[2])

    def read(self) -> dict[str, Any]:
        versions: dict[str, Any] = {}
        if not self._folder():
            return versions
        with contextlib.suppress(OSError), open(self._path(), "rb") as file:
            _require_own(file.fileno())
            for line in file:
                if line.endswith(b"\n"):  # otherwise a worker is still writing it
                    versions = pickle.loads(bytes.fromhex(line.decode())) | versions
        return versions

    def add(self, versions: dict[str, Any]) -> dict[str, Any]:
        """Offer these versions, and return those that hold: another worker may have been first."""
        if not self._folder() or not self._has_other_readers():
            return versions
        try:
            _make_folder(self._folder())
            with open(self._path(), "ab", buffering=0) as file:
                line = pickle.dumps(versions).hex().encode() + b"\n"
                file.write(line)
                if file.tell() == len(line):  # the first line wins, so there is nothing to read
                    return versions
        except OSError:
            logger.debug("Could not tell other workers which versions were opened", exc_info=True)
        return versions | self.read()

    def _folder(self) -> str:
        return os.path.dirname(self)

    def _path(self) -> str:
        return os.path.join(tempfile.gettempdir(), self)

    def _has_other_readers(self) -> bool:
        """False in a parent without workers: later ones get its versions with the field's state."""
        if in_thread_worker() or self._folder() != _own_folder():
            return True
        from multiprocessing import active_children

        return bool(active_children())


def _require_own(file: int | str) -> None:
    """Refuse a file or folder of another user of the temporary folder, as lines are unpickled."""
    if sys.platform != "win32" and os.stat(file).st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")


@stored
def new_version_log(has_file: bool = True) -> VersionLog:
    if is_worker_starting():  # its imports make the parent's globals again, at an unknown time
        created_at = 0
    else:
        created_at = time.perf_counter_ns()
        _latest_log_time.set(created_at)
    folder = _own_folder() if has_file else ""
    return VersionLog(os.path.join(folder, f"{next(_log_numbers)}-{created_at}"))


@process_local
def _own_folder() -> str:
    """Return the name of the folder for this process's logs. The first writer creates it."""
    name = f"lazyres-versions-{os.urandom(8).hex()}"
    call_at_exit(functools.partial(_remove_folder, name), priority=-1)  # after the workers' end
    _job_folder_name.setdefault(name)
    return name


def job_folder() -> str:
    """Return a private folder that a program shares with its workers, and removes at its end."""
    return _make_folder(_job_folder_name.get() or _own_folder())


def _make_folder(name: str) -> str:
    folder = os.path.join(tempfile.gettempdir(), name)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    _require_own(folder)
    return folder


def _remove_folder(name: str) -> None:
    with contextlib.suppress(OSError):  # nothing was written, or there is no temporary folder
        shutil.rmtree(os.path.join(tempfile.gettempdir(), name))


def built_at(owner: object, log: VersionLog | None) -> int:
    """Return a time of `perf_counter_ns` that is not before the owner's creation or last `close`.

    It is the same for the workers of every epoch, unless the owner has lost its log.
    """
    if log is not None and log.created_at():
        return log.created_at()
    now = time.perf_counter_ns()
    if log is None and type(owner).__dictoffset__:  # the owner has lost its log
        return now
    # The owner has only slots, or is a global of a spawned worker. The latest log is no older.
    return _latest_log_time.get() or now


def log_key(name: str) -> str:
    """Return the key in an owner's `__dict__` of the log for its field `name`."""
    return f"{name}@versions"


def give_log(owner: object, name: str) -> None:
    log = new_version_log()  # also for an owner with only slots, as `built_at` needs its time
    attributes = getattr(owner, "__dict__", None) if type(owner).__dictoffset__ else None
    if isinstance(attributes, dict):
        attributes.setdefault(log_key(name), log)


def give_logs_to_instances(kind: Any, name: str) -> None:
    """Have each new instance of `kind` start with a log for its field `name`."""
    new = vars(kind).get("__new__")
    if not isinstance(new, NewWithVersionLogs):
        new = NewWithVersionLogs(kind, new)
        kind.__new__ = new
    new.field_names.add(name)


@stored
class NewWithVersionLogs:
    """The `__new__` of a class with built-in fields.

    It is a descriptor, because a plain function would hide `__init__` from `inspect.signature`.
    """

    def __init__(self, kind: type, own_new: Any) -> None:
        self.kind = kind
        #: The `__new__` from the class's own body, or None.
        self.own_new = own_new
        self.field_names: set[str] = set()

    def __set_name__(self, kind: type, name: str) -> None:
        self.kind = kind  # `dataclass(slots=True)` makes the class a second time

    def __get__(self, instance: object, kind: Any) -> Callable[..., Any]:
        @functools.wraps(kind.__init__, assigned=(), updated=())
        def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.own_new is None:
                create = super(self.kind, cls).__new__  # type: ignore[arg-type]
            else:
                create = self.own_new.__get__(None, cls)
            owner = create(cls) if create is object.__new__ else create(cls, *args, **kwargs)
            for name in self.field_names:
                give_log(owner, name)
            return owner

        return __new__


#: The file and the line that made a stand-in, and its number among those of a loop on that line.
_SourceLine = tuple[str, int, int]

_stand_ins_on_line: collections.Counter[tuple[str, int]] = collections.Counter()
_global_owners: weakref.WeakValueDictionary[_SourceLine, Any] = weakref.WeakValueDictionary()
#: The attributes of the parent's global owners, for modules that this process has yet to import.
_parents_attributes: dict[_SourceLine, dict[str, Any]] = {}


def share_versions(owner: object, caller: FrameType) -> None:
    """Keep workers in step for the owner of a new stand-in, if that is a global or in a class body.

    A spawned worker gets no pickle of such a stand-in, but makes its own as it imports the module.
    The two are matched by the line that made them, and the owner's attributes, which hold its log
    and its versions, travel in `_passed_owners`.
    """
    if caller.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function, which a worker may never call
        return
    file = os.path.abspath(caller.f_code.co_filename)
    line = caller.f_lineno
    _stand_ins_on_line[file, line] += 1
    source_line = (file, line, _stand_ins_on_line[file, line])
    _global_owners[source_line] = owner
    vars(owner).update(_parents_attributes.pop(source_line, {}))
    _passed_owners.set(_GlobalOwners())


class _GlobalOwners:
    """Pickles as the attributes that the global owners have when a worker starts."""

    def __reduce__(self) -> tuple[Any, ...]:
        own = {line: dict(vars(owner)) for line, owner in _global_owners.items()}
        return _receive_global_owners, (_parents_attributes | own,)


def _receive_global_owners(attributes: dict[_SourceLine, dict[str, Any]]) -> _GlobalOwners:
    _parents_attributes.update(attributes)
    for line, owner in _global_owners.items():
        vars(owner).update(_parents_attributes.pop(line, {}))
    return _GlobalOwners()  # for this worker's own children
