import contextlib
import errno
import random
import sqlite3

import pytest
import requests
import torch
from torch.utils import data

import lazyres
from tests.support import epoch, loader, shown
from tests.support.buckets import content, fill
from tests.support.samples import Function, wait

pytestmark = pytest.mark.versions

BAD = {3, 4, 17}


def decode(index):
    wait()
    if index in BAD:
        raise OSError(f"image {index} is truncated")
    return index


def forgiving(load=decode, concurrency=8, limit=3, size=24):
    return lazyres.Concurrent(Function(load, size), concurrency, max_failures=limit)


@pytest.mark.parametrize("kind", [data.DataLoader, lazyres.DataLoader])
def test_batches_stay_full_and_repeat_at_any_concurrency(kind):
    def run(concurrency):
        torch.manual_seed(0)
        return epoch(loader(forgiving(concurrency=concurrency), kind=kind))

    samples = run(1)
    assert [index for index, sample in enumerate(samples) if sample != index] == sorted(BAD)
    assert (len(samples), BAD & set(samples), run("auto")) == (24, set(), samples)


def test_failures_are_logged_once_and_listed_in_each_epoch_and_a_seed_fixes_the_others(caplog):
    inline, workers = (
        loader(forgiving(), workers=n, batch_size=4 + n, kind=lazyres.DataLoader, seed=0)
        for n in (0, 2)
    )
    for _ in range(2):
        assert epoch(inline) == epoch(workers)
        assert set(workers.stats().failures) == {
            (i, f"OSError: image {i} is truncated") for i in BAD
        }
    assert "Sample 17 failed, and another takes its place. OSError: image 17" in caplog.text


@pytest.mark.parametrize(("size", "words"), [(4, "1 sample failed"), (40, "3 samples failed")])
def test_stats_count_the_failures_in_words(size, words):
    batches = lazyres.DataLoader(forgiving(), 4, sampler=range(size))
    list(batches)
    assert words in str(batches.stats())


def test_one_distinct_failure_too_many_is_raised():
    assert epoch(loader(forgiving(limit=1), workers=0, sampler=[3, 3, 3, 0] * 2)) == [0] * 8
    with pytest.raises(OSError, match="truncated") as raised:
        epoch(loader(forgiving(limit=2), workers=0))
    assert "max_failures=2" in shown(raised.value)
    with pytest.raises(ZeroDivisionError):
        forgiving(lambda index: 1 / 0, limit=99).__getitems__(range(5))


def refused(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(response=response)


def wrapped(cause):
    error = ValueError("cannot load")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        PermissionError(),
        MemoryError(),
        NameError(),
        NotImplementedError(),
        OSError(errno.EMFILE, "Too many open files"),
        OSError(errno.ENOSPC, "No space left"),
        lazyres.ChangedError(),
        requests.ConnectionError(),
        refused(503),
        wrapped(TimeoutError()),
    ],
    ids=repr,
)
def test_what_any_sample_would_meet_is_raised_at_once(error):
    tried = []

    def load(index):
        tried.append(index)
        raise error

    with pytest.raises(type(error)):
        forgiving(load).__getitems__([0, 1])
    assert tried == [0]


def test_a_missing_object_is_replaced_but_an_outage_or_a_missing_bucket_is_not(serve_s3, tmp_path):
    keys, server = fill(tmp_path, 3), serve_s3(tmp_path)

    class Objects(Function):
        store = lazyres.object_store(lambda self: self.load, endpoint_url=server.url)

        def __getitem__(self, index):
            tried.append(index)
            return self.store[[*keys, "absent"][index]]

    tried = []
    dataset = lazyres.Concurrent(Objects("s3://bucket/data", 4), max_failures=4)
    assert dataset.__getitems__([3, 1]) == [content(keys[1])] * 2
    tried.clear()
    with pytest.raises(Exception, match="NoSuchBucket"):
        lazyres.Concurrent(Objects("s3://other/data", 4), max_failures=4)[0]
    assert tried == [0]


def test_bad_arguments_and_indices_past_the_end_are_errors():
    class Batched(Function):
        __getitems__ = list

    assert list(lazyres.Concurrent([1, 2], max_failures=5)) == [1, 2]
    with pytest.raises(ValueError, match="from 0 up"):
        forgiving(limit=-1)
    with pytest.raises(ValueError, match=r"Batched\.__getitems__"):
        lazyres.Concurrent(Batched(int), max_failures=1)
    for dataset in Batched(int), lazyres.Concurrent(Batched(int)):
        with pytest.raises(ValueError, match=r"Batched\.__getitems__"):
            lazyres.DataLoader(dataset, max_failures=1)


TRAIN = list(range(3, 12))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("split", ["Subset", "sampler"])
@pytest.mark.parametrize(
    "options",
    [
        {"kind": data.DataLoader},
        {"kind": lazyres.DataLoader, "batch_size": 1},
        {"kind": lazyres.DataLoader, "batch_size": 1, "seed": 0},
    ],
    ids=["stock", "alone in its batch", "seeded"],
)
def test_a_replacement_is_never_a_held_out_sample(options, split, workers):
    dataset = forgiving(size=1000)
    if split == "Subset":
        samples = epoch(loader(data.Subset(dataset, TRAIN), workers=workers, **options))
    else:
        samples = epoch(loader(dataset, workers=workers, sampler=TRAIN, **options))
    assert samples[2:] == TRAIN[2:]
    assert set(samples[:2]) <= set(TRAIN[2:])


def test_the_log_leads_from_a_split_to_the_bad_sample(caplog):
    split = data.Subset(Function(decode), [9, 17])
    assert epoch(loader(split, workers=0, kind=lazyres.DataLoader, max_failures=1)) == [9, 9]
    assert "Sample 1 of the Subset (17 of Function) failed" in caplog.text


def test_without_any_replacement_the_error_names_the_cure():
    with pytest.raises(OSError, match="truncated") as raised:
        epoch(loader(forgiving(), workers=0, batch_size=2, sampler=[0, 1, 3, 4]))
    assert "Pass max_failures to lazyres.DataLoader" in shown(raised.value)


def test_the_loader_needs_no_concurrency_and_counts_over_all_workers(quick_start_method):
    def run(limit):
        options = {"kind": lazyres.DataLoader, "max_failures": limit}
        # 3 is worker 0's, and 4 is not.
        return epoch(loader(Function(decode), quick_start_method, **options))

    samples = run(3)
    assert [index for index, sample in enumerate(samples) if sample != index] == sorted(BAD)
    with pytest.raises(OSError, match="truncated") as raised:
        run(2)
    assert "max_failures=2" in shown(raised.value)


def test_without_concurrency_a_connection_of_the_callers_thread_still_works():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        dataset = Function(lambda i: db.execute("select ?", (decode(i),)).fetchone()[0])
        assert epoch(loader(dataset, workers=0, kind=lazyres.DataLoader, max_failures=3))[-1] == 23


@pytest.mark.parametrize("done", [4, 20])
def test_a_resumed_run_gets_the_same_replacements_at_another_batch_size(done):
    def make(batch_size):
        sampler = [*range(5, 17), 3, *range(18, 24), 0, 1, 2, 4, 17]
        options = {"kind": lazyres.DataLoader, "max_failures": 3, "seed": 0, "sampler": sampler}
        dataset = Function(lambda index: (decode(index), random.random()))
        return loader(dataset, workers=0, batch_size=batch_size, concurrency="auto", **options)

    first, resumed = make(4), make(1)
    batches = iter(first)
    for _ in range(done // 4):
        next(batches)
    resumed.load_state_dict(first.state_dict())
    assert epoch(resumed) == epoch(batches)


def test_keys_that_are_no_numbers_are_replaced_too():
    rows = {"a": 1, "b": 2}
    options = {"kind": lazyres.DataLoader, "sampler": ["a", "c"], "max_failures": 1}
    assert epoch(loader(rows, workers=0, **options)) == [1, 1]
