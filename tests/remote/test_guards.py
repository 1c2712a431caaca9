"""What a server does about bad keys, junk and greed, while a good client goes on."""

import contextlib
import logging
import os
import struct
import threading
import time

import numpy as np
import pytest

import lazyres
from lazyres._remote import connections
from lazyres._remote import server as server_module
from tests.support import epoch, eventually, loader
from tests.support.remote import (
    KEY,
    Rows,
    authenticated,
    dumps,
    framed,
    head,
    is_rows,
    receive,
    unauthenticated,
    until_closed,
)

HELLO = b"lazyres\2"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(server_module, "MAX_LAG_SECONDS", 0.4)


def test_a_wrong_key_is_a_permission_error_at_once(address, caplog):
    caplog.set_level(logging.DEBUG, "lazyres")
    with pytest.raises(PermissionError, match=f"{address} refused the key") as caught:
        Rows(address, key="not that one", timeout=1000)[0]
    eventually(lambda: "a wrong key" in caplog.text)
    for secret in (KEY, "not that one"):
        assert secret not in caplog.text + str(caught.value)


def test_a_client_of_another_version_is_told_of_this_one(address, caplog):
    caplog.set_level(logging.INFO, "lazyres")
    with unauthenticated(address) as sock:
        assert receive(sock, 40)[:8] == HELLO
        sock.sendall(b"lazyres\1")
        eventually(lambda: "Upgrade lazyres on the client" in caplog.text)


@pytest.mark.parametrize("junk", [b"G", b"GET / HTTP/1.1\r\n\r\n", b"lazyres\3", HELLO + b"x" * 99])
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
        idle.request(dumps(("__len__", (), {}, 60.0)))
        assert idle.reply() == (True, 40)


def test_a_trickled_handshake_or_request_is_dropped(impatient, address, ref):
    def trickle(send, data):
        for byte in data:
            send(bytes([byte]))
            assert len(ref) == 40
            time.sleep(0.1)

    with unauthenticated(address) as sock, pytest.raises(ConnectionError):
        trickle(sock.sendall, HELLO + bytes(32) + b"\x16\3\1\2\0" + bytes(30))
    with authenticated(address) as channel, pytest.raises(ConnectionError):
        trickle(
            lambda byte: channel.send([byte]), bytes(40) + dumps(("echo", (bytes(100),), {}, 60.0))
        )


def test_a_large_request_on_a_slow_but_steady_line_is_served(monkeypatch, address):
    monkeypatch.setattr(server_module, "MAX_LAG_SECONDS", 1.0)
    blob = os.urandom(60_000)
    request = dumps(("echo", (blob,), {}, 60.0))
    with authenticated(address) as channel:
        channel.request(b"")
        for start in range(0, len(request), 2000):
            channel.send([request[start : start + 2000]])
            time.sleep(0.04)
        assert channel.reply() == (True, ((blob,), {}))


def test_a_client_that_does_not_read_holds_up_no_other(start, store):
    store.large = lambda: store.calls.append("large") or np.zeros(2**26, np.uint8)
    address = start(max_calls=1)
    with authenticated(address) as channel:
        channel.request(dumps(("large", (), {}, 1000.0)))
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
        channel.request(message)
        succeeded, (kind, reason, *_) = channel.reply()
        assert (succeeded, kind) == (False, "ValueError")
        assert named in reason
        assert channel.channel.reader.read(1) == b""
    assert (len(ref), store.calls) == (40, [])


@pytest.mark.parametrize("name", ["_secret", "__init__", "__getattribute__", "__class__"])
def test_the_server_itself_refuses_private_names(address, store, name):
    with authenticated(address) as channel:
        channel.request(dumps((name, (), {}, 60.0)))
        succeeded, (_, reason, *_) = channel.reply()
    assert (succeeded, store.calls) == (False, [])
    assert "is private" in reason


def test_a_request_past_the_servers_limit_is_a_value_error(start):
    ref = Rows(start(max_request_bytes=1000)).ref
    with pytest.raises(ValueError, match=r"1,000\. Raise its max_request_bytes"):
        ref.echo(bytes(10_000_000))
    assert ref.echo(bytes(500)) == ((bytes(500),), {})


def test_a_crowd_without_the_key_is_bounded_and_takes_no_clients_place(start, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNAUTHENTICATED", 16)
    monkeypatch.setattr(connections, "_HANDSHAKE_GRACE_SECONDS", 0.5)
    monkeypatch.setattr(server_module, "MAX_LAG_SECONDS", 1000)
    address = start(max_connections=2)
    with authenticated(address) as early, contextlib.ExitStack() as stack:
        threads = threading.active_count()
        crowd = [stack.enter_context(unauthenticated(address)) for _ in range(40)]
        assert len(Rows(address).ref) == 40
        eventually(lambda: threading.active_count() <= threads + 17)
        assert len(until_closed(crowd[0])) <= 40
        early.request(dumps(("__len__", (), {}, 60.0)))
        assert early.reply() == (True, 40)


def test_a_full_server_says_so_and_interrupts_no_call(start, store):
    address = start(max_connections=1)
    with authenticated(address) as busy:
        busy.request(dumps(("held", ("busy",), {}, 60.0)))
        eventually(lambda: store.calls)
        with pytest.raises(ConnectionError, match="full; raise its max_connections"):
            Rows(address, timeout=1)[0]
        store.gate.set()
        assert busy.reply() == (True, "busy")
        assert len(Rows(address).ref) == 40  # in the place of the idle one


def test_more_calls_in_flight_than_connections_all_get_through(start, quick_start_method):
    dataset = lazyres.Concurrent(
        Rows(start(max_connections=5, max_calls=5), "read", 0.005, length=96)
    )
    assert is_rows(epoch(loader(dataset, quick_start_method, workers=3, batch_size=16)), 96)
