"""`object_store`: a bucket, a folder or any fsspec URL as a read-only mapping of bytes."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

from lazyres.core.resource import LazyResource
from lazyres.fields.builtin import Argument, builtin_field
from lazyres.fields.filesystem import open_url
from lazyres.fields.s3 import open_bucket
from lazyres.fields.s3.options import from_s3fs_names, is_s3, split_url
from lazyres.fields.store.base import ObjectStore
from lazyres.fields.store.fsspec import FsspecStore
from lazyres.fields.store.s3 import S3Store


def object_store(
    url: Argument[str | os.PathLike[str]], **options: Any
) -> LazyResource[ObjectStore]:
    """A field whose value maps the keys under `url` to their bytes.

    `s3://` takes the options of `s3_client`, and `requester_pays`. For a folder or any other URL,
    `options` go to fsspec.
    """
    return builtin_field(_open, url, **options)


def _open(url: str | os.PathLike[str], /, **options: Any) -> Generator[ObjectStore, None, None]:
    url = os.fspath(url)
    if is_s3(url):
        name, prefix = split_url(url)
        with open_bucket(name, **from_s3fs_names(options)) as bucket:
            yield S3Store(bucket, prefix)
    else:
        with open_url(url, options) as (fs, root):
            yield FsspecStore(fs, root, url)
