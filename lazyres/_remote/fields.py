"""The fields `rpc_ref` and `torch_rref`, and the proxy that a dataset reads from either."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from lazyres._fields.builtin import Argument, builtin_field
from lazyres._fields.factory import shared
from lazyres._fields.resource import LazyResource
from lazyres._remote.client import Client, parse_timeout
from lazyres._remote.protocol import resolve_key
from lazyres._remote.rref_relay import (
    RelayClient,
    RelayedObject,
    RRefHandle,
    register_rref,
    require_torch_rpc,
)
from lazyres._remote.sockets import parse_address
from lazyres._runtime.errors import ResourceError, raise_faithfully
from lazyres._stored import stored

DEFAULT_TIMEOUT = 60  # as in torch RPC; also enough for a server or a tunnel to be restarted


class ProxyTarget(Protocol):
    """What a `Proxy` sends its calls to."""

    #: Where the object is, for messages.
    peer: str
    #: Names that start with this are not forwarded.
    private_prefix: str

    def call(
        self, name: str, args: tuple[object, ...], kwargs: dict[str, object], timeout: float
    ) -> object: ...


@stored
class Proxy:
    """Forwards method calls, `[]`, `in` and `len` to a remote object.

    Any name of its own would hide a remote method. So it has no `close`, and its attributes
    have name-mangled names.
    """

    __slots__ = ("__remote", "__timeout", "__weakref__")

    def __init__(self, remote: ProxyTarget, timeout: float) -> None:
        self.__remote = remote
        self.__timeout = timeout

    def __call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        try:
            return self.__remote.call(name, args, kwargs, self.__timeout)
        except Exception as error:
            # The dataset may be no `LazyMixin`, and then nothing else carries the error whole from
            # a worker to the training loop.
            raise_faithfully(error)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith(("__", self.__remote.private_prefix)):
            raise AttributeError(f"{name!r} is private, so it cannot be called on a remote object.")
        return functools.partial(self.__call, name)

    def __getitem__(self, key: object) -> Any:
        return self.__call("__getitem__", key)

    def __contains__(self, key: object) -> bool:
        return bool(self.__call("__contains__", key))

    def __len__(self) -> int:
        length: int = self.__call("__len__")
        return length

    def __bool__(self) -> bool:
        return True  # `if self.ref:` must not ask for a length

    def rpc_sync(self, timeout: float = -1) -> Proxy:
        """For code written against torch's `RRef`: this proxy, with another timeout if given."""
        if timeout < 0:
            return self
        return Proxy(self.__remote, parse_timeout(timeout or None))  # to torch, 0 is no timeout

    def __reduce__(self) -> tuple[object, ...]:
        return Proxy, (self.__remote, self.__timeout)  # the target decides if it may be pickled

    def __repr__(self) -> str:
        return f"<remote object at {self.__remote.peer}>"


def rpc_ref(
    address: Argument[str],
    *,
    authkey: Argument[str | bytes | None] = None,
    timeout: Argument[float | None] = DEFAULT_TIMEOUT,
) -> LazyResource[Proxy]:
    """A field that stands for the object served at `address`, which is "host:port".

        table = lazyres.rpc_ref("data-host:7000")

    The key is `authkey` or `LAZYRES_AUTHKEY`. After a lost connection a call reconnects and asks
    for its reply again, until `timeout` seconds have passed since it began. It does not run twice.
    """
    return builtin_field(open_served_object, address, authkey=authkey, timeout=timeout)


class _ServedObject(Client):
    """The `ProxyTarget` of an `rpc_ref` field."""

    private_prefix = "_"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "The value of an rpc_ref field cannot be pickled, since it holds the key. Read it from "
            "the field where it is used, and do not keep it in another attribute."
        )


@stored
def open_served_object(
    address: str, authkey: str | bytes | None = None, timeout: float | None = DEFAULT_TIMEOUT
) -> Generator[Proxy, None, None]:
    seconds = parse_timeout(timeout)
    endpoint = parse_address(address)
    key = resolve_key(authkey)
    # Shared, or thousands of concatenated datasets would each keep connections open.
    with shared((_ServedObject, endpoint, key), lambda: _ServedObject(endpoint, key)) as target:
        yield Proxy(target, seconds)


def torch_rref(*, timeout: Argument[float | None] = DEFAULT_TIMEOUT) -> TorchRRefField:
    """A field that `__init__` assigns a `torch.distributed.rpc` RRef to, and that workers can call.

        class Rows(lazyres.LazyDataset):
            table = lazyres.torch_rref()

            def __init__(self):
                self.table = torch.distributed.rpc.remote("owner", Table)

    Workers' calls are relayed through the assigning process, and may take `timeout` seconds. torch
    has no RPC on Windows, so using the field there raises `ResourceError`.
    """
    return TorchRRefField(timeout)


@stored
class TorchRRefField(LazyResource[Proxy]):
    """Keeps an `RRefHandle` in the owner's `__dict__` under the field's name, as ordinary state.

    So the handle reaches workers however the owner pickles or copies itself. The field's own state,
    which would have that name, is kept under another.
    """

    def __init__(self, timeout: Argument[float | None]) -> None:
        self.timeout = timeout
        factory: Any = self._open  # stored pickles name this method
        super().__init__(factory)

    if TYPE_CHECKING:

        def __set__(self, owner: object, value: Any) -> None: ...

    def _key(self, owner: object) -> str:
        return f"{super()._key(owner)}@proxy"

    def _assign(self, owner: object, value: Any) -> None:
        is_rref_or_proxy = hasattr(type(value), "rpc_sync")
        if not is_rref_or_proxy and type(value) is not RRefHandle:
            super()._assign(owner, value)  # a fake, as in a test
            return
        self._key(owner)  # finds the name of a field that was attached with setattr
        if not hasattr(owner, "__dict__"):
            raise TypeError(f"{self.label(owner)} needs a __dict__. Add '__dict__' to __slots__.")
        if type(value) not in (RRefHandle, Proxy):
            value = register_rref(value)
        self._delete(owner)
        vars(owner)[self.name] = value

    def _open(self, owner: object) -> Generator[Proxy, None, None]:
        require_torch_rpc()
        assigned = getattr(owner, "__dict__", {}).get(self.name)
        if type(assigned) is Proxy:  # from another dataset's field, or from a __getstate__
            yield assigned
            return
        if type(assigned) is not RRefHandle:
            raise ResourceError(
                f"{self.label(owner)} has no RRef. Assign one in __init__, as in "
                f"`self.{self.name} = rpc.remote(...)`, and let any __getstate__ keep it."
            )
        timeout = self.timeout(owner) if callable(self.timeout) else self.timeout
        seconds = parse_timeout(timeout)
        new_client = functools.partial(RelayClient, assigned.path, assigned.key)
        with shared((RelayClient, assigned.path), new_client) as client:
            yield Proxy(RelayedObject(assigned, client), seconds)
