"""`lazyres.DataLoader` takes the options of `Concurrent`."""

import multiprocessing
import random
import threading
import warnings

import pytest
import torch
from torch.utils.data import get_worker_info

import lazyres
from tests.support import epoch, loader, needs_fork
from tests.support.buckets import content, fill
from tests.support.samples import Function, wait

pytestmark = pytest.mark.versions


def damaged(index):
    wait()
    if index == 5:
        raise OSError("truncated")
    return index, random.random(), torch.rand(()).item()


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("workers", [0, 2])
def test_it_gives_the_batches_of_a_loader_around_concurrent(quick_start_method, workers, seed):
    def run(dataset, **options):
        torch.manual_seed(0)
        random.seed(0)
        options |= {"kind": lazyres.DataLoader, "shuffle": True, "seed": seed}
        return epoch(loader(dataset, quick_start_method, workers, **options))

    dataset = Function(damaged)
    around = run(lazyres.Concurrent(dataset, max_failures=1))
    assert run(dataset, concurrency="auto", max_failures=1, max_bytes="1MB") == around
    assert run(dataset, max_failures=1) == around
    assert run(lazyres.Concurrent(dataset, 2), max_failures=1) == around


def test_samples_overlap_across_batches_up_to_the_number():
    barrier, inside, peaks = threading.Barrier(6, timeout=30), [], []

    def load(index):
        inside.append(index)
        with lazyres.waiting():
            barrier.wait()
        peaks.append(len(inside))
        inside.remove(index)
        return index

    batches = lazyres.DataLoader(Function(load), None, concurrency=6)
    assert list(batches) == list(range(24))
    assert max(peaks) == 6


def is_the_users(_):
    return type(get_worker_info().dataset) is Function


def test_the_loader_and_its_workers_show_the_users_dataset(quick_start_method):
    dataset = Function(is_the_users)
    batches = loader(dataset, quick_start_method, kind=lazyres.DataLoader, concurrency="auto")
    assert batches.dataset is dataset
    assert set(epoch(batches)) == {True}


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"concurrency": "fast"},
        {"concurrency": True},
        {"max_failures": -1},
        {"max_bytes": "x"},
    ],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        lazyres.DataLoader([1], **options)


def test_a_stream_is_refused_in_the_loaders_own_words():
    with pytest.raises(TypeError, match=r"max_failures need a map-style.*Leave them out"):
        lazyres.DataLoader(torch.utils.data.ChainDataset([]), max_failures=1)


@pytest.mark.parametrize(
    ("is_remote", "options", "hints"),
    [(True, {}, 1), (True, {"concurrency": "auto"}, 0), (False, {}, 0)],
)
def test_remote_reads_without_overlap_get_one_hint(serve_s3, tmp_path, is_remote, options, hints):
    keys, server = fill(tmp_path, 16), serve_s3(tmp_path)
    remote = lazyres.object_store("s3://bucket/data", endpoint_url=server.url)

    class Objects:
        store = remote if is_remote else lazyres.object_store(str(tmp_path / "bucket/data"))

        def __getitem__(self, index):
            return self.store[keys[index]]

    batches = loader(Objects(), kind=lazyres.DataLoader, sampler=range(16), **options)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert epoch(batches) == epoch(batches) == [content(key) for key in keys]
    assert sum('concurrency="auto"' in str(warning.message) for warning in seen) == hints


def test_calls_of_a_served_object_get_the_hint_too():
    with lazyres.serve(list(range(16)), authkey="a key for this test") as server:
        rows = lazyres.per_worker(lazyres.rpc_ref(server.address, authkey="a key for this test"))
        with pytest.warns(UserWarning, match='concurrency="auto"'):
            assert list(lazyres.DataLoader(rows, None)) == list(range(16))


def two_epochs(workers):
    options = {"kind": lazyres.DataLoader, "concurrency": 4, "max_failures": 1, "seed": 0}
    batches = loader(Function(damaged), workers=workers, persistent_workers=workers > 0, **options)
    return epoch(batches), epoch(batches)


@needs_fork
def test_where_processes_cannot_start_it_loads_as_with_no_workers():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(two_epochs, (2,)) == two_epochs(0)
