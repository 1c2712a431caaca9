"""`gs://` beside `s3://` on the cloud profile, and the requests for a mounted file.

The speeds are over HTTPS. The stand-ins that count a mount's requests speak only HTTP.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import lazyres
from benchmarks import epochs
from benchmarks.harness import table, target
from benchmarks.loaders import OPTIONS
from testbed.clouds import Azure, Google
from testbed.clouds.server import Cloud

FILES = 100


def google_options(endpoint: str) -> dict[str, Any]:
    """With a token, so that requests carry credentials as those to S3 do."""
    from google.oauth2.credentials import Credentials

    return {"endpoint_url": endpoint, "token": Credentials("x" * 1000)}


def loader(scheme: str, source: epochs.Source) -> lazyres.DataLoader[int]:
    options = google_options(source.url) if scheme == "gs" else {"endpoint_url": source.url}

    class Objects(lazyres.LazyDataset[int]):
        store = lazyres.object_store(f"{scheme}://raw", **options)

        def __len__(self) -> int:
            return source.count

        def __getitem__(self, index: int) -> int:
            return epochs.number_of(self.store[epochs.key(index)])

    dataset = Objects()
    dataset[0]  # like a listing, this spares the workers their imports
    sampler = epochs.Shuffle(source.count)
    return lazyres.DataLoader(dataset, sampler=sampler, concurrency="auto", **OPTIONS)


def speed() -> None:
    cases = {scheme: epochs.Case(functools.partial(loader, scheme)) for scheme in ("s3", "gs")}
    with epochs.objects() as root:
        results = epochs.compare(root, cases)
    table(
        "100 KB objects on the cloud profile",
        ["URL", "Epoch 1, samples a second", "Epoch 2", "CPU ms a sample", "Requests a sample"],
        [
            (f"{scheme}://", first.per_second, second.per_second, second.cpu_ms, second.requests)
            for scheme, (first, second) in results.items()
        ],
    )
    ratio = epochs.overall(results["gs"]) / epochs.overall(results["s3"])
    target("100 KB objects on gs:// / on s3://", ratio, at_least=0.85)


def mounted_requests(kind: type[Cloud]) -> tuple[float, int]:
    """Requests for each small file, and how many of all those were listings."""
    with kind() as cloud:
        for number in range(FILES):
            cloud.put(epochs.key(number), epochs.content(number))
        root = lazyres.mount(cloud.url, hedge=False, **cloud.options)
        cloud.requests.clear()
        for number in range(FILES):
            if Path(root, epochs.key(number)).read_bytes() != epochs.content(number):
                raise AssertionError(f"wrong bytes for the object {number}")
        listings = sum("/o?" in request or "comp=list" in request for request in cloud.requests)
        return len(cloud.requests) / FILES, listings


def main() -> None:
    speed()
    for name, kind in {"gs://": Google, "az://": Azure}.items():
        requests, listings = epochs.in_new_process(mounted_requests, kind)
        target(f"Requests for a small mounted file on {name}", requests, at_most=1)
        target(f"Listings while mounted files on {name} are read", listings, at_most=0)
