import contextlib
import copy
import gc
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import lazyres
from tests.support import (
    ROOT,
    WINDOWS,
    epoch,
    eventually,
    loader,
    needs_fork,
    posix_only,
    run_script,
)
from tests.support.samples import (
    Function,
    Noisy,
    after_a_wait,
    batch,
    draws,
    library_threads,
    seed_all,
    wait,
)
from tests.support.streams import Numbers

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def test_waits_overlap_up_to_the_concurrency_and_user_code_never_does():
    barrier, running, waiting, peaks = threading.Barrier(4, timeout=30), [], [], []

    def load(index):
        with lazyres.waiting():
            waiting.append(index)
            barrier.wait()
            peaks.append(len(waiting))
            barrier.wait()
            waiting.remove(index)
        running.append(index)
        time.sleep(0.002)
        return running.pop(), len(running)

    assert batch(load, 12, concurrency=4) == [(index, 0) for index in range(12)]
    assert max(peaks) == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_repeat_for_a_seed_at_any_concurrency(workers):
    def two_epochs(concurrency):
        seed_all(1)
        dataset = lazyres.Concurrent(Noisy(), concurrency)
        batches = loader(dataset, workers=workers, batch_size=8, persistent_workers=workers > 0)
        return epoch(batches) + epoch(batches), draws()

    samples, after = two_epochs(1)
    assert two_epochs(3) == two_epochs(32) == (samples, after)
    numbers = [number for _, sample in samples for drawn in sample for number in drawn]
    assert len(set(numbers)) == len(numbers), "samples and epochs differ"


def test_batches_are_the_same_under_every_start_method(start_method):
    def run(method):
        torch.manual_seed(0)
        return epoch(loader(lazyres.Concurrent(Noisy()), method))

    assert run(start_method) == run("spawn" if WINDOWS else "fork")


def test_reseeding_around_two_reads_stays_aligned():
    def load(index):
        seed = random.getrandbits(32)
        return [(seed_all(seed), draws(), wait(), draws()) for _ in range(2)]

    assert all(image == mask for image, mask in batch(load, 32, 32))


def test_draws_are_the_same_where_the_generators_memory_cannot_be_read(monkeypatch):
    def run():
        seed_all(0)
        return batch(Noisy().__getitem__, 12, 4), draws()

    usual = run()
    monkeypatch.setattr("lazyres._loader.rng.random_memory", lambda: None)
    monkeypatch.setattr("lazyres._loader.rng.bit_generator_memory", lambda generator: None)
    assert run() == usual


def test_draws_repeat_with_another_global_bit_generator():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        runs = [(seed_all(0), batch(Noisy().__getitem__, 8, c)) for c in (1, 8)]
    finally:
        np.random.set_bit_generator(usual)
    assert runs[0] == runs[1]


def test_the_default_is_auto_and_one_sample_at_a_time_stays_on_the_callers_thread():
    assert lazyres.Concurrent([]).concurrency == "auto"
    assert set(batch(lambda _: after_a_wait(threading.get_ident()), 4, 1)) == {
        threading.get_ident()
    }


def test_a_change_of_concurrency_holds_from_the_next_batch():
    dataset = lazyres.Concurrent(Function(lambda _: after_a_wait(threading.get_ident())), 4)
    assert len(set(dataset.__getitems__(range(4)))) > 1
    dataset.concurrency = 1
    assert set(dataset.__getitems__(range(4))) == {threading.get_ident()}


def test_earliest_failure_is_raised_and_nothing_is_left_running():
    started, ended = [], []

    def load(index):
        started.append(index)
        try:
            for _ in range({1: 3, 2: 0}.get(index, 1)):
                wait()
            if index in (1, 2):
                raise ValueError(index)
        finally:
            ended.append(index)

    dataset = lazyres.Concurrent(Function(load), 4)
    with pytest.raises(ValueError, match=r"^1"):
        dataset.__getitems__(range(20))
    assert sorted(started) == sorted(ended) == [0, 1, 2]
    assert dataset.__getitems__([5, 6]) == [None, None]


def test_thread_bound_handles_are_reused_and_closed_with_the_dataset():
    class Rows(lazyres.LazyDataset):
        @lazyres.resource(per="thread")
        def db(self):
            connection = sqlite3.connect(":memory:")
            yield connection
            connection.close()
            closed.append(True)

        def __getitem__(self, index):
            cursor = self.db.execute("select ?", (index,))
            wait()
            return cursor.fetchone()[0]

    closed, rows, before = [], Rows(), set(library_threads())
    dataset = lazyres.Concurrent(rows, 4)
    assert epoch(loader(dataset, workers=0, batch_size=8, sampler=range(24))) == list(range(24))
    assert lazyres.stats(dataset)["db"].builds == 4
    del dataset
    gc.collect()
    eventually(lambda: set(library_threads()) <= before and len(closed) == 4)


@needs_fork
def test_sample_threads_of_the_parent_do_not_hang_forked_workers():
    dataset = lazyres.Concurrent(Function(after_a_wait))
    assert epoch(loader(dataset, workers=0)) == epoch(loader(dataset)) == list(range(24))


def test_concat_subset_and_nesting_overlap_too():
    barrier = threading.Barrier(4, timeout=30)

    def load(index):
        with lazyres.waiting(), lazyres.waiting():
            barrier.wait()
        return index

    parts = [Subset(Function(load), [5, 6]), lazyres.Concurrent(Function(load, 2))]
    assert epoch(loader(lazyres.Concurrent(ConcatDataset(parts)), workers=0)) == [5, 6, 0, 1]


def test_retry_loop_with_a_bare_except_does_not_spin_when_it_is_cancelled():
    def load(index):
        while index:
            with contextlib.suppress(BaseException):
                return wait()
        wait()
        raise ValueError("first")

    with pytest.raises(ValueError, match="first"):
        batch(load)


def test_no_grad_and_a_subclasses_getitem_reach_the_samples():
    class Pairing(lazyres.Concurrent):
        def __getitem__(self, index):
            return index, super().__getitem__(index)

    dataset = Pairing(Function(lambda index: torch.is_grad_enabled(), 2))
    threads = {"kind": lazyres.DataLoader, "worker_type": "thread", "multiprocessing_context": None}
    with torch.no_grad():
        assert epoch(loader(dataset, workers=0)) == [(0, False), (1, False)]
        assert epoch(loader(dataset.dataset, **threads)) == [False, False]
    assert epoch(loader(dataset, workers=0)) == [(0, True), (1, True)]


def test_attributes_are_forwarded_both_ways():
    inner = Function(int)
    dataset = copy.copy(lazyres.Concurrent(inner))
    dataset.size = 3
    assert (inner.size, dataset.size, len(dataset), dataset[2]) == (3, 3, 3, 2)


def test_warns_once_of_single_samples_but_not_of_a_remainder():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        epoch(loader(lazyres.Concurrent(Function(int, 9)), workers=0, batch_size=4))
        assert not seen
        epoch(loader(lazyres.Concurrent(Function(int, 9)), workers=0, batch_size=1))
    assert ["lazyres.DataLoader" in str(warning.message) for warning in seen] == [True]


def test_streams_and_bad_numbers_are_refused():
    with pytest.raises(TypeError, match="map-style"):
        lazyres.Concurrent(Numbers(3))
    with pytest.raises(ValueError, match="from 1 up"):
        lazyres.Concurrent([], 0)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="threads cannot inherit a context yet")
def test_a_dropped_dataset_ends_its_threads_where_they_inherit_the_context(tmp_path):
    source = """
        import gc, threading, lazyres
        from tests.support import eventually
        from tests.support.samples import batch, wait

        batch(lambda index: wait())
        eventually(lambda: gc.collect() >= 0 and threading.active_count() == 1)
    """
    run_script(tmp_path, source, env={"PYTHON_THREAD_INHERIT_CONTEXT": "1"})


STUCK = """
import sys, time, lazyres, torch

class Stuck:
    def __getitem__(self, index):
        with lazyres.waiting():
            if index == 3:
                print("waiting", flush=True)
            time.sleep(600)

dataset = lazyres.Concurrent(Stuck())
list(torch.utils.data.DataLoader(dataset, 4, sampler=range(8), num_workers=int(sys.argv[1]),
                                 multiprocessing_context="fork" if int(sys.argv[1]) else None))
"""


@pytest.mark.parametrize("workers", ["0", "2"])
@posix_only("process groups")
def test_ctrl_c_does_not_sit_out_the_waits(workers):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", STUCK, workers]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            os.killpg(process.pid, signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()
