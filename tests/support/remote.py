"""A served object with known contents, its dataset, and ways to reach a server."""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import lazyres
from lazyres._remote import codec
from lazyres._remote.protocol import greet_client, greet_server
from lazyres._remote.sockets import DeadlineSocket, connect, new_server_identity, parse_address

KEY = "a key for the tests"
ROOT = Path(__file__).parents[2]  # not from tests.support, which imports torch


def row(index):
    return np.arange(index, index + 3 * 2048, dtype=np.float32).reshape(3, 2048)


def is_rows(samples, count):
    return len(samples) == count and all(np.array_equal(s, row(i)) for i, s in enumerate(samples))


class Store:
    size = 40

    def __init__(self):
        self.calls = []
        self.gate = threading.Event()
        self.running = 0
        self.peak = 0
        self.lock = threading.Lock()
        self.barriers = {}

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return row(range(self.size)[index])

    def __contains__(self, index):
        return index in range(self.size)

    def read(self, index, delay=0):
        with self.lock:
            self.running += 1
            self.peak = max(self.peak, self.running)
        time.sleep(delay)
        with self.lock:
            self.running -= 1
        return row(index)

    def most_at_once(self):
        return self.peak

    def meet(self, index, parties):
        """Returns only if that many calls are running at once."""
        self.barriers.setdefault(parties, threading.Barrier(parties)).wait(30)
        return row(index)

    def held(self, value):
        self.calls.append(value)
        self.gate.wait(30)
        return value

    def echo(self, *args, **kwargs):
        return args, kwargs

    def evaluate(self, name):
        return {"set": {1}, "objects": np.array([None])}[name]

    def fail(self, name):
        kinds = (KeyError, IndexError, ValueError, UnicodeError, OSError, SystemExit, StopIteration)
        raise {kind.__name__: kind for kind in kinds}[name]("on purpose")

    def close(self):
        self.calls.append("close")

    def _secret(self):
        self.calls.append("_secret")
        return "hidden"


class SlowItems:
    def __getitem__(self, index):
        time.sleep(0.005)
        return row(index)


class Rows:
    """No LazyMixin: the fields must do without."""

    ref = lazyres.rpc_ref(
        lambda self: self.address, authkey=lambda self: self.key, timeout=lambda self: self.timeout
    )

    def __init__(self, address, method="read", *args, key=KEY, timeout=30, length=16):
        self.address = address
        self.key = key
        self.timeout = timeout
        self.method = method
        self.args = args
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return getattr(self.ref, self.method)(index, *self.args)


class Items(Rows):
    def __getitem__(self, index):
        return self.ref[index]


def first_batch(batches):
    """Also ends the workers. After an error the garbage collector would, at 5 s for each."""
    iterator = iter(batches)
    try:
        return next(iterator)
    finally:
        iterator._shutdown_workers()


def unauthenticated(address):
    """A raw connection to one of the tests' own servers."""
    return socket.create_connection(parse_address(address), timeout=20)


class RawClient:
    """Has proved the key, and sends what the real client would not."""

    def __init__(self, address):
        deadline = time.monotonic() + 20
        sock = connect(parse_address(address), deadline)
        sock.set_deadline(deadline)
        self.channel = greet_server(sock, KEY.encode())
        self.send = self.channel.send
        self.close = self.channel.close

    def request(self, message):
        self.send([self.channel.new_call_id(), message])

    def reply(self):
        return codec.decode(self.channel.reader, 2**20)


def authenticated(address):
    return contextlib.closing(RawClient(address))


def greet(accepted, *, has_room=True):
    """A real server's side of the handshake, for a fake server."""
    sock = DeadlineSocket(accepted)
    sock.set_deadline(time.monotonic() + 30)
    return greet_client(sock, KEY.encode(), new_server_identity(), 1000, lambda _: has_room)


def receive(sock, size):
    data = b""
    while len(data) < size:
        piece = sock.recv(size - len(data))
        if not piece:
            raise ConnectionError("closed")
        data += piece
    return data


def until_closed(sock):
    received = b""
    with contextlib.suppress(ConnectionResetError, ConnectionAbortedError):
        while data := sock.recv(65536):
            received += data
    return received


@contextlib.contextmanager
def fake_server(handle):
    """Runs `handle(socket)` for each connection, and gives the address."""

    def accept():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as sock, contextlib.suppress(OSError):
                    handle(sock)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            with contextlib.suppress(OSError):  # only Linux needs it, and allows it
                listener.shutdown(socket.SHUT_RDWR)


def environment(**changes):
    return {**os.environ, "PYTHONPATH": str(ROOT), "LAZYRES_AUTHKEY": KEY, **changes}


@contextlib.contextmanager
def server_process(target=f"{__name__}:Store", *options, cwd=None, prefix=()):
    """`lazyres serve` in a process of its own. Gives the process and its address."""
    command = [*prefix, sys.executable, "-m", "lazyres", "serve", target, *options]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=cwd, env=environment(), stdout=pipe, stderr=pipe, text=True
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Listening on "), line + process.stderr.read()
            yield process, line.split()[-1]
        finally:
            process.kill()


LIMIT = 2**24


def dumps(value, limit=LIMIT):
    return b"".join(codec.encode(value, limit).parts)


def head(tag, number):
    return struct.pack("<cq", tag, number)


def framed(body):
    return struct.pack("<Q", len(body)) + body
