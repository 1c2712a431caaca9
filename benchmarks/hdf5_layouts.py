"""Remote HDF5 that only h5py can decode, on the cloud profile, against h5py on s3fs."""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import h5py
import hdf5plugin
import numpy as np
import s3fs
from torch.utils.data import ConcatDataset, DataLoader

import lazyres
from benchmarks.epochs import https_server
from benchmarks.harness import medians, table, target

SAMPLES, WORKERS, BATCH = 4096, 2, 32
# No sample is read twice, so no reader gains by keeping its data.
OURS_A_ROUND, PEERS_A_ROUND = 1280, 96
# h5py reads one sample at a time, so a smaller batch costs it nothing and shortens the run.
PEERS_BATCH = 8
PIXELS = np.random.default_rng(0).integers(64, size=(96, 96, 3), dtype="u1")

S3FS_CACHES = {
    "no cache": {"cache_type": "none"},
    "readahead, 64 KB": {"cache_type": "readahead", "block_size": 64 << 10},
    "blockcache, 64 KB": {
        "cache_type": "blockcache",
        "block_size": 64 << 10,
        "cache_options": {"maxblocks": 1024},
    },
    "blockcache, 1 MB": {"cache_type": "blockcache", "block_size": 1 << 20},
}


def image(i):
    pixels = PIXELS.copy()
    pixels.flat[:2] = divmod(i, 256)
    pixels[:, 64:] = 0  # something to compress
    return pixels


def write_sample(group, i):
    group.create_dataset("image", data=image(i), chunks=PIXELS.shape, compression="lzf")
    group["state"] = np.full(128, i, "f4")
    group["caption"] = f"caption {i}"
    group.attrs["label"] = i


def read_sample(group, i):
    assert group["state"][()][127] == group.attrs["label"] == i
    assert group["caption"].asstr()[()] == f"caption {i}"
    return group["image"][()]


def write_files(folder):
    with h5py.File(folder / "groups.h5", "w") as file:
        for i in range(SAMPLES):
            write_sample(file.create_group(f"sample_{i}"), i)
    images = np.stack([image(i) for i in range(SAMPLES)])
    for name, options in {"lzf": {"compression": "lzf"}, "zstd": hdf5plugin.Zstd()}.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("image", data=images, chunks=(1, *PIXELS.shape), **options)
    for i in range(SAMPLES):
        with h5py.File(folder / f"{i}.h5", "w") as file:
            write_sample(file, i)


class Source(lazyres.LazyDataset):
    """One file, through lazyres or, given `s3fs_cache`, through h5py on s3fs."""

    our_file = lazyres.h5_file(lambda self: self.url, storage_options=lambda self: self.options)
    our_rows = lazyres.h5_array(lambda s: s.url, "image", storage_options=lambda s: s.options)

    def __init__(self, name, options, s3fs_cache=None):
        self.name, self.url = name, f"s3://data/{name}.h5"
        self.options, self.s3fs_cache = options, s3fs_cache

    @lazyres.resource
    def their_file(self):
        fs = s3fs.S3FileSystem(**self.options)  # which keeps one instance for each process
        with fs.open(self.url, **self.s3fs_cache) as stream, h5py.File(stream) as file:
            yield file

    @lazyres.resource
    def their_rows(self):
        return self.their_file["image"]

    @property
    def file(self):
        return self.their_file if self.s3fs_cache else self.our_file

    @property
    def rows(self):
        return self.their_rows if self.s3fs_cache else self.our_rows


class Groups(Source):
    def __getitem__(self, i):
        return read_sample(self.file[f"sample_{i}"], i)


class Rows(Source):
    def __getitem__(self, i):
        return self.rows[i]


class OneArray(Source):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return self.rows[()]


class OneFile(OneArray):
    def __getitem__(self, _):
        return read_sample(self.file, self.name)


def files(kind, *arguments):
    return ConcatDataset([kind(i, *arguments) for i in range(SAMPLES)])


#: How to make each dataset, and the lead over h5py that it must have.
LAYOUTS = {
    "A group for each sample": (functools.partial(Groups, "groups"), 15),
    "lzf rows": (functools.partial(Rows, "lzf"), 10),
    "zstd rows": (functools.partial(Rows, "zstd"), 10),
    "A file for each sample, h5_file": (functools.partial(files, OneFile), 10),
    "A file for each sample, h5_array": (functools.partial(files, OneArray), 10),
}


class Case:
    """Persistent workers, so that no one's start-up is timed."""

    def __init__(self, dataset, server, count, batch=BATCH, loader=DataLoader):
        self.server, self.count, self.order = server, count, []
        self.unread = np.random.default_rng(0).permutation(SAMPLES).tolist()
        self.loader = loader(
            dataset,
            batch,
            sampler=self.order,
            num_workers=WORKERS,
            persistent_workers=True,
            multiprocessing_context="fork",
        )
        self.epoch(WORKERS * batch)
        self.samples, self.cost = 0, Counter()

    def epoch(self, count):
        self.order[:], self.unread = self.unread[:count], self.unread[count:]
        started = time.perf_counter()
        seen = list(self.loader)
        seconds = time.perf_counter() - started
        assert np.array_equal(np.concatenate(seen), [image(i) for i in self.order])
        return count / seconds

    def __call__(self):
        before = self.server.stats()
        rate = self.epoch(self.count)
        self.cost += self.server.stats() - before
        self.samples += self.count
        return rate


def compare(title, make, lead, server):
    options = {"endpoint_url": server.url}
    peers = {
        f"h5py on s3fs, {name}": Case(make(options, cache), server, 4 * PEERS_BATCH, PEERS_BATCH)
        for name, cache in S3FS_CACHES.items()
        if make.func is Rows or name != "no cache"  # elsewhere it takes over ten requests a sample
    }
    rates = medians(peers, rounds=1)
    best, auto = max(rates, key=rates.get), 'Concurrent("auto"), lazyres.DataLoader'
    peers[best].count = PEERS_A_ROUND
    ours = {
        name: Case(lazyres.Concurrent(make(options), width), server, OURS_A_ROUND, BATCH, loader)
        for name, width, loader in [
            ("Concurrent(32)", 32, DataLoader),
            (auto, "auto", lazyres.DataLoader),
        ]
    }
    rates |= medians({best: peers[best], **ours})
    rows = []
    for name, case in (peers | ours).items():
        del case.loader  # ends the workers while their server still runs
        requests, moved = (case.cost[key] / case.samples for key in ("requests", "bytes"))
        rows.append((name, rates[name], requests, moved / 1e3))
    header = ["Reader", "Samples a second", "Requests a sample", "KB a sample"]
    table(f"{title}: the cloud profile, {WORKERS} workers", header, rows)
    fastest_peer = max(rates[name] for name in peers)
    target(f"{title}, over h5py on s3fs", rates[auto] / fastest_peer, at_least=lead)
    if make.func is Groups:
        target(f"{title}: requests a sample", rows[-1][2], at_most=3)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.dict(os.environ, LAZYRES_CACHE_DIR=f"{name}/cache"),
    ):
        (folder := Path(name, "data")).mkdir()
        write_files(folder)
        with https_server(Path(name), cloud=True) as server:
            for title, (make, lead) in LAYOUTS.items():
                compare(title, make, lead, server)
