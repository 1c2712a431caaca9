"""Secrets in a user's function, which cloudpickle stores with its constants and variables."""

import argparse
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

from lazyres.core.errors import ResourceError
from lazyres.core.factory import Opener, captured_by
from lazyres.core.secrets import SECRET_NAME, leave_out_secrets
from lazyres.system.private.constants import named_constants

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
