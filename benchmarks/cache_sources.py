"""With a file for each sample: what a sample costs as the cache's sources grow tenfold."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import lazyres
from benchmarks import epochs
from benchmarks.harness import table, target

FEW = 300
MANY = 3000
#: The runs with few sources are short, so their median is taken.
ROUNDS = {FEW: 3, MANY: 1}
#: A little less than a sample's file takes in the cache, so that the first job fills it.
BYTES_A_SOURCE = 24_000
STAGES = ["Filling an empty cache", "In a cache that an ended job has filled"]


class Sample(lazyres.LazyMixin):
    file = lazyres.h5_file(
        lambda self: self.url,
        storage_options=lambda self: {"endpoint_url": self.endpoint},
        cache=lambda self: self.cache,
        cache_dir=lambda self: self.cache_dir,
    )

    def __init__(self, url: str, endpoint: str, cache: int, cache_dir: str) -> None:
        self.url = url
        self.endpoint = endpoint
        self.cache = cache
        self.cache_dir = cache_dir


def _cpu_ms_a_sample(url: str, endpoint: str, count: int, cache_dir: str) -> float:
    """Read each file once. The first one imports the libraries, and is not timed."""
    size = count * BYTES_A_SOURCE
    samples = [Sample(f"{url}/{i}.h5", endpoint, size, cache_dir) for i in range(count)]
    for number, sample in enumerate(samples):
        if number == 1:
            started = time.process_time()
        if sample.file["x"][7] != 7:
            raise AssertionError("a sample is wrong")
    return (time.process_time() - started) / (count - 1) * 1000


def _two_jobs(endpoint: str, count: int) -> list[float]:
    with tempfile.TemporaryDirectory() as cache_dir:
        return [
            epochs.in_new_process(_cpu_ms_a_sample, url, endpoint, count, cache_dir)
            for url in ("s3://old", "s3://new")
        ]


def _write_files(root: Path) -> None:
    with h5py.File(root / "one.h5", "w") as file:
        file["x"] = np.arange(2000)
    for bucket in ("old", "new"):
        (root / bucket).mkdir()
        for number in range(MANY):
            os.link(root / "one.h5", root / bucket / f"{number}.h5")


def main() -> None:
    costs = {}
    with tempfile.TemporaryDirectory() as name:
        _write_files(Path(name))
        with epochs.https_server(Path(name)) as server:
            for count, rounds in ROUNDS.items():
                runs = [_two_jobs(server.url, count) for _ in range(rounds)]
                costs[count] = [statistics.median(stage) for stage in zip(*runs, strict=True)]
    rows = zip(STAGES, costs[FEW], costs[MANY], strict=True)
    table("CPU ms a sample, with a file for each", ["", "300 sources", "3,000 sources"], rows)
    name = "A sample's cost with 3,000 sources in a full cache, over that with 300"
    target(name, costs[MANY][1] / costs[FEW][1], at_most=1.5)
