"""HDF5 rows: `h5_array` against h5py, over S3 and on disk."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import s3fs
from torch.utils.data import DataLoader

import lazyres
from benchmarks.harness import medians, table, target
from testbed import slow_s3

LARGE, SMALL = (36, 2048), (128,)
LARGE_ROWS, SMALL_ROWS = 1024, 120_000
ROW_BYTES = 36 * 2048 * 4
DELAY_MS, WORKERS, BATCH = 20, 2, 32

# s3fs's default, 50 MB of read-ahead, is left out: it is many times slower than all of these.
S3FS_CACHES = {
    "no cache": {"cache_type": "none"},
    "readahead, 64 KB": {"cache_type": "readahead", "block_size": 64 << 10},
    "blockcache, 1 MB": {"cache_type": "blockcache", "block_size": 1 << 20},
}


@functools.cache
def noise(shape):
    return np.random.default_rng(0).random(shape, "f4")


def expected(rows, shape):
    return noise(shape) + np.reshape(rows, (-1,) + (1,) * len(shape)).astype("f4")


def write(path, rows, shape, **options):
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (rows, *shape), "f4", **options)
        for part in np.array_split(np.arange(rows), 16):
            x[part[0] : part[-1] + 1] = expected(part, shape)
    return path


class Ours(lazyres.LazyDataset):
    x = lazyres.h5_array(lambda self: self.url, "x", storage_options=lambda self: self.options)

    def __init__(self, url, options=None):
        self.url, self.options = url, options

    def __getitem__(self, i):
        return self.x[i]


class OnS3fs(Ours):
    @lazyres.resource
    def x(self):
        fs = s3fs.S3FileSystem(skip_instance_cache=True, **self.options)
        with fs.open(self.url, **self.cache) as stream, h5py.File(stream) as file:
            yield file["x"]

    def __init__(self, url, options, cache):
        super().__init__(url, options)
        self.cache = cache


class RemoteCase:
    """Persistent workers, so that no one's start-up is timed. Each round reads other rows."""

    def __init__(self, dataset, server, rows_a_round, loader=DataLoader):
        self.server, self.count = server, rows_a_round
        self.shuffled = np.random.default_rng(0).permutation(LARGE_ROWS)
        self.order = []
        self.loader = loader(
            dataset,
            BATCH,
            sampler=self.order,
            num_workers=WORKERS,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
        self.moved = self.wanted = 0
        self.epoch(WORKERS * BATCH)

    def epoch(self, count):
        self.shuffled = np.roll(self.shuffled, -len(self.order))
        self.order[:] = self.shuffled[:count].tolist()
        before = self.server.stats()["bytes"]
        started = time.perf_counter()
        seen = list(self.loader)
        seconds = time.perf_counter() - started
        self.moved += self.server.stats()["bytes"] - before
        self.wanted += count * ROW_BYTES
        assert np.array_equal(np.concatenate(seen), expected(self.order, LARGE))
        return count / seconds

    def __call__(self):
        return self.epoch(self.count)


def remote_rows(root, path):
    url = f"s3://{path.parent.name}/{path.name}"
    with slow_s3.running(root, delay_ms=DELAY_MS) as server:
        options = {"endpoint_url": server.url}
        peers = {
            f"h5py on s3fs, {name}": RemoteCase(OnS3fs(url, options, cache), server, 4 * BATCH)
            for name, cache in S3FS_CACHES.items()
        }
        ours = RemoteCase(lazyres.Concurrent(Ours(url, options), BATCH), server, LARGE_ROWS)
        ahead = RemoteCase(ours.loader.dataset, server, LARGE_ROWS, lazyres.DataLoader)
        cases = {**peers, "h5_array, Concurrent": ours, "The same, lazyres.DataLoader": ahead}
        rates = medians(cases)
        for case in cases.values():
            del case.loader  # ends the workers while their server still runs
    table(
        f"Remote rows of 36 x 2048 float32: {DELAY_MS} ms a request, {WORKERS} workers",
        ["Reader", "Rows a second", "Bytes moved for each one wanted"],
        [(name, rates[name], case.moved / case.wanted) for name, case in cases.items()],
    )
    speedup = rates["h5_array, Concurrent"] / max(rates[name] for name in peers)
    target("Remote HDF5 rows, over h5py on s3fs", speedup, at_least=12)
    target("Remote HDF5 bytes moved for each one wanted", ours.moved / ours.wanted, at_most=1.1)


def chunk_index(root, path):
    url = f"s3://{path.parent.name}/{path.name}"
    with slow_s3.running(root, delay_ms=DELAY_MS) as server:
        rows = []
        for name in ("The first worker of all", "Every later worker"):
            before, started = server.stats(), time.perf_counter()
            row = Ours(url, {"endpoint_url": server.url})[77_777]
            seconds, cost = time.perf_counter() - started, server.stats() - before
            assert np.array_equal(row, expected(77_777, SMALL)[0])
            rows.append((name, seconds, cost["requests"], cost["bytes"] / 1e6))
    table(
        f"The first row of a remote file with {SMALL_ROWS:,} chunks: {DELAY_MS} ms a request",
        ["h5_array", "Seconds", "Requests", "MB moved"],
        rows,
    )


def rows_a_second(array, order):
    started = time.perf_counter()
    for i in order:
        array[i]
    return len(order) / (time.perf_counter() - started)


def local_rows(path, reads, index=lambda first: first):
    """Reads a second. `index` makes each read's index of a random row number."""
    with h5py.File(path) as file:
        owner = Ours(path)
        arrays = {"h5py": file["x"], "h5_array": owner.x}
        numbers = np.arange(len(owner.x))
        order = list(map(index, np.random.default_rng(0).choice(numbers, reads).tolist()))
        for array, i in itertools.product(arrays.values(), order[:200]):
            rows = array[i].reshape(-1, *array.shape[1:])
            assert np.array_equal(rows, expected(numbers[i], array.shape[1:]))
        cases = {n: functools.partial(rows_a_second, array, order) for n, array in arrays.items()}
        rates = medians(cases, rounds=7)
    return rates["h5py"], rates["h5_array"], rates["h5_array"] / rates["h5py"]


class Kept:
    def __init__(self, x):
        self.x = x

    def __getitem__(self, i):
        return self.x[i]


def loaded_rows(path, reads):
    """Rows a second through a DataLoader with no workers, whose own cost narrows any lead."""

    def epoch(dataset):
        started = time.perf_counter()
        batches = list(DataLoader(dataset, BATCH, sampler=order))
        seconds = time.perf_counter() - started
        assert np.array_equal(np.concatenate(batches), expected(order, SMALL))
        return reads / seconds

    order = np.random.default_rng(0).integers(SMALL_ROWS, size=reads).tolist()
    with h5py.File(path) as file:
        datasets = {"h5py": Kept(file["x"]), "h5_array": Ours(path)}
        rates = medians({n: functools.partial(epoch, d) for n, d in datasets.items()}, rounds=7)
    return rates["h5py"], rates["h5_array"], rates["h5_array"] / rates["h5py"]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.dict(os.environ, LAZYRES_CACHE_DIR=f"{name}/cache"),
    ):
        root = Path(name)
        (data := root / "data").mkdir()
        large = write(data / "large.h5", LARGE_ROWS, LARGE)
        small = write(data / "small.h5", SMALL_ROWS, SMALL)
        chunked = write(data / "chunked.h5", SMALL_ROWS, SMALL, chunks=(1, *SMALL))
        gzip = {"compression": "gzip", "shuffle": True}
        packed = write(data / "packed.h5", 256, LARGE, chunks=(1, *LARGE), **gzip)
        tiled = write(data / "tiled.h5", 256, LARGE, chunks=True)
        os.sync()  # or the kernel writes these files back during the timed rounds
        results = {
            "128 floats": local_rows(small, 30_000),
            "128 floats, through a DataLoader": loaded_rows(small, 30_000),
            "128 floats, a chunk each": local_rows(chunked, 10_000),
            "36 x 2048": local_rows(large, 3_000),
            "36 x 2048, gzip and shuffle": local_rows(packed, 200),
            "36 x 2048, h5py's automatic chunks": local_rows(tiled, 200),
            "A slice of 16 rows of 128 floats": local_rows(
                small, 10_000, lambda i: slice(i, i + 16)
            ),
            "A list of 128 close rows": local_rows(
                small, 300, lambda i: [*range(i // 2, i // 2 + 512, 4)]
            ),
        }
        table(
            "Local reads a second, in random order",
            ["Read", "A kept h5py.Dataset", "h5_array", "Ratio"],
            [(name, *figures) for name, figures in results.items()],
        )
        target("Local HDF5 rows of 128 floats, over h5py", results["128 floats"][2], at_least=2)
        loaded = results["128 floats, through a DataLoader"][2]
        target("The same through a DataLoader with no workers", loaded, at_least=2)
        target("Local HDF5 rows of 36 x 2048, over h5py", results["36 x 2048"][2], at_least=0.9)
        remote_rows(root, large)
        chunk_index(root, chunked)
