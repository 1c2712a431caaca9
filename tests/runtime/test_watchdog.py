"""A stall is logged, and only a long one without CPU use is raised. The limits are shortened."""

import hashlib
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import filelock
import pytest

import lazyres
from tests.support import epoch, eventually, loader, run_script
from tests.support.samples import batch, shorten_watchdog, wait

pytestmark = pytest.mark.versions

#: Twice what the shortened watchdog takes to raise.
LONG_SECONDS = 2.0


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    shorten_watchdog(monkeypatch)


def raises_deadlock():
    return pytest.raises(lazyres.ResourceError, match=r"(?s)deadlocked.*waiting\(\), lock.*in load")


def stall(call):
    """Have sample 0 make this call with the turn, while sample 1 is ready to go on."""
    has_turn = threading.Event()

    def load(index):
        with lazyres.waiting():
            assert index == 0 or has_turn.wait(60)
        if index == 0:
            has_turn.set()
            call()
        return index

    assert batch(load, 2) == [0, 1]


@pytest.mark.parametrize("kind", ["lock", "polled file lock"])
def test_a_lock_that_is_held_across_a_wait_is_logged_and_then_raised(kind, tmp_path, caplog):
    lock = threading.Lock()

    def load(index):
        with lock if kind == "lock" else filelock.FileLock(tmp_path / "lock", timeout=60):
            wait()

    with raises_deadlock():
        batch(load, 2)
    (message,) = [message for message in caplog.messages if "holding up the others" in message]
    assert "waiting(), lock" in message
    assert "The stuck sample:\n  File" in message


def test_waiting_for_what_a_ready_sample_is_to_set_is_a_deadlock():
    done = Future()

    def load(index):
        if index == 1:
            done.result()
            return
        try:
            wait()
        finally:
            done.set_result(1)

    with raises_deadlock():
        batch(load, 2)


class Guarded(lazyres.LazyDataset):
    lock = lazyres.LazyResource(lambda self: threading.Lock())

    def __len__(self):
        return 2

    def load(self, index):
        with self.lock, lazyres.waiting():
            pass

    __getitem__ = load


@pytest.mark.parametrize(("worker_type", "method"), [("process", "fork"), ("thread", None)])
def test_a_deadlock_in_a_worker_reaches_the_training_loop(worker_type, method):
    dataset = lazyres.Concurrent(Guarded(), "auto")
    batches = loader(
        dataset, method, batch_size=2, kind=lazyres.DataLoader, worker_type=worker_type
    )
    with raises_deadlock():
        epoch(batches)


def test_a_deadlock_between_greenlets_is_raised(tmp_path):
    script = """
        from gevent import monkey; monkey.patch_all()
        import threading, time, unittest.mock, lazyres
        from lazyres._runtime.scheduler import Scheduler  # which needs no torch
        from lazyres._runtime.watchdog import Watchdog

        Watchdog.POLL_SECONDS = Watchdog.STALL_SECONDS = Watchdog.DEADLOCK_SECONDS = 0.25
        lock = threading.Lock()

        def load():
            with lock, lazyres.waiting():
                time.sleep(0.01)

        scheduler = Scheduler(2, 1 << 20, unittest.mock.Mock(), None)
        try:
            scheduler.finish(scheduler.submit([load, load], [0, 1]))
        except lazyres.ResourceError as error:
            print(error)
    """
    assert "deadlocked" in run_script(tmp_path, script, timeout=30)


def compute():
    end = time.monotonic() + LONG_SECONDS
    while time.monotonic() < end:
        hashlib.sha256(bytes(100_000))


def compute_on_another_thread():
    with ThreadPoolExecutor(1) as threads:
        threads.submit(compute).result()


def compute_in_a_program():
    source = f"import time\nend = time.time() + {LONG_SECONDS}\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", source], check=True)


@pytest.mark.parametrize("call", [compute, compute_on_another_thread, compute_in_a_program])
def test_a_sample_that_computes_for_long_is_logged_and_never_raised_on(call, caplog):
    stall(call)
    (message,) = caplog.messages
    assert "put it in `waiting()`" in message
    assert f"in {call.__name__}" in message


def test_a_slow_call_that_ends_in_time_is_only_logged(caplog):
    stall(lambda: eventually(lambda: caplog.messages))
    assert len(caplog.messages) == 1


def test_a_slow_call_is_no_stall_while_no_other_sample_is_ready(caplog):
    batch(lambda index: time.sleep(LONG_SECONDS / 4), 2)  # without a wait, they run in a row
    assert not caplog.messages


def test_a_slow_wait_holds_up_no_other_sample(caplog):
    other_is_done = threading.Event()

    def load(index):
        with lazyres.waiting():
            if index == 0:
                time.sleep(LONG_SECONDS / 2)
                assert other_is_done.is_set()
        other_is_done.set()
        return index

    assert batch(load, 2) == [0, 1]
    assert not caplog.messages


def test_a_lock_that_is_taken_inside_a_wait_and_kept_holds_up_nobody():
    lock = threading.Lock()

    def load(index):
        with lazyres.waiting():
            lock.acquire()
        wait()
        lock.release()
        return index

    assert batch(load, 3) == [0, 1, 2]
