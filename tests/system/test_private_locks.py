import multiprocessing
import threading

import pytest

from lazyres._os.private import python as locks
from tests.support import in_forked_child


def shared(kind, *args):
    return getattr(multiprocessing, kind)(*args).acquire.__self__


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, lambda: shared("Lock")])
def test_a_lock_shows_whether_it_is_taken(make):
    lock = make()
    assert (locks.is_mutex(lock), locks.is_taken(lock)) == (True, False)
    with lock:
        assert locks.is_taken(lock), "CPython has changed a lock's repr, or SemLock._is_zero"
        assert locks.owner(lock) == (threading.get_ident() if make is threading.RLock else None)


def test_a_semaphore_shows_which_process_took_it():
    semaphore = shared("Semaphore", 1)
    assert not locks.is_mutex(semaphore)
    assert in_forked_child(lambda: semaphore.acquire() and not locks.held_elsewhere(semaphore))
    assert locks.is_taken(semaphore)
    assert locks.held_elsewhere(semaphore), "CPython has changed SemLock._count"
