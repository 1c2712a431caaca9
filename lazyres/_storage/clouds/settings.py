"""A service's fsspec filesystem, as the holder of its endpoint and credentials."""

import inspect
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
# What fsspec takes for every filesystem.
_COMMON_OPTIONS = {"listings_expiry_time", "max_paths", "skip_instance_cache", "use_listings_cache"}
_PLAIN_FILESYSTEMS = ("adlfs.spec", "gcsfs.core", "huggingface_hub.hf_file_system")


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
        _require_known_options(fs, options, url)
        return make_login(fs)

    return shared(key, build)


def _require_known_options(fs: AbstractFileSystem, options: Mapping[str, Any], url: str) -> None:
    """The filesystems ignore any other option, such as `revision="v2"` or a misspelt `cache`."""
    # adlfs passes further options on to the credential that it makes, if it makes one.
    if type(fs).__module__ not in _PLAIN_FILESYSTEMS or getattr(fs, "sync_credential", None):
        return
    known = set(_COMMON_OPTIONS)
    for kind in type(fs).__mro__[:-1]:
        arguments = inspect.getfullargspec(kind.__init__)  # type: ignore[misc]
        known.update(arguments.args[1:], arguments.kwonlyargs)
    unknown = sorted(options.keys() - known)
    if "revision" in unknown and url.startswith("hf://"):
        raise TypeError("A revision goes in the URL, as in hf://datasets/user/name@revision/path.")
    if unknown:
        names = ", ".join(sorted(known))
        raise TypeError(f"{unknown[0]!r} is not an option of {url}. They are: {names}.")
