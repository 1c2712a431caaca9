"""Shuffled members of zips and tars, beside loose objects and other readers of the same archives.

Everything runs on the cloud profile over HTTPS, with two workers, and every sample's bytes are
compared. The zip of a million members shrinks in step with BENCH_OBJECTS.
"""

from __future__ import annotations

import functools
import io
import os
import random
import statistics
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch
from torch.utils.data import DataLoader

import lazyres
from benchmarks import epochs, loaders
from benchmarks.epochs import OBJECTS, ROUNDS, SIZE, Case, Epoch, Shuffle, Source, key, number_of
from benchmarks.harness import table, target, total_pss_mb
from benchmarks.loaders import OPTIONS, RIVAL_OPTIONS, SHARDS
from testbed.slow_s3 import Endpoint

MANY_SHARDS = 100
# The members of the single tar, which `tarfile` and ratarmountcore read.
IN_ONE_TAR = OBJECTS // 2
# A reader that makes one request at a time shows its rate in so many samples.
FEW = min(IN_ONE_TAR, 128)
MEMBERS = 1_000_000 * OBJECTS // 8192
# The workers read so many members, from all over the index, before their memory is measured.
MEMBERS_READ = min(MEMBERS, 2048)


class Members:
    """Sample `i` is the number in the bytes that `read(i)` gives, which must be `i`."""

    def __init__(self, count: int, read: Callable[[int], bytes]) -> None:
        self.count = count
        self.read = read

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        if number_of(self.read(index)) != index:
            raise AssertionError(f"another member's bytes for {index}")
        return index


def shuffled(count: int, read: Callable[[int], bytes]) -> DataLoader[int]:
    dataset = Members(count, read)
    return lazyres.DataLoader(dataset, sampler=Shuffle(count), concurrency="auto", **OPTIONS)


def open_store(url: str, endpoint: str, **options: Any) -> Any:
    return lazyres.per_worker(lazyres.object_store(url, endpoint_url=endpoint, **options))


def from_store(source: Source, url: str, **options: Any) -> DataLoader[int]:
    """Listing the keys builds the archives' indexes. A key's last step begins with its number."""
    store = open_store(url, source.url, **options)
    keys = sorted(store.list(), key=os.path.basename)
    return shuffled(source.count, lambda number: store[keys[number]])


class IndexingAndReading:
    """A first epoch that begins with nothing in its cache, not even the indexes."""

    def __init__(self, source: Source) -> None:
        self.source = source
        os.environ["LAZYRES_CACHE_DIR"] = source.scratch
        open_store("s3://raw", source.url).size(key(0))  # as for all, imports are off the clock

    def __iter__(self) -> Iterator[torch.Tensor]:
        url = f"s3://tars-{MANY_SHARDS}"
        return iter(from_store(self.source, url, archives=True, cache=3 * OBJECTS * SIZE))


def kept_zip(source: Source) -> DataLoader[int]:
    root = lazyres.mount("s3://zips", endpoint_url=source.url)
    archive = zipfile.ZipFile(f"{root}/objects.zip")
    return shuffled(source.count, lambda number: archive.read(key(number)))


def open_tar(endpoint: str) -> tuple[tarfile.TarFile, list[tarfile.TarInfo]]:
    root = lazyres.mount("s3://tars-1", endpoint_url=endpoint)
    archive = tarfile.open(f"{root}/0.tar")  # noqa: SIM115
    return archive, archive.getmembers()


def kept_tar(source: Source) -> DataLoader[int]:
    archive, members = open_tar(source.url)
    return shuffled(source.count, lambda number: archive.extractfile(members[number]).read())


def time_tar_opening(server: Endpoint) -> tuple[float, int]:
    """The seconds and the requests of a mount and a `TarFile`'s walk over all headers."""
    open_store("s3://raw", server.url).size(key(0))  # for the imports
    before = server.stats()
    started = time.perf_counter()
    _, members = open_tar(server.url)
    seconds = time.perf_counter() - started
    if [member.name for member in members] != [f"{key(n)}.bin" for n in range(IN_ONE_TAR)]:
        raise AssertionError("the tar's members are wrong")
    return seconds, (server.stats() - before)["requests"]


def remotezip(source: Source) -> DataLoader[int]:
    """Each worker keeps one archive, with a session so that it keeps its connection."""
    import requests
    from remotezip import RemoteZip

    @functools.cache
    def archive() -> zipfile.ZipFile:
        return RemoteZip(f"{source.url}/zips/objects.zip", session=requests.Session())

    dataset = Members(source.count, lambda number: archive().read(key(number)))
    return DataLoader(dataset, shuffle=True, **RIVAL_OPTIONS)


def ratarmount(source: Source) -> DataLoader[int]:
    """Its index is built beforehand. fsspec's read-ahead is off, or a sample would move 5 MB."""
    import fsspec
    from ratarmountcore.mountsource.formats.tar import SQLiteIndexedTar

    index = {"indexFilePath": f"{source.scratch}/index.sqlite", "indexMinimumFileCount": 0}
    sys.stdout = io.StringIO()  # it reports each index, and this process is its own
    with open(source.root / "tars-1/0.tar", "rb") as file:
        SQLiteIndexedTar(fileObject=file, writeIndex=True, **index).close()

    @functools.cache
    def archive() -> Any:
        file = fsspec.filesystem("https").open(f"{source.url}/tars-1/0.tar", cache_type="none")
        return SQLiteIndexedTar(fileObject=file, **index)

    def read(number: int) -> bytes:
        member = archive().lookup(f"/{key(number)}.bin")
        return archive().read(member, member.size, 0)

    return DataLoader(Members(source.count, read), shuffle=True, **RIVAL_OPTIONS)


LOOSE, ZIP, TARS = "Loose objects", "A zip", f"{SHARDS} indexed tars"
KEPT_ZIP, KEPT_TAR = "A kept ZipFile on a mount", "A kept TarFile on a mount"
REMOTEZIP, RATARMOUNT = "remotezip", "ratarmountcore"
WEBDATASET = f"WebDataset, {SHARDS} tars"
INDEXING = f"Indexing {MANY_SHARDS} tars and an epoch, with a cache"
WEBDATASET_MANY = f"WebDataset, {MANY_SHARDS} tars"
CASES = {
    LOOSE: Case(partial(from_store, url="s3://raw"), epochs=1),
    ZIP: Case(partial(from_store, url="s3://zips/objects.zip"), epochs=1),
    TARS: Case(partial(from_store, url=f"s3://tars-{SHARDS}", archives=True), epochs=1),
    KEPT_ZIP: Case(kept_zip, epochs=1),
    KEPT_TAR: Case(kept_tar, epochs=1, count=IN_ONE_TAR),
    WEBDATASET: Case(loaders.webdataset, epochs=1),
    INDEXING: Case(IndexingAndReading, epochs=1),
    WEBDATASET_MANY: Case(partial(loaders.webdataset, shards=MANY_SHARDS), epochs=1),
}
# Their workers open the archive in the first epoch, so the second is the one that counts. Latency
# alone decides their rate, so one round tells it.
SERIAL_CASES = {
    REMOTEZIP: Case(remotezip, epochs=2, count=FEW),
    RATARMOUNT: Case(ratarmount, epochs=2, count=FEW),
}


def write_zip(root: Path) -> None:
    (root / "zips").mkdir()
    with zipfile.ZipFile(root / "zips/objects.zip", "w") as archive:
        for number in range(OBJECTS):
            archive.writestr(key(number), epochs.content(number))


def compare_epochs() -> None:
    with epochs.objects() as root:
        write_zip(root)
        loaders.write_tars(root)
        loaders.write_tars(root, MANY_SHARDS)
        loaders.write_tars(root, shards=1, count=IN_ONE_TAR)
        runs = epochs.compare(root, CASES) | epochs.compare(root, SERIAL_CASES, rounds=1)
        with epochs.https_server(root, cloud=True, static=True) as server:
            seconds, requests = epochs.in_new_process(time_tar_opening, server)
    results = {name: each[-1] for name, each in runs.items()}
    table(
        "Shuffled epochs over the members of archives",
        [
            "",
            "Samples a second",
            "CPU ms a sample",
            "The server's",
            "Requests",
            "Bytes, of its size",
        ],
        [(name, *figures_of(epoch)) for name, epoch in results.items()],
    )
    print(
        f"\nA TarFile of {IN_ONE_TAR:,} members opens in {seconds:.1f} s, by {requests} requests."
    )

    def ratio(name: str, other: str) -> float:
        return results[name].per_second / results[other].per_second

    for name, peer in [(ZIP, REMOTEZIP), (TARS, RATARMOUNT)]:
        target(f"{name} / loose objects", ratio(name, LOOSE), at_least=0.9)
        target(f"{name} / {peer}", ratio(name, peer), at_least=10)
        target(f"{name} / WebDataset's first epoch", ratio(name, WEBDATASET), at_least=1.5)
    for name in (ZIP, TARS, KEPT_ZIP, KEPT_TAR):
        target(f"{name}: requests a sample", results[name].requests, at_most=1.05)
        target(f"{name}: bytes a sample, of its size", results[name].bytes / SIZE, at_most=1.05)
    target(f"{INDEXING} / WebDataset, time", ratio(WEBDATASET_MANY, INDEXING), at_most=1.2)


def figures_of(epoch: Epoch) -> tuple[float, ...]:
    return epoch.per_second, epoch.cpu_ms, epoch.server_cpu_ms, epoch.requests, epoch.bytes / SIZE


def picture(number: int) -> str:
    """Named as in COCO, so that a million make a directory of 72 MB."""
    return f"train2017/{number:012}.jpg"


def write_pictures(path: Path, count: int) -> None:
    """Each member holds its own name. They lie in no order, as in a zip of a real folder."""
    with zipfile.ZipFile(path, "w") as archive:
        for number in random.Random(0).sample(range(count), count):
            archive.writestr(zipfile.ZipInfo(picture(number)), picture(number))


class Pictures:
    """Opens a zip of `write_pictures` in one of the two ways, and reads its first member."""

    def __init__(self, way: str, url: str, endpoint: str, count: int) -> None:
        self.count = count
        if way == "mount":
            root = lazyres.mount(url, endpoint_url=endpoint)
            self.read = lambda name: Path(root, name).read_bytes()
        else:
            self.read = open_store(url, endpoint).read
        self[0]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        if self.read(picture(index)) != picture(index).encode():
            raise AssertionError(f"wrong bytes for {picture(index)}")
        return index


class Opening(NamedTuple):
    seconds: float
    #: Of the training process and its workers together.
    memory_mb: float


def open_pictures(server: Endpoint, cache_folder: str, way: str, count: int) -> Opening:
    os.environ["LAZYRES_CACHE_DIR"] = cache_folder
    Pictures(way, "s3://zips/1.zip", server.url, 1)  # for the imports and the patches
    started = time.perf_counter()
    dataset = Pictures(way, f"s3://zips/{count}.zip", server.url, count)
    seconds = time.perf_counter() - started

    order = random.Random(0).sample(range(count), MEMBERS_READ)
    # With a fixed number in flight, threads and connections take the same memory for any zip.
    options = {**OPTIONS, "concurrency": 32, "persistent_workers": True}
    loader = lazyres.DataLoader(dataset, sampler=order, **options)
    if torch.cat(list(loader)).tolist() != order:
        raise AssertionError("the epoch is not in the sampler's order")
    this = psutil.Process()
    return Opening(seconds, total_pss_mb([this, *this.children(recursive=True)]))


def run_jobs(server: Endpoint, way: str, *counts: int) -> list[Opening]:
    """One job after another, with a cache folder that is empty for the first."""
    with tempfile.TemporaryDirectory() as folder:
        return [epochs.in_new_process(open_pictures, server, folder, way, n) for n in counts]


def time_openings(server: Endpoint, way: str) -> list[float]:
    """The seconds of a first job and of a later one, and the memory beyond that for a small zip."""
    [small] = run_jobs(server, way, MEMBERS_READ)
    runs = []
    for _ in range(ROUNDS):
        first, again = run_jobs(server, way, MEMBERS, MEMBERS)
        added_mb = max(first.memory_mb, again.memory_mb) - small.memory_mb
        runs.append((first.seconds, again.seconds, added_mb))
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


def compare_openings() -> None:
    with tempfile.TemporaryDirectory() as root:
        Path(root, "zips").mkdir()
        for count in {1, MEMBERS_READ, MEMBERS}:
            epochs.in_new_process(write_pictures, Path(root, f"zips/{count}.zip"), count)
        with epochs.https_server(root, cloud=True, static=True) as server:
            rows = [(way, *time_openings(server, way)) for way in ("object_store", "mount")]
    title = f"A zip of {MEMBERS:,} members"
    table(title, ["Through", "Opening, s", "Again, in a new job", "MB for all workers"], rows)
    for way, first, again, memory_mb in rows:
        target(f"{title}, {way}: seconds to open", first, at_most=5)
        target(f"{title}, {way}: seconds to open again", again, at_most=0.5)
        target(f"{title}, {way}: MB for all workers", memory_mb, at_most=120)


def main() -> None:
    # All rounds share a cache folder of their own, so that the tars are indexed once.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, LAZYRES_CACHE_DIR=folder),
    ):
        compare_epochs()
    compare_openings()
