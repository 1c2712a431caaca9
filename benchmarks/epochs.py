"""Whole shuffled epochs over objects on the test server, each reader in a process of its own.

The server speaks HTTPS, and every reader verifies it against a full bundle of certificates.
For a quick look, set BENCH_ROUNDS=1 and BENCH_OBJECTS=512. BENCH_SIZE is an object's bytes.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import certifi
import psutil

from benchmarks.harness import interleave
from testbed import slow_s3
from testbed.tls import write_certificates

T = TypeVar("T")

ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))
OBJECTS = int(os.environ.get("BENCH_OBJECTS", 8192))
SIZE = int(os.environ.get("BENCH_SIZE", 100_000))
# Where boto3, OpenSSL and obstore, requests, and curl look for the certificates to trust.
_BUNDLE_VARIABLES = ("AWS_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")

# An object is its number, and then a stretch of this, from that offset on.
_NOISE = random.Random(0).randbytes(OBJECTS + SIZE)


def content(number: int) -> bytes:
    return number.to_bytes(8, "little") + _NOISE[number : number + SIZE - 8]


def number_of(data: Any) -> int:
    """Which object these bytes are. It compares them all, and copies none."""
    view = memoryview(data)
    number = int.from_bytes(view[:8], "little")
    if len(view) != SIZE or not _NOISE.startswith(view[8:], number):
        raise AssertionError(f"wrong bytes for the object {number}")
    return number


def key(number: int) -> str:
    return f"{number:06}"


@contextlib.contextmanager
def objects() -> Iterator[Path]:
    """A root for the server, with the objects in the bucket "raw"."""
    with tempfile.TemporaryDirectory() as root:
        Path(root, "raw").mkdir()
        for number in range(OBJECTS):
            Path(root, "raw", key(number)).write_bytes(content(number))
        yield Path(root)


@contextlib.contextmanager
def https_server(root: Path | str, **options: Any) -> Iterator[slow_s3.Endpoint]:
    """Run the test server on HTTPS, with the `options` of `slow_s3.running`.

    Within the block, the environment has clients trust certifi's bundle and the server's authority,
    so they need no option. `os.environ["SSL_CERT_FILE"]` is that bundle.
    """
    folder = Path(_certificates().name)
    trust = dict.fromkeys(_BUNDLE_VARIABLES, str(folder / "bundle.crt"))
    with mock.patch.dict(os.environ, trust), slow_s3.running(root, tls=folder, **options) as server:
        yield server


@functools.cache
def _certificates() -> tempfile.TemporaryDirectory[str]:
    """One authority for all servers, since several may run at once."""
    temporary = tempfile.TemporaryDirectory()
    folder = write_certificates(Path(temporary.name), like_s3=True)
    bundle = Path(certifi.where()).read_bytes() + (folder / "ca.crt").read_bytes()
    (folder / "bundle.crt").write_bytes(bundle)
    return temporary


class Shuffle:
    """A sampler that keeps its last order, which the loader's batches must then have."""

    def __init__(self, count: int) -> None:
        self.order = list(range(count))

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[int]:
        random.shuffle(self.order)
        yield from self.order


class Source(NamedTuple):
    """What a reader is given."""

    url: str
    root: Path
    #: It reads the objects numbered below this.
    count: int
    #: An empty folder for its cache.
    scratch: str


class Case(NamedTuple):
    #: Gives a loader, whose batches are tensors of `number_of` each sample.
    loader: Callable[[Source], Any]
    epochs: int = 2
    count: int = OBJECTS
    #: Of the keyword arguments to `slow_s3.running`, in `compare`.
    server: str = "cloud"


class Epoch(NamedTuple):
    per_second: float
    #: A sample, in the training process, its workers and theirs.
    cpu_ms: float
    #: A sample, as are the next two.
    requests: float
    throttled: float
    server_cpu_ms: float
    #: In the whole epoch. Each has cost a handshake.
    connections: float
    #: A sample, that the server has sent as bodies.
    bytes: float


def compare(
    root: Path, cases: Mapping[str, Case], rounds: int = ROUNDS, **servers: dict[str, Any]
) -> dict[str, list[Epoch]]:
    """The medians of each case's epochs. Without `servers`, there is one on the cloud profile."""
    with contextlib.ExitStack() as stack:
        running = {
            name: stack.enter_context(https_server(root, static=True, **options))
            for name, options in (servers or {"cloud": {"cloud": True}}).items()
        }
        runs = interleave(
            {
                name: functools.partial(in_new_process, _measure, case, running[case.server], root)
                for name, case in cases.items()
            },
            rounds,
        )
    return {
        name: [
            Epoch(*map(statistics.median, zip(*epoch, strict=True)))
            for epoch in zip(*runs[name], strict=True)
        ]
        for name in runs
    }


def overall(epochs: list[Epoch]) -> float:
    """Samples a second over all of them."""
    return statistics.harmonic_mean([epoch.per_second for epoch in epochs])


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """obstore hangs in a fork made after its first use, and no reader should warm up another."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context, _set_up, (dict(os.environ),)) as pool:
        return pool.submit(function, *args).result()


def _set_up(environment: dict[str, str]) -> None:
    """Undo two effects of the forkserver: an older environment, and its own start method."""
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)


def _measure(case: Case, server: slow_s3.Endpoint, root: Path) -> list[Epoch]:
    """Imports and the listing come before the clock, which starts at `iter`."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        loader = case.loader(Source(server.url, root, case.count, scratch))
        return [_epoch(loader, server, case.count) for _ in range(case.epochs)]


def _epoch(loader: Any, server: slow_s3.Endpoint, count: int) -> Epoch:
    counts, cpu, started = server.stats(), _cpu_seconds(), time.perf_counter()
    numbers = [number for batch in loader for number in batch.tolist()]
    seconds = time.perf_counter() - started
    cpu, counts = _cpu_seconds() - cpu, server.stats() - counts
    if sorted(numbers) != list(range(count)) or numbers == sorted(numbers):
        raise AssertionError("an epoch is not a shuffle of all the objects")
    if isinstance(getattr(loader, "sampler", None), Shuffle) and numbers != loader.sampler.order:
        raise AssertionError("an epoch is not in the sampler's order")
    costs = cpu * 1000, counts["requests"], counts["throttled"], counts["cpu_ms"]
    each = [cost / count for cost in costs]
    return Epoch(count / seconds, *each, counts["connections"] - 1, counts["bytes"] / count)


def _cpu_seconds() -> float:
    seconds, this = 0.0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # with its children that have ended
    return seconds
