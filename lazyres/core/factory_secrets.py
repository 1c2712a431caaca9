"""Secrets in a user's function, which cloudpickle stores with its constants and variables."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

from lazyres.core.errors import ResourceError
from lazyres.core.factory import Opener, captured_by
from lazyres.core.secrets import SECRET_NAME, leave_out_secrets

# A function that names one of these fetches its secret when it runs.
_SOURCES = {"environ", "getenv", "getpass", "read", "read_text", "load"}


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
    secrets = _secrets_in(inspect.unwrap(function), set())
    return LeftOut(secrets[0]) if secrets else function


def _secrets_in(function: Any, seen: set[int]) -> list[str]:
    if id(function) in seen:
        return []
    seen.add(id(function))
    if type(function) is functools.partial:
        values = {**function.keywords, "arguments": function.args}
        return _among(values) + _secrets_in(function.func, seen)
    if type(function) is not FunctionType or not _is_stored_by_value(function):
        return []
    parameters = inspect.signature(function).parameters
    values = captured_by(function) | {name: each.default for name, each in parameters.items()}
    secrets = _among(values | {"constants": function.__code__.co_consts})
    for value in values.values():
        secrets += _secrets_in(value, seen)
    return secrets + _spelt_out(function)


def _is_stored_by_value(function: FunctionType) -> bool:
    return "<" in function.__qualname__ or function.__module__ == "__main__"


def _among(values: dict[str, Any]) -> list[str]:
    secrets = []
    for name, value in values.items():
        if type(value) in (str, bytes) and SECRET_NAME.search(name):
            secrets.append(name)
        elif type(value) in (str, tuple, dict) and len(value) < 4096:
            found: list[str] = []
            leave_out_secrets(value, found)
            # In the user's own dicts, a word such as `key` or `token` means anything.
            secrets += [name for name in found if " " in name or _is_secret_key(name)]
    return secrets


def _is_secret_key(name: str) -> bool:
    return name != "token" and SECRET_NAME.search(name) is not None


def _spelt_out(function: FunctionType) -> list[str]:
    """The keywords such as `password=` whose values the function does not fetch from elsewhere."""
    code = function.__code__
    if any(name in _SOURCES or SECRET_NAME.search(name) for name in code.co_names):
        return []
    constants = code.co_consts
    keywords = [name for names in constants if type(names) is tuple for name in names]
    secrets = [name for name in keywords if _is_word(name) and SECRET_NAME.search(name)]
    if any(constant is True for constant in constants):  # `token=True` asks for the saved login
        secrets = [name for name in secrets if "token" not in name]
    # As in `{"Authorization": ...}`.
    return secrets + [name for name in constants if _is_word(name) and _is_secret_key(name)]


def _is_word(constant: object) -> bool:
    return type(constant) is str and constant.isidentifier()
