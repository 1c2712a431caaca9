"""Workers' calls on a torch `RRef`, made for them by the process that owns the RPC agent.

The agent's threads do not survive a fork, and an `RRef` cannot be pickled for a spawned worker.
So the owner runs a server on a Unix socket, and workers get an `RRefHandle` that leads to it.

Any picklable value, wrapped as plain data. For the relay alone.

torch RPC carries whatever pickles, and code that uses it must keep working. A payload goes only
between a process and its own workers, over a private Unix socket: never to or from a network.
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
from typing import Any

import numpy as np

from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._remote import codec as arrays
from lazyres._remote.client import MAX_MESSAGE_BYTES, Client
from lazyres._remote.errors import caught_as, describe, rebuild
from lazyres._remote.server import PARALLEL_CALLS, Server
from lazyres._remote.sockets import FOREVER, UNIX
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.scopes import ManagedValue, current_process
from lazyres._stored import stored


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        import torch

        # A tensor's own pickle is slow, and holds the whole storage of a view.
        if type(value) is torch.Tensor and not value.requires_grad and not vars(value):
            try:
                return torch.from_numpy, (value.numpy(),)
            except (TypeError, RuntimeError):  # NumPy has nothing like it
                pass
        return NotImplemented


def pack(value: object) -> tuple[bytes, list[arrays.Bytes]]:
    """The pickle, and beside it the arrays' buffers, which are not copied."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    except (pickle.PicklingError, AttributeError, RuntimeError) as error:
        raise TypeError(f"Only what can be pickled can go through torch_rref: {error}") from error
    return file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def unpack(payload: tuple[bytes, list[arrays.Bytes]]) -> Any:
    return pickle.loads(payload[0], buffers=payload[1])


# A socket's path has room for about 104 bytes, and batch systems like a long TMPDIR.
_LONGEST_TMPDIR = 64
# The relay's report of a timeout says more than the worker's own would, so it gets a head start.
_HEAD_START = 0.9
# How torch reports a remote exception: where, its repr, its traceback, and then its own stack.
_REMOTE_ERROR = re.compile(
    r"On WorkerInfo\(.*?\):\n(\w*)\(?(.*?)\)?\n(Traceback .*?)\n?['\"]?(?:\n+At:\n.*)?$", re.DOTALL
)


@stored
class RRefHandle:
    """What a worker gets: the relay's address and key, and which `RRef` is meant.

    In the owning process a handle, and every copy of it, keeps that `RRef` alive.
    """

    __slots__ = ("__weakref__", "key", "number", "path", "peer")

    def __init__(self, path: str, key: bytes, number: int, peer: str) -> None:
        self.path, self.key, self.number, self.peer = path, key, number, peer
        relay = current_process().shared.get(_Relay)
        if relay is not None and relay.path == path:
            relay.keep(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return RRefHandle, (self.path, self.key, self.number, self.peer)

    def __repr__(self) -> str:
        return f"<handle to an RRef on {self.peer}>"


def require_torch_rpc() -> None:
    if sys.platform == "win32":
        raise ResourceError(
            "torch_rref cannot work on Windows, where torch is built without "
            "torch.distributed.rpc. Use lazyres.serve and rpc_ref instead, or run under WSL."
        )


def register_rref(rref: Any) -> RRefHandle:
    """Start this process's relay, if this is its first `RRef`."""
    require_torch_rpc()
    process = current_process()
    with process.lock:
        if _Relay not in process.shared:
            process.shared[_Relay] = _Relay()
        relay: _Relay = process.shared[_Relay]
    number = secrets.randbits(63)
    relay.rrefs[number] = rref
    return RRefHandle(relay.path, relay.key, number, f"RPC worker {rref.owner_name()!r}")


class _Relay:
    def __init__(self) -> None:
        self.rrefs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept: weakref.WeakKeyDictionary[RRefHandle, ManagedValue[Any]] = (
            weakref.WeakKeyDictionary()
        )
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR
        # Only this user can enter the folder.
        folder = tempfile.mkdtemp(prefix="lazyres-relay-", dir=None if short else "/tmp")
        self.path, self.key = os.path.join(folder, "socket"), secrets.token_bytes(32)
        listener = socket.socket(UNIX, socket.SOCK_STREAM)
        listener.bind(self.path)
        listener.listen(socket.SOMAXCONN)
        # The relay only passes calls on. How many the peer runs at once is set there, in torch.
        server = Server(
            _Forwarder(self.rrefs),
            listener,
            self.key,
            max_calls=PARALLEL_CALLS,
            max_request_bytes=MAX_MESSAGE_BYTES,
        )
        # Unlike atexit, this runs in a rank that multiprocessing forked, and in no child of it.
        # It comes after the fields' own cleanup, which may still make calls.
        call_at_exit(lambda: _stop(server, folder), priority=-1)

    def keep(self, handle: RRefHandle) -> None:
        if (rref := self.rrefs.get(handle.number)) is not None:
            # A forked child never drops a `ManagedValue`. There the destructor of an RRef would
            # wait for the agent, whose threads are gone.
            self._kept[handle] = ManagedValue(rref, None, current_process())


def _stop(server: Server, folder: str) -> None:
    server.close()
    shutil.rmtree(folder, ignore_errors=True)


class _Forwarder:
    """The object that a relay serves. Its answers are an outcome's name and what goes with it."""

    def __init__(self, rrefs: weakref.WeakValueDictionary[int, Any]) -> None:
        self._rrefs = rrefs

    def forward(self, number: int, name: str, payload: Any, timeout: float) -> tuple[str, Any]:
        from lazyres._os.private.torch import is_rpc_running

        rref = self._rrefs.get(number)
        if rref is None:
            return "lost", "the process that assigned the RRef has dropped it and its dataset"
        if not is_rpc_running():
            return "lost", "this process's RPC agent has been shut down"
        args, kwargs = unpack(payload)
        try:
            # Not `getattr`, which would find the attributes of torch's proxy itself.
            method = rref.rpc_sync(timeout=0 if timeout >= FOREVER else _HEAD_START * timeout)
            result = method.__getattr__(name)(*args, **kwargs)
        except Exception as error:
            return _classify(error)
        return "returned", pack(result)


def _classify(error: Exception) -> tuple[str, Any]:
    """torch makes a `RuntimeError` of a lost peer and of most remote errors, so go by its text."""
    text = str(error)
    if re.match(r"(\w+: )?['\"]On WorkerInfo", text):  # a KeyError quotes its message
        text = text.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
    if found := _REMOTE_ERROR.search(text):
        name, message, trace = found.groups()
        kind = getattr(builtins, name, None)
        builtin = caught_as(kind if isinstance(kind, type) else type(error))
        return "raised", (name, message, trace, builtin)
    if type(error) is not RuntimeError:  # a missing method, or an argument that torch refuses
        return "raised", describe(error)
    return "late" if "timeout" in text or "timed out" in text.lower() else "lost", text


class RelayClient(Client):
    def _give_up_early(self, error: OSError) -> None:
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise ConnectionError(
                f"The relay at {self.peer} is gone. A torch_rref field works only on the machine "
                "where its RRef was assigned, and while that process lives."
            ) from None


@stored
class RelayedObject:
    """The `Remote` behind a `torch_rref` proxy."""

    private_prefix = "__"  # torch lets `_names` through, and its own tutorials use them

    def __init__(self, handle: RRefHandle, client: RelayClient | None = None) -> None:
        self._handle, self.peer = handle, handle.peer
        self._client = client or RelayClient(handle.path, handle.key)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], timeout: float) -> Any:
        request = (self._handle.number, name, pack((args, kwargs)), timeout)
        outcome, detail = self._client.call("forward", request, {}, timeout)
        if outcome == "returned":
            return unpack(detail)
        if outcome == "raised":
            raise rebuild(detail, name, self.peer)
        kind = TimeoutError if outcome == "late" else ConnectionError
        raise kind(f"Could not call {name}() on {self.peer}: {detail}")

    def __reduce__(self) -> tuple[Any, ...]:
        return RelayedObject, (self._handle,)
