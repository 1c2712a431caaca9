"""HDF5 through the cache: opening and rows cost no request in a later epoch."""

import contextlib
import copy
import os
import random

import h5py
import numpy as np
import pytest

import lazyres
from tests.support import epoch, loader
from tests.support.cache import disk_use, files_of, in_another_job
from tests.support.servers import WORKERS
from tests.support.storage import cache_new_files_for_all_jobs

ROWS = np.random.default_rng(0).integers(1 << 20, size=(320, 128), dtype="i4")  # of 512 bytes
# Where there are no workers, a copy of the dataset stands in for them, and confirms the file anew.
CONFIRMATIONS = 0 if WORKERS else 1
LAYOUTS = {
    "contiguous": {},
    "chunks": {"chunks": (1, 128)},
    "tiles": {"chunks": (8, 32)},
    "gzip": {"chunks": (4, 128), "compression": "gzip"},
    "lzf": {"chunks": (4, 128), "compression": "lzf"},
}


class Rows(lazyres.LazyMixin):
    """A sample is a batch of rows."""

    settings = {  # noqa: RUF012
        "storage_options": lambda self: self.options,
        "cache": lambda self: self.cache,
        "cache_dir": lambda self: self.cache_dir,
    }
    array = lazyres.h5_array(lambda self: self.url, "x", **settings)
    file = lazyres.h5_file(lambda self: self.url, **settings)

    def __init__(self, bucket, cache="100MB", url=None):
        self.url, self.cache, self.cache_dir = url or f"{bucket.url}/a.h5", cache, bucket.cache_dir
        self.options = {} if url else {"endpoint_url": bucket.server.url, "hedge": False}

    def __getitem__(self, numbers):
        return numbers, self.array[numbers]


def write(bucket, rows=ROWS, **layout):
    with h5py.File(bucket.folder / "new", "w") as file:
        file.create_dataset("x", data=rows, **layout)
    bucket.write("a.h5", (bucket.folder / "new").read_bytes())


def batches(seed, count, size):
    order = random.Random(seed).sample(range(count), count)
    return [sorted(order[i : i + size]) for i in range(0, count, size)]


def epoch_cost(bucket, dataset, seed, rows=ROWS, size=40):
    """The server's counts for an epoch of new workers."""
    order = batches(seed, len(rows), size)
    with bucket.traffic() as counts:
        concurrent = lazyres.Concurrent(dataset if WORKERS else copy.deepcopy(dataset), 4)
        samples = epoch(loader(concurrent, workers=WORKERS, sampler=order, batch_size=2))
    assert [numbers for numbers, _ in samples] == order
    assert all(np.array_equal(found, rows[numbers]) for numbers, found in samples)
    return counts


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shuffled_batches_and_opening_cost_nothing_in_the_next_epoch(bucket, layout):
    write(bucket, **LAYOUTS[layout])
    dataset = Rows(bucket)
    assert epoch_cost(bucket, dataset, 0)["requests"]
    assert epoch_cost(bucket, dataset, 1)["requests"] == CONFIRMATIONS


def test_small_rows_take_little_more_than_their_bytes_and_three_inodes(bucket):
    write(bucket, rows := np.tile(ROWS, (3, 1)))
    dataset = Rows(bucket, size := rows.nbytes // 2)
    assert epoch_cost(bucket, dataset, 0, rows, 20)["bytes"] < 1.05 * rows.nbytes
    assert epoch_cost(bucket, dataset, 1, rows, 20)["bytes"] < 0.58 * rows.nbytes
    assert disk_use(bucket.cache_dir) <= 1.05 * size
    assert len(files_of(bucket.cache_dir)) == 3


def test_tiny_rows_share_requests(bucket):
    write(bucket, labels := np.arange(640))
    array = (dataset := Rows(bucket)).array
    with bucket.traffic() as counts:
        assert [array[i] for i in range(len(labels))] == labels.tolist()
    assert counts["requests"] <= labels.nbytes // 256 + 1
    lazyres.close(dataset)


def test_h5_file_and_h5_array_share_entries_with_a_later_job(bucket):
    write(bucket)
    assert np.array_equal(in_another_job(lambda: (rows := Rows(bucket)) and rows.array[:]), ROWS)
    dataset = Rows(bucket)
    with bucket.traffic() as counts:
        assert np.array_equal(dataset.file["x"][7:300:3], ROWS[7:300:3])
        assert np.array_equal(dataset.array[[5, 6, 200]], ROWS[[5, 6, 200]])
    assert counts["requests"] == 1
    assert counts["bytes"] == 0


@pytest.mark.parametrize("field", ["array", "file"])
def test_a_second_job_on_http_moves_no_body(bucket, field):
    write(bucket)
    dataset = Rows(bucket, url=f"{bucket.server.url}/{bucket.folder.name}/a.h5")

    def read():
        return dataset.array[:] if field == "array" else dataset.file["x"][:]

    in_another_job(read)
    with bucket.traffic() as counts:
        assert np.array_equal(in_another_job(read), ROWS)
    assert (counts["requests"], counts["bytes"]) == (1, 0)


def test_a_file_replaced_between_jobs_takes_the_room_of_the_old_one(bucket):
    write(bucket)
    in_another_job(lambda: Rows(bucket, "250KB")[list(range(320))])
    write(bucket, ROWS + 1)
    dataset = Rows(bucket, "250KB")
    assert np.array_equal(dataset.array[:], ROWS + 1)
    assert epoch_cost(bucket, dataset, 1, ROWS + 1)["requests"] == CONFIRMATIONS


def test_cached_rows_of_an_old_version_never_join_rows_of_a_new_one(bucket):
    write(bucket)
    dataset = Rows(bucket)
    assert np.array_equal(dataset.array[100:110], ROWS[100:110])
    write(bucket, ROWS + 1)
    for index in (slice(100, 120), [105, 200]):
        with pytest.raises(lazyres.ChangedError):
            dataset.array[index]
    lazyres.close(dataset)
    assert np.array_equal(dataset.array[100:120], ROWS[100:120] + 1)


def test_a_file_on_a_disk_is_read_from_the_cache_until_it_is_rewritten(bucket, monkeypatch):
    write(bucket)
    path = bucket.folder / "a.h5"
    cache_new_files_for_all_jobs(monkeypatch)
    dataset = Rows(bucket, url=path)
    assert np.array_equal(dataset.array[:200], ROWS[:200])
    path.chmod(0o400)  # which moves the time of change, and is harmless
    assert np.array_equal(dataset.array[:], ROWS)

    # As `cp -p` does, in a place that no sample of the content covers.
    status, changed = path.stat(), ROWS.copy()
    changed[60] += 1
    path.chmod(0o600)
    with h5py.File(path, "r+") as file:
        file["x"][60] = changed[60]
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.array_equal(dataset.array[60], ROWS[60])
    assert np.array_equal(in_another_job(lambda: Rows(bucket, url=path)[[60]][1]), changed[[60]])


def descriptors():
    """How many of the first thousand are open."""
    count = 0
    for number in range(1000):
        with contextlib.suppress(OSError):
            count += bool(os.fstat(number))
    return count


def test_hundreds_of_cached_files_need_few_descriptors(bucket):
    write(bucket, ROWS[:2])
    for number in range(100):
        os.link(bucket.folder / "a.h5", bucket.folder / f"{number}.h5")
    before = descriptors()
    shards = [Rows(bucket, url=bucket.folder / f"{number}.h5") for number in range(100)]
    assert all(np.array_equal(shard.array[1], ROWS[1]) for shard in shards * 2)
    assert descriptors() - before < 64
