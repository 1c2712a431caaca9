"""Listing a million keys at 100 ms a page, against boto3's paginator."""

from __future__ import annotations

import itertools
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import boto3

import lazyres
from benchmarks.harness import table, target
from testbed import s3_store, slow_s3

KEYS, DELAY_MS = 1_000_000, 100
SHAPES = ("flat", "hashes", "folders")
# The paginator takes one page after another, each in the same time, so a tenth tells its rate.
PAGINATED = KEYS // 10


class Keys:
    store = lazyres.object_store(lambda self: self.url, endpoint_url=lambda self: self.endpoint)

    def __init__(self, endpoint: str, bucket: str) -> None:
        self.endpoint, self.url = endpoint, f"s3://{bucket}"


def measure(server: slow_s3.Endpoint, shape: str, count: int) -> tuple[float, float, int]:
    """Seconds, the peak memory added in MB, and requests."""
    keys = Keys(server.url, f"{s3_store.GENERATED}{shape}-{count}")
    keys.store.list("none")  # the server makes its keys, and the client its connection
    requests = server.stats()["list"]
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    listed = keys.store.list()
    seconds = time.perf_counter() - started
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    if listed != s3_store.generated_keys(shape, count):
        raise AssertionError("the listing is wrong")
    return seconds, grown / 1000, server.stats()["list"] - requests


def in_new_process(server: slow_s3.Endpoint, shape: str, count: int) -> tuple[float, float, int]:
    """A forked process's peak starts at its present size."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(measure, server, shape, count).result()


def paginator_rate(server: slow_s3.Endpoint, shape: str) -> float:
    paginator = boto3.client("s3", endpoint_url=server.url).get_paginator("list_objects_v2")
    pages = iter(paginator.paginate(Bucket=f"{s3_store.GENERATED}{shape}-{KEYS}"))
    next(pages)
    started = time.perf_counter()
    count = sum(len(page["Contents"]) for page in itertools.islice(pages, PAGINATED // 1000))
    return count / (time.perf_counter() - started)


def main() -> None:
    with tempfile.TemporaryDirectory() as root, slow_s3.running(root, delay_ms=DELAY_MS) as server:
        tenth = in_new_process(server, "folders", KEYS // 10)
        ours = {shape: in_new_process(server, shape, KEYS) for shape in SHAPES}
        theirs = {shape: paginator_rate(server, shape) for shape in SHAPES}
    table(
        f"Listing {KEYS:,} keys, {DELAY_MS} ms a page",
        ["Names", "Paginator, keys a second", "object_store", "Seconds", "MB added", "Requests"],
        [(shape, theirs[shape], KEYS / ours[shape][0], *ours[shape]) for shape in SHAPES],
    )
    for shape in SHAPES:
        speedup = KEYS / ours[shape][0] / theirs[shape]
        target(f"Listing a million keys ({shape}), over boto3's paginator", speedup, at_least=5)
    target("Listing ten times the keys, time", ours["folders"][0] / tenth[0], at_most=15)
    target("Listing ten times the keys, memory", ours["folders"][1] / tenth[1], at_most=15)
