"""What lies between a client and its server can neither read nor change what they send."""

import contextlib
import hashlib
import hmac
import os
import ssl
import struct
import tempfile
import threading
import time

import pytest
from cryptography.hazmat.primitives import serialization

import lazyres
from lazyres._remote.sockets import new_server_identity
from tests.support import eventually, in_forked_child, needs_fork
from tests.support.relay import Relay
from tests.support.remote import (
    KEY,
    Rows,
    authenticated,
    dumps,
    fake_server,
    framed,
    head,
    receive,
    unauthenticated,
    until_closed,
)
from tests.support.storage import serve_folder

HELLO = b"lazyres\2" + bytes(range(32))
TEXT = b"a private diagnosis"


def proof(side, said):
    return hmac.digest(KEY.encode(), side + said, "sha256")


@contextlib.contextmanager
def tls_client(address, hello=HELLO, version=ssl.TLSVersion.TLSv1_3):
    """Written from the manual. Gives the TLS socket, the server's hello, and what proofs cover."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.maximum_version = version
    with unauthenticated(address) as plain:
        plain.sendall(hello)
        server_hello = receive(plain, 40)
        with context.wrap_socket(plain) as sock:
            certificate = hashlib.sha256(sock.getpeercert(binary_form=True)).digest()
            yield sock, server_hello, server_hello + hello + certificate


def test_version_2_is_spoken_as_the_manual_describes(address):
    with tls_client(address) as (sock, server_hello, session):
        assert (server_hello[:8], sock.version()) == (b"lazyres\2", "TLSv1.3")
        sock.sendall(proof(b"client", session))
        limit = struct.pack("<Q", 2**28)
        assert receive(sock, 41) == b"Y" + limit + proof(b"server", session + limit)
        name, timeout = head(b"s", 7) + b"__len__", struct.pack("<cd", b"f", 60)
        sock.sendall(server_hello[8:] + struct.pack("<Q", 1))
        sock.sendall(framed(head(b"(", 4) + name + head(b"(", 0) + head(b"{", 0) + timeout))
        assert receive(sock, 35) == framed(head(b"(", 2) + head(b"T", 0) + head(b"i", 40))


def test_an_older_tls_is_refused(address):
    with pytest.raises((ssl.SSLError, ConnectionError)):  # noqa: SIM117
        with tls_client(address, version=ssl.TLSVersion.TLSv1_2):
            pass


def test_a_relay_reads_no_call(address):
    with Relay(address) as relay:
        assert Rows(relay.address).ref.echo(TEXT * 5000) == ((TEXT * 5000,), {})
    assert len(relay.passed) > 2 * 5000 * len(TEXT)
    assert TEXT not in relay.passed
    assert KEY.encode() not in relay.passed


def test_a_relay_reads_no_file_and_no_name(tmp_path):
    class Files:
        store = lazyres.object_store(lambda self: f"lazyres://{relay.address}", authkey=KEY)

    (tmp_path / "patient-17").write_bytes(TEXT)
    server = serve_folder(tmp_path, authkey=KEY)
    with server, Relay(server.address) as relay:
        files = Files()
        assert (files.store.list(), files.store["patient-17"]) == (["patient-17"], TEXT)
    assert TEXT not in relay.passed
    assert b"patient-17" not in relay.passed


def flip_a_bit(data):
    changed = bytearray(data)
    changed[len(data) // 2] ^= 1
    return changed


@pytest.mark.parametrize("hook", ["on_request", "on_reply"])
@pytest.mark.parametrize("change", [flip_a_bit, lambda data: data * 2], ids=["flip", "duplicate"])
def test_what_a_relay_has_changed_is_sent_again(address, store, hook, change):
    store.gate.set()
    values = [b"a" * 1000, b"b" * 1000]
    with Relay(address) as relay:
        ref = Rows(relay.address).ref
        len(ref)
        relay.once(hook, change)
        assert [ref.held(value) for value in values] == values
        assert len(relay.server_sockets) == 2
    assert store.calls == values


@pytest.mark.parametrize("pretends_to_accept", [False, True])
def test_a_relay_with_its_own_certificate_is_refused_by_both(address, store, pretends_to_accept):
    context = new_server_identity().context
    verdicts, heard_later = [], []

    def relay(plain):
        with tls_client(address, receive(plain, 40)) as (server, server_hello, _):
            plain.sendall(server_hello)
            with context.wrap_socket(plain, server_side=True) as client:
                client_proof = receive(client, 32)
                server.sendall(client_proof)
                verdicts.append(receive(server, 1))
                if pretends_to_accept:
                    client.sendall(b"Y" + struct.pack("<Q", 2**28) + client_proof)
                else:
                    client.sendall(verdicts[0])
                heard_later.append(until_closed(client))

    with fake_server(relay) as relayed, pytest.raises(PermissionError, match="a proxy on the way"):
        Rows(relayed, timeout=1000).ref.held(TEXT)
    eventually(lambda: heard_later)
    assert (verdicts, heard_later, store.calls) == ([b"K"], [b""], [])


def test_a_replayed_proof_gets_no_request_through(address, store):
    with tls_client(address) as (_, _, session), tls_client(address) as (sock, server_hello, _):
        call_id = server_hello[8:] + struct.pack("<Q", 1)
        sock.sendall(proof(b"client", session) + call_id + dumps(("close", (), {}, 60.0)))
        assert until_closed(sock) == b"K"
    assert store.calls == []


def test_the_private_key_is_never_on_disk_in_the_clear(store, tmp_path, monkeypatch):
    written = []
    load_cert_chain = ssl.SSLContext.load_cert_chain

    def load(context, path, **options):
        written.append(path.read_bytes())
        load_cert_chain(context, path, **options)

    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", load)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with lazyres.serve(store, authkey=KEY):
        assert os.listdir(tmp_path) == []
    with pytest.raises(TypeError, match="private key is encrypted"):
        serialization.load_pem_private_key(written[0], None)


@needs_fork
def test_a_forked_child_can_neither_use_nor_end_its_parents_session(address):
    def misuse():
        try:
            channel.send([b"from the child"])
        except ConnectionError as error:
            channel.close()
            return str(error)

    with authenticated(address) as channel:
        assert "belongs to the parent" in in_forked_child(misuse)
        channel.request(dumps(("__len__", (), {}, 60.0)))
        assert channel.reply() == (True, 40)


@needs_fork
def test_a_fork_waits_until_no_other_thread_is_inside_a_handshake(address, monkeypatch):
    """The child would inherit the locks that OpenSSL holds there."""
    inside, is_forking, has_left = threading.Event(), threading.Event(), threading.Event()
    do_handshake = ssl.SSLObject.do_handshake

    def slow_handshake(session):
        if not inside.is_set():
            inside.set()
            is_forking.wait(30)
            time.sleep(0.2)
            has_left.set()
        do_handshake(session)

    monkeypatch.setattr(ssl.SSLObject, "do_handshake", slow_handshake)
    caller = threading.Thread(target=len, args=(Rows(address).ref,))
    caller.start()
    assert inside.wait(30)
    is_forking.set()
    assert in_forked_child(lambda: (has_left.is_set(), len(Rows(address).ref))) == (True, 40)
    caller.join()
