"""No two samples of a concurrent batch talk on one connection of a field."""

import http.client
import http.server
import socket
import socketserver
import sqlite3
import threading
import types

import pytest
import requests

import lazyres
from tests.support import epoch, loader, run_script

pytestmark = [pytest.mark.versions, pytest.mark.quick]

COUNT = 8


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while question := self.request.recv(1):
            self.request.sendall(question)


class Paths(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "1")
        self.end_headers()
        self.wfile.write(self.path[1:].encode())

    def log_message(self, *args):
        pass


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 64


def serving(handler):
    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address
        server.shutdown()


@pytest.fixture
def echo():
    yield from serving(Echo)


@pytest.fixture
def web():
    yield from serving(Paths)


class Asks:
    """All samples ask, and only then does any read its answer, the last one first."""

    def __init__(self, address):
        self.address = address
        self.turns = [threading.Event() for _ in range(COUNT)]
        self.asked = threading.Barrier(COUNT, self.turns[-1].set, timeout=30)

    def __getitem__(self, i):
        value = self.value
        with lazyres.waiting():
            self.ask(value, i)
            self.asked.wait()
            assert self.turns[i].wait(30)
            answer = self.answer(value)
            self.turns[i - 1].set()
        return answer

    def ask(self, value, i):
        self.socket_of(value).sendall(bytes([i]))

    def answer(self, value):
        return self.socket_of(value).recv(1)[0]

    def socket_of(self, value):
        return value if isinstance(value, socket.socket) else value.socket


def batch(dataset):
    return lazyres.Concurrent(dataset, COUNT).__getitems__(list(range(COUNT)))


def open_socket(address):
    return socket.create_connection(address, timeout=30)


class LazyClient:
    def __init__(self, address):
        self.address, self.opened = address, None

    @property
    def socket(self):
        if self.opened is None:
            self.opened = socket.create_connection(self.address, timeout=30)
        return self.opened

    def close(self):
        if self.opened:
            self.opened.close()


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("make", [open_socket, LazyClient, "holder", "per_worker"])
def test_each_sample_has_a_socket_of_its_own(echo, make, used_before):
    class Scores(Asks):
        if make == "per_worker":
            value = lazyres.per_worker(lambda: LazyClient(echo))
        elif make == "holder":
            value = lazyres.LazyResource(
                lambda self: types.SimpleNamespace(socket=open_socket(self.address)),
                close=lambda value: value.socket.close(),
            )
        else:
            value = lazyres.LazyResource(lambda self: make(self.address))

    dataset = Scores(echo)
    if used_before:
        dataset.socket_of(dataset.value)
    assert batch(dataset) == list(range(COUNT))


def test_each_sample_has_an_http_connection_of_its_own(web):
    class Pages(Asks):
        value = lazyres.LazyResource(lambda self: http.client.HTTPConnection(*web, timeout=30))

        def ask(self, connection, i):
            connection.request("GET", f"/{i}")

        def answer(self, connection):
            return int(connection.getresponse().read())

    assert batch(Pages(web)) == list(range(COUNT))


def test_a_pooled_client_stays_shared(web):
    class Pages:
        @lazyres.resource
        def client(self):
            with requests.Session() as session:
                session.trust_env = False
                yield types.SimpleNamespace(session=session)

        def __getitem__(self, i):
            session = self.client.session
            with lazyres.waiting():
                return int(session.get(f"http://{web[0]}:{web[1]}/{i}", timeout=30).text)

    dataset = Pages()
    assert batch(dataset) == batch(dataset) == list(range(COUNT))
    assert lazyres.stats(dataset)["client"].builds == 1


def test_a_socket_that_samples_put_into_a_shared_value_fails_the_batch(echo):
    lock = threading.Lock()

    class Scores(Asks):
        value = lazyres.LazyResource(lambda self: {}, close=lambda value: value["socket"].close())

        def socket_of(self, value):
            with lock:
                if not value:
                    value["socket"] = open_socket(self.address)
            return value["socket"]

    with pytest.raises(lazyres.ResourceError, match=r'Scores\.value .* per="thread"'):
        batch(Scores(echo))


class Captions:
    db = lazyres.LazyResource(lambda self: sqlite3.connect(self.path))

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return self.db.execute("select count(*) from t").fetchone()[0]

    def __getitem__(self, i):
        cursor = self.db.execute("select text from t where id = ?", (i,))
        with lazyres.waiting():
            return cursor.fetchone()[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_sqlite_needs_no_option(tmp_path, workers):
    db = sqlite3.connect(tmp_path / "db")
    with db:
        db.execute("create table t (id, text)")
        db.executemany("insert into t values (?, ?)", [(i, f"text {i}") for i in range(16)])
    db.close()
    dataset = lazyres.Concurrent(Captions(tmp_path / "db"))
    assert epoch(loader(dataset, workers=workers)) == [f"text {i}" for i in range(16)]
    assert len(dataset) == 16


def test_a_connection_from_before_concurrent_was_imported_is_not_shared(tmp_path):
    script = """
        import sqlite3, lazyres

        class Numbers:
            db = lazyres.LazyResource(lambda self: sqlite3.connect(":memory:"))

            def __getitem__(self, i):
                return self.db.execute("select ?", (i,)).fetchone()[0]

        numbers = Numbers()
        print(numbers[0], lazyres.Concurrent(numbers).__getitems__([1, 2]))
    """
    assert run_script(tmp_path, script) == "0 [1, 2]\n"
