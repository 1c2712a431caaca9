"""Private names of fsspec and of its filesystems."""

import random
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any


def inherits_find(fs: Any) -> bool:
    """Whether `fs.find` is fsspec's general one, which walks folder by folder."""
    from fsspec import AbstractFileSystem
    from fsspec.asyn import AsyncFileSystem

    if isinstance(fs, AsyncFileSystem):
        return type(fs)._find is AsyncFileSystem._find
    return type(fs).find is AbstractFileSystem.find


def wrap_opened_files(fs: Any, wrap: Callable[[Any], Any]) -> None:
    """Pass each file that `fs` opens through `wrap`, before it is decompressed or decoded."""
    open_file = fs._open
    fs._open = lambda *args, **kwargs: wrap(open_file(*args, **kwargs))


def wrap_fetches(file: Any, wrap: Callable[[Callable[..., bytes]], Callable[..., bytes]]) -> None:
    """Wrap the function with which an open file fetches a range, if it has one."""
    if fetch := getattr(getattr(file, "cache", None), "fetcher", None):
        file.cache.fetcher = wrap(fetch)


def limit_read_ahead(fs: Any, size: int) -> None:
    """For an archive's filesystem: how far it reads ahead in the remote file that holds it."""
    cache = getattr(getattr(fs, "fo", None), "cache", None)
    if cache is not None and cache.name in ("bytes", "readahead"):
        cache.blocksize = min(cache.blocksize, size)


def keep_clients_off_global_random() -> None:
    """Their threads draw from `random`, which would change the draws of the running sample.

    gcsfs does so for its backoff. Azure's SDK does for a token's renewal, and through `uuid1` for
    each request's id where Python lacks libuuid, as on Windows.
    """
    for name in ("gcsfs.retry", "azure.core.pipeline.policies._authentication_async"):
        if module := sys.modules.get(name):
            vars(module)["random"] = random.SystemRandom()
    if module := sys.modules.get("azure.storage.blob._shared.policies"):
        vars(module)["uuid"] = types.SimpleNamespace(**{**vars(uuid), "uuid1": uuid.uuid4})


def take_paths_literally(fs: Any) -> None:
    """adlfs parses each path as a URL, and so would read `a` when asked for `a#1`."""
    # Inside a chain, this is fsspec's cached instance, to which the user may give real URLs.
    parse, urls = type(fs)._strip_protocol, ("az://", "abfs://", "abfss://")
    fs._strip_protocol = lambda path: parse(path) if str(path).startswith(urls) else path
