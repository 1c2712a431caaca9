"""The contenders of `epochs`: lazyres, and each rival at its best settings.

All have two workers and batches of 32. lazyres has its default arguments, so each epoch starts new
workers. A rival's are persistent, and it is imported in its own process only. Its stock loader may
queue eight batches a worker and hand them over in any order, so that one worker's slow request
never holds up the other.
"""

from __future__ import annotations

import asyncio
import functools
import io
import os
import random
import tarfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import lazyres
from benchmarks.epochs import OBJECTS, SIZE, Shuffle, Source, content, key, number_of

WORKERS, BATCH = 2, 32
OPTIONS: dict[str, Any] = {"batch_size": BATCH, "num_workers": WORKERS}
PERSISTENT = {
    **OPTIONS,
    "persistent_workers": True,
    "multiprocessing_context": "fork",
    "timeout": 120,
}
RIVAL_OPTIONS = {**PERSISTENT, "prefetch_factor": 8, "in_order": False}
SHARDS = 16  # of 51 MB. Fewer would leave litdata's workers nothing to download side by side.


def ours(
    source: Source,
    concurrency: int | str = "auto",
    stock: bool = False,
    persistent: bool = False,
    **options: Any,
) -> DataLoader[int]:
    """`options` are those of `object_store`."""
    if "cache" in options:
        options["cache_dir"] = source.scratch

    class Objects(lazyres.LazyDataset[int]):
        store = lazyres.object_store("s3://raw", endpoint_url=source.url, **options)

        def __init__(self) -> None:
            self.keys = self.store.list()[: source.count]

        def __len__(self) -> int:
            return len(self.keys)

        def __getitem__(self, index: int) -> int:
            if number_of(self.store[self.keys[index]]) != index:
                raise AssertionError(f"another object's bytes for {index}")
            return index

    settings = {**OPTIONS, "sampler": Shuffle(source.count), "persistent_workers": persistent}
    if stock:
        return DataLoader(lazyres.Concurrent(Objects(), concurrency), **settings)
    return lazyres.DataLoader(Objects(), concurrency=concurrency, **settings)


def ours_and_a_write(source: Source) -> DataLoader[int]:
    """The least that any cache must do: each worker appends what it reads to a file of its own."""

    class Objects(lazyres.LazyDataset[int]):
        store = lazyres.object_store("s3://raw", endpoint_url=source.url)
        file = lazyres.LazyResource(lambda _: open(f"{source.scratch}/{os.getpid()}", "ab", 0))  # noqa: SIM115

        def __len__(self) -> int:
            return source.count

        def __getitem__(self, index: int) -> int:
            self.file.write(data := self.store[key(index)])
            return number_of(data)

    (dataset := Objects()).store.list()  # as `ours` does, which spares the workers their imports
    return lazyres.DataLoader(dataset, sampler=Shuffle(source.count), concurrency="auto", **OPTIONS)


def local_folder(source: Source) -> DataLoader[int]:
    class Files(Dataset[int]):
        def __len__(self) -> int:
            return source.count

        def __getitem__(self, index: int) -> int:
            with open(f"{source.root}/raw/{key(index)}", "rb") as file:
                return number_of(file.read())

    return DataLoader(Files(), shuffle=True, **PERSISTENT)


class SpdlPipeline:
    """One share of each epoch, by obstore's async GET on uvloop, in order of arrival."""

    def __init__(self, source: Source, in_flight: int, shares: int) -> None:
        import obstore  # noqa: F401  (or each worker would import these on the clock)
        import spdl.pipeline  # noqa: F401
        import uvloop

        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        self.source = source
        self.in_flight = in_flight
        self.shares = shares
        self.epoch = 0

    @functools.cached_property
    def store(self) -> Any:
        import obstore

        return obstore.store.S3Store("raw", endpoint=self.source.url)

    async def numbers(self) -> AsyncIterator[int]:  # a plain iterable would get a thread
        order = random.Random(self.epoch).sample(range(self.source.count), self.source.count)
        worker = get_worker_info()
        for number in order[worker.id if worker else 0 :: self.shares]:
            yield number

    async def fetch(self, number: int) -> int:
        response = await self.store.get_async(key(number))
        return number_of(await response.bytes_async())

    def __iter__(self) -> Iterator[torch.Tensor]:
        from spdl.pipeline import AsyncQueue, PipelineBuilder

        self.epoch += 1
        builder = PipelineBuilder().add_source(self.numbers())
        builder.pipe(self.fetch, concurrency=self.in_flight).aggregate(BATCH).add_sink(8)
        pipeline = builder.build(
            num_threads=1,
            max_failures=0,
            queue_class=AsyncQueue,  # this and the next turn its statistics off
            task_hook_factory=lambda _: [],
            use_thread_output_queue=True,
        )
        with pipeline.auto_stop():
            yield from map(torch.tensor, pipeline)


def spdl_in_workers(source: Source, in_flight: int) -> DataLoader[Any]:
    """A pipeline in each worker of the stock loader."""

    class Batches(SpdlPipeline, IterableDataset[torch.Tensor]):
        pass

    return DataLoader(Batches(source, in_flight, WORKERS), **{**RIVAL_OPTIONS, "batch_size": None})


def spdl_alone(source: Source, in_flight: int) -> SpdlPipeline:
    """One pipeline in the training process, with no loader."""
    return SpdlPipeline(source, in_flight, shares=1)


def _litdata() -> Any:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata
    import obstore  # noqa: F401  (or each worker would import it on the clock)

    return litdata


def _numbers(samples: list[bytes]) -> torch.Tensor:
    return torch.tensor([number_of(sample) for sample in samples])


def litdata_raw(source: Source, batch_size: int = BATCH, **options: Any) -> DataLoader[Any]:
    """`options` are those of `StreamingRawDataset`, which runs on uvloop.

    It reads ahead only in an unshuffled epoch, so what it has in flight is one batch. The bytes are
    compared in `collate_fn`, since a `transform` would cost each sample a change of thread.
    """
    litdata = _litdata()

    class Index:  # its own would be uploaded to the bucket
        def build_or_load_index(self, url: str, *_: Any) -> list[Any]:
            file = litdata.raw.indexer.FileMetadata
            return [file(f"{url}/{key(number)}", SIZE) for number in range(source.count)]

    dataset = litdata.StreamingRawDataset(
        "s3://raw", source.scratch, Index(), {"endpoint_url": source.url}, **options
    )
    settings = {**RIVAL_OPTIONS, "batch_size": batch_size}
    return DataLoader(dataset, shuffle=True, collate_fn=_numbers, **settings)


def litdata_chunks(source: Source) -> DataLoader[Any]:
    litdata = _litdata()
    dataset = litdata.StreamingDataset(
        "s3://chunks",
        source.scratch,
        shuffle=True,
        storage_options={"endpoint_url": source.url},
        max_pre_download=SHARDS // WORKERS,
    )
    return litdata.StreamingDataLoader(dataset, collate_fn=_numbers, **RIVAL_OPTIONS)


def webdataset(source: Source, cache: bool = False, shards: int = SHARDS) -> DataLoader[Any]:
    import webdataset as wds

    urls = [f"{source.url}/tars-{shards}/{shard}.tar" for shard in range(shards)]
    dataset = wds.WebDataset(urls, shardshuffle=shards, cache_dir=source.scratch if cache else None)
    # Numbers, not bytes, wait in the shuffle buffer, which spares it 100 MB.
    numbers = dataset.map(lambda sample: number_of(sample["bin"])).shuffle(1000)
    return DataLoader(numbers, **RIVAL_OPTIONS)


def write_chunks(root: Path) -> None:
    """The objects as `litdata.optimize` repacks them, by the writer that it uses."""
    (root / "chunks").mkdir()
    writer = _litdata().streaming.Cache(str(root / "chunks"), chunk_size=OBJECTS // SHARDS)
    for number in range(OBJECTS):
        writer[number] = content(number)
    writer.done()
    writer.merge()


def write_tars(root: Path, shards: int = SHARDS, count: int = OBJECTS) -> None:
    """Deal the first `count` objects out to the shards of the bucket "tars-SHARDS"."""
    (root / f"tars-{shards}").mkdir()
    for shard in range(shards):
        with tarfile.open(root / f"tars-{shards}" / f"{shard}.tar", "w") as tar:
            for number in range(shard, count, shards):
                member = tarfile.TarInfo(f"{key(number)}.bin")
                member.size = SIZE
                tar.addfile(member, io.BytesIO(content(number)))
