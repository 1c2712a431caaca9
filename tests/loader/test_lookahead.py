import gc
import math
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, get_worker_info

import lazyres
from lazyres._loader.request import Lookahead
from tests.support import WINDOWS, epoch, eventually, loader
from tests.support.samples import Function, Noisy, after_a_wait, library_threads, seed_all, wait

pytestmark = pytest.mark.versions


def ours(dataset, concurrency=8, **options):
    return loader(lazyres.Concurrent(dataset, concurrency), kind=lazyres.DataLoader, **options)


@pytest.mark.parametrize("batch_size", [1, None])
@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"method": "fork"},
        {"worker_type": "thread", "multiprocessing_context": None},
    ],
    ids=["inline", "processes", "threads"],
)
def test_samples_of_different_batches_wait_together(batch_size, options):
    barriers = [threading.Barrier(4, timeout=30) for _ in range(options.get("workers", 2) or 1)]

    def load(index):
        with lazyres.waiting():
            barriers[index % len(barriers)].wait()
        return index

    batches = list(ours(Function(load), 4, batch_size=batch_size, **options))
    assert batches == [[i] if batch_size else i for i in range(24)]


def test_all_of_the_next_batch_waits_while_one_is_collated():
    started = []

    def load(index):
        started.append(index)
        with lazyres.waiting():
            if index >= 4:
                assert collating.wait(30)
        return index

    def collate(_):
        collating.set()
        return list(started)

    collating = threading.Event()
    batches = list(ours(Function(load, 8), 4, workers=0, batch_size=4, collate_fn=collate))
    assert batches[0] == list(range(8))


@pytest.mark.filterwarnings("ignore:Concurrent gets one sample")
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1, "shuffle": True},
        {"batch_size": 5, "drop_last": True, "persistent_workers": True, "shuffle": True},
        {"batch_size": 1, "batch_sampler": [[3, 3, 1], [], [0], list(range(20))], "workers": 3},
    ],
)
def test_batches_are_the_stock_loaders_at_any_concurrency(options):
    def two_epochs(kind, concurrency):
        seed_all(3)
        batches = loader(lazyres.Concurrent(Noisy(), concurrency), kind=kind, **options)
        return len(batches), list(batches), list(batches)

    stock = two_epochs(DataLoader, 4)
    assert two_epochs(lazyres.DataLoader, 1) == two_epochs(lazyres.DataLoader, 16) == stock
    assert two_epochs(lazyres.DataLoader, "auto") == two_epochs(DataLoader, "auto") == stock


def test_without_workers_the_order_is_the_stock_loaders_and_draws_repeat():
    def two_epochs(kind, concurrency):
        seed_all(3)
        batches = loader(lazyres.Concurrent(Noisy(), concurrency), None, 0, 5, kind, shuffle=True)
        return epoch(batches) + epoch(batches)

    samples = two_epochs(lazyres.DataLoader, 1)
    assert samples == two_epochs(lazyres.DataLoader, 16) == two_epochs(lazyres.DataLoader, "auto")
    assert [index for index, _ in samples] == [index for index, _ in two_epochs(DataLoader, 4)]


@pytest.mark.parametrize("other", [DataLoader, lazyres.DataLoader])
def test_two_loaders_share_no_random_stream(other):
    def exact():
        return torch.rand((), dtype=torch.float64).item()

    dataset = lazyres.Concurrent(
        Function(lambda _: (random.random(), np.random.rand(), exact()), 64)
    )
    loaders = [loader(dataset, workers=0, kind=kind) for kind in (lazyres.DataLoader, other)]
    samples = [sample for pair in zip(*loaders, strict=True) for batch in pair for sample in batch]
    assert [len(set(column)) for column in zip(*samples, strict=True)] == [128] * 3


def test_pickled_dataset_looks_ahead_too(quick_start_method):
    def run(method):
        torch.manual_seed(0)
        return list(ours(Noisy(), method=method, batch_size=1))

    assert run(quick_start_method) == run("spawn" if WINDOWS else "fork")


def test_random_collate_does_not_depend_on_concurrency():
    def run(concurrency):
        torch.manual_seed(0)
        return list(ours(Noisy(), concurrency, collate_fn=lambda b: (b, random.random())))

    assert run(1) == run(16)


@given(st.lists(st.integers(0, 6), max_size=30), st.integers(1, 4), st.integers(1, 9))
@example([1, 6] * 15, 2, 9)  # reading ahead for the first worker gives the second many samples
def test_each_worker_hears_of_its_own_batches_in_time_and_within_a_bound(sizes, workers, ahead):
    batches = [[number] * size for number, size in enumerate(sizes)]
    # The sampler is read in order, so the worker with the smallest batches decides how far.
    smallest = max(min(sizes, default=1), 1)
    most_batches = math.ceil(ahead / smallest)
    announced = [[] for _ in range(workers)]

    requests = list(Lookahead(batches, True, workers, ahead))
    assert requests == batches
    for number, request in enumerate(requests):
        pending = announced[number % workers]
        assert request.starts_epoch == (number < workers)
        if not request.starts_epoch:
            assert pending.pop(0) == request
        pending += request.prefetch

        later = batches[number + workers :: workers]
        assert pending == later[: len(pending)]
        assert len(pending) <= most_batches
        assert sum(len(batch) or 1 for batch in pending) >= ahead or pending == later


def test_endless_sampler_is_read_within_a_bound_and_a_break_ends_the_threads():
    started, before = [], set(library_threads())

    def load(index):
        started.append(index)
        wait()

    dataset = Function(load)
    for _ in ours(dataset, workers=0, batch_size=2, sampler=iter(int, 1)):
        break
    assert 8 <= len(started) <= 2 + 1024
    gc.collect()
    eventually(lambda: set(library_threads()) <= before)


def test_persistent_workers_start_afresh_after_a_break():
    batches = ours(Function(after_a_wait), batch_size=1, persistent_workers=True)
    for _ in range(2):
        assert next(iter(batches)) == [0]
        assert epoch(batches) == list(range(24))


@pytest.mark.parametrize("workers", [0, 2])
def test_reading_ahead_does_not_change_the_next_epochs_order(workers):
    def epochs(kind):
        options = {"shuffle": True, "generator": torch.Generator().manual_seed(0), "kind": kind}
        batches = loader(lazyres.Concurrent(Function(int, 41), 64), workers=workers, **options)
        return next(iter(batches)), list(batches), list(batches)

    assert epochs(lazyres.DataLoader) == epochs(DataLoader)


def test_samplers_error_comes_after_the_batches_before_it():
    batches = iter(ours(Function(int), workers=0, batch_size=1, sampler=(1 // n for n in (1, 0))))
    assert next(batches) == [1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_two_iterators_over_one_dataset_do_not_mix():
    batches = ours(Function(after_a_wait), workers=0, batch_size=1)
    assert list(zip(batches, batches, strict=True)) == [([i], [i]) for i in range(24)]


@pytest.mark.parametrize("workers", [0, 2])
def test_error_comes_at_its_own_batch_and_later_batches_go_on(workers):
    batches = iter(
        ours(Function(lambda i: after_a_wait(i) // (i != 5), 8), workers=workers, batch_size=2)
    )
    assert [next(batches), next(batches)] == [[0, 1], [2, 3]]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [[6, 7]]


def test_worker_info_shows_the_users_dataset():
    def init(_):
        get_worker_info().dataset.load = str

    assert epoch(ours(Function(int, 3), worker_init_fn=init)) == ["0", "1", "2"]


def test_killed_worker_is_an_error():
    def load(index):
        if index == 9:
            os.kill(os.getpid(), signal.SIGTERM if WINDOWS else signal.SIGKILL)
        with lazyres.waiting():
            time.sleep(0.01)

    with pytest.raises(RuntimeError, match="DataLoader worker"):
        epoch(ours(Function(load), timeout=0))  # or on Windows, torch looks only when it is over
