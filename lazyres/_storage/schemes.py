"""Which backend reads a URL."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from lazyres._os import require
from lazyres._storage.backend import Backend
from lazyres._storage.urls import is_s3

Options: TypeAlias = Mapping[str, Any]


def open_scheme(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    scheme = "s3" if is_s3(url) else url.partition("://")[0].lower()
    return _SCHEMES.get(scheme, _open_fsspec)(url, options, is_folder)


# Each of these imports its backend at the first use, since most need a library that loads slowly.


def _open_s3(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    require("boto3", "s3")
    from lazyres._storage.s3.backend import open_backend

    return open_backend(url, options, is_folder)


def _open_http(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    if options.keys() - {"headers"}:  # any other option is one of aiohttp's, which fsspec uses
        return _open_fsspec(url, options, is_folder)
    from lazyres._storage.http.backend import open_backend

    return open_backend(url, options, is_folder)


def _open_google(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.clouds.google import open_backend

    return open_backend(url, options, is_folder)


def _open_azure(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.clouds.azure import open_backend

    return open_backend(url, options, is_folder)


def _open_hub(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.clouds.hub import open_backend

    return open_backend(url, options, is_folder)


def _open_served(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.served import open_backend

    return open_backend(url, options, is_folder)


def _open_fsspec(url: str, options: Options, is_folder: bool) -> AbstractContextManager[Backend]:
    from lazyres._storage.fsspec import open_backend

    return open_backend(url, options, is_folder)


#: The schemes that have a backend of their own. fsspec reads all others.
_SCHEMES: dict[str, Callable[[str, Options, bool], AbstractContextManager[Backend]]] = {
    "s3": _open_s3,
    "http": _open_http,
    "https": _open_http,
    "gs": _open_google,
    "gcs": _open_google,
    "az": _open_azure,
    "abfs": _open_azure,
    "abfss": _open_azure,
    "hf": _open_hub,
    "lazyres": _open_served,
}
