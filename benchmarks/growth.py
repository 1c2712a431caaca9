"""How a mount's CPU time grows with its job, and the memory that a million keys keep.

To measure the memory of another backend, add a row to `BACKENDS`. This needs Linux.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import psutil

import lazyres
from benchmarks.harness import table, target
from testbed import s3_store, slow_s3
from testbed.clouds import Azure, Google, Hub
from testbed.clouds.server import Cloud

T = TypeVar("T")

KEYS = 1_000_000
MARKERS = 200_000
LEVELS = 200
FILES_PER_LEVEL = 4
# One walk of 20 levels is shorter than a tick of the clock that times the server.
DEEP_WALKS = 30


class Source(NamedTuple):
    #: Without a final slash.
    url: str
    options: dict[str, Any]
    #: The process of a server that is part of lazyres, whose CPU time counts too.
    server_pid: int | None = None


#: Offers the files of a folder, which is called "bucket" and has nothing beside it.
Backend: TypeAlias = Callable[[Path], AbstractContextManager[Source]]


class Cost(NamedTuple):
    cpu_seconds: float
    kept_mb: float
    peak_mb: float


@contextlib.contextmanager
def local(folder: Path) -> Iterator[Source]:
    yield Source(str(folder), {})


@contextlib.contextmanager
def s3(folder: Path) -> Iterator[Source]:
    with slow_s3.running(folder.parent) as server:
        yield Source(f"s3://{folder.name}", {"endpoint_url": server.url})


@contextlib.contextmanager
def generated_s3(folder: Path, shape: str = "folders", count: int = KEYS) -> Iterator[Source]:
    """By default the keys of `write_keys`, but the server need not look at a million files."""
    with s3(folder) as source:
        yield source._replace(url=f"s3://{s3_store.GENERATED}{shape}-{count}")


@contextlib.contextmanager
def index_pages(folder: Path) -> Iterator[Source]:
    with slow_s3.running(folder.parent, indexes=True) as server:
        yield Source(f"{server.url}/{folder.name}", {})


@contextlib.contextmanager
def served(folder: Path) -> Iterator[Source]:
    key = "a key for the benchmark"
    command = [sys.executable, "-m", "lazyres", "serve", folder, "--listen", "127.0.0.1:0"]
    environment = {**os.environ, "LAZYRES_AUTHKEY": key}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            yield Source(f"lazyres://{address}", {"authkey": key}, server.pid)
        finally:
            server.kill()


@contextlib.contextmanager
def stand_in(kind: type[Cloud], folder: Path) -> Iterator[Source]:
    """The keys of `memory`, in a bucket that this process serves."""
    data = bytes(100_000)
    with kind() as cloud:
        for key in s3_store.generated_keys("folders", KEYS):
            cloud.put(key, data)
        yield Source(cloud.url, cloud.options)


BACKENDS: dict[str, Backend] = {
    "s3://": generated_s3,
    "gs://": functools.partial(stand_in, Google),
    "az://": functools.partial(stand_in, Azure),
    "hf://": functools.partial(stand_in, Hub),
    "a local folder": local,
    "http://": index_pages,
    "lazyres://": served,
}
DEEP_BACKENDS: dict[str, Backend] = {"s3://": s3, "a local folder": local, "lazyres://": served}


@contextlib.contextmanager
def new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as parent:
        yield Path(parent, "bucket")


def write_keys(folder: Path, keys: list[str]) -> None:
    """The files of a subfolder are hard links to its first, which are quick to make."""
    first_files: dict[str, str] = {}
    for key in keys:
        path = f"{folder}/{key}"
        subfolder = os.path.dirname(path)
        if subfolder in first_files:
            os.link(first_files[subfolder], path)
        else:
            os.makedirs(subfolder, exist_ok=True)
            Path(path).write_bytes(bytes(100_000))
            first_files[subfolder] = path


def in_new_process(function: Callable[..., T], *args: object) -> T:
    """Spawned, since a forked process would fill the memory that its parent has freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def memory_mb(name: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{name}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def cpu_seconds(source: Source) -> float:
    seconds = time.process_time()
    if source.server_pid is not None:
        times = psutil.Process(source.server_pid).cpu_times()
        seconds += times.user + times.system
    return seconds


def mount_cost(source: Source, small_folder: str, file_count: int) -> Cost:
    """Of a mount and a walk, after a mount of `small_folder` has made the imports and patches."""
    lazyres.mount(f"{source.url}/{small_folder}", **source.options)
    before = memory_mb("VmRSS")
    started = cpu_seconds(source)
    root = lazyres.mount(source.url, **source.options)
    after_mount = memory_mb("VmRSS")
    found = sum(len(names) for _, _, names in os.walk(root))
    if found != file_count:
        raise AssertionError(f"{found} files")
    seconds = cpu_seconds(source) - started
    # A shared page counts as resident only once it has been read, and the walk has read them all.
    kept = max(after_mount, memory_mb("VmRSS")) - before
    return Cost(seconds, kept, memory_mb("VmHWM") - before)


def generated_seconds(shape: str, count: int, file_count: int) -> float:
    small_folder = os.path.dirname(s3_store.generated_keys(shape, count)[-1])
    with new_folder() as folder, generated_s3(folder, shape, count) as source:
        return in_new_process(mount_cost, source, small_folder, file_count).cpu_seconds


def search_seconds(source: Source, file_count: int) -> float:
    """Of a mount, and of a walk that looks at each file and for a missing one, as `find` may."""
    lazyres.mount(source.url, **source.options)
    started = cpu_seconds(source)
    for _ in range(DEEP_WALKS):
        found = 0
        for top, _, names in os.walk(lazyres.mount(source.url, **source.options)):
            found += sum(os.path.isfile(f"{top}/{name}") for name in [*names, "missing"])
        if found != file_count:
            raise AssertionError(f"{found} files")
    return (cpu_seconds(source) - started) / DEEP_WALKS


def deep_seconds(backend: Backend, levels: int) -> float:
    # The subfolder "2" sorts among the files, so a listing must come back to each level.
    names = [f"{number}.jpg" for number in range(FILES_PER_LEVEL)]
    keys = ["2/" * level + name for level in range(levels) for name in names]
    with new_folder() as folder:
        write_keys(folder, keys)
        with backend(folder) as source:
            return in_new_process(search_seconds, source, len(keys))


def memory() -> dict[str, Cost]:
    keys = s3_store.generated_keys("folders", KEYS)
    small_folder = os.path.dirname(keys[0])
    costs = {}
    with new_folder() as folder:
        write_keys(folder, keys)
        for name, backend in BACKENDS.items():
            with backend(folder) as source:
                costs[name] = in_new_process(mount_cost, source, small_folder, KEYS)
    table(
        f"A mount of {KEYS:,} keys, and a walk",
        ["Backend", "CPU seconds", "MB kept", "MB at the peak"],
        [(name, *cost) for name, cost in costs.items()],
    )
    for name, cost in costs.items():
        title = f"Memory that a mount of a million keys keeps ({name}), MB"
        target(title, cost.kept_mb, at_most=120)
    return costs


def growth(seconds_for_all_keys: float) -> None:
    tenth = generated_seconds("folders", KEYS // 10, KEYS // 10)
    rows = [("Keys (s3://)", KEYS // 10, tenth, seconds_for_all_keys)]
    # Each marker comes with one file.
    seconds = [generated_seconds("markers", 2 * count, count) for count in (MARKERS // 10, MARKERS)]
    rows.append(("Folder markers (s3://)", MARKERS // 10, *seconds))
    for name, backend in DEEP_BACKENDS.items():
        seconds = [deep_seconds(backend, levels) for levels in (LEVELS // 10, LEVELS)]
        rows.append((f"Folder depth ({name})", LEVELS // 10, *seconds))
    table(
        "CPU seconds of a mount and a walk",
        ["What grows", "Usual size", "At that size", "At ten times that"],
        rows,
    )
    for name, _, usual, tenfold in rows:
        target(f"{name}, CPU time at ten times the size", tenfold / usual, at_most=15)


def main() -> None:
    growth(memory()["s3://"].cpu_seconds)
