"""Shuffled slices of 8 KB from one token file of 10 GB, on the cloud profile over HTTPS.

The file is sparse: only the slices that are read hold tokens, and each is compared in full.
"""

from __future__ import annotations

import functools
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

import lazyres
from benchmarks import epochs
from benchmarks.epochs import Case, Shuffle, Source
from benchmarks.harness import table, target
from benchmarks.loaders import OPTIONS, RIVAL_OPTIONS
from testbed.slow_s3 import Endpoint

BUCKET, KEY = "text", "train.bin"
FILE_TOKENS = 5_000_000_000
SLICE_TOKENS = 4096
SLICES = 4 * epochs.OBJECTS
# The rival takes a second for every 60. Its rate does not depend on the length of the epoch.
RIVAL_SLICES = 512

# Each slice lies somewhere in a stretch of its own, at no round offset.
_STRETCH = FILE_TOKENS // SLICES
_draws = random.Random(0)
STARTS = [n * _STRETCH + _draws.randrange(_STRETCH - SLICE_TOKENS) for n in range(SLICES)]
# A slice is this text, from the slice's number on.
_TEXT = np.random.default_rng(0).integers(0, 50_257, SLICES + SLICE_TOKENS, np.uint16)


def content(number: int) -> bytes:
    return _TEXT[number : number + SLICE_TOKENS].tobytes()


def write_tokens(root: Path) -> None:
    (root / BUCKET).mkdir()
    with open(root / BUCKET / KEY, "wb") as file:
        file.truncate(2 * FILE_TOKENS)
        for number, start in enumerate(STARTS):
            file.seek(2 * start)
            file.write(content(number))


class Slices(Dataset[int]):
    def __init__(self, url: str, count: int) -> None:
        self.url = url
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        tokens = self.read(STARTS[index], STARTS[index] + SLICE_TOKENS)
        if tokens.tobytes() != content(index):
            raise AssertionError(f"wrong tokens in the slice {index}")
        return index

    def read(self, start: int, stop: int) -> Any:
        raise NotImplementedError


class ByArray(Slices):
    tokens = lazyres.array(
        f"s3://{BUCKET}/{KEY}",
        dtype="uint16",
        storage_options=lambda self: {"endpoint_url": self.url},
    )

    def read(self, start: int, stop: int) -> Any:
        return self.tokens[start:stop]


class ByBoto3(Slices):
    @functools.cached_property
    def s3(self) -> Any:
        import boto3

        return boto3.Session().client("s3", endpoint_url=self.url)

    def read(self, start: int, stop: int) -> Any:
        span = f"bytes={2 * start}-{2 * stop - 1}"
        body = self.s3.get_object(Bucket=BUCKET, Key=KEY, Range=span)["Body"]
        return np.frombuffer(body.read(), np.uint16)


def ours(source: Source) -> DataLoader[int]:
    dataset = ByArray(source.url, source.count)
    assert len(dataset.tokens) == FILE_TOKENS  # as the `__len__` of a real dataset would ask
    return lazyres.DataLoader(dataset, sampler=Shuffle(source.count), concurrency="auto", **OPTIONS)


def one_request_each(source: Source) -> DataLoader[int]:
    import boto3  # noqa: F401  (or each worker would import it on the clock)

    return DataLoader(ByBoto3(source.url, source.count), shuffle=True, **RIVAL_OPTIONS)


def bytes_up_to_first_slice(server: Endpoint) -> int:
    before = server.stats()
    ByArray(server.url, SLICES)[SLICES // 2]
    return (server.stats() - before)["bytes"]


def main() -> None:
    array, boto3 = 'lazyres.array, "auto"', "One boto3 request a slice"
    cases = {
        array: Case(ours, epochs=1, count=SLICES),
        boto3: Case(one_request_each, epochs=1, count=RIVAL_SLICES),
    }
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_tokens(root)
        results = {name: epoch for name, (epoch,) in epochs.compare(root, cases).items()}
        with epochs.https_server(root, cloud=True) as server:
            moved = epochs.in_new_process(bytes_up_to_first_slice, server)

    header = ["", "Slices a second", "CPU ms a slice", "Requests a slice"]
    rows = [(name, each.per_second, each.cpu_ms, each.requests) for name, each in results.items()]
    table("Slices of 8 KB from a token file of 10 GB, on the cloud profile", header, rows)
    ratio = results[array].per_second / results[boto3].per_second
    target(f"Slices of tokens: {array} / {boto3}", ratio, at_least=50)
    target("Slices of tokens: MB moved up to the first", moved / 1e6, at_most=1)
