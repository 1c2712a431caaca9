"""Calls to one server: a connection for each call in flight, and retries until a deadline."""

import time
from dataclasses import dataclass

from lazyres._os.files import shortage
from lazyres._remote.codec import Message, decode, encode
from lazyres._remote.protocol import (
    MAX_MESSAGE_BYTES,
    Channel,
    ProtocolError,
    RemoteFailure,
    WrongKey,
    greet_server,
)
from lazyres._remote.sockets import FOREVER, Endpoint, connect, format_address
from lazyres._runtime.sample import current_sample, traffic
from lazyres._runtime.scopes import current_process
from lazyres._runtime.waits import backoff_delay, cancellable_sleep, waiting

# A server that takes a connection and never greets may have been replaced by one that would. So
# the connection is given up after this time, however long the call may take.
_CONNECT_SECONDS = 10.0
# The pause between two attempts grows from the first to the second.
_FIRST_DELAY = 0.02
_LONGEST_DELAY = 1.0
# The server's clock may run faster than ours by this fraction.
_CLOCK_DRIFT = 0.001
_CLOCK_TICK = time.get_clock_info("monotonic").resolution  # 16 ms on Windows
# For `call_once`, a reply that comes more slowly counts as silence.
_MIN_BYTES_PER_SECOND = 256


class NoAnswer(Exception):
    """An attempt's connection failed. Another attempt may succeed."""

    def __init__(self, reason: OSError) -> None:
        self.reason = reason


@dataclass(slots=True)
class _Call:
    """What all attempts at one call have in common."""

    name: str
    request: Message
    timeout: float
    deadline: float
    #: If set, an attempt also fails after this many seconds with nothing received.
    max_silence: float | None = None
    max_reply_bytes: int = MAX_MESSAGE_BYTES
    #: Set by the first attempt. The later ones send it again, so that the server knows a repeat.
    id: bytes | None = None

    def is_out_of_time(self) -> bool:
        """Whether the deadline has passed by our clock, or may have by the server's."""
        margin = self.timeout * _CLOCK_DRIFT + _CLOCK_TICK
        return self.deadline - time.monotonic() < margin


def parse_timeout(timeout: object) -> float:
    if timeout is None:
        return FOREVER
    if isinstance(timeout, int | float) and timeout > 0:
        return float(min(timeout, FOREVER))
    raise ValueError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")


class Client:
    """Calls the methods of one server's object, and keeps idle connections for the next calls.

    It is thread-safe without a lock: the idle connections are a list, whose `pop` is atomic.
    """

    def __init__(self, endpoint: Endpoint, key: bytes) -> None:
        self.peer = format_address(endpoint)
        self._endpoint = endpoint
        self._key = key
        self._process = current_process()
        self._idle: list[Channel] = []

    def call(
        self, name: str, args: tuple[object, ...], kwargs: dict[str, object], timeout: float
    ) -> object:
        """Call a method inside `waiting()`, and retry until `timeout` seconds have passed."""
        request = encode((name, args, kwargs, timeout), MAX_MESSAGE_BYTES)
        if len(request.parts) > 1 and current_sample() is not None:
            # The next sample runs before this is sent, and may refill an array that was passed.
            request = Message([b"".join(request.parts)], request.size)
        traffic.get().calls += 1
        with waiting():
            call = _Call(name, request, timeout, time.monotonic() + timeout)
            reply = self._attempt_until_deadline(call)
        return self._result_of(name, reply)

    def call_once(
        self, name: str, args: tuple[object, ...], max_silence: float, max_reply_bytes: int
    ) -> object:
        """Make one attempt at a read, for a caller that does its own retries and `waiting()`.

        On a slow line it may take any time, but after `max_silence` seconds with nothing received
        it raises `NoAnswer`.
        """
        request = encode((name, args, {}, FOREVER), MAX_MESSAGE_BYTES)
        deadline = time.monotonic() + FOREVER
        call = _Call(name, request, FOREVER, deadline, max_silence, max_reply_bytes)
        try:
            reply = self._attempt(call)
        except NoAnswer:
            self.close()  # or each of the next attempts might wait on another dead connection
            raise
        return self._result_of(name, reply)

    def close(self) -> None:
        """Hang up. A later call connects again."""
        for channel in iter(self._take_idle, None):
            channel.close()

    def raise_if_gone(self, error: OSError) -> None:
        """A subclass ends the retries here if `error` shows that its server will not be back."""

    def _attempt_until_deadline(self, call: _Call) -> object:
        failures = 0
        reason: OSError | None = None
        while True:
            time_left = call.deadline - time.monotonic()
            if time_left <= 0:
                raise self._explain_deadline(call, reason) from reason
            try:
                return self._attempt(call)
            except NoAnswer as failure:
                self.raise_if_gone(failure.reason)
                # A last attempt may time out only because it had hardly any time. The attempt
                # before it then tells more about the server.
                timed_out = isinstance(failure.reason, TimeoutError)
                was_cut_short = timed_out and time_left <= _LONGEST_DELAY
                if reason is None or not was_cut_short:
                    reason = failure.reason
            delay = backoff_delay(failures, _FIRST_DELAY, _LONGEST_DELAY)
            cancellable_sleep(min(delay, call.deadline - time.monotonic()))
            failures += 1

    def _attempt(self, call: _Call) -> object:
        """Send the request and return the reply. Only `NoAnswer` is worth another attempt."""
        while True:
            channel = self._take_idle()
            was_idle = channel is not None
            try:
                if channel is None:
                    channel = self._connect(call)
                return self._exchange(channel, call)
            except OSError as error:
                # The server hangs up on a call whose timeout has passed, and on a busy machine we
                # may see that before our own timer fires. Either way the call was too slow.
                if channel is not None and call.is_out_of_time():
                    raise self._explain_deadline(call, None) from None
                # After a restart every idle connection is dead, although the server is well. So
                # the next connection is tried at once, unless this one has made us wait.
                if not was_idle or isinstance(error, TimeoutError):
                    raise NoAnswer(error) from error
            except ProtocolError as error:
                raise ConnectionError(f"The server at {self.peer} sent {error}.") from None
            except MemoryError as error:
                raise MemoryError(
                    f"This process has no memory left for the reply to {call.name}() from "
                    f"{self.peer}. Ask for less at a time, or lower `concurrency`."
                ) from error
            except WrongKey as error:
                raise PermissionError(
                    f"The server at {self.peer} {error}. Give both sides the same authkey or "
                    "LAZYRES_AUTHKEY. If they have, a proxy on the way is decrypting the "
                    "connection."
                ) from None

    def _take_idle(self) -> Channel | None:
        if self._process is not current_process():  # a proxy kept outside its field, then forked
            self._idle = []
            self._process = current_process()
        while True:
            try:
                channel = self._idle.pop()
            except IndexError:
                return None
            # If a call were first sent to a server that has since restarted, the new server could
            # not tell that the call never ran. So a dead connection must be noticed beforehand.
            if not channel.socket.has_peer_left():
                return channel
            channel.close()

    def _connect(self, call: _Call) -> Channel:
        seconds = min(_CONNECT_SECONDS, call.max_silence or _CONNECT_SECONDS)
        deadline = min(call.deadline, time.monotonic() + seconds)
        sock = connect(self._endpoint, deadline)
        try:
            sock.set_deadline(deadline)
            return greet_server(sock, self._key)
        except BaseException:
            sock.close()
            raise

    def _exchange(self, channel: Channel, call: _Call) -> object:
        """Send the request and read the reply. The connection is then idle again, or closed."""
        request = call.request
        try:
            if request.size > channel.max_request_bytes:
                raise ValueError(
                    f"A request of {request.size:,} bytes is over the limit of {self.peer}, which "
                    f"is {channel.max_request_bytes:,}. Raise its max_request_bytes."
                )
            if call.max_silence is None:
                channel.socket.set_deadline(call.deadline)
            else:
                channel.socket.set_min_rate(_MIN_BYTES_PER_SECOND, call.max_silence)
            if call.id is None:
                call.id = channel.new_call_id()
            channel.send([call.id + request.parts[0], *request.parts[1:]])
            reply = decode(channel.reader, call.max_reply_bytes)
        except BaseException:
            # Also after Ctrl-C: the next call would take this one's late reply for its own.
            channel.close()
            raise
        self._idle.append(channel)
        return reply

    def _result_of(self, name: str, reply: object) -> object:
        match reply:
            case (True, value):
                return value
            case (False, (str(), str(), str(), str()) as failure):
                raise RemoteFailure(*failure).to_error(name, self.peer)
            case None:
                raise ConnectionError(
                    f"The connection to {self.peer} was lost during {name}(). The server has "
                    "restarted or no longer has the reply. The call may have run, so it was "
                    "not repeated. If it only reads, make it the object's __getitem__: that "
                    "is safe to repeat."
                )
        raise ConnectionError(f"The server at {self.peer} sent a message that is not a reply.")

    def _explain_deadline(self, call: _Call, reason: OSError | None) -> OSError:
        """The error for a call whose time is up. `reason` is None if the call was just slow."""
        late = f"{self.peer} did not answer {call.name}() within {call.timeout:g} s."
        if reason is None:
            return TimeoutError(
                f"{late} If the call is just slow, raise the field's timeout. If it waits for "
                "other calls, and the served object is thread-safe, raise the server's max_calls."
            )
        if isinstance(reason, TimeoutError):
            return TimeoutError(
                f"{late} It did not take the connection: it may be unreachable, or out of file "
                "descriptors or memory, which its log would say."
            )
        failed = f"Could not call {call.name}() at {self.peer} for {call.timeout:g} s: {reason}."
        advice = shortage(reason)
        if advice is not None:
            return ConnectionError(f"{failed} {advice}, or lower `concurrency` in this process.")
        return ConnectionError(f"{failed} Check that the server, and any tunnel to it, is running.")
