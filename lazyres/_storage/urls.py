"""What can be told from a URL and its options alone, before any backend is imported."""

import os
import re
from collections.abc import Hashable, Mapping
from typing import Any

from lazyres._os import require
from lazyres._os.private.botocore import given_options

# On Windows the slash before a drive, as in file:///C:/data, is no part of the path.
_SLASH_BEFORE_DRIVE = "(?:/(?=[A-Za-z]:))?" if os.name == "nt" else ""
_LOCAL_SCHEME = re.compile(rf"\A(?:file|local):(?://|(?=/)){_SLASH_BEFORE_DRIVE}")
# An access point's ARN takes the place of a bucket's name, and has colons and slashes in it.
_ACCESS_POINT = re.compile(r"arn:[\w:-]+?:(?:outpost[/:][\w-]+[/:])?accesspoint[/:][^/]+")
# Its group is a web URL with no path, up to its query. An "@" in that query ends no login.
_QUERY_AFTER_SERVER = re.compile(
    r"(\bhttps?://(?:[^/?#]*@)?(?:[\w.-]+|\[[\w:.]+\])(?::\d+)?)\?.*", re.IGNORECASE
)
# A password may hold "/". Its colon then is one that no port follows, and that belongs to no drive,
# IPv6 address, ARN or chain of URLs.
_LOGIN_WITH_SLASH = re.compile(
    r"(?<=://)(?<!file://)(?!\[|arn:)[^/?#:\s]*:(?!:|\d+(?:[/?#]|$))(?:(?!::\w+://)\S)*?@(?:[^/?]*@)?"
)
# A password may also hold "?" or "#".
_LOGIN = re.compile(r"(?<=://)(?:[^/:\[]*:(?!:)[^/]*@|[^/?#]*@)")
# What `pathlib` makes of a URL.
_URL_WITH_ONE_SLASH = re.compile(r"(s3|gs|gcs|az|abfss?|hf|https?|lazyres):[/\\]")

# s3fs's names of options, each with the name that `open_session` takes.
_FROM_S3FS = {
    "anon": "anonymous",
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "username": "aws_access_key_id",
    "password": "aws_secret_access_key",
}
#: The options of an S3 client.
CLIENT_OPTIONS = {
    "anonymous",
    "api_version",
    "aws_access_key_id",
    "aws_account_id",
    "aws_secret_access_key",
    "aws_session_token",
    "config",
    "endpoint_url",
    "profile",
    "region_name",
    "use_ssl",
    "verify",
}
# These tune s3fs's own caches, which lazyres does not have.
_IGNORED_S3FS_OPTIONS = {
    "cache_regions",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "max_concurrency",
    "skip_instance_cache",
    "use_listings_cache",
}


def is_local(path_or_url: str | os.PathLike[str]) -> bool:
    text = os.fspath(path_or_url)
    return "://" not in text or bool(_LOCAL_SCHEME.match(text))


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def is_s3(url: str) -> bool:
    return url.lower().startswith(("s3://", "s3a://"))


def local_path(path_or_url: str | os.PathLike[str]) -> str:
    """The absolute path that a path or a file:// URL names."""
    path = _LOCAL_SCHEME.sub("", os.fspath(path_or_url))
    mangled = _URL_WITH_ONE_SLASH.match(path)
    if mangled and not os.path.exists(path):
        raise ValueError(
            f"A URL starts with {mangled[1]}://, and this one with {mangled[0]}. Give it as text, "
            "since a `pathlib.Path` drops the second slash."
        )
    return os.path.abspath(os.path.expanduser(path))


def without_secrets(url: str) -> str:
    """Make a URL fit for a message: drop its login, and its query, which may hold a signature."""
    url = _QUERY_AFTER_SERVER.sub(r"\1", url)
    url = _LOGIN_WITH_SLASH.sub("", url)
    url = _LOGIN.sub("", url)
    return re.sub(r"(\bhttps?://[^?]*)\?.*", r"\1", url, flags=re.IGNORECASE)


def split_url(url: str) -> tuple[str, str]:
    """Split an S3 URL into bucket and key. `urlsplit` would cut a key that holds `#` or `?`."""
    rest = url.partition("://")[2]
    access_point = _ACCESS_POINT.match(rest)
    bucket = access_point[0] if access_point else rest.partition("/")[0]
    key = rest[len(bucket) + 1 :]

    # A secret may hold a slash. In s3://ID:SEC/RET@bucket the "@" then seems to be in the key.
    has_split_login = not access_point and ":" in bucket and "@" in key
    if not bucket or "@" in bucket or has_split_login:
        raise ValueError("An S3 URL reads s3://bucket/key, with no credentials in it.")
    return bucket, key


def from_s3fs_names(storage_options: Mapping[str, Any]) -> dict[str, Any]:
    """Translate s3fs's options into those of `open_session`. boto3's own names pass through."""
    options = {
        name: value for name, value in storage_options.items() if name not in _IGNORED_S3FS_OPTIONS
    }
    options.update(options.pop("client_kwargs", None) or {})
    config_kwargs = options.pop("config_kwargs", None)
    if config_kwargs:
        options["config"] = require("botocore.config", "s3").Config(**config_kwargs)
    return {_FROM_S3FS.get(name, name): value for name, value in options.items()}


def sharing_key(options: Mapping[str, object]) -> Hashable:
    """A key that is equal for options that make equal S3 clients in the current environment."""
    # A program may set AWS_PROFILE between two datasets, so each open reads the environment anew.
    # That takes 20 µs. A list of names would miss those that botocore adds, or makes up by service.
    environment = {
        name: os.environ[name]
        for name in list(os.environ)
        if name.startswith("AWS_") or name.upper().endswith(("_PROXY", "_CA_BUNDLE"))
    }
    return _hashable(options), _hashable(environment)


def _hashable(value: object) -> Hashable:
    if type(value).__module__ == "botocore.config":  # a Config compares by identity
        value = given_options(value)
    if isinstance(value, Mapping):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, Hashable):
        return value
    return id(value)
