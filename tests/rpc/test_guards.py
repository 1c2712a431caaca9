"""What a server does about bad keys, junk and greed, while a good client goes on."""

import contextlib
import hmac
import logging
import os
import struct
import threading
import time

import numpy as np
import pytest

import lazyres
from lazyres.rpc import admission, codec
from lazyres.rpc import server as server_module
from tests.helpers import epoch, eventually, loader
from tests.rpc.support import (
    KEY,
    Rows,
    authenticated,
    fake_server,
    is_rows,
    unauthenticated,
    until_closed,
)
from tests.rpc.test_codec import dumps, framed, head

HELLO = b"lazyres\1"


def proof(side, said):
    return hmac.digest(KEY.encode(), side + said, "sha256")


def receive(sock, size):
    return sock.makefile("rb").read(size)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(server_module, "MAX_LAG_SECONDS", 0.4)


def test_version_1_is_spoken_as_the_manual_describes(address):
    with unauthenticated(address) as sock:
        theirs, mine = receive(sock, 40), HELLO + bytes(range(32))
        assert theirs[:8] == HELLO
        sock.sendall(mine + proof(b"client", theirs + mine))
        limit = struct.pack("<Q", 2**28)
        assert receive(sock, 41) == b"Y" + limit + proof(b"server", theirs + mine + limit)
        name, timeout = head(b"s", 7) + b"__len__", struct.pack("<cd", b"f", 60)
        sock.sendall(framed(head(b"(", 4) + name + head(b"(", 0) + head(b"{", 0) + timeout))
        assert receive(sock, 35) == framed(head(b"(", 2) + head(b"T", 0) + head(b"i", 40))


def test_a_wrong_key_is_a_permission_error_at_once(address, caplog):
    caplog.set_level(logging.DEBUG, "lazyres")
    with pytest.raises(PermissionError, match=f"{address} refused the key") as caught:
        Rows(address, key="not that one", timeout=1000)[0]
    eventually(lambda: "a wrong key" in caplog.text)
    for secret in (KEY, "not that one"):
        assert secret not in caplog.text + str(caught.value)


def test_a_server_without_the_key_gets_neither_the_key_nor_a_request():
    heard = []

    def reflect(sock):
        sock.sendall(HELLO + bytes(32))
        said = receive(sock, 72)
        sock.sendall(b"Y" + struct.pack("<Q", 2**28) + said[40:])
        heard.append(said + until_closed(sock))

    with fake_server(reflect) as address, pytest.raises(PermissionError, match="could not prove"):
        Rows(address, timeout=1000)[0]
    eventually(lambda: heard)
    assert len(heard[0]) == 72
    assert KEY.encode() not in heard[0]


def test_a_replayed_proof_gets_no_request_through(address, store):
    with unauthenticated(address) as first, unauthenticated(address) as second:
        mine = HELLO + bytes(32)
        recorded = mine + proof(b"client", receive(first, 40) + mine)
        receive(second, 40)
        second.sendall(recorded + dumps(("close", (), {}, 60.0)))
        assert until_closed(second) == b"K"
    assert store.calls == []


@pytest.mark.parametrize("junk", [b"G", b"GET / HTTP/1.1\r\n\r\n", b"lazyres\2", bytes(4000)])
def test_junk_is_dropped_at_once(ref, address, junk, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_LAG_SECONDS", 1000)
    with unauthenticated(address) as sock:
        receive(sock, 40)
        sock.sendall(junk)
        assert until_closed(sock) == b""
    assert len(ref) == 40


def test_a_silent_newcomer_is_dropped_and_an_idle_client_is_not(impatient, address):
    with authenticated(address) as idle, unauthenticated(address) as sock:
        assert len(until_closed(sock)) == 40
        time.sleep(0.1)
        idle.send(dumps(("__len__", (), {}, 60.0)))
        assert codec.decode(idle.reader, 100) == (True, 40)


def test_a_trickled_handshake_or_request_is_dropped(impatient, address, ref):
    def trickle(send, data):
        for byte in data:
            send(bytes([byte]))
            assert len(ref) == 40
            time.sleep(0.1)

    with unauthenticated(address) as sock, pytest.raises(ConnectionError):
        trickle(sock.sendall, HELLO + bytes(63))
    with authenticated(address) as channel, pytest.raises(ConnectionError):
        trickle(channel.send, dumps(("echo", (bytes(100),), {}, 60.0)))


def test_a_large_request_on_a_slow_but_steady_line_is_served(monkeypatch, address):
    monkeypatch.setattr(server_module, "MAX_LAG_SECONDS", 1.0)
    blob = os.urandom(60_000)
    request = dumps(("echo", (blob,), {}, 60.0))
    with authenticated(address) as channel:
        for start in range(0, len(request), 2000):
            channel.send(request[start : start + 2000])
            time.sleep(0.04)
        assert codec.decode(channel.reader, 2**20) == (True, ((blob,), {}))


def test_a_client_that_does_not_read_holds_up_no_other(start, store):
    store.large = lambda: store.calls.append("large") or np.zeros(2**26, np.uint8)
    address = start(max_calls=1)
    with authenticated(address) as channel:
        channel.send(dumps(("large", (), {}, 1000.0)))
        eventually(lambda: store.calls)
        assert len(Rows(address).ref) == 40


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (struct.pack("<Q", 2**28 + 1), "limit is 268,435,456"),
        (framed(head(b"[", 1) * 100), "nested more than 64"),
        (dumps(["close"]), "not a request"),
        (dumps(("close", (), {}, float("nan"))), "not a request"),
    ],
    ids=["size", "nesting", "shape", "timeout"],
)
def test_a_bad_request_is_refused_with_its_reason(address, ref, store, message, named):
    with authenticated(address) as channel:
        channel.send(message)
        succeeded, (kind, reason, *_) = codec.decode(channel.reader, 2**20)
        assert (succeeded, kind) == (False, "ValueError")
        assert named in reason
        assert channel.reader.read(1) == b""
    assert (len(ref), store.calls) == (40, [])


@pytest.mark.parametrize("name", ["_secret", "__init__", "__getattribute__", "__class__"])
def test_the_server_itself_refuses_private_names(address, store, name):
    with authenticated(address) as channel:
        channel.send(dumps((name, (), {}, 60.0)))
        succeeded, (_, reason, *_) = codec.decode(channel.reader, 2**20)
    assert (succeeded, store.calls) == (False, [])
    assert "is private" in reason


def test_a_request_past_the_servers_limit_is_a_value_error(start):
    ref = Rows(start(max_request_bytes=1000)).ref
    with pytest.raises(ValueError, match=r"1,000\. Raise its max_request_bytes"):
        ref.echo(bytes(10_000_000))
    assert ref.echo(bytes(500)) == ((bytes(500),), {})


def test_a_crowd_without_the_key_is_bounded_and_takes_no_clients_place(start, monkeypatch):
    monkeypatch.setattr(admission, "MAX_UNAUTHENTICATED", 16)
    monkeypatch.setattr(server_module, "MAX_LAG_SECONDS", 1000)
    address = start(max_connections=2)
    with authenticated(address) as early, contextlib.ExitStack() as stack:
        threads = threading.active_count()
        crowd = [stack.enter_context(unauthenticated(address)) for _ in range(40)]
        assert len(Rows(address).ref) == 40
        eventually(lambda: threading.active_count() <= threads + 17)
        assert len(until_closed(crowd[0])) <= 40
        early.send(dumps(("__len__", (), {}, 60.0)))
        assert codec.decode(early.reader, 100) == (True, 40)


def test_a_full_server_says_so_and_interrupts_no_call(start, store):
    address = start(max_connections=1)
    with authenticated(address) as busy:
        busy.send(dumps(("held", ("busy",), {}, 60.0)))
        eventually(lambda: store.calls)
        with pytest.raises(ConnectionError, match="full; raise its max_connections"):
            Rows(address, timeout=1)[0]
        store.gate.set()
        assert codec.decode(busy.reader, 100) == (True, "busy")
        assert len(Rows(address).ref) == 40  # in the place of the idle one


def test_more_calls_in_flight_than_connections_all_get_through(start, quick_start_method):
    dataset = lazyres.Concurrent(Rows(start(max_connections=5), "read", 0.005, length=96))
    assert is_rows(epoch(loader(dataset, quick_start_method, workers=3, batch_size=16)), 96)
