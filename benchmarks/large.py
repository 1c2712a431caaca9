"""Large objects at 90 MB/s a connection: ranges side by side, and one copy in memory."""

from __future__ import annotations

import functools
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import boto3

import lazyres
from benchmarks.epochs import https_server
from benchmarks.harness import interleave, table, target

HUGE, LARGE, COUNT = 256_000_000, 16_000_000, 32


class Objects:
    store = lazyres.object_store("s3://data", endpoint_url=lambda self: self.endpoint)

    def __init__(self, endpoint):
        self.endpoint = endpoint


def measure(by_boto3, endpoint, keys, crc):
    """Seconds, and the peak memory added for each byte read."""
    client, objects = boto3.client("s3", endpoint_url=endpoint), Objects(endpoint)

    def read(keys):
        if by_boto3:
            return [client.get_object(Bucket="data", Key=key)["Body"].read() for key in keys]
        return objects.store.read_many(keys)

    read(["small"])
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    results = read(keys)
    seconds = time.perf_counter() - started
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    if [zlib.crc32(data) for data in results] != [crc] * len(keys):
        raise AssertionError("an object is wrong")
    return seconds, grown * 1024 / sum(map(len, results))


def in_new_process(*arguments):
    """A forked process's peak starts at its present size."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(measure, *arguments).result()


def write(path, size):
    path.write_bytes(data := os.urandom(size))
    return zlib.crc32(data)


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        (data := Path(root, "data")).mkdir()
        write(data / "small", 1000)
        huge, large = write(data / "huge", HUGE), write(data / "large", LARGE)
        with https_server(root, cloud=True) as server:
            reads = {
                "256 MB, one GET of boto3": (True, server.url, ["huge"], huge),
                "256 MB, object_store": (False, server.url, ["huge"], huge),
                "32 of 16 MB, read_many": (False, server.url, ["large"] * COUNT, large),
            }
            cases = {name: functools.partial(in_new_process, *read) for name, read in reads.items()}
            runs = interleave(cases)
    one_get, split, many = rows = [
        (name, statistics.median(s for s, _ in results), max(peak for _, peak in results))
        for name, results in runs.items()
    ]
    table("Large objects, cloud profile", ["Read", "Seconds", "Peak memory over size"], rows)
    target("One 256 MB object, over one GET", one_get[1] / split[1], at_least=3)
    target("One 256 MB object, peak memory over its size", split[2], at_most=1.3)
    target("32 objects of 16 MB, peak memory over their size", many[2], at_most=1.3)
