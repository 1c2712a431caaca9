"""A served object's exception on its way to the caller, and the protocol's own failures."""

import traceback
from typing import TypeAlias

from lazyres._stored import public

#: An exception as plain data: its type's name, message, traceback, and the builtin to catch it as.
Failure: TypeAlias = tuple[str, str, str, str]

# Keeps the report of an exception that quotes a huge argument small.
_MAX_TEXT = 20_000


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow. Trying again will not help."""


@public
class RemoteError(Exception):
    """A remote object's method raised. `remote_type` and `remote_traceback` say what and where.

        try:
            row = self.table.lookup(key)
        except lazyres.RemoteError as error:
            print(error.remote_traceback)

    A `KeyError`, `IndexError`, `ValueError` or `TypeError` is also caught as that builtin.
    """

    remote_type = ""
    remote_traceback = ""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's would quote the message and escape its lines


class RemoteKeyError(RemoteError, KeyError):
    pass


class RemoteIndexError(RemoteError, IndexError):
    pass


class RemoteValueError(RemoteError, ValueError):
    pass


class RemoteTypeError(RemoteError, TypeError):
    pass


_CAUGHT_AS: dict[type[Exception], type[RemoteError]] = {
    KeyError: RemoteKeyError,
    IndexError: RemoteIndexError,
    ValueError: RemoteValueError,
    TypeError: RemoteTypeError,
}
_BY_NAME = {builtin.__name__: kind for builtin, kind in _CAUGHT_AS.items()}


def describe(error: BaseException) -> Failure:
    try:
        message = str(error)
    except Exception:
        message = "<its __str__ failed>"
    trace = "".join(traceback.format_exception(error))
    return type(error).__name__, _shorten(message), _shorten(trace), caught_as(type(error))


def caught_as(kind: type) -> str:
    return next((builtin.__name__ for builtin in _CAUGHT_AS if issubclass(kind, builtin)), "")


def _shorten(text: str) -> str:
    half = _MAX_TEXT // 2
    return text if len(text) <= _MAX_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def rebuild(failure: Failure, method: str, peer: str) -> RemoteError:
    name, message, trace, builtin = failure
    error = _BY_NAME.get(builtin, RemoteError)(
        f"{name}: {message}\n\nRaised by {method}() at {peer}:\n{trace.rstrip()}"
    )
    error.remote_type, error.remote_traceback = name, trace
    return error
