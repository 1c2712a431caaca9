"""`mount`: the one place where lazyres patches the standard library.

A mounted folder exists on no disk. `patching` sends each call that names a path in it to `calls`
or `libraries`, which answer from a `Mount` (`folder`) and its listing (`tree`).
"""

import os
import time
from typing import Any

from lazyres.mounting import workers
from lazyres.mounting.folder import Mount, mounts
from lazyres.mounting.install import patch_process
from lazyres.storage.cache.opening import Cache
from lazyres.storage.urls import is_local, local_path
from lazyres.system.private.multiprocessing import is_worker_starting


def mount(
    url: str | os.PathLike[str],
    *,
    cache: int | float | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> str:
    """The path of a read-only folder that shows the objects below `url`, with no FUSE.

        root = lazyres.mount("s3://my-bucket/imagenet", cache="200GB")
        dataset = torchvision.datasets.ImageFolder(f"{root}/train", transform)

    `cache`, `cache_dir` and `options` are as for `object_store`. It lists the objects once, and
    anew at each further call. The folder is there for Python's own file functions, h5py,
    `cv2.imread` and torchvision, in this process and its workers. Any other library that opens
    files in C does not find it.
    """
    url = os.fspath(url)
    url = local_path(url) if is_local(url) and "::" not in url else url
    settings = Cache.of(cache, cache_dir)
    if settings:  # what it gives must not be older than the listing, even in a field's factory
        settings = settings._replace(since=time.perf_counter_ns())
    new = Mount.of(url, options, settings)
    patch_process()
    # A spawned worker runs its script's imports again. It is about to get its parent's listing,
    # or has it already.
    if not is_worker_starting():
        new.list()
        mounts[new.root] = new
    workers.pass_on_mounts()
    return mounts.setdefault(new.root, new).root
