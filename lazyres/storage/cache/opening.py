"""`open_reader` and `open_file`, with a cache if the field has one."""

import contextlib
import json
import os
import pickle
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from lazyres.core.sizes import parse_cache_size
from lazyres.core.state import owner_built_at
from lazyres.storage import opening
from lazyres.storage.aws.options import is_s3
from lazyres.storage.backend import Backend
from lazyres.storage.backends.folder import FolderBackend
from lazyres.storage.cache.account import CREDENTIAL, PASSWORD, SIGNATURE, account_of
from lazyres.storage.cache.disk import DiskBackend, DiskFile, DiskFolder
from lazyres.storage.cache.job import job_process
from lazyres.storage.cache.marks import Asker
from lazyres.storage.cache.reader import CachedReader
from lazyres.storage.cache.source import Source
from lazyres.storage.cache_folder import named_folder
from lazyres.storage.file import File, RemoteFile
from lazyres.storage.reader import Reader
from lazyres.storage.urls import is_local, local_path

_ON_THIS_MACHINE = re.compile(r"localhost|127\.\d+\.\d+\.\d+|::1\b|\b(file|local|memory):|::[^:]*$")


class Cache(NamedTuple):
    size: int
    folder: str
    #: No entry is used that was last confirmed before this time of `time.perf_counter_ns`.
    since: int = 0

    @classmethod
    def of(cls, cache: object, cache_dir: str | os.PathLike[str] | None) -> "Cache | None":
        """From a field's arguments."""
        if cache is None:
            require_no_cache_dir(cache_dir)
            return None
        since = owner_built_at.get(time.perf_counter_ns())
        return cls(parse_cache_size(cache), str(named_folder(cache_dir)), since)


def require_no_cache_dir(cache_dir: object) -> None:
    """For a field without `cache`."""
    if cache_dir is not None:
        raise ValueError(
            "cache_dir has no effect without cache, which turns the cache on and sets its size. "
            'Add one, as in cache="20GB", or leave cache_dir out.'
        )


@contextlib.contextmanager
def open_reader(
    url: str, options: Mapping[str, Any], cache: Cache | None, *, is_folder: bool
) -> Iterator[Reader]:
    with contextlib.ExitStack() as stack:
        if cache and is_local(url) and not (is_folder and "::" in url):
            reader = Reader(DiskFolder(url) if is_folder else DiskFile(url))
        else:
            reader = stack.enter_context(opening.open_reader(url, options, is_folder=is_folder))
        yield stack.enter_context(cached(reader.backend, url, options, cache)) if cache else reader


@contextlib.contextmanager
def open_file(
    path_or_url: str | os.PathLike[str], options: Mapping[str, Any] | None, cache: Cache | None
) -> Iterator[File]:
    """With a cache, a local file counts as remote: its reads are waits, and overlap."""
    if cache is None or opening.find_mounted(os.fspath(path_or_url)):  # a mount has its own
        with opening.open_file(path_or_url, options) as file:
            yield file
    else:
        with open_reader(os.fspath(path_or_url), options or {}, cache, is_folder=False) as reader:
            yield RemoteFile(reader)


@contextlib.contextmanager
def cached(
    backend: Backend, url: str, options: Mapping[str, Any], cache: Cache
) -> Iterator[CachedReader]:
    """A reader of the backend, which was opened with this URL and these options."""
    identity, is_everywhere = source_identity(backend, url, options)
    if isinstance(backend, DiskBackend):
        identity += f" {backend.inode}"
    name = backend.name.partition("?")[0]
    account = account_of(backend, url, options, f"{job_process()} {cache.since}")
    asker = Asker(account, cache.since)
    source = Source(cache.folder, cache.size, identity, name, asker, is_everywhere)
    try:
        yield CachedReader(backend, source)
    finally:
        source.close()


def source_identity(backend: Backend, url: str, options: Mapping[str, Any]) -> tuple[str, bool]:
    """What tells a source from others, whoever asks. And whether all machines see the same one."""
    identity = PASSWORD.sub(r"\1@", SIGNATURE.sub("", backend.identity))
    if isinstance(backend, DiskBackend | FolderBackend):
        return identity, False
    is_everywhere = not _ON_THIS_MACHINE.search(identity)
    if not is_s3(url):  # the options may name a host or an account, which the URL then lacks
        identity += json.dumps(_plain(options), sort_keys=True)
        # "zip://::data.zip" is another archive in each working directory, and on each machine.
        for place in (url.rpartition("::")[2], options.get("fo"), options.get("path")):
            path = isinstance(place, (str, os.PathLike)) and is_local(place) and local_path(place)
            if path and os.path.exists(path):
                identity, is_everywhere = f"{identity} {os.path.realpath(path)}", False
        if "memory://" in url:  # each program has its own
            identity += f" {job_process()}"
    return identity, is_everywhere


def _is_part_of_source(option: str) -> bool:
    """Not if it says who asks, or how. A new token must find the old entries."""
    return not CREDENTIAL.search(option) and "hedge" not in option.lower()


def _plain(value: object) -> object:
    """What is the same of an option in every process, and no secret."""
    if isinstance(value, Mapping):
        items = ((str(k), _plain(v)) for k, v in value.items())
        return {k: v for k, v in items if v != {} and _is_part_of_source(k)}
    if isinstance(value, (list, tuple)):
        return [*map(_plain, value)]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "open") or hasattr(value, "read"):  # a filesystem or a file, as in `fo=`
        try:
            return xxh3_128_hexdigest(pickle.dumps(value))
        except Exception as error:
            raise ValueError(
                f"The cache cannot tell which data a {type(value).__name__} among the options "
                "stands for. Give its path or URL instead."
            ) from error
    return value if isinstance(value, (str, int, float)) else {}
