"""Descriptors and memory that a worker keeps for each sample, projected over the epoch."""

import functools
import re

import h5py
import numpy as np
import pytest

import lazyres
from tests.support.check import (
    Holder,
    forked,
    found,
    needs_forking_check,
    reading,
    says_none_is_known,
)

pytestmark = needs_forking_check


def keeps_files(self, index):
    key = index % self.shards
    if key not in self.files:
        self.files[key] = open(__file__, "rb")  # noqa: SIM115


def test_a_file_kept_for_each_sample_is_found_and_a_file_for_each_shard_is_not():
    (finding,) = forked(reading(keeps_files, length=10**5, shards=10**5, files={})).findings
    assert (finding.code, finding.path) == ("worker-error", "dataset.files")
    assert "50000 in an epoch" in finding.message
    assert says_none_is_known(finding.fix)
    report = forked(reading(keeps_files, length=10**5, shards=150, files={}))
    assert report == lazyres.Report([], [], ["fork"])


def caches(self, index):
    self.cache.setdefault(index, b"x" * 100_000)


def test_cache_without_a_bound_is_projected_over_the_epoch():
    (finding,) = forked(reading(caches, length=1500, cache={})).findings
    assert (finding.code, finding.path) == ("large-object", "dataset.cache")
    assert re.search(r"take 1[456]\d\.\d MB in an epoch of 1500", finding.message)


class Pooled(Holder):
    @lazyres.pool
    def shard(self, number):
        return open(__file__, "rb")

    def __getitem__(self, index):
        with self.shard(index):
            return index


@pytest.mark.parametrize(
    "make",
    [
        lambda: reading(caches, length=300, cache={}),
        lambda: Holder(functools.lru_cache(128)(lambda _, index: b"x" * 200_000 + b"y"), 10**6),
        lambda: reading(lambda self, index: np.ones(500_000).sum(), length=10**7),
        lambda: Pooled(length=10**6),
    ],
    ids=["small epoch", "lru_cache", "freed", "pool"],
)
def test_bounded_memory_is_healthy(make):
    assert forked(make()).findings == []


def test_chunk_caches_of_many_hdf5_datasets_add_up(tmp_path):
    signal = np.ones((16, 8192), "float32")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(300):
            file.create_dataset(str(number), data=signal, chunks=signal.shape, compression="lzf")
    with h5py.File(tmp_path / "a.h5") as file:
        dataset = reading(lambda s, i: s.rows[i][:, :10], length=300, rows=list(file.values()))
        assert found(forked(lazyres.adopt(dataset))) == [("large-object", "dataset")]


def test_stream_that_keeps_its_files_is_found():
    def items(self):
        for number in lazyres.shard(range(10**6)):
            self.files.append(open(__file__, "rb"))  # noqa: SIM115
            yield number

    assert found(forked(reading(items, files=[]))) == [("worker-error", "dataset.files")]
