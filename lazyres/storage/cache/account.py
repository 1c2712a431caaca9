"""Telling one user's credentials from another's, without keeping them.

The same URL may hold other data for each account, or be closed to one. So the accounts share a
source's entries, but each trusts only its own confirmations.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

from lazyres.storage.aws.options import from_s3fs_names, is_s3
from lazyres.storage.backend import Backend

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
