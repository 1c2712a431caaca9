"""What a dataset holds in place of a remote object."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

from lazyres.core.worker_errors import raise_faithfully
from lazyres.rpc.client import parse_timeout


class Remote(Protocol):
    """The way to one remote object."""

    #: Where it is, for messages.
    peer: str
    #: Names that start with this are not forwarded.
    private_prefix: str

    def call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], timeout: float
    ) -> Any: ...


class Proxy:
    """Forwards method calls, `[]`, `in` and `len` to a remote object.

    Any name of its own would hide a remote method, so it has no `close`, and its state is mangled.
    """

    __slots__ = ("__remote", "__timeout", "__weakref__")

    def __init__(self, remote: Remote, timeout: float) -> None:
        self.__remote, self.__timeout = remote, timeout

    def __call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__remote.call(name, args, kwargs, self.__timeout)
        except Exception as error:
            raise_faithfully(error)  # the dataset need not be a LazyMixin

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith(("__", self.__remote.private_prefix)):
            raise AttributeError(f"{name!r} is private, so it cannot be called on a remote object.")
        return functools.partial(self.__call, name)

    def __getitem__(self, key: Any) -> Any:
        return self.__call("__getitem__", key)

    def __contains__(self, key: Any) -> bool:
        return bool(self.__call("__contains__", key))

    def __len__(self) -> int:
        length: int = self.__call("__len__")
        return length

    def __bool__(self) -> bool:
        return True  # `if self.ref:` must not ask for a length

    def rpc_sync(self, timeout: float = -1) -> Proxy:
        """This proxy, for code written against torch's `RRef`, where 0 means no timeout."""
        return self if timeout < 0 else Proxy(self.__remote, parse_timeout(timeout or None))

    def __reduce__(self) -> tuple[Any, ...]:
        return Proxy, (self.__remote, self.__timeout)  # whether it may travel is up to the remote

    def __repr__(self) -> str:
        return f"<remote object at {self.__remote.peer}>"
