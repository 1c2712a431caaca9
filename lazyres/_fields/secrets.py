"""Secrets in a user's function, which cloudpickle stores with its constants and variables.

What an ordinary pickle leaves out. It may end up in a checkpoint; one for a worker does not.

`copy.copy` and `copy.deepcopy` call `__reduce__` too. A class that uses `for_pickle` there needs a
`__copy__` and a `__deepcopy__`, or its copies would lose their credentials.
"""

import argparse
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn, TypeVar, cast

from lazyres._fields.factory import Opener, captured_by
from lazyres._objects.bytecode import named_constants
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError, warn_once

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


# As in `PASSWORD_FILE`.
_POINTS_TO_SECRET = re.compile(r"(file|path|dir|env|name|secret_?id)$", re.IGNORECASE)
# A database's or Azure's connection string, or a header's value. `%s` and `{}` are filled in later.
_LOGIN_IN_TEXT = re.compile(r"(?i:\b(password|pwd|accountkey)=)[^\s%{;']|^Bearer [^\s%{]")
_MOST_PARTS = 4096  # anything larger is a table of data


class LeftOut:
    """Takes the place of such a function in an ordinary pickle."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def __call__(self, *arguments: object) -> NoReturn:
        raise ResourceError(
            f"This field's function holds a secret ({self._secret}), so it was left out of the "
            "pickle that the dataset was loaded from. Create the dataset again, or have the "
            "function read the secret from the environment."
        )


def function_for_pickle(function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, Opener):  # it leaves out its own
        return function
    secret = next(_secrets_in("", inspect.unwrap(function), set()), None)
    return function if secret is None else LeftOut(secret)


def _secrets_in(name: str, value: Any, seen: set[tuple[str, int]]) -> Iterator[str]:
    """What to call each secret in a value that goes by this name."""
    if type(value) in (str, bytes):
        if _is_secret(name, value):
            yield name
        found: list[str] = []
        leave_out_secrets(value, found)
        yield from found
        if type(value) is str and _LOGIN_IN_TEXT.search(value):
            yield "a login in a string"
    elif (name, id(value)) not in seen:
        seen.add((name, id(value)))
        for part_name, part in itertools.islice(_parts(name, value), _MOST_PARTS):
            yield from _secrets_in(part_name if type(part_name) is str else "", part, seen)


def _is_secret(name: str, value: str | bytes) -> bool:
    if not value or not SECRET_NAME.search(name) or _POINTS_TO_SECRET.search(name):
        return False
    if isinstance(value, bytes):
        return True
    if name.lower() == "token":  # or else a tokenizer's, such as "<pad>" or "cat"
        return re.fullmatch(r"(?=.{12}|.*\d)[\w.:~+/=-]+", value) is not None
    return not value.endswith((".json", ".pem"))


def _parts(name: str, value: Any) -> Iterable[tuple[object, Any]]:
    """What a pickle of `value` holds, with the names that it has there."""
    kind = type(value)
    if kind in (tuple, list):
        return ((name, item) for item in value)
    if kind is dict and name.lower() == "headers":
        left_out: list[str] = []
        leave_out_secrets({"headers": value}, left_out)
        return [("secret headers", header) for header in left_out]
    if kind is dict:
        return dict.items(value)
    if kind in (argparse.Namespace, SimpleNamespace):
        return list(vars(value).items())
    if kind is functools.partial:
        return [*value.keywords.items(), ("", value.args), ("", value.func)]
    if kind is FunctionType and ("<" in value.__qualname__ or value.__module__ == "__main__"):
        parameters = inspect.signature(value).parameters
        variables = captured_by(value) | {key: each.default for key, each in parameters.items()}
        constants = named_constants(value.__code__, variables)
        return [*variables.items(), *(each for each in constants if each[1] is not value.__doc__)]
    return ()
