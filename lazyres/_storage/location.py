"""From a URL to its backend. Each backend's module is imported at its first use."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lazyres._os import require
from lazyres._os.files import open_descriptor
from lazyres._storage.file import File, LocalFile, RemoteFile
from lazyres._storage.folder import on_its_disk
from lazyres._storage.reader import Reader
from lazyres._storage.urls import is_local, is_s3, is_web, local_path, without_secrets

#: The file at a path that only looks local, and else None. `mount` sets it.
find_mounted: Callable[[str], File | None] = lambda path: None  # noqa: E731


@contextlib.contextmanager
def open_reader(url: str, options: Mapping[str, Any], *, is_folder: bool) -> Iterator[Reader]:
    """A reader of the keys below `url`, or else of the one object at `url`, whose key is ""."""
    if is_folder and re.match(r"(\w+::)*https?://.*\?", url):
        name = without_secrets(url)
        raise ValueError(f"{name} has a query, so keys cannot follow it. Use `headers=`.")
    options = dict(options)
    hedge = options.pop("hedge", True)
    if is_local(url) and "::" not in url:
        from lazyres._storage.folder import open_backend
    elif url.startswith("lazyres://"):
        from lazyres._storage.served import open_backend
    elif is_s3(url):
        require("boto3", "s3")
        from lazyres._storage.s3.backend import open_backend
    elif is_web(url) and options.keys() <= {"headers"}:
        from lazyres._storage.http.backend import open_backend
    elif url.startswith("hf://"):
        from lazyres._storage.hub import open_backend
    else:
        from lazyres._storage.fsspec import open_backend
    with open_backend(url, options, is_folder) as backend:
        backend.hedge = hedge
        yield Reader(backend)


@contextlib.contextmanager
def open_file(
    path_or_url: str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> Iterator[File]:
    """The current version of the file at a path or a URL."""
    if mounted := find_mounted(os.fspath(path_or_url)):
        yield mounted
    elif is_local(path_or_url):
        path = local_path(path_or_url)
        with on_its_disk(path):
            file = io.FileIO(path, opener=open_descriptor)
        with file:
            yield LocalFile(file)
    else:
        with open_reader(os.fspath(path_or_url), options or {}, is_folder=False) as reader:
            yield RemoteFile(reader)
