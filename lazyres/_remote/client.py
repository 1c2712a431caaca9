"""Calls to one server: a connection for each call in flight, and retries until a deadline."""

import time
from collections.abc import Callable
from typing import Any

from lazyres._os.files import shortage
from lazyres._remote import codec
from lazyres._remote.connections import CALL_ID
from lazyres._remote.errors import ProtocolError, rebuild
from lazyres._remote.handshake import Channel, WrongKey, greet_server
from lazyres._remote.sockets import FOREVER, Endpoint, connect, format_address
from lazyres._runtime.sample import current_sample, traffic
from lazyres._runtime.scopes import current_process
from lazyres._runtime.waits import backoff_delay, cancellable_sleep, waiting

#: No message is larger, in either direction. A server sets its own, lower limit on requests.
MAX_MESSAGE_BYTES = 2**32

# A server that takes a connection and says nothing may have been replaced by one that would.
_CONNECT_SECONDS = 10.0
_FIRST_DELAY, _LONGEST_DELAY = 0.02, 1.0
_CLOCK_DRIFT = 0.001  # the server's clock may run this much faster than ours
_CLOCK_TICK = time.get_clock_info("monotonic").resolution  # 16 ms on Windows
_SLOWEST_RATE = 256  # bytes a second. A reply that drips more slowly counts as silence.


class NoAnswer(Exception):
    """The connection failed, for the reason in `__cause__`. Another attempt may succeed."""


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

        traffic.get().calls += 1

        def send() -> Any:
            with waiting():
                return self._call_with_retries(name, request, timeout)

        return self._result(name, send)

    def call_once(self, name: str, args: tuple[Any, ...], silence: float) -> Any:
        """One attempt at a read, for a caller with retries of its own. Not a `waiting()` block.

        On a slow line it may take any time, but after `silence` seconds with nothing received it
        raises `NoAnswer`.
        """
        request = codec.encode((name, args, {}, FOREVER), MAX_MESSAGE_BYTES)

        def send() -> Any:
            while True:
                idle = self._take_idle()
                try:
                    channel = idle or self._connect(time.monotonic() + silence)
                    channel.socket.set_pace(_SLOWEST_RATE, silence)
                    return self._exchange(channel, _next_call_id(channel), request)
                except OSError as error:
                    # After a restart every idle connection is dead, and the server is well.
                    if idle is None or isinstance(error, TimeoutError):
                        self.close()
                        raise NoAnswer from error

        return self._result(name, send)

    def _result(self, name: str, send: Callable[[], Any]) -> Any:
        try:
            match send():
                case (True, value):
                    return value
                case (False, (str(), str(), str(), str()) as failure):
                    raise rebuild(failure, name, self.peer)
                case None:
                    raise ConnectionError(
                        f"The connection to {self.peer} was lost during {name}(). The server has "
                        "restarted or no longer has the reply. The call may have run, so it was "
                        "not repeated. If it only reads, make it the object's __getitem__: that "
                        "is safe to repeat."
                    )
            raise ProtocolError("a message that is not a reply")
        except ProtocolError as error:
            raise ConnectionError(f"The server at {self.peer} sent {error}.") from None
        except MemoryError as error:
            raise MemoryError(
                f"This process has no memory left for the reply to {name}() from {self.peer}. "
                "Ask for less at a time, or lower `concurrency`."
            ) from error
        except WrongKey as error:
            raise PermissionError(
                f"The server at {self.peer} {error}. Give both sides the same authkey or "
                "LAZYRES_AUTHKEY. If they have, a proxy on the way is decrypting the connection."
            ) from None

    def close(self) -> None:
        """Hang up. A later call connects again."""
        while True:
            channel = self._take_idle()
            if channel is None:
                return
            channel.close()

    def _call_with_retries(self, name: str, request: codec.Message, timeout: float) -> Any:
        deadline, failures = time.monotonic() + timeout, 0
        failure: OSError | None = None
        call_id = None
        while (left := deadline - time.monotonic()) > 0:
            channel = idle = self._take_idle()
            try:
                channel = idle or self._connect(deadline)
                channel.socket.set_deadline(deadline)
                # Every attempt has the id of the first, by which the server knows a repeat.
                if call_id is None:
                    call_id = _next_call_id(channel)
                return self._exchange(channel, call_id, request)
            except OSError as error:
                # The server hangs up on a call whose timeout has passed, and on a busy machine we
                # may see that before our own timer fires. Either way the call was too slow.
                margin = timeout * _CLOCK_DRIFT + _CLOCK_TICK
                if channel is not None and deadline - time.monotonic() < margin:
                    raise self._explain(name, timeout, None) from None
                if idle is not None:  # it may have gone stale, which says nothing about the server
                    continue
                self._give_up_early(error)
                # A last attempt that had hardly any time says less than the one before it.
                if failure is None or left > _LONGEST_DELAY or not isinstance(error, TimeoutError):
                    failure = error
            delay = backoff_delay(failures, _FIRST_DELAY, _LONGEST_DELAY)
            cancellable_sleep(min(delay, deadline - time.monotonic()))
            failures += 1
        raise self._explain(name, timeout, failure) from failure

    def _explain(self, name: str, timeout: float, failure: OSError | None) -> OSError:
        """The error for a call whose time is up. `failure` is None if the call was just slow."""
        late = f"{self.peer} did not answer {name}() within {timeout:g} s."
        failed = f"Could not call {name}() at {self.peer} for {timeout:g} s: {failure}."
        if failure is None:
            return TimeoutError(
                f"{late} If the call is just slow, raise the field's timeout. If it waits for "
                "other calls, and the served object is thread-safe, raise the server's max_calls."
            )
        if isinstance(failure, TimeoutError):
            return TimeoutError(
                f"{late} It did not take the connection: it may be unreachable, or out of file "
                "descriptors or memory, which its log would say."
            )
        if advice := shortage(failure):
            return ConnectionError(f"{failed} {advice}, or lower `concurrency` in this process.")
        return ConnectionError(f"{failed} Check that the server, and any tunnel to it, is running.")

    def _give_up_early(self, error: OSError) -> None:
        """A subclass raises here if `error` shows that its server will not be back."""

    def _take_idle(self) -> Channel | None:
        if self._process is not current_process():  # a proxy kept outside its field, then forked
            self._idle, self._process = [], current_process()
        while True:
            try:
                channel = self._idle.pop()
            except IndexError:
                return None
            # If a call were sent to a server that has since restarted, the new one could not tell
            # that it never ran.
            if not channel.socket.has_peer_left():
                return channel
            channel.close()

    def _connect(self, deadline: float) -> Channel:
        deadline = min(deadline, time.monotonic() + _CONNECT_SECONDS)
        sock = connect(self._endpoint, deadline)
        try:
            sock.set_deadline(deadline)
            return greet_server(sock, self._key)
        except BaseException:
            sock.close()
            raise

    def _exchange(self, channel: Channel, call_id: bytes, request: codec.Message) -> Any:
        try:
            if request.size > channel.max_request_bytes:
                raise ValueError(
                    f"A request of {request.size:,} bytes is over the limit of {self.peer}, which "
                    f"is {channel.max_request_bytes:,}. Raise its max_request_bytes."
                )
            channel.send([call_id + request.parts[0], *request.parts[1:]])
            reply = codec.decode(channel.reader, MAX_MESSAGE_BYTES)
        except BaseException:
            # Also after Ctrl-C: the next call would take a late answer for its own.
            channel.close()
            raise
        self._idle.append(channel)
        return reply


def _next_call_id(channel: Channel) -> bytes:
    channel.requests_sent += 1
    return CALL_ID.pack(channel.id, channel.requests_sent)
