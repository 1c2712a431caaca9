"""A service's fsspec filesystem, as the holder of its endpoint and credentials."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from fsspec import AbstractFileSystem

from lazyres._fields.factory import shared
from lazyres._storage.fsspec import make_filesystem
from lazyres._storage.urls import sharing_key

T = TypeVar("T")

# The beginnings of the environment variables that the filesystems and their libraries read.
_VARIABLES = ("AZURE_", "CLOUDSDK_", "GCSFS_", "GOOGLE_", "HF_", "STORAGE_EMULATOR_")


def shared_login(
    make_login: Callable[[AbstractFileSystem], T], url: str, options: Mapping[str, Any]
) -> AbstractContextManager[T]:
    """Use `make_login(filesystem)`, which a worker's fields share for a bucket and its options.

    Finding credentials may take requests, which thousands of fields must not repeat.
    """
    scheme, _, path = url.partition("://")
    bucket = path.partition("/")[0]  # on Azure it may name the account too
    variables = {name: os.environ[name] for name in list(os.environ) if name.startswith(_VARIABLES)}
    key = (make_login, scheme, bucket, sharing_key({"options": options, "variables": variables}))

    def build() -> T:
        fs, _ = make_filesystem(url, options)
        return make_login(fs)

    return shared(key, build)
