"""A sample keeps its turn on a cache hit."""

import h5py
import numpy as np
import pytest

import lazyres
from tests.support import epoch, loader

pytestmark = pytest.mark.quick

READS = {
    "object": lambda self, i: self.store[str(i)],
    "range": lambda self, i: self.store.read(str(i), -20, -5),
    "in": lambda self, i: str(i) in self.store,
    "many": lambda self, i: self.store.read_many([str(i), str(i + 4)]),
    "row": lambda self, i: self.array[i],
    "rows": lambda self, i: self.array[[i, i + 4]],
}


def logging_dataset(bucket, read):
    """Each sample notes when it starts, and when each of its two reads has returned."""
    with h5py.File(bucket.fill(8, 100).folder / "a.h5", "w") as file:
        file["x"] = np.zeros((8, 4096))
    cache = {"cache": "9MB", "cache_dir": bucket.cache_dir}
    options = {"endpoint_url": bucket.server.url}

    class Logging(lazyres.LazyMixin):
        store = lazyres.object_store(bucket.url, **cache, **options)
        array = lazyres.h5_array(f"{bucket.url}/a.h5", "x", storage_options=options, **cache)

        def __len__(self):
            return 4

        def __getitem__(self, i):
            self.log.append(i)
            for _ in range(2):
                read(self, i)
                self.log.append(i)

    return Logging()


def turns(dataset, concurrency):
    dataset.log = []
    epoch(loader(lazyres.Concurrent(dataset, concurrency), workers=0))
    return dataset.log


@pytest.mark.parametrize("read", READS)
def test_a_hit_is_no_wait(bucket, read):
    dataset = logging_dataset(bucket, READS[read])
    assert turns(dataset, 4)[:4] == [0, 1, 2, 3]
    assert turns(dataset, 4) == turns(dataset, "auto") == sorted([0, 1, 2, 3] * 3)
