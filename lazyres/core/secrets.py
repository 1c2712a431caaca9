"""What an ordinary pickle leaves out. It may end up in a checkpoint; one for a worker does not.

`copy.copy` and `copy.deepcopy` call `__reduce__` too. A class that uses `for_pickle` there needs a
`__copy__` and a `__deepcopy__`, or its copies would lose their credentials.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from lazyres.core.log import warn_once
from lazyres.system.private.multiprocessing import is_pickling_for_worker

T = TypeVar("T")

#: Names that mean a secret wherever they stand, also in the user's own code.
SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|connection_string|^(pwd|auth|token)$"
    r"|(access|account|api|auth|customer|private)[-_]?key"
    r"|(access|api|auth|bearer|hf|refresh|sas|security|session)[-_]?token",
    re.IGNORECASE,
)
# Among options and in a URL's query, these do too. s3fs calls the two halves of a key `key` and
# `secret`, or `username` and `password`, and one half is of no use without the other.
_SECRET_OPTION = re.compile(
    rf"{SECRET_NAME.pattern}|token|cookie|signature|^(key|pkey|sig|jwt|username)$", re.IGNORECASE
)
# gcsfs takes the way to log in as its `token`.
_LOGIN_METHODS = ("anon", "browser", "cache", "cloud", "google_default")
# Any other header may be a server's own way to ask for a key.
_PUBLIC_HEADER = re.compile(r"accept(-.*)?|user-agent|content-type|host", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/@:]*:[^/]*@|(?<=http://)[^/]*@|(?<=https://)[^/]*@")


def for_pickle(value: T) -> T:
    """`value` itself while pickling for a worker, and otherwise a copy without secrets.

    It takes a URL, a dict of options, or lists, tuples and dicts of those.
    """
    if is_pickling_for_worker():
        return value
    return leave_out_secrets(value, [])


def leave_out_secrets(value: T, left_out: list[str]) -> T:
    """A copy of `value` without secrets. Their names are added to `left_out`."""
    return cast(T, _public(value, left_out))


def say_left_out(left_out: list[str]) -> None:
    """Tell the user of an unpickled copy why a server may now refuse it."""
    warn_once(
        f"This dataset was loaded from a pickle, which holds no secrets: {', '.join(left_out)}. "
        "The environment's credentials are used instead. To give others, create the dataset again."
    )


def _public(value: Any, left_out: list[str]) -> Any:
    if type(value) is str:
        return _public_url(value, left_out)
    if type(value) in (list, tuple):
        return type(value)(_public(item, left_out) for item in value)
    if issubclass(type(value), Mapping):
        return _public_options(value, left_out)
    return value


def _public_options(options: Mapping[Any, Any], left_out: list[str]) -> Mapping[Any, Any]:
    count = len(left_out)
    public = {}
    # Not a subclass's own `items`: an adopted dict would open its handles.
    for name, value in dict.items(options) if isinstance(options, dict) else options.items():
        if _is_secret_option(name, value):
            left_out.append(name)
        elif name == "headers" and isinstance(value, Mapping):
            public[name] = {key: value[key] for key in value if _PUBLIC_HEADER.fullmatch(str(key))}
            left_out += [f"the header {key}" for key in value if key not in public[name]]
        else:
            public[name] = _public(value, left_out)
    return public if len(left_out) > count else options


def _is_secret_option(name: object, value: object) -> bool:
    if not isinstance(name, str) or not _SECRET_OPTION.search(name):
        return False
    if value is None or isinstance(value, bool) or name == "signature_version":
        return False
    if isinstance(value, str):
        return value not in _LOGIN_METHODS
    return not _is_lambda(value)


def _is_lambda(value: object) -> bool:
    """A field's `lambda self: ...` says where the secret is found, and is not the secret."""
    return hasattr(value, "__code__")


def _public_url(text: str, left_out: list[str]) -> str:
    url, count = _URL_LOGIN.subn("", text)
    if count:
        left_out.append("the password in a URL")
    start, mark, query = url.partition("?")
    if not mark or not re.search(r"\bhttps?://", start):
        return url
    # The other parameters stay, since they may choose the file.
    kept = []
    for parameter in query.split("&"):
        name = parameter.partition("=")[0]
        if _SECRET_OPTION.search(name):
            left_out.append(f"`{name}` in a URL")
        else:
            kept.append(parameter)
    return f"{start}?{'&'.join(kept)}" if kept else start
