"""What the locks of `threading` and `multiprocessing` show of who holds them."""

import re
from _multiprocessing import SemLock  # type: ignore[import-not-found]
from _thread import LockType, RLock
from typing import Any


def is_taken(value: Any) -> bool:
    """Whether this is a lock, as written in C, that a thread would now have to wait for."""
    if type(value) is SemLock:
        return bool(value._is_zero())
    return type(value) in (LockType, RLock) and repr(value).startswith("<locked")


def held_elsewhere(lock: Any) -> bool:
    """Whether this is a lock or semaphore between processes, of which this one holds no part."""
    return type(lock) is SemLock and lock._count() <= 0


def is_mutex(lock: Any) -> bool:
    return type(lock) in (LockType, RLock) or (type(lock) is SemLock and lock.maxvalue == 1)


def owner(lock: Any) -> int | None:
    """The `get_ident()` of the thread that holds an RLock. No other kind tells."""
    found = re.search(r"owner=(\d+)", repr(lock)) if type(lock) is RLock else None
    return int(found[1]) if found else None
