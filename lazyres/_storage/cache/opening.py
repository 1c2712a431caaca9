"""`open_reader` and `open_file`, with a cache if the field has one.

Telling one user's credentials from another's, without keeping them.

The same URL may hold other data for each account, or be closed to one. So the accounts share a
source's entries, but each trusts only its own confirmations.
"""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from lazyres._fields.state import owner_built_at
from lazyres._runtime.sizes import parse_cache_size
from lazyres._storage import location as opening
from lazyres._storage.backend import Backend
from lazyres._storage.cache.jobs import CacheUser, job_process
from lazyres._storage.cache.reader import CachedReader, DiskBackend, DiskFile, DiskFolder
from lazyres._storage.cache.source import CachedSource
from lazyres._storage.cache_folder import named_folder
from lazyres._storage.file import File, RemoteFile
from lazyres._storage.folder import FolderBackend
from lazyres._storage.reader import Reader
from lazyres._storage.urls import from_s3fs_names, is_local, is_s3, local_path

#: The names of options that say who asks, and not what for.
CREDENTIAL = re.compile(r"token|secret|pass|auth|cookie|credential|key$", re.IGNORECASE)
SIGNATURE = re.compile(r"(?<=[?&])X-(Amz|Goog)-[\w-]+=[^&]*", re.IGNORECASE)
PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")

_AWS_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
# For each service's protocols, the environment's variables that choose the credentials.
_VARIABLES = {
    ("s3", "s3a"): r"AWS_(\w*(KEY|KEY_ID|PROFILE|ROLE_ARN|CREDENTIALS_FILE|CONFIG_FILE))$",
    ("gs", "gcs"): r"GOOGLE_APPLICATION_CREDENTIALS|CLOUDSDK_CONFIG|FSSPEC_(GS|GCS)",
    ("az", "abfs", "abfss"): r"AZURE_(STORAGE|CLIENT|TENANT|USERNAME)|FSSPEC_(AZ|ABFS)",
    ("hf",): r"HF_TOKEN$",
    ("lazyres",): r"LAZYRES_AUTHKEY",
}
# It makes each guess at a password slow, for someone who has got hold of the cache folder.
_HASH_ROUNDS = 10_000


def is_same_for_all_accounts(url: str) -> bool:
    """Whether credentials decide only who may read the URL. On a web server they may do more."""
    protocol = url.rpartition("::")[2].partition("://")[0].lower()
    return any(protocol in protocols for protocols in _VARIABLES)


def account_of(backend: Backend, url: str, options: Mapping[str, Any], field: str) -> str:
    """A digest of the credentials with which the backend was opened. `field` is unique to its user.

    Temporary keys and credential objects differ in each worker. Where that cannot give other data,
    they count as the same credentials, or no worker would trust another.
    """
    given = {name: value for name, value in options.items() if name != "hedge"}
    variables = _variables(url)
    if is_s3(url):
        given = from_s3fs_names(given)
        if given.get("aws_session_token"):
            given.update(dict.fromkeys(_AWS_KEYS, "temporary"))
        if os.environ.get("AWS_SESSION_TOKEN"):
            variables.update(dict.fromkeys(map(str.upper, _AWS_KEYS), "temporary"))
    described = _describe(given, "", None if is_same_for_all_accounts(url) else field)
    logins = [found[0] for found in PASSWORD.finditer(url)]
    digest = _slow_hash(json.dumps([described, variables, logins, backend.login], sort_keys=True))
    # Each of thousands of files may have a signature, and none can be guessed.
    signatures = [found[0] for found in SIGNATURE.finditer(url)]
    return xxh3_64_hexdigest(json.dumps([digest, signatures]).encode())


def _variables(url: str) -> dict[str, str]:
    used = {link.partition("://")[0].lower() for link in url.split("::")}
    patterns = [text for protocols, text in _VARIABLES.items() if used.intersection(protocols)]
    if not patterns:
        return {}
    is_wanted = re.compile("|".join(patterns)).match
    return {name: os.environ[name] for name in list(os.environ) if is_wanted(name)}


def _describe(value: object, name: str, field: str | None) -> object:
    """An option as JSON. With a `field`, a credential object is equal to no other."""
    if isinstance(value, Mapping):
        return {str(key): _describe(item, f"{name} {key}", field) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item, name, field) for item in value]
    if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
        return repr(value)
    if field and CREDENTIAL.search(name):
        return f"{field} {id(value)}"
    return type(value).__name__


@functools.lru_cache(64)
def _slow_hash(text: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"lazyres", _HASH_ROUNDS).hex()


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
    asker = CacheUser(account, cache.since)
    source = CachedSource(cache.folder, cache.size, identity, name, asker, is_everywhere)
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
