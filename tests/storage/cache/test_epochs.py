"""What later epochs cost, and how much disk that takes."""

import functools

import pytest

import lazyres
from lazyres._storage.cache.table import RecordTable
from tests.support import epoch, loader
from tests.support.cache import content, disk_use, in_another_job

pytestmark = pytest.mark.versions


def test_new_workers_make_no_request_although_the_parent_never_opens_the_field(
    bucket, start_method
):
    dataset = bucket.fill(24, 5000).dataset()
    batches = loader(lazyres.Concurrent(dataset, 8), start_method, shuffle=True)
    for expected in (24, 0):
        with bucket.traffic() as counts:
            assert dict(epoch(batches)) == bucket.objects
        assert counts["requests"] == expected
    assert not lazyres.stats(dataset)["store"].builds


@pytest.mark.parametrize("percent", [25, 50, 75, 100])
def test_the_share_that_fits_is_the_share_of_hits_in_every_shuffled_epoch(bucket, percent):
    size = 200 * 20_000 * percent // 100
    dataset = bucket.fill(200, 20_000).dataset(size)
    assert bucket.epoch_cost(dataset) == 200
    for seed in (1, 2):
        hits = 100 - bucket.epoch_cost(dataset, seed) / 2
        assert percent <= hits <= percent + 3
    assert disk_use(bucket.cache_dir) <= 1.05 * size


@pytest.mark.parametrize("concurrency", [8, "auto"])
@pytest.mark.parametrize(("size", "kept"), [(10**6, range(44, 57)), (10**9, [200])])
def test_a_concurrent_batch_is_in_the_cache_when_it_is_handed_over(bucket, concurrency, size, kept):
    dataset = bucket.fill(200, 20_000).dataset(size)
    batch = lazyres.Concurrent(dataset, concurrency).__getitems__(list(range(200)))
    assert dict(batch) == bucket.objects
    # Another job sees only the files. It must confirm each entry, which moves no body.
    with bucket.traffic() as counts:
        assert in_another_job(bucket.dataset(size).shuffled) == bucket.objects
    assert 200 - counts["bytes"] / 20_000 in kept
    assert disk_use(bucket.cache_dir) <= 1.05 * size


def test_an_object_is_a_hit_before_its_group_is_written(bucket):
    dataset = lazyres.Concurrent(bucket.fill(1, 1000).dataset(), 1)
    with bucket.traffic() as counts:
        assert dataset.__getitems__([0, 0, 0]) == [(0, bucket.objects[0])] * 3
    assert counts["requests"] == 1


def test_ctrl_c_while_a_group_is_written_ends_the_epoch(bucket, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    dataset = lazyres.Concurrent(bucket.fill(8, 1000).dataset(), 4)
    batches = iter(loader(dataset, workers=0, kind=lazyres.DataLoader))
    monkeypatch.setattr(RecordTable, "_append", interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.raises(lazyres.ResourceError, match="interrupted"):
        next(batches)


def test_ranges_hit_whatever_ranges_brought_their_bytes(bucket):
    data = bucket.write("big", content("big", 1_000_000))
    small = bucket.write("small", content("small", 3000))
    store = (dataset := bucket.dataset()).store
    for start, stop in [(1000, 1600), (1600, 40_000), (40_000, 700_000)]:
        assert store.read("big", start, stop) == data[start:stop]
    assert store["small"] == small
    with bucket.traffic() as counts:
        for start, stop in [(1000, 700_000), (1500, 1700), (262_143, 262_145), (-400_000, 650_000)]:
            assert store.read("big", start, stop) == data[start:stop]
        for start, stop in [(5, 9), (-7, None), (2000, 9000), (5000, None), (9, 5)]:
            assert store.read("small", start, stop) == small[start:stop]
        assert all(key in store for key in ("big", "small"))
    assert counts["requests"] == 0
    with bucket.traffic() as counts:
        assert store.read("big", 600_000, 800_000) == data[600_000:800_000]
        assert store.read("big", 0, 2000) == data[:2000]
        assert dataset.store["big"] == dataset.store["big"] == data
    assert (counts["requests"], counts["bytes"]) == (3, 301_000)


def test_an_object_larger_than_the_cache_keeps_a_part(bucket):
    data = bucket.write("big", content("big", 3_000_000))
    dataset = bucket.dataset("1MB")
    assert dataset.store["big"] == data
    with bucket.traffic() as counts:
        assert dataset.store["big"] == data
    assert 2_000_000 <= counts["bytes"] <= 2_300_000
    assert disk_use(bucket.cache_dir) <= 1_050_000


def test_hits_are_counted(bucket, counts):
    dataset = bucket.fill(6, 100).dataset()
    dataset.store.read_many(["0", "1"])
    assert counts.cache_hits == 0
    with bucket.traffic() as served:
        assert dataset.store.read_many(map(str, range(6))) == list(bucket.objects.values())
    assert (served["requests"], counts.cache_hits) == (4, 2)


def test_room_comes_from_ended_jobs_oldest_first(new_bucket):
    oldest, older, running, new = (new_bucket().fill(10, 20_000) for _ in range(4))
    mine = running.dataset("750KB")
    assert running.epoch_cost(mine) == 10  # the oldest of all, but its job goes on
    for bucket in (older, oldest, older, new):
        in_another_job(bucket.dataset("750KB").shuffled)
    assert running.epoch_cost(mine) == 0
    nothing, what_did_not_fit = range(11), range(40_000, 120_000)
    for kept, bytes_moved in [(new, nothing), (older, nothing), (oldest, what_did_not_fit)]:
        with kept.traffic() as counts:
            assert in_another_job(kept.dataset("750KB").shuffled) == kept.objects
        assert counts["bytes"] in bytes_moved
    assert disk_use(new.cache_dir) <= 1.05 * 750_000


def test_a_source_is_in_use_between_epochs_when_no_worker_lives(new_bucket, quick_start_method):
    mine, other = new_bucket().fill(10, 20_000), new_bucket().fill(20, 20_000)
    batches = loader(mine.dataset("300KB"), quick_start_method)
    epoch(batches)
    assert in_another_job(other.dataset("300KB").shuffled) == other.objects
    with mine.traffic() as counts:
        assert dict(epoch(batches)) == mine.objects
    assert counts["requests"] == 0
    assert disk_use(mine.cache_dir) <= 1.05 * 300_000


@pytest.mark.parametrize("size", ["a lot", "20 GBs", "", 0, -1, True, [5]])
def test_a_bad_size_is_refused_where_the_field_is_declared(size):
    for declare in (
        lazyres.object_store,
        lazyres.h5_file,
        functools.partial(lazyres.h5_array, name="x"),
    ):
        with pytest.raises(ValueError, match=r'cache=.* is not a size.*"20GB".*"512MiB"'):
            declare("s3://bucket/a", cache=size)


def test_a_bad_size_from_a_lambda_is_refused_before_any_request(bucket):
    with bucket.traffic() as counts, pytest.raises(ValueError, match="'lots' is not a size"):
        bucket.fill(1, 1).dataset("lots")[0]
    assert counts["requests"] == 0
