"""Real deadlocks raise, and every other stall is logged and sat out.

With the time limits at 0, the watchdog's first look decides. A slow call lasts until it is logged.
"""

import contextlib
import ctypes
import functools
import itertools
import logging
import multiprocessing
import queue
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import filelock
import pytest

import lazyres
from lazyres._os.references import MAX_OBJECTS
from lazyres._runtime import watchdog
from lazyres._runtime.scopes import logger
from tests.support import (
    LINUX,
    WINDOWS,
    epoch,
    eventually,
    linux_only,
    loader,
    needs_fork,
    posix_only,
)

if not WINDOWS:
    import fcntl

processes = multiprocessing.get_context("spawn" if WINDOWS else "fork")
GLOBAL_LOCK = threading.Lock()


class Function(lazyres.LazyDataset):
    def __init__(self, load, size=2):
        self.load, self.size = load, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.load(index)
        return index


def batch(load, size=2):
    return lazyres.Concurrent(Function(load, size), size).__getitems__(range(size))


def wait():
    with lazyres.waiting():
        pass


def deadlock():
    return pytest.raises(lazyres.ResourceError, match=r"(?s)deadlocked.*waiting\(\), lock.*in load")


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages, self.then = [], []

    def emit(self, record):
        # The stall is about to end, and a thread that is being woken still looks blocked.
        watchdog.LOCK_SECONDS = watchdog.OTHER_SECONDS = 600
        self.messages.append(record.getMessage())
        for end_stall in self.then:
            end_stall()


@pytest.fixture(autouse=True)
def no_limits(monkeypatch):
    monkeypatch.setattr(watchdog, "LOCK_SECONDS", 0)
    monkeypatch.setattr(watchdog, "OTHER_SECONDS", 0)


@pytest.fixture
def log():
    logger.addHandler(handler := Log())
    yield handler
    logger.removeHandler(handler)
    (message,) = handler.messages
    assert "holding up the others" in message
    assert "waiting(), lock" in message
    assert "The stuck sample:\n  File" in message


@pytest.fixture
def slow(log):
    """A slow read. A thread that is in it has no way to anything else of the test."""
    messages = log.messages
    return lambda: eventually(lambda: messages, 60)


def stall(load):
    """Sample 0 runs `load` while sample 1 is READY."""
    has_turn = threading.Event()

    def run(index):
        with lazyres.waiting():
            assert index == 0 or has_turn.wait(60)
        if index == 0:
            has_turn.set()
            load()

    assert batch(run) == [0, 1]


@contextlib.contextmanager
def flocked(path, take=None):
    with open(path, "w") as file:
        (take or fcntl.flock)(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def taken(take, give_back):
    value = take()
    try:
        yield
    finally:
        give_back(value)


@contextlib.contextmanager
def global_lock():
    with GLOBAL_LOCK:
        yield


def same(lock):
    return lambda: lock


def by_alias(lock):
    return lambda: taken(functools.partial(lock.acquire, True), lambda _: lock.release())


def by_acquire(lock):
    locks = {"key": lock}
    return lambda: taken(lambda: locks["key"].acquire(), lambda _: lock.release())


def checked_out(connections):
    connections.put("connection")
    return lambda: taken(connections.get, connections.put)


#: Each makes a function, whose result a sample enters to hold the thing.
GUARDS = {
    "Lock": lambda path: same(threading.Lock()),
    "Lock by acquire": lambda path: by_acquire(threading.Lock()),
    "Lock by an alias": lambda path: by_alias(threading.Lock()),
    "per_worker Lock": lambda path: same(lazyres.per_worker(lambda: threading.Lock())),
    "global Lock": lambda path: global_lock,
    "Semaphore": lambda path: same(threading.Semaphore()),
    "Condition": lambda path: same(threading.Condition()),
    "process Lock": lambda path: same(processes.Lock()),
    "process Semaphore by acquire": lambda path: by_acquire(processes.Semaphore()),
    "flock": lambda path: lambda: flocked(path),
    "FileLock": lambda path: lambda: filelock.FileLock(path),
    "Queue": lambda path: checked_out(queue.Queue()),
    "SimpleQueue": lambda path: checked_out(queue.SimpleQueue()),
}


@pytest.mark.parametrize("kind", GUARDS)
def test_holding_it_across_a_wait_is_a_deadlock(kind, tmp_path):
    if kind in ("flock", "FileLock") and not LINUX:
        pytest.skip("needs /proc/locks")
    guard = GUARDS[kind](tmp_path / "lock")

    def load(index):
        with guard():
            wait()

    with deadlock():
        batch(load)


@pytest.mark.parametrize("kind", [threading.Event, Future])
def test_waiting_for_what_a_ready_sample_is_to_set_is_a_deadlock(kind):
    done = kind()

    def load(index):
        if index:
            return done.result() if kind is Future else done.wait()
        try:
            return wait()
        finally:
            done.set_result(1) if kind is Future else done.set()

    with deadlock():
        batch(load)


def test_a_lock_that_is_taken_inside_a_wait_and_kept_holds_up_nobody():
    lock = threading.Lock()

    def load(index):
        with contextlib.ExitStack() as held:
            with lazyres.waiting():
                lock.acquire()
                held.callback(lock.release)
            wait()

    assert batch(load, 3) == [0, 1, 2]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cached_property has no lock any more")
def test_a_cached_property_that_waits_is_a_deadlock_even_beside_a_thread_that_has_it():
    class Table:
        rows = functools.cached_property(lambda self: wait())

    def load(index):
        return table.rows

    table, over = Table(), threading.Event()
    threading.Thread(target=lambda: table and over.wait(60)).start()
    with deadlock():
        batch(load)
    over.set()


class Guarded(lazyres.LazyDataset):
    lock = lazyres.LazyResource(lambda self: threading.Lock())

    def __init__(self):
        self.rows = [[] for _ in range(MAX_OBJECTS)]  # which must not use up the search

    def __len__(self):
        return 2

    def load(self, index):
        with self.lock, lazyres.waiting():
            pass

    __getitem__ = load


@pytest.mark.parametrize("kind", ["process", "thread"])
def test_a_deadlock_on_a_fields_lock_is_found_in_workers_under_auto(kind):
    dataset = lazyres.Concurrent(Guarded(), "auto")
    method = "fork" if kind == "process" else None
    with deadlock():
        epoch(loader(dataset, method, batch_size=2, kind=lazyres.DataLoader, worker_type=kind))


def test_the_evidence_must_last(monkeypatch):
    clock, lock = itertools.count(0, 5), threading.Lock()
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(watchdog, "LOCK_SECONDS", 10)
    monkeypatch.setattr(watchdog, "OTHER_SECONDS", 6000)

    def load(index):
        with lock:
            wait()

    with deadlock():
        batch(load)
    assert 15 <= next(clock) < 6000


@posix_only("lockf")
def test_lockf_never_blocks_another_sample_as_it_belongs_to_the_process(tmp_path):
    def load(index):
        with flocked(tmp_path / "lock", fcntl.lockf):
            wait()

    assert batch(load) == [0, 1]


def test_a_slow_call_is_logged_once_whatever_it_is_called_and_whatever_it_holds(log, slow):
    lock = threading.Lock()

    def acquire():
        with lock:
            slow()
            watchdog.LOCK_SECONDS = 0
            camera.acquire(0.7)  # through the next look, in a function that is written in C

    camera = SimpleNamespace(acquire=time.sleep, lock=lock)
    stall(acquire)
    assert "put it in `waiting()`" in log.messages[0]


@linux_only("unnamed semaphores")
def test_a_c_library_that_waits_for_its_own_threads_is_no_deadlock(log):
    libc, semaphore, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64), threading.Lock()
    libc.sem_init(semaphore, 0, 0)
    log.then.append(lambda: libc.sem_post(semaphore))

    def load():
        with lock:
            libc.sem_wait(semaphore)

    stall(load)


def test_a_pause_on_an_event_is_no_deadlock(log):
    stop = threading.Event()
    log.then.append(stop.set)
    stall(lambda: stop.wait(60))


def test_a_slow_future_that_all_samples_can_see_is_no_deadlock(slow):
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2000):
            pool.submit(slow)
        stall(pool.submit(slow).result)


def test_a_slow_wait_holds_up_no_other_sample(caplog):
    others_done = threading.Event()

    def load(index):
        with lazyres.waiting():
            time.sleep(0 if index else 1.2)  # through two looks of the watchdog
            assert index or others_done.is_set()
        others_done.set()

    assert batch(load) == [0, 1]
    assert not caplog.messages


def test_a_queue_with_a_slow_producer_is_no_deadlock(slow):
    rows = queue.Queue()
    threading.Thread(target=lambda: rows.put(slow())).start()
    stall(rows.get)


def test_a_full_queue_to_another_process_is_no_deadlock(log):
    rows = processes.Queue(1)
    rows.put(0)
    log.then.append(rows.get)
    stall(lambda: rows.put(1))
    assert rows.get() == 1


@pytest.mark.parametrize("kind", ["global Lock", "Condition", "FileLock"])
def test_what_a_background_thread_holds_during_a_slow_read_is_no_deadlock(kind, slow, tmp_path):
    guard, holding = GUARDS[kind](tmp_path / "lock"), threading.Event()

    def hold():
        with guard():
            holding.set()
            slow()

    def load():
        with guard():
            pass

    threading.Thread(target=hold).start()
    holding.wait(60)
    stall(load)


@pytest.mark.parametrize("kind", ["process Lock", "flock", "FileLock"])
@needs_fork
def test_what_another_process_holds_during_a_download_is_no_deadlock(kind, log, tmp_path):
    guard, holding, over = GUARDS[kind](tmp_path / "lock"), processes.Event(), processes.Event()
    log.then.append(over.set)

    def hold():
        with guard():
            holding.set()
            over.wait(60)

    def load():
        with flocked(tmp_path / "another"), guard():
            pass

    (process := processes.Process(target=hold)).start()
    holding.wait(60)
    stall(load)
    process.join()
