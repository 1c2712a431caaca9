"""Leaving secrets out of an ordinary pickle, which may end up in a checkpoint.

Secrets are found in URLs and options, and in the constants and variables of a function that
cloudpickle would store by value. A pickle for a worker keeps them all.

`copy.copy` and `copy.deepcopy` call `__reduce__` too. A class that uses `for_pickle` there needs a
`__copy__` and a `__deepcopy__`, or its copies would lose their credentials.
"""

import argparse
import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn, TypeVar, cast

from lazyres._fields.factory import Opener
from lazyres._objects.bytecode import named_constants
from lazyres._objects.code import captured_by
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError, warn_once
from lazyres._stored import stored

T = TypeVar("T")

#: Names that mean a secret wherever they stand, also in the user's own code.
SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|connection_string|^(pwd|auth|token)$"
    r"|(access|account|api|auth|customer|private)[-_]?key"
    r"|(access|api|auth|bearer|hf|refresh|sas|security|session)[-_]?token",
    re.IGNORECASE,
)
# Further names that mean a secret, but only as an option or in a URL's query. s3fs calls the halves
# of a key `key` and `secret`, or `username` and `password`, and one is of no use without the other.
_SECRET_OPTION = re.compile(
    rf"{SECRET_NAME.pattern}|token|cookie|signature|^(key|pkey|sig|jwt|username|proxy_auth)$",
    re.IGNORECASE,
)
# gcsfs takes the way to log in as its `token`.
_LOGIN_METHODS = ("anon", "browser", "cache", "cloud", "google_default")
# Any other header may be a server's own way to ask for a key.
_PUBLIC_HEADER = re.compile(r"accept(-.*)?|user-agent|content-type|host", re.IGNORECASE)
_URL_LOGIN = re.compile(
    # `user:password@` in any URL but a web server's, whose query may hold an "@".
    r"(?<=://)(?<!http://)(?<!https://)[^/@:]*:[^/]*@"
    # On the web a lone `token@` is a secret too, and a colon with no port starts a password.
    r"|(?:(?<=http://)|(?<=https://))(?:[^/?#]*@|[^/@:?#\[]*:(?!\d+[/?#])\S*?@)"
    # An AWS secret may hold a slash. Only an access point's ARN has a colon in a bucket's place.
    r"|(?:(?<=s3://)|(?<=s3a://))(?!arn:)[^/@:]*:[^@]*@",
    re.IGNORECASE,
)

# A name with such an ending, as `PASSWORD_FILE`, only says where a secret is found.
_POINTS_TO_SECRET = re.compile(r"(file|path|dir|env|var|variable|name|secret_?id)$", re.IGNORECASE)
# A database's or Azure's connection string, or a header's value. `%s` and `{}` are filled in later.
_LOGIN_IN_TEXT = re.compile(
    r"(?i:\b(password|pwd|accountkey)=)('[^\s%{$']|[^\s%{;'])|^Bearer [^\s%{]"
)
# An access token is long or has a digit, unlike a tokenizer's "<pad>" or "cat".
_ACCESS_TOKEN = re.compile(r"(?=.{12}|.*\d)[\w.:~+/=-]+")
# A container is searched this far. Anything larger is a table of data.
_MAX_PARTS = 4096


def for_pickle(value: T) -> T:
    """Return `value` itself while pickling for a worker, and otherwise a copy without secrets.

    It takes a URL, a dict of options, or lists, tuples and dicts of those.
    """
    if is_pickling_for_worker():
        return value
    return leave_out_secrets(value, [])


def leave_out_secrets(value: T, left_out: list[str]) -> T:
    """Return a copy of `value` without secrets, and add their names to `left_out`."""
    return cast(T, _without_secrets(value, left_out))


def say_left_out(left_out: list[str]) -> None:
    """Tell the user of an unpickled copy why a server may refuse it."""
    warn_once(
        f"This dataset was loaded from a pickle, which holds no secrets: {', '.join(left_out)}. "
        "The environment's credentials are used instead. To give others, create the dataset again."
    )


def _without_secrets(value: Any, left_out: list[str]) -> Any:
    if type(value) is str:
        return _url_without_secrets(value, left_out)
    if type(value) in (list, tuple):
        return type(value)(_without_secrets(item, left_out) for item in value)
    if issubclass(type(value), Mapping):
        return _options_without_secrets(value, left_out)
    return value


def _options_without_secrets(options: Mapping[Any, Any], left_out: list[str]) -> Mapping[Any, Any]:
    """Return a dict of the other options. A mapping without secrets is returned as it is."""
    count_before = len(left_out)
    # The `items` of an adopted dict would open its handles.
    items = dict.items(options) if isinstance(options, dict) else options.items()
    kept = {}
    for name, value in items:
        if _is_secret_option(name, value):
            left_out.append(name)
        elif _are_headers(name, value):
            kept[name] = _public_headers(dict(value), left_out)
        else:
            kept[name] = _without_secrets(value, left_out)
    return kept if len(left_out) > count_before else options


def _are_headers(name: object, value: Any) -> bool:
    """Whether this is a request's headers, as a mapping or as pairs of strings."""
    if not isinstance(name, str) or name.lower() not in ("headers", "proxy_headers"):
        return False
    if type(value) in (list, tuple):
        return all(map(_is_header_pair, value))
    return issubclass(type(value), Mapping)


def _is_header_pair(item: Any) -> bool:
    return type(item) in (list, tuple) and list(map(type, item)) == [str, str]


def _public_headers(headers: dict[Any, Any], left_out: list[str]) -> dict[Any, Any]:
    public = {}
    for name, value in headers.items():
        if _PUBLIC_HEADER.fullmatch(str(name)):
            public[name] = value
        else:
            left_out.append(f"the header {name}")
    return public


def _is_secret_option(name: object, value: object) -> bool:
    if not isinstance(name, str) or not _SECRET_OPTION.search(name):
        return False
    if value is None or isinstance(value, bool) or name == "signature_version":
        return False
    if isinstance(value, str):
        return value not in _LOGIN_METHODS
    # A field's `lambda self: ...` says where the secret is found, and is not the secret.
    return not hasattr(value, "__code__")


def _url_without_secrets(text: str, left_out: list[str]) -> str:
    url, logins = _URL_LOGIN.subn("", text)
    if logins:
        left_out.append("the password in a URL")
    start, question_mark, query = url.partition("?")
    if not question_mark or not re.search(r"\bhttps?://", start, re.IGNORECASE):
        return url
    kept = []  # the other parameters stay, since they may choose the file
    for parameter in query.split("&"):
        name = parameter.partition("=")[0]
        if _SECRET_OPTION.search(name):
            left_out.append(f"`{name}` in a URL")
        else:
            kept.append(parameter)
    return f"{start}?{'&'.join(kept)}" if kept else start


def function_for_pickle(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function, or a `LeftOutFunction` if its pickle would hold a secret."""
    if isinstance(function, Opener):  # a built-in field's factory, which leaves them out itself
        return function
    # A decorator may have captured a secret too.
    layers = [function, inspect.unwrap(function)]
    secret = next(_secrets_in("", layers, set()), None)
    return function if secret is None else LeftOutFunction(secret)


@stored
class LeftOutFunction:
    """Takes the place of a function that holds a secret, in an ordinary pickle."""

    def __init__(self, secret_name: str) -> None:
        self.secret_name = secret_name

    def __call__(self, *arguments: object) -> NoReturn:
        raise ResourceError(
            f"This field's function holds a secret ({self.secret_name}), so it was left out of the "
            "pickle that the dataset was loaded from. Create the dataset again, or have the "
            "function read the secret from the environment."
        )


def _secrets_in(name: str, value: Any, seen: set[tuple[str, int]]) -> Iterator[str]:
    """Yield what to call each secret in a value that goes by this name."""
    if type(value) in (str, bytes):
        if _is_named_secret(name, value):
            yield name
        yield from _left_out_of(value)
        if type(value) is str and _LOGIN_IN_TEXT.search(value):
            yield "a login in a string"
    elif _are_headers(name, value):
        if _left_out_of({"headers": value}):
            yield "secret headers"
    elif (name, id(value)) not in seen:
        seen.add((name, id(value)))
        for key, part in itertools.islice(_named_parts(name, value), _MAX_PARTS):
            part_name = key if type(key) is str else ""
            yield from _secrets_in(part_name, part, seen)


def _left_out_of(value: object) -> list[str]:
    left_out: list[str] = []
    leave_out_secrets(value, left_out)
    return left_out


def _is_named_secret(name: str, value: str | bytes) -> bool:
    if not value or not SECRET_NAME.search(name) or _POINTS_TO_SECRET.search(name):
        return False
    if isinstance(value, bytes):
        return True
    if name.lower() == "token":
        return _ACCESS_TOKEN.fullmatch(value) is not None
    is_key_file = value.endswith((".json", ".pem"))
    return not is_key_file


def _named_parts(name: str, value: Any) -> Iterable[tuple[object, object]]:
    """Return what a pickle of `value` holds, each part with the name that it has there."""
    kind = type(value)
    if kind in (tuple, list):
        return ((name, item) for item in value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return zip(value._fields, value, strict=False)
    if issubclass(kind, dict):
        return dict.items(value)
    if dataclasses.is_dataclass(kind):
        return [
            (field.name, getattr(value, field.name, None)) for field in dataclasses.fields(kind)
        ]
    if kind in (argparse.Namespace, SimpleNamespace):
        return list(vars(value).items())
    if kind is functools.partial:
        return [*value.keywords.items(), ("", value.args), ("", value.func)]
    # cloudpickle stores a lambda, a local function and one of the main script by value.
    if kind is FunctionType and ("<" in value.__qualname__ or value.__module__ == "__main__"):
        return _parts_of_function(value)
    return ()


def _parts_of_function(function: FunctionType) -> list[tuple[object, object]]:
    """Return the function's variables, its defaults, and its constants but for the docstring."""
    variables = captured_by(function)
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        variables[name] = parameter.default
    parts: list[tuple[object, object]] = list(variables.items())
    for name, constant in named_constants(function.__code__, variables):
        if constant is not function.__doc__:
            parts.append((name, constant))
    return parts
