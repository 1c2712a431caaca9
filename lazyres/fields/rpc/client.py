"""Calls to one server: a connection for each call in flight, and retries until a deadline."""

from __future__ import annotations

import random
import time
from typing import Any

from lazyres.core.turns import current_sample, pause, waiting
from lazyres.core.worker import current_process
from lazyres.fields.rpc import codec
from lazyres.fields.rpc.channel import FOREVER, Channel, Endpoint, connect, format_address
from lazyres.fields.rpc.errors import ProtocolError, rebuild
from lazyres.fields.rpc.handshake import WrongKey, greet_server

#: No message is larger, in either direction. A server sets its own, lower limit on requests.
MAX_MESSAGE_BYTES = 2**32

# A server that takes a connection and says nothing may have been replaced by one that would.
_CONNECT_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_jitter = random.SystemRandom()  # a fault must not move the generators that samples draw from


def parse_timeout(timeout: object) -> float:
    if timeout is None:
        return FOREVER
    if isinstance(timeout, int | float) and timeout > 0:
        return float(min(timeout, FOREVER))
    raise ValueError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")


class Client:
    """Thread-safe without a lock: the idle connections are a list, whose `pop` is atomic."""

    def __init__(self, endpoint: Endpoint, key: bytes) -> None:
        self._endpoint, self._key = endpoint, key
        self.peer = format_address(endpoint)
        self._process = current_process()
        self._idle: list[Channel] = []

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], timeout: float) -> Any:
        request = codec.encode((name, args, kwargs, timeout), MAX_MESSAGE_BYTES)
        if len(request.parts) > 1 and current_sample() is not None:
            # The next sample runs before this is sent, and may refill the array that was passed.
            request = request._replace(parts=[b"".join(request.parts)])
        try:
            with waiting():
                reply = self._persist(name, request, timeout)
            match reply:
                case (True, value):
                    return value
                case (False, (str(), str(), str(), str()) as failure):
                    raise rebuild(failure, name, self.peer)
            raise ProtocolError("a message that is not a reply")
        except ProtocolError as error:
            raise ConnectionError(f"The server at {self.peer} sent {error}.") from None
        except WrongKey as error:
            raise PermissionError(
                f"The server at {self.peer} {error}. Give both sides the same authkey or "
                "LAZYRES_AUTHKEY."
            ) from None

    def close(self) -> None:
        """Hang up. A later call connects again."""
        while channel := self._take_idle():
            channel.close()

    def _persist(self, name: str, request: codec.Message, timeout: float) -> Any:
        deadline, delay = time.monotonic() + timeout, _FIRST_PAUSE
        failure: OSError | None = None
        while (left := deadline - time.monotonic()) > 0:
            idle = self._take_idle()
            try:
                return self._exchange(idle or self._connect(deadline), request, deadline)
            except OSError as error:
                if idle is not None:  # it may have gone stale, which says nothing about the server
                    continue
                self._give_up_early(error)
                # A last attempt that had hardly any time says less than the one before it.
                if failure is None or left > _LONGEST_PAUSE or not isinstance(error, TimeoutError):
                    failure = error
            pause(min(delay * _jitter.uniform(0.5, 1), deadline - time.monotonic()))
            delay = min(2 * delay, _LONGEST_PAUSE)
        if failure is None or isinstance(failure, TimeoutError):
            raise TimeoutError(
                f"{self.peer} did not answer {name}() within {timeout:g} s. If the call is just "
                "slow, raise the field's timeout."
            )
        raise ConnectionError(
            f"Could not call {name}() at {self.peer} for {timeout:g} s: {failure}. Check that the "
            "server, and any tunnel to it, is running."
        ) from failure

    def _give_up_early(self, error: OSError) -> None:
        """A subclass raises here if `error` shows that its server will not be back."""

    def _take_idle(self) -> Channel | None:
        if self._process is not current_process():  # a proxy kept outside its field, then forked
            self._idle, self._process = [], current_process()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _connect(self, deadline: float) -> Channel:
        deadline = min(deadline, time.monotonic() + _CONNECT_SECONDS)
        channel = connect(self._endpoint, deadline)
        try:
            channel.set_deadline(deadline)
            greet_server(channel, self._key)
        except BaseException:
            channel.close()
            raise
        return channel

    def _exchange(self, channel: Channel, request: codec.Message, deadline: float) -> Any:
        try:
            if request.size > channel.max_request_bytes:
                raise ValueError(
                    f"A request of {request.size:,} bytes is over the limit of {self.peer}, which "
                    f"is {channel.max_request_bytes:,}. Raise its max_request_bytes."
                )
            channel.set_deadline(deadline)
            channel.send(*request.parts)
            reply = codec.decode(channel.reader, MAX_MESSAGE_BYTES)
        except BaseException:
            # Also after Ctrl-C: the next call would take a late answer for its own.
            channel.close()
            raise
        self._idle.append(channel)
        return reply
