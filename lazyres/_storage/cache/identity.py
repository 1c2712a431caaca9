"""What tells one source of data from another, and one account from another.

The same URL may hold other data for each account, or be closed to one. So all accounts share a
source's entries, but each trusts only its own confirmations. An account is known by a digest, and
its credentials are never kept.

A source's identity names its files in the cache and its mount's root, so it must never change.
"""

import functools
import hashlib
import json
import os
import pickle
import re
from collections.abc import Mapping
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from lazyres._storage.backend import Backend
from lazyres._storage.cache.jobs import job_process
from lazyres._storage.urls import from_s3fs_names, is_local, is_s3, local_path

# The names of options that say who asks, and not what for.
_CREDENTIAL_NAME = re.compile(r"token|secret|pass|auth|cookie|credential|key$", re.IGNORECASE)
_URL_SIGNATURE = re.compile(r"(?<=[?&])X-(Amz|Goog)-[\w-]+=[^&]*", re.IGNORECASE)
# Its group is the "://user" before the password.
_URL_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
# A loopback address, a scheme that never leaves the machine, or a chain that ends in a path.
_ON_THIS_MACHINE = re.compile(r"localhost|127\.\d+\.\d+\.\d+|::1\b|\b(file|local|memory):|::[^:]*$")

_AWS_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
# For each service's schemes, the environment variables that choose the credentials.
_CREDENTIAL_VARIABLES = {
    ("s3", "s3a"): r"AWS_(\w*(KEY|KEY_ID|PROFILE|ROLE_ARN|CREDENTIALS_FILE|CONFIG_FILE))$",
    ("gs", "gcs"): r"GOOGLE_APPLICATION_CREDENTIALS|CLOUDSDK_CONFIG|FSSPEC_(GS|GCS)",
    ("az", "abfs", "abfss"): r"AZURE_(STORAGE|CLIENT|TENANT|USERNAME)|FSSPEC_(AZ|ABFS)",
    ("hf",): r"HF_TOKEN$",
    ("lazyres",): r"LAZYRES_AUTHKEY",
}
# Someone who has got hold of the cache folder could guess at a password. Each guess must be slow.
_HASH_ROUNDS = 10_000


class SourceIdentity(NamedTuple):
    #: It may hold a secret: hash it, never show it.
    text: str
    #: Whether all machines see the same source under this identity.
    is_everywhere: bool


def source_identity(backend: Backend, url: str, options: Mapping[str, object]) -> SourceIdentity:
    """Identify the source of a backend that was opened with this URL and options, whoever asks."""
    text = _URL_SIGNATURE.sub("", backend.identity)
    text = _URL_PASSWORD.sub(r"\1@", text)
    is_everywhere = not backend.is_on_disk and not _ON_THIS_MACHINE.search(text)
    if backend.is_on_disk or is_s3(url):
        return SourceIdentity(text, is_everywhere)

    # The options may name a host or an account, which the URL then lacks.
    text += json.dumps(_describe_source_option(options), sort_keys=True)
    # "zip://::data.zip" is another archive in each working directory, and on each machine.
    for place in (url.rpartition("::")[2], options.get("fo"), options.get("path")):
        if isinstance(place, str | os.PathLike) and is_local(place):
            path = local_path(place)
            if os.path.exists(path):
                text += f" {os.path.realpath(path)}"
                is_everywhere = False
    if "memory://" in url:  # each program has its own
        text += f" {job_process()}"
    return SourceIdentity(text, is_everywhere)


def _describe_source_option(value: object) -> object:
    """Describe an option as JSON that is equal in every process. `{}` stands for nothing.

    Credentials and hedging are left out: a new token, say, must find the old entries.
    """
    if isinstance(value, Mapping):
        described = {}
        for name, item in value.items():
            description = _describe_source_option(item)
            is_ignored = _CREDENTIAL_NAME.search(str(name)) or "hedge" in str(name).lower()
            if description != {} and not is_ignored:
                described[str(name)] = description
        return described
    if isinstance(value, list | tuple):
        return [_describe_source_option(item) for item in value]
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
    if isinstance(value, str | int | float):
        return value
    return {}


def is_same_for_all_accounts(url: str) -> bool:
    """Whether credentials decide only who may read the URL. A web server may let them do more."""
    scheme = _schemes_in(url)[-1]
    return any(scheme in schemes for schemes in _CREDENTIAL_VARIABLES)


def account_of(backend: Backend, url: str, options: Mapping[str, object], field_id: str) -> str:
    """Digest the credentials of a backend that was opened with this URL and these options.

    Temporary keys and credential objects differ in each worker. Where that cannot give other data,
    they count as the same credentials, or no worker would trust another. Elsewhere a credential
    object is an account of its own, for which `field_id` tells this field from all others.
    """
    variables = _credential_variables(url)
    if is_s3(url):
        options = from_s3fs_names(options)
        if options.get("aws_session_token"):
            options.update(dict.fromkeys(_AWS_KEYS, "temporary"))
        if os.environ.get("AWS_SESSION_TOKEN"):
            variables.update({name.upper(): "temporary" for name in _AWS_KEYS})

    unique_to = None if is_same_for_all_accounts(url) else field_id
    described = _describe_account_option(options, "", unique_to)
    logins = [found[0] for found in _URL_PASSWORD.finditer(url)]
    digest = _slow_hash(json.dumps([described, variables, logins, backend.login], sort_keys=True))
    # Each of thousands of files may have a signature. None can be guessed, so a quick hash will do.
    signatures = [found[0] for found in _URL_SIGNATURE.finditer(url)]
    return xxh3_64_hexdigest(json.dumps([digest, signatures]).encode())


def _schemes_in(url: str) -> list[str]:
    """The scheme of each link of a chained URL."""
    return [link.partition("://")[0].lower() for link in url.split("::")]


def _credential_variables(url: str) -> dict[str, str]:
    """The environment variables that choose the credentials for the URL's services."""
    used = set(_schemes_in(url))
    patterns = [text for schemes, text in _CREDENTIAL_VARIABLES.items() if used & set(schemes)]
    if not patterns:
        return {}
    wanted = re.compile("|".join(patterns))
    return {name: os.environ[name] for name in list(os.environ) if wanted.match(name)}


def _describe_account_option(value: object, name: str, unique_to: str | None) -> object:
    """Describe an option as JSON. With `unique_to`, a credential object equals no other."""
    if isinstance(value, Mapping):
        return {
            str(key): _describe_account_option(item, f"{name} {key}", unique_to)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_describe_account_option(item, name, unique_to) for item in value]
    if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
        return repr(value)
    if unique_to and _CREDENTIAL_NAME.search(name):
        return f"{unique_to} {id(value)}"
    return type(value).__name__


@functools.lru_cache(64)
def _slow_hash(text: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"lazyres", _HASH_ROUNDS).hex()
