"""One version of one file, wherever it is, read by byte ranges."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from lazyres.fields.builtin import require
from lazyres.fields.filesystem import open_url
from lazyres.fields.s3 import open_bucket
from lazyres.fields.s3.options import from_s3fs_names, is_s3, split_url
from lazyres.fields.sources.base import Source
from lazyres.fields.sources.simple import FsspecSource, LocalSource, S3Source

__all__ = ["Source", "is_local", "local_path", "open_source"]

_LOCAL = ("file://", "local://")


def is_local(path_or_url: str | os.PathLike[str]) -> bool:
    text = os.fspath(path_or_url)
    return "://" not in text or text.startswith(_LOCAL)


def local_path(path_or_url: str | os.PathLike[str]) -> str:
    text = os.fspath(path_or_url)
    return os.path.abspath(
        os.path.expanduser(text.partition("://")[2] if text.startswith(_LOCAL) else text)
    )


@contextlib.contextmanager
def open_source(
    path_or_url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Iterator[Source]:
    """Open a path, an `s3://` or `http(s)://` URL, or any other URL that fsspec knows."""
    url, options = os.fspath(path_or_url), dict(storage_options or {})
    if is_local(url):
        with open(local_path(url), "rb", buffering=0) as file:
            yield LocalSource(file)
    elif is_s3(url):
        name, key = split_url(url)
        if not key:
            raise ValueError(f"{url} names a bucket. Add the file's key: s3://{name}/key.")
        with open_bucket(name, **from_s3fs_names(options)) as bucket:
            yield S3Source(bucket, key)
    elif url.startswith(("http://", "https://")) and options.keys() <= {"headers"}:
        require("urllib3", "http")
        from lazyres.fields.sources.http import open_http

        with open_http(url, options.get("headers") or {}) as source:
            yield source
    else:
        with open_url(url, options) as (fs, path):
            yield FsspecSource(fs, path, url)
