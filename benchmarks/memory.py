"""Samples of 16 MB on the cloud profile: `max_bytes` bounds what a worker reads ahead."""

from __future__ import annotations

import random
import resource
import tempfile
import time
from pathlib import Path

import psutil

import lazyres
from benchmarks import epochs, loaders
from benchmarks.harness import interleave, table, target

FILES, SAMPLES, SIZE, BATCH = 8, 128, 16_000_000, 2


def measure(url: str, concurrency: int | str) -> tuple[float, float]:
    """Samples a second, and the most memory that one worker added, in MB."""
    noise, at_start = random.Random(0).randbytes(SIZE + FILES), []

    class Samples(lazyres.LazyDataset[bytes]):
        store = lazyres.object_store("s3://large", endpoint_url=url)

        def __len__(self) -> int:
            return SAMPLES

        def __getitem__(self, index: int) -> bytes:
            data = self.store[str(index % FILES)]
            if len(data) != SIZE or not noise.startswith(data, index % FILES):
                raise AssertionError(f"wrong bytes for {index}")
            return data

    def added(samples: list[bytes]) -> float:
        """The `collate_fn`, so a sample keeps its bytes until its batch is due."""
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - at_start[0]) / 1e6

    dataset = Samples()
    dataset.store.list()  # as a dataset does, and so boto3 is imported before the fork
    loader = lazyres.DataLoader(
        lazyres.Concurrent(dataset, concurrency, max_bytes="128MB"),
        shuffle=True,
        collate_fn=added,
        worker_init_fn=lambda _: at_start.append(psutil.Process().memory_info().rss),
        multiprocessing_context="fork",
        **{**loaders.OPTIONS, "batch_size": BATCH},
    )
    started = time.perf_counter()
    most = max(loader)
    return SAMPLES / (time.perf_counter() - started), most


def main() -> None:
    noise = random.Random(0).randbytes(SIZE + FILES)
    with tempfile.TemporaryDirectory() as root:
        Path(root, "large").mkdir()
        for number in range(FILES):
            Path(root, "large", str(number)).write_bytes(noise[number : number + SIZE])
        with epochs.https_server(root, cloud=True) as server:
            cases = {
                name: lambda n=concurrency: epochs.in_new_process(measure, server.url, n)
                for name, concurrency in [('"auto", max_bytes="128MB"', "auto"), ("32", 32)]
            }
            runs = interleave(cases, epochs.ROUNDS)
    rows = [(name, *max(results, key=lambda run: run[1])) for name, results in runs.items()]
    header = ["concurrency", "Samples a second", "MB that a worker added"]
    table(f"Samples of 16 MB in batches of {BATCH}: the round with the most memory", header, rows)
    target('16 MB samples, max_bytes="128MB": MB that a worker added', rows[0][2], at_most=256)
