"""S3 URLs and options, before any backend is imported.

Telling paths from URLs, and showing a URL safely.
"""

import os
import re
from collections.abc import Hashable, Mapping
from typing import Any

from lazyres._os import require
from lazyres._os.private.botocore import given_options

# On Windows the slash before a drive, as in file:///C:/data, is no part of the path.
_DRIVE = "(?:/(?=[A-Za-z]:))?" if os.name == "nt" else ""
_LOCAL_SCHEME = re.compile(rf"\A(?:file|local):(?://|(?=/)){_DRIVE}")


def is_local(path_or_url: str | os.PathLike[str]) -> bool:
    text = os.fspath(path_or_url)
    return "://" not in text or bool(_LOCAL_SCHEME.match(text))


def local_path(path_or_url: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(_LOCAL_SCHEME.sub("", os.fspath(path_or_url))))


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_secrets(url: str) -> str:
    """A URL fit for a message: no password, and no query, which may hold a signature."""
    url = re.sub(r"(?<=://)[^/]*@", "", url)
    return re.sub(r"(\bhttps?://[^?]*)\?.*", r"\1", url)


_FROM_S3FS = {
    "anon": "anonymous",
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "username": "aws_access_key_id",
    "password": "aws_secret_access_key",
}
CLIENT_OPTIONS = {
    *_FROM_S3FS.values(),
    *("api_version", "aws_account_id", "config", "endpoint_url", "profile", "region_name"),
    *("use_ssl", "verify"),
}
# They tune s3fs's own caches, which lazyres does not have.
_S3FS_CACHING = {
    *("default_block_size", "default_cache_type", "default_fill_cache", "max_concurrency"),
    *("skip_instance_cache", "use_listings_cache", "cache_regions"),
}
_ACCESS_POINT = re.compile(r"arn:[\w:-]+?:(?:outpost[/:][\w-]+[/:])?accesspoint[/:][^/]+")


def is_s3(url: str) -> bool:
    return url.lower().startswith(("s3://", "s3a://"))


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key. A key may hold `#` and `?`, so this is no job for `urlsplit`."""
    rest = url.partition("://")[2]
    bucket = found[0] if (found := _ACCESS_POINT.match(rest)) else rest.partition("/")[0]
    key = rest[len(bucket) + 1 :]
    if not bucket or "@" in bucket or ("@" in key and ":" in bucket and not found):
        raise ValueError("An S3 URL reads s3://bucket/key, with no credentials in it.")
    return bucket, key


def from_s3fs_names(storage_options: Mapping[str, Any]) -> dict[str, Any]:
    """Options for `open_session` from s3fs's names. boto3's own names pass through."""
    options = {k: v for k, v in storage_options.items() if k not in _S3FS_CACHING}
    options.update(options.pop("client_kwargs", None) or {})
    if config := options.pop("config_kwargs", None):
        options["config"] = require("botocore.config", "s3").Config(**config)
    return {_FROM_S3FS.get(name, name): value for name, value in options.items()}


def sharing_key(options: Mapping[str, Any]) -> Hashable:
    """Equal for options that make equal clients, the environment's settings included."""
    environment = {
        name: os.environ[name]
        for name in list(os.environ)
        if name.startswith("AWS_") or name.upper().endswith(("_PROXY", "_CA_BUNDLE"))
    }
    return _frozen(options), _frozen(environment)


def _frozen(value: Any) -> Hashable:
    if type(value).__module__ == "botocore.config":  # a Config compares by identity
        value = given_options(value)
    if isinstance(value, Mapping):
        return frozenset((name, _frozen(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else id(value)
