"""A mounted bucket on the cloud profile against `object_store`, and what its patches cost.

The row of `ImageFolder` runs in the environment that has torchvision, which `make bench` creates.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

import lazyres
from benchmarks import epochs, loaders
from benchmarks.epochs import Case, Shuffle, Source, in_new_process, number_of
from benchmarks.harness import medians, table, target
from benchmarks.workloads import run_with_torchvision
from testbed import s3_store

FILES = 100_000
BUCKET = f"s3://{s3_store.GENERATED}classes-{FILES}"
CALLS = 2000


class Files:
    """As code for a local folder reads them."""

    def __init__(self, folder: str, count: int) -> None:
        self.paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder))[:count]]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> int:
        if number_of(open(self.paths[index], "rb").read()) != index:  # noqa: SIM115
            raise AssertionError(f"another object's bytes for {index}")
        return index


def mounted(source: Source, cache: int | None = None) -> lazyres.DataLoader[int]:
    cache_dir = source.scratch if cache else None
    root = lazyres.mount("s3://raw", endpoint_url=source.url, cache=cache, cache_dir=cache_dir)
    dataset = Files(root, source.count)
    sampler = Shuffle(source.count)
    return lazyres.DataLoader(dataset, sampler=sampler, concurrency="auto", **loaders.OPTIONS)


def reads() -> None:
    cache = 2 * epochs.OBJECTS * epochs.SIZE
    cases = {
        "object_store": Case(loaders.ours),
        "mount": Case(mounted),
        "object_store, cached": Case(functools.partial(loaders.ours, cache=cache), 4),
        "mount, cached": Case(functools.partial(mounted, cache=cache), 4),
    }
    with epochs.objects() as root:
        results = epochs.compare(root, cases)
    timed = {name: result["cached" in name :] for name, result in results.items()}
    rates = {name: epochs.overall(result) for name, result in timed.items()}
    table(
        "Reading whole files on the cloud profile. With the cache, from the second epoch on",
        ["", "Samples a second", "CPU ms a sample", "Requests a sample"],
        [(name, rates[name], last.cpu_ms, last.requests) for name, (*_, last) in timed.items()],
    )
    ratio = rates["mount"] / rates["object_store"]
    target("open(path).read() on a mount / object_store", ratio, at_least=0.8)


def list_keys(endpoint: str) -> float:
    class Keys:
        store = lazyres.object_store(BUCKET, endpoint_url=endpoint)

    started = time.perf_counter()
    count = len(Keys().store.list())
    return _seconds_for(count, started)


def build_image_folder(endpoint: str) -> float:
    """A process's first mount, with its patching."""
    from torchvision.datasets import ImageFolder

    mount, started = lazyres.mount, time.perf_counter()
    dataset = ImageFolder(f"{mount(BUCKET, endpoint_url=endpoint)}/train")
    if len(dataset.classes) != 1000:
        raise AssertionError(f"{len(dataset.classes)} classes")
    return _seconds_for(len(dataset), started)


def _seconds_for(count: int, started: float) -> float:
    if count != FILES:
        raise AssertionError(f"{count} files")
    return time.perf_counter() - started


def _after_imports(name: str, endpoint: str) -> float:
    import torchvision  # noqa: F401

    import lazyres._storage.s3.backend  # noqa: F401

    return {"list": list_keys, "build": build_image_folder}[name](endpoint)


def image_folder_seconds() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as root, epochs.https_server(root, cloud=True) as server:
        list_keys(server.url)  # the server makes its keys
        run = functools.partial(functools.partial, in_new_process, _after_imports)
        return medians({name: run(name, server.url) for name in ("list", "build")}, epochs.ROUNDS)


def image_folder() -> None:
    seconds = run_with_torchvision(__name__)
    rows = [("store.list()", seconds["list"]), ("mount and ImageFolder", seconds["build"])]
    table(f"{FILES:,} files in 1,000 folders on the cloud profile", ["", "Seconds"], rows)
    ratio = seconds["build"] / seconds["list"]
    target("Building ImageFolder on a mount / listing, time", ratio, at_most=1.5)


def microseconds_on_other_paths() -> dict[str, tuple[float, float]]:
    """Of each original and its patch: the best of many short runs that take turns."""
    originals = {"open": open, "stat": os.stat}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "file")).touch()
        lazyres.mount(folder)
        scopes = originals, {"open": open, "stat": os.stat}
        if scopes[0] == scopes[1]:
            raise AssertionError("nothing is patched")
        results = {}
        for kind, value in {"str": str(path), "Path": path}.items():
            for call in ("open({}, 'rb').close()", "stat({})"):
                timers = [
                    timeit.Timer(call.format("path"), globals={**scope, "path": value})
                    for scope in scopes
                ]
                runs = [[timer.timeit(CALLS) / CALLS * 1e6 for timer in timers] for _ in range(50)]
                before, after = map(min, zip(*runs, strict=True))
                results[call.format(kind)] = before, after
    return results


def other_paths() -> None:
    results = in_new_process(microseconds_on_other_paths)
    rows = [(call, before, after) for call, (before, after) in results.items()]
    table("A call on a local file, µs", ["", "Before any mount", "After"], rows)
    added = max(after - before for before, after in results.values())
    target("What a mount adds to open and os.stat of other paths, µs", added, at_most=1)


def main() -> None:
    reads()
    image_folder()
    other_paths()


if __name__ == "__main__":
    json.dump(image_folder_seconds(), sys.stdout)
