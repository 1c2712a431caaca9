"""Whole jobs on the cloud profile over HTTPS: fetch, decode, collate, and a step that takes time.

lazyres runs a dataset for local files on a mount, with `concurrency="auto"` and no other option.
Each contender runs one shuffled epoch in a new process.
"""

from __future__ import annotations

import asyncio
import functools
import json
import random
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils import data

import lazyres
from benchmarks import workloads
from benchmarks.epochs import ROUNDS, https_server, in_new_process
from benchmarks.harness import medians, table
from benchmarks.workloads import Kind

BUCKET = "samples"
DISTINCT = 64
WORKERS = 2


class Job(NamedTuple):
    kind: Kind
    batch_size: int
    batches: int
    #: The training loop sleeps for this long, as it would wait for a GPU.
    step_seconds: float
    #: For each of SPDL's threads that decode: the best of four settings that were tried.
    in_flight: int

    @property
    def samples(self) -> int:
        return self.batches * self.batch_size


JOBS = {
    "64 JPEGs": Job(workloads.JPEGS, 64, 48, 0.05, in_flight=64),
    "64 feature rows": Job(workloads.FEATURES, 64, 96, 0.02, in_flight=128),
    "8 video clips": Job(workloads.CLIPS, 8, 64, 0.04, in_flight=16),
}


class Files(data.Dataset[Any]):
    def __init__(self, job: Job, folder: str) -> None:
        self.decode = job.kind.decode
        self.paths = [f"{folder}/{index % DISTINCT}" for index in range(job.samples)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        with open(self.paths[index], "rb") as file:
            return self.decode(file.read()), index


def on_mount(job: Job, root: str, endpoint: str) -> Any:
    dataset = Files(job, lazyres.mount(f"s3://{BUCKET}", endpoint_url=endpoint))
    return lazyres.DataLoader(
        dataset, job.batch_size, shuffle=True, num_workers=WORKERS, concurrency="auto"
    )


def on_local_folder(job: Job, root: str, endpoint: str) -> Any:
    dataset = Files(job, f"{root}/{BUCKET}")
    return data.DataLoader(dataset, job.batch_size, shuffle=True, num_workers=WORKERS)


class SpdlPipeline(data.IterableDataset[Any]):
    """obstore's async GET on uvloop, then threads that decode and collate, in order of arrival."""

    def __init__(self, job: Job, endpoint: str, threads: int) -> None:
        import obstore  # noqa: F401  (or each worker would import these on the clock)
        import spdl.pipeline  # noqa: F401
        import uvloop

        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        self.job = job
        self.endpoint = endpoint
        self.threads = threads

    @functools.cached_property
    def store(self) -> Any:
        import obstore

        return obstore.store.S3Store(BUCKET, endpoint=self.endpoint)

    async def indices(self) -> AsyncIterator[int]:
        order = random.Random(0).sample(range(self.job.samples), self.job.samples)
        worker = data.get_worker_info()
        for index in order if worker is None else order[worker.id :: WORKERS]:
            yield index

    async def fetch(self, index: int) -> tuple[Any, int]:
        response = await self.store.get_async(str(index % DISTINCT))
        return await response.bytes_async(), index

    def decode(self, fetched: tuple[Any, int]) -> tuple[Any, int]:
        stored, index = fetched
        return self.job.kind.decode(stored), index

    def __iter__(self) -> Iterator[Any]:
        from spdl.pipeline import AsyncQueue, PipelineBuilder

        builder = PipelineBuilder().add_source(self.indices())
        builder.pipe(self.fetch, concurrency=self.job.in_flight * self.threads)
        builder.pipe(self.decode, concurrency=self.threads)
        builder.aggregate(self.job.batch_size).pipe(data.default_collate).add_sink(2)
        pipeline = builder.build(
            num_threads=self.threads + 1,
            max_failures=0,
            queue_class=AsyncQueue,  # this and the next turn its statistics off
            task_hook_factory=lambda _: [],
            use_thread_output_queue=True,
        )
        with pipeline.auto_stop():
            yield from pipeline


def spdl_in_workers(job: Job, root: str, endpoint: str) -> Any:
    pipeline = SpdlPipeline(job, endpoint, threads=1)
    return data.DataLoader(pipeline, None, num_workers=WORKERS, in_order=False)


def spdl_alone(job: Job, root: str, endpoint: str) -> Any:
    return SpdlPipeline(job, endpoint, threads=WORKERS)


CONTENDERS = {
    "lazyres": on_mount,
    "SPDL in workers": spdl_in_workers,
    "SPDL on threads": spdl_alone,
    "Stock loader, local folder": on_local_folder,
}


def per_second(name: str, job: Job, root: str, endpoint: str) -> float:
    workloads.imagenet_transform()  # as a script would, at its top
    batches = CONTENDERS[name](job, root, endpoint)
    trained = workloads.train(batches, job.samples, job.step_seconds)
    workloads.check_sums(job.kind, trained.sums, DISTINCT)
    return trained.per_second


def measure(job: Job) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as root:
        Path(root, BUCKET).mkdir()
        for number in range(DISTINCT):
            Path(root, BUCKET, str(number)).write_bytes(job.kind.encode(number))
        with https_server(root, static=True, cloud=True) as server:
            run = functools.partial(functools.partial, in_new_process, per_second)
            return medians({name: run(name, job, root, server.url) for name in CONTENDERS}, ROUNDS)


def main() -> None:
    rows = []
    for title, speeds in workloads.run_with_torchvision(__name__).items():
        job = JOBS[title]
        step_alone = job.batch_size / job.step_seconds
        rows.append((title, round(job.step_seconds * 1000), step_alone, *speeds.values()))
    header = ["Batch", "Step, ms", "The step alone", *CONTENDERS]
    table("Samples a second of whole jobs on the cloud profile", header, rows)


if __name__ == "__main__":
    print(json.dumps({title: measure(job) for title, job in JOBS.items()}))
