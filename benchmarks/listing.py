"""Listing 100,000 keys and 1,000,000: time and memory should grow in proportion."""

from __future__ import annotations

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lazyres
from benchmarks.harness import table, target
from testbed import slow_s3

SIZES = (100_000, 1_000_000)


class Keys:
    store = lazyres.object_store(lambda self: self.url, endpoint_url=lambda self: self.endpoint)

    def __init__(self, endpoint: str, count: int) -> None:
        self.endpoint, self.url = endpoint, f"s3://{slow_s3.GENERATED}{count}"


def measure(endpoint: str, count: int) -> tuple[int, float, float]:
    warm, keys = Keys(endpoint, 2000), Keys(endpoint, count)
    warm.store.list()
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    listed = keys.store.list()
    seconds = time.perf_counter() - started
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    if len(listed) != count or any(k != slow_s3.generated_key(n) for n, k in enumerate(listed)):
        raise AssertionError("the listing is wrong")
    return count, seconds, grown / 1000


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as root, slow_s3.running(Path(root)) as server:
        for count in SIZES:  # each in a forked process, whose peak starts at its present size
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                rows.append(process.submit(measure, server.url, count).result())
    table("Listing a bucket, no latency", ["Keys", "Seconds", "Peak memory added, MB"], rows)
    target("Listing ten times the keys, time", rows[1][1] / rows[0][1], at_most=15)
    target("Listing ten times the keys, memory", rows[1][2] / rows[0][2], at_most=15)
