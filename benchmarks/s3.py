"""Objects of 100 KB at 20 ms over HTTPS: a fixed `concurrency` against the plain S3 clients."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from torch.utils.data import DataLoader

import lazyres
from benchmarks import s3_readers as readers
from benchmarks.epochs import ROUNDS, https_server
from benchmarks.harness import interleave, table, target, total_pss_mb
from benchmarks.workloads import JPEGS

OBJECTS, SIZE = 128, 100_000
WARM_UP_SECONDS, SECONDS = 0.5, 2.0


class Case(NamedTuple):
    dataset: Callable[..., Any]
    loader: type[DataLoader[Any]] = DataLoader
    workers: int = 2
    batch_size: int = 32


class Result(NamedTuple):
    per_second: float
    cpu_ms: float
    total_mb: float
    workers_mb: float


CASES = {
    "object_store, lazyres.DataLoader": Case(readers.concurrent(readers.Store), lazyres.DataLoader),
    "object_store": Case(readers.concurrent(readers.Store)),
    "s3_client": Case(readers.concurrent(readers.Client)),
    "obstore, 32 threads": Case(readers.ObstoreThreads),
    "boto3, 32 threads": Case(readers.Boto3Threads),
    "s3fs, batched": Case(readers.S3fsBatches),
    "boto3, 16 workers": Case(readers.Boto3, workers=16),
    "boto3": Case(readers.Boto3),
    "s3torchconnector": Case(readers.connector),
}
FASTEST = ("object_store, lazyres.DataLoader", "obstore, 32 threads", "s3fs, batched")
SINGLES = {
    f"{name}, batch_size=1": CASES[name]._replace(batch_size=1)
    for name in ("object_store, lazyres.DataLoader", "s3torchconnector")
}


def measure(case: Case, *arguments: Any) -> Result:
    """The steady state of an endless epoch, timed over whole rounds of one batch a worker."""
    loader = case.loader(
        case.dataset(*arguments),
        case.batch_size,
        sampler=itertools.cycle(range(OBJECTS)),
        num_workers=case.workers,
        multiprocessing_context="fork",
        timeout=120,
    )
    batches = iter(loader)
    workers = [psutil.Process(worker.pid) for worker in batches._workers]
    everyone = [psutil.Process(), *workers]

    def run(seconds: float) -> tuple[int, float]:
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds or not count:
            count += sum(len(next(batches)) for _ in workers)
        return count, elapsed

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in everyone)

    run(0), run(WARM_UP_SECONDS)
    before = cpu_seconds()
    count, elapsed = run(SECONDS)
    cpu = cpu_seconds() - before
    return Result(
        count / elapsed, cpu / count * 1000, total_pss_mb(everyone), total_pss_mb(workers)
    )


def compare(cases: dict[str, Case], rounds: int, jpeg: bool = False) -> dict[str, Result]:
    objects = [(JPEGS.encode if jpeg else _noise)(number) for number in range(OBJECTS)]
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (root / readers.BUCKET).mkdir()
        for number, data in enumerate(objects):
            (root / readers.BUCKET / str(number)).write_bytes(data)
        server = stack.enter_context(https_server(root, delay_ms=20))
        arguments = server, objects, jpeg
        runs = interleave(
            {name: functools.partial(measure, case, *arguments) for name, case in cases.items()},
            rounds,
        )
    return {name: Result(*map(statistics.median, zip(*runs[name], strict=True))) for name in runs}


def report(title: str, results: Iterable[tuple[str, Result]]) -> None:
    header = ["", "Samples a second", "CPU ms a sample", "PSS, MB", "of which workers"]
    table(title, header, [(name, *result) for name, result in results])


def _noise(seed: int) -> bytes:
    return random.Random(seed).randbytes(SIZE)


def main() -> None:
    results = compare({**CASES, **SINGLES}, rounds=ROUNDS + 2)
    report("S3 at 20 ms", results.items())
    for ours, theirs, bound in [
        ("object_store", "boto3", 16),
        ("s3_client", "boto3", 8),
        ("s3_client", "boto3, 32 threads", 0.9),
        ("object_store, lazyres.DataLoader", "s3torchconnector", 20),
        ("object_store, lazyres.DataLoader", "obstore, 32 threads", 1),
        ("object_store", "s3torchconnector", 20),
        ("object_store", "obstore, 32 threads", 1),
        (*SINGLES, 8),
        ("object_store", "boto3, 16 workers", 1),
    ]:
        ratio = results[ours].per_second / results[theirs].per_second
        target(f"{ours} / {theirs}", ratio, at_least=bound)
    memory = results["object_store"].total_mb / results["boto3, 16 workers"].total_mb
    target("object_store / boto3, 16 workers: PSS of all processes", memory, at_most=0.25)
    fastest = {name: CASES[name] for name in FASTEST}
    report("S3 at 20 ms, JPEG", compare(fastest, ROUNDS, jpeg=True).items())
