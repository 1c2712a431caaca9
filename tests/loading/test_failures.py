import errno
import warnings

import pytest
import requests
import torch
from torch.utils import data

import lazyres
from tests.helpers import epoch, loader, shown
from tests.loading.test_concurrent import Function, wait
from tests.storage.s3.objects import content, fill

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


def test_one_distinct_failure_too_many_is_raised():
    assert len(epoch(loader(forgiving(limit=1, size=4), workers=0, sampler=[3] * 9))) == 9
    with pytest.raises(OSError, match="truncated") as raised:
        epoch(loader(forgiving(limit=2), workers=0))
    assert "max_failures=2" in shown(raised.value)
    with pytest.raises(ZeroDivisionError):
        forgiving(lambda index: 1 / 0, limit=99, size=5)[0]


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
        forgiving(load)[0]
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
    assert dataset[3] == content(keys[tried[-1]])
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


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"sampler": data.SubsetRandomSampler(range(20))}, True),
        ({"sampler": data.WeightedRandomSampler([0] * 4 + [1] * 20, 24)}, True),
        ({"batch_sampler": data.BatchSampler(range(20), 2, False)}, True),
        ({"dataset": data.Subset(forgiving(), range(20))}, True),
        ({"dataset": lazyres.Concurrent(data.Subset(range(24), [0, 1]), max_failures=1)}, False),
        ({"dataset": forgiving(limit=0), "sampler": range(20)}, False),
        ({"sampler": data.RandomSampler(range(24), num_samples=5)}, False),
        ({"sampler": data.DistributedSampler(range(24), 2, 0)}, False),
        ({"batch_sampler": [list(range(24))]}, False),
    ],
)
def test_a_split_that_replacements_would_cross_is_warned_of(options, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lazyres.DataLoader(**{"dataset": forgiving(), **options})
    assert ["held-out" in str(warning.message) for warning in caught] == [True] * warns
