"""A long run with faults on: no wrong sample, and nothing grows. Then a worker is killed."""

from __future__ import annotations

import gc
import random
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
from botocore.config import Config
from torch.utils.data import DataLoader

import lazyres
from benchmarks.epochs import https_server
from benchmarks.harness import table, target
from lazyres._runtime.window import LARGEST_WINDOW

OBJECTS, SIZE, EPOCHS = 2000, 20_000, 50
FAULTS = {"503": 0.05, "reset": 0.05, "truncate": 0.048, "stall": 0.002}
# Half a second, not five: the run has hundreds of stalls to sit out.
OPTIONS = {"endpoint_url": lambda self: self.endpoint, "config": Config(read_timeout=0.5)}
# Under "auto" a thousand requests may queue at the server, which then takes longer than that.
PATIENT = {**OPTIONS, "config": Config(read_timeout=2)}
CACHE_BYTES = OBJECTS * SIZE // 3
LOADER = {"batch_size": 32, "shuffle": True, "num_workers": 4, "collate_fn": list}
LOADER["multiprocessing_context"] = "fork"


def content(index: int) -> bytes:
    return random.Random(index).randbytes(SIZE)


class Objects(lazyres.LazyDataset[tuple[int, bytes]]):
    store = lazyres.object_store("s3://bucket", **OPTIONS)
    s3 = lazyres.s3_client(**OPTIONS)

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint

    def __len__(self) -> int:
        return OBJECTS

    def __getitem__(self, index: int) -> tuple[int, bytes]:
        if index % 8:
            return index, self.store[str(index)]
        return index, self.s3.get_object(Bucket="bucket", Key=str(index))["Body"].read()


class CachedObjects(Objects):
    """A third of the data fits, so every epoch has both hits and faults."""

    store = lazyres.object_store(
        "s3://bucket", cache=CACHE_BYTES, cache_dir=lambda self: self.cache_dir, **PATIENT
    )
    s3 = lazyres.s3_client(**PATIENT)

    def __init__(self, endpoint: str, cache_dir: Path) -> None:
        self.endpoint, self.cache_dir = endpoint, cache_dir


def usage(processes: Iterable[psutil.Process]) -> tuple[float, ...]:
    each = [(p.num_threads(), p.num_fds(), p.memory_info().rss / 1e6) for p in processes]
    return tuple(map(sum, zip(*each, strict=True)))


def soak(name: str, loader: DataLoader[Any], expected: list[tuple[int, bytes]]) -> None:
    wrong, history = 0, []
    for _ in range(EPOCHS):
        samples = sorted(sample for batch in loader for sample in batch)
        wrong += sum(got != wanted for got, wanted in zip(samples, expected, strict=True))
        del samples
        gc.collect()
        workers = loader._iterator._workers if loader.persistent_workers else []
        history.append(usage([psutil.Process(), *(psutil.Process(w.pid) for w in workers)]))
    # Connection pools fill up over the first epochs, so the last third is held against the second.
    third = EPOCHS // 3
    early, late = (
        [max(column) for column in zip(*part, strict=True)]
        for part in (history[third : 2 * third], history[2 * third :])
    )
    rows = [(f"epoch {number + 1}", *history[number]) for number in range(4, EPOCHS, 5)]
    rows += [("most in the second third", *early), ("most in the last third", *late)]
    table(f"{name}: {OBJECTS * EPOCHS:,} samples", ["", "Threads", "Descriptors", "RSS, MB"], rows)
    target(f"{name}: wrong samples", wrong, at_most=0)
    if loader.dataset.concurrency == "auto":
        # A worker keeps the threads and connections of its largest window so far, which may come
        # in any epoch. A leak of one for each ten faults would exceed these ceilings.
        most = loader.num_workers * LARGEST_WINDOW
        target(f"{name}: threads at the end", late[0], at_most=most + 20)
        target(f"{name}: descriptors at the end", late[1], at_most=most + 100)
    else:
        target(f"{name}: threads gained", late[0] - early[0], at_most=0)
        # Faults close connections and later requests reopen them, so the count wanders a little.
        target(f"{name}: descriptors, late / early", late[1] / early[1], at_most=1.1)
    target(f"{name}: memory, late / early", late[2] / early[2], at_most=1.02)


def seconds_to_notice_a_killed_worker(loader: DataLoader[Any]) -> float:
    batches = iter(loader)
    next(batches)
    started = time.perf_counter()
    try:
        batches._workers[0].kill()
        list(batches)
    except RuntimeError:
        return time.perf_counter() - started
    raise AssertionError("the epoch ended as if nothing had happened")


def soak_auto(root: str, expected: list[tuple[int, bytes]]) -> None:
    with https_server(root, delay_ms=2, faults=FAULTS, static=True) as server:
        dataset = lazyres.Concurrent(
            CachedObjects(server.url, cache := Path(root, "cache")), "auto"
        )
        loader = lazyres.DataLoader(dataset, persistent_workers=True, **LOADER)
        soak('lazyres.DataLoader, "auto" and the cache', loader, expected)
        used = sum(path.stat().st_blocks * 512 for path in cache.rglob("*"))
        target("The cache's disk / its size", used / CACHE_BYTES, at_most=1.05)


def soak_fixed(root: str, expected: list[tuple[int, bytes]]) -> None:
    with https_server(root, delay_ms=2, faults=FAULTS, static=True) as server:
        dataset = lazyres.Concurrent(Objects(server.url), 32)
        dataset[1]  # the parent has used its client before any fork
        persistent = lazyres.DataLoader(dataset, persistent_workers=True, **LOADER)
        soak("lazyres.DataLoader, persistent workers", persistent, expected)
        del persistent
        soak("Stock DataLoader, new workers each epoch", DataLoader(dataset, **LOADER), expected)
        seconds = seconds_to_notice_a_killed_worker(lazyres.DataLoader(dataset, **LOADER))
        target("Seconds until a killed worker is an error", seconds, at_most=10)
        table("The server's counts", ["", ""], sorted(server.stats().items()))


def main() -> None:
    expected = [(index, content(index)) for index in range(OBJECTS)]
    with tempfile.TemporaryDirectory() as root:
        Path(root, "bucket").mkdir()
        for index, data in expected:
            Path(root, "bucket", str(index)).write_bytes(data)
        soak_auto(root, expected)
        soak_fixed(root, expected)
