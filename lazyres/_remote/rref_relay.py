"""Workers' calls on a torch `RRef`, made for them by the process that owns the RPC agent.

The agent's threads do not survive a fork, and an `RRef` cannot be pickled for a spawned worker.
So the owning process runs the relay, a server on a Unix socket, and each worker gets an
`RRefHandle` that leads to it.

torch RPC carries whatever pickles, so arguments and results travel as pickles here. They pass only
between a process and its own workers, over a private socket, and never to or from a network.
"""

from __future__ import annotations

import builtins
import io
import os
import pickle
import re
import secrets
import shutil
import socket
import sys
import tempfile
import weakref
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyres._objects.tensors import reduce_as_array
from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._remote.client import Client
from lazyres._remote.protocol import MAX_MESSAGE_BYTES, RemoteFailure, builtin_to_catch
from lazyres._remote.server import PARALLEL_CALLS, Server
from lazyres._remote.sockets import AF_UNIX, FOREVER
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import ManagedValue, current_process, process_local
from lazyres._stored import stored

#: A pickle, and the buffers of its arrays, which are sent beside it so that they are not copied.
_Payload: TypeAlias = tuple[bytes, list[NDArray[np.uint8]]]
#: The relay's answer: ("returned", a payload), ("raised", the fields of a `RemoteFailure`), or
#: ("late", why) or ("lost", why) if the peer gave none.
_Outcome: TypeAlias = tuple[str, object]

# A socket's path has room for about 104 bytes, and batch systems like a long TMPDIR.
_MAX_TMPDIR_BYTES = 64
# torch's report of a timeout says more than the worker's own would. So that it comes first, torch
# gets only this fraction of the call's timeout.
_TORCH_TIMEOUT_FRACTION = 0.9
# How torch reports a remote exception: where, its repr, its traceback, and then torch's own stack.
_TORCH_REMOTE_ERROR = re.compile(
    r"On WorkerInfo\(.*?\):\n(\w*)\(?(.*?)\)?\n(Traceback .*?)\n?['\"]?(?:\n+At:\n.*)?$", re.DOTALL
)
# The start of such a report inside a `KeyError`, whose text is the repr of its message.
_QUOTED_REMOTE_ERROR = re.compile(r"(\w+: )?['\"]On WorkerInfo")


class RRef(Protocol):
    """What the relay uses of `torch.distributed.rpc.RRef`."""

    def owner_name(self) -> str: ...
    def rpc_sync(self, timeout: float) -> Any: ...


@stored
class RRefHandle:
    """What a worker gets: the relay's address and key, and which `RRef` is meant.

    In the owning process a handle, and every copy of it, keeps that `RRef` alive.
    """

    __slots__ = ("__weakref__", "key", "number", "path", "peer")

    def __init__(self, path: str, key: bytes, number: int, peer: str) -> None:
        self.path = path
        self.key = key
        self.number = number
        self.peer = peer
        rref = _rrefs_by_number().get(number)
        if rref is not None:
            # In a forked child, the destructor of an `RRef` would wait for the agent, whose threads
            # are gone. A child never drops a `ManagedValue`, so the `RRef` is held through one.
            _rrefs_by_handle()[self] = ManagedValue(rref, None, current_process())

    def __reduce__(self) -> tuple[object, ...]:
        return RRefHandle, (self.path, self.key, self.number, self.peer)

    def __repr__(self) -> str:
        return f"<handle to an RRef on {self.peer}>"


def require_torch_rpc() -> None:
    if sys.platform == "win32":
        raise ResourceError(
            "torch_rref cannot work on Windows, where torch is built without "
            "torch.distributed.rpc. Use lazyres.serve and rpc_ref instead, or run under WSL."
        )


def register_rref(rref: RRef) -> RRefHandle:
    """Make `rref` reachable through this process's relay, which the first call starts."""
    require_torch_rpc()
    with current_process().lock:  # two threads that race must not start two relays
        path, key = _start_relay()
    number = secrets.randbits(63)
    _rrefs_by_number()[number] = rref
    return RRefHandle(path, key, number, f"RPC worker {rref.owner_name()!r}")


# The worker's side


class RelayClient(Client):
    def raise_if_gone(self, error: OSError) -> None:
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise ConnectionError(
                f"The relay at {self.peer} is gone. A torch_rref field works only on the machine "
                "where its RRef was assigned, and while that process lives."
            ) from None


@stored
class RelayedObject:
    """The `ProxyTarget` of a `torch_rref` field."""

    private_prefix = "__"  # torch lets `_names` through, and its own tutorials use them

    def __init__(self, handle: RRefHandle, client: RelayClient | None = None) -> None:
        self.peer = handle.peer
        self._handle = handle
        self._client = client or RelayClient(handle.path, handle.key)

    def call(
        self, name: str, args: tuple[object, ...], kwargs: dict[str, object], timeout: float
    ) -> object:
        request = (self._handle.number, name, _pack((args, kwargs)), timeout)
        answer: Any = self._client.call("forward", request, {}, timeout)
        outcome, detail = answer
        if outcome == "returned":
            return _unpack(detail)
        if outcome == "raised":
            raise RemoteFailure(*detail).to_error(name, self.peer)
        kind = TimeoutError if outcome == "late" else ConnectionError
        raise kind(f"Could not call {name}() on {self.peer}: {detail}")

    def __reduce__(self) -> tuple[object, ...]:
        return RelayedObject, (self._handle,)


# The owning process's side


@process_local
def _rrefs_by_number() -> weakref.WeakValueDictionary[int, RRef]:
    """The RRefs that this process's relay can call."""
    return weakref.WeakValueDictionary()


@process_local
def _rrefs_by_handle() -> weakref.WeakKeyDictionary[RRefHandle, ManagedValue[RRef]]:
    """What keeps those RRefs alive. In the handle itself, one would count as part of a dataset."""
    return weakref.WeakKeyDictionary()


@process_local
def _start_relay() -> tuple[str, bytes]:
    """Start this process's relay, once, and return its socket's path and its key."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _MAX_TMPDIR_BYTES:
        parent = "/tmp"
    folder = tempfile.mkdtemp(prefix="lazyres-relay-", dir=parent)  # only this user can enter it
    path = os.path.join(folder, "socket")
    key = secrets.token_bytes(32)
    listener = socket.socket(AF_UNIX, socket.SOCK_STREAM)
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    # The relay only passes calls on. How many the peer runs at once is set there, in torch.
    server = Server(
        _Forwarder(), listener, key, max_calls=PARALLEL_CALLS, max_request_bytes=MAX_MESSAGE_BYTES
    )

    def stop() -> None:
        server.close()
        shutil.rmtree(folder, ignore_errors=True)

    # Unlike atexit, this runs in a rank that multiprocessing forked, and in no child of that rank.
    # The priority puts it after the fields' own cleanup, which may still make calls.
    call_at_exit(stop, priority=-1)
    return path, key


class _Forwarder:
    """The object that the relay serves."""

    def forward(self, number: int, name: str, payload: _Payload, timeout: float) -> _Outcome:
        from lazyres._os.private.torch import is_rpc_running

        rref = _rrefs_by_number().get(number)
        if rref is None:
            return "lost", "the process that assigned the RRef has dropped it and its dataset"
        if not is_rpc_running():
            return "lost", "this process's RPC agent has been shut down"
        args, kwargs = _unpack(payload)
        torch_timeout = 0 if timeout >= FOREVER else _TORCH_TIMEOUT_FRACTION * timeout
        try:
            # Not `getattr`, which would find the attributes of torch's proxy itself.
            method = rref.rpc_sync(timeout=torch_timeout).__getattr__(name)
            result = method(*args, **kwargs)
        except Exception as error:
            return _outcome_of(error)
        return "returned", _pack(result)


def _outcome_of(error: Exception) -> _Outcome:
    """torch makes a `RuntimeError` of a lost peer and of most remote errors, so only text tells."""
    text = str(error)
    if _QUOTED_REMOTE_ERROR.match(text):
        text = text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")

    report = _TORCH_REMOTE_ERROR.search(text)
    if report is not None:
        type_name, message, trace = report.groups()
        kind = getattr(builtins, type_name, None)
        if not isinstance(kind, type):
            kind = type(error)
        return "raised", tuple(RemoteFailure(type_name, message, trace, builtin_to_catch(kind)))
    if type(error) is not RuntimeError:  # a missing method, or an argument that torch refuses
        return "raised", tuple(RemoteFailure.from_error(error))
    if "timeout" in text or "timed out" in text.lower():
        return "late", text
    return "lost", text


# Any picklable value as plain data


class _PayloadPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        import torch

        # Under `no_grad`, a tensor that requires a gradient would pass as an array, and lose that.
        if type(value) is torch.Tensor and not value.requires_grad:
            return reduce_as_array(value) or NotImplemented
        return NotImplemented


def _pack(value: object) -> _Payload:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _PayloadPickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    except (pickle.PicklingError, AttributeError, RuntimeError) as error:
        raise TypeError(f"Only what can be pickled can go through torch_rref: {error}") from error
    return file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def _unpack(payload: _Payload) -> Any:
    pickled, buffers = payload
    return pickle.loads(pickled, buffers=buffers)
