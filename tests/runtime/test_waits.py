"""`gather` and `cancellable_sleep`, on which the readers are built."""

import contextvars
import functools
import threading

import pytest

import lazyres
from lazyres._runtime import waits
from lazyres._runtime.sample import Cancelled
from lazyres._runtime.waits import cancellable_sleep, gather
from tests.support import eventually, in_forked_child
from tests.support.samples import Function, wait

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def gather_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lazyres-gather"]


def test_width_reads_run_at_once_and_results_keep_their_order():
    barrier, running = threading.Barrier(4, timeout=60), set()

    def read(number):
        running.add(threading.get_ident())
        barrier.wait()
        return number

    assert gather([functools.partial(read, n) for n in range(12)], 4) == list(range(12))
    assert len(running) == 4


def test_earliest_error_is_raised_once_nothing_runs_and_later_reads_never_start():
    second_failed, ended = threading.Event(), []

    def first():
        second_failed.wait(60)
        eventually(lambda: ended)
        raise KeyError("first")

    def second():
        second_failed.set()
        ended.append("second")
        raise ValueError("second")

    with pytest.raises(KeyError, match="first"):
        gather([first, second, lambda: ended.append("third")], 2)
    assert ended == ["second"]


def test_nested_gathers_finish_with_fewer_threads_than_reads_and_the_threads_end(monkeypatch):
    monkeypatch.setattr(waits, "_MAX_THREADS", 2)
    monkeypatch.setattr(waits, "_IDLE_SECONDS", 0.01)

    def run():
        results = gather([lambda: gather([lambda: len(gather_threads())] * 5)] * 5)
        eventually(lambda: not gather_threads())
        return results

    assert {count for counts in in_forked_child(run) for count in counts} <= {1, 2}


def test_threads_in_a_cancelled_samples_context_stop_sleeping():
    def sleep():
        try:
            cancellable_sleep(600)
        except Cancelled:
            stopped.append(True)

    def load(index):
        if index == 0:
            contexts.append(contextvars.copy_context())
            wait()
            raise ValueError("first")
        with lazyres.waiting():
            for _ in range(3):
                threading.Thread(
                    target=contextvars.copy_context().run, args=(sleep,), daemon=True
                ).start()
            cancellable_sleep(600)

    stopped, contexts, dataset = [], [], lazyres.Concurrent(Function(load))
    with pytest.raises(ValueError, match="first"):
        dataset.__getitems__([0, 1])
    eventually(lambda: len(stopped) == 3)
    lazyres.close(dataset)
    contexts[0].run(cancellable_sleep, 0)  # that sample ended by itself, and is never cancelled
