"""Large objects. Ranges are cut down to 1.1 MB here, so that an object of 5 MB has four."""

import base64
import contextlib
import email.utils
import functools
import os
import signal
import socket
import threading
import time
import tracemalloc
import zlib
from http.server import HTTPServer

import pytest

import lazyres
from lazyres._runtime.waits import gather
from lazyres._storage import assembly
from tests.support import eventually, posix_only
from tests.support.buckets import content
from tests.support.servers import Request, encode_head, owner_of
from tests.support.storage import file_at, set_retry_policy

pytestmark = pytest.mark.usefixtures("no_backoff")

SIZE = 5_000_003
DATA, OTHER = content("data", SIZE), content("other", SIZE)
CRC = base64.b64encode(zlib.crc32(DATA).to_bytes(4, "big")).decode()
NOW = email.utils.formatdate(usegmt=True)


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(assembly, "_SMALLEST_RANGE", 1_100_000)


def store_on(url, kind="http"):
    if kind == "s3":
        return owner_of(lazyres.object_store("s3://bucket", endpoint_url=url, hedge=False))
    return owner_of(lazyres.object_store(url, hedge=False))


def send_head(request, data, headers=(("ETag", '"1"'),)):
    """Send the head that `send_file` would, and return the body that should follow."""
    status = 200
    headers = dict(headers)
    body = memoryview(data)
    if "Range" in request.headers:
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        status = 206
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        body = body[first : last + 1]
    request.wfile.write(encode_head(status, {**headers, "Content-Length": len(body)}))
    return body


class SideBySide:
    """The first response goes on only once `ranges` others have been answered, and stalls after
    its own share. So an object arrives only if its ranges are asked for side by side."""

    def __init__(self, ranges=3):
        self.ranges = ranges
        self.answered = threading.Semaphore(0)
        self.is_first = True
        self.headers = {"ETag": '"1"'}

    def __call__(self, request):
        if request.headers.get("Range") == "bytes=0-0":
            return request.send_file(DATA)
        if not self.is_first:
            try:
                return self.answer_range(request)
            finally:
                self.answered.release()
        self.is_first = False  # before the headers, upon which the ranges are asked for
        body = send_head(request, DATA, self.headers)
        assert all(self.answered.acquire(timeout=30) for _ in range(self.ranges))
        return self.answer_first(request, body)

    def answer_first(self, request, body):
        (reading,) = assembly._in_progress
        # Any sooner, and the first response would claim a range whose thread is slow.
        eventually(lambda: all(gap.claim.locked() for gap in reading._gaps))
        request.wfile.write(body[: len(body) // 4])

    def answer_range(self, request):
        request.wfile.write(send_head(request, DATA))


def send_all(request, body):
    request.wfile.write(body)


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize("kind", ["http", "s3"])
def test_ranges_come_side_by_side(serve, counts, monkeypatch, kind, proxied):
    server = serve(SideBySide())
    if proxied:
        monkeypatch.setenv("http_proxy", server.url)
        monkeypatch.setenv("no_proxy", "none")
    owner = store_on(server.url, kind)
    data = owner.value["a"]
    assert (type(data), data == DATA) == (bytes, True)
    assert (len(server.requests), counts.requests, counts.bytes) == (4, 4, SIZE)


def test_large_range_of_a_file_comes_side_by_side(serve):
    server = serve(SideBySide())
    with file_at(f"{server.url}/a", hedge=False) as file:
        assert file.read(77, SIZE - 5) == DATA[77:-5]
    assert len(server.requests) == 1 + 4


@pytest.mark.parametrize("size", [1_000_000, 1_000_001, 2_199_999])
def test_smaller_object_takes_one_request_and_keeps_its_connection(serve, size):
    ports = []

    def answer(request):
        ports.append(request.client_address)
        request.send_file(DATA[:size])

    owner = store_on(serve(answer).url)
    assert [owner.value["a"] == DATA[:size] for _ in range(2)] == [True, True]
    assert ports == [ports[0]] * 2


@pytest.mark.parametrize("way", ["split", "broken", "chunked", "client"])
def test_one_copy_is_in_memory(serve, way):
    chunks = [b"%x\r\n%s\r\n" % (len(DATA), DATA)] * 7 + [b"0\r\n\r\n"]
    # More than 32 MiB, which a smaller object reserves, though it touches only its own share.
    data = DATA * 7
    broken_lengths = [1001, 1002, 1003] if way == "broken" else []

    def answer(request):
        if way == "chunked":
            request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            return request.wfile.writelines(chunks)
        body = send_head(request, data)
        if broken_lengths:
            body = body[: broken_lengths.pop()]
            request.hang_up()
        return request.wfile.write(body)

    url = serve(answer).url
    owner = owner_of(lazyres.s3_client(endpoint_url=url)) if way == "client" else store_on(url)
    value = owner.value
    tracemalloc.start()
    try:
        if way == "client":
            got = value.get_object(Bucket="b", Key="a")["Body"].read()
        else:
            got = value["a"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert got == data
    assert peak < 1.4 * len(data)


def refuse(status):
    return lambda request: request.send(status)


@pytest.mark.parametrize(
    ("answer_range", "is_asked_again"),
    [
        (lambda request: request.send(200, DATA, {"ETag": '"1"'}), False),
        (lambda request: request.send_file(OTHER, {"ETag": '"2"'}), False),
        (refuse(403), False),
        (refuse(404), False),
        (refuse(503), True),
    ],
    ids=["ignored", "replaced", "403", "404", "503"],
)
def test_first_response_reads_on_where_ranges_fail(serve, answer_range, is_asked_again):
    script = SideBySide()
    script.answer_range = answer_range
    script.answer_first = send_all
    server = serve(script)
    owner = store_on(server.url)
    assert (owner.value["a"] == DATA, len(server.requests)) == (True, 4)
    script.is_first = True
    script.ranges = 3 if is_asked_again else 0
    assert (owner.value["a"] == DATA, len(server.requests)) == (True, 5 + script.ranges)


def test_server_that_serves_one_connection_at_a_time(monkeypatch):
    set_retry_policy(monkeypatch, timeout=0.3)
    with HTTPServer(("127.0.0.1", 0), Request) as server:
        connections = []

        def answer(request):
            connections.append(request.connection)
            request.send_file(DATA)

        server.answer = answer
        server.requests = []
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        owner = store_on(f"http://127.0.0.1:{server.server_port}")
        assert [owner.value["a"] == DATA for _ in range(2)] == [True, True]
        lazyres.close(owner)
        # An earlier test's owner may share the client, and keep the one connection open.
        with contextlib.suppress(OSError):
            connections[-1].shutdown(socket.SHUT_RDWR)
        ending = threading.Thread(target=server.shutdown, daemon=True)
        ending.start()
        ending.join(5)


@pytest.mark.parametrize(
    "headers",
    [{}, {"ETag": 'W/"1"'}, {"Last-Modified": NOW, "Date": NOW}],
    ids=["none", "weak", "this second"],
)
def test_object_whose_version_might_not_tell_a_change_is_not_split(serve, headers):
    server = serve(lambda r: r.send_file(OTHER if "Range" in r.headers else DATA, headers))
    owner = store_on(server.url)
    assert (owner.value["a"] == DATA, len(server.requests)) == (True, 1)


def test_body_without_a_version_starts_over_when_it_breaks_off(serve, counts):
    def answer(request):
        if len(server.requests) > 1:
            return request.send_file(OTHER, {})
        request.hang_up()
        return request.wfile.write(send_head(request, DATA, {})[:2_000_000])

    server = serve(answer)
    owner = store_on(server.url)
    assert (owner.value["a"] == OTHER, counts.bytes) == (True, SIZE + 2_000_000)


@pytest.mark.parametrize("whole", [True, False], ids=["store", "file"])
def test_object_that_is_replaced_among_its_ranges_is_never_spliced(serve, whole):
    script = SideBySide()
    versions = [(DATA, {"ETag": '"1"'})] * 2

    def answer_range(request):
        request.send_file(*versions.pop() if versions else (OTHER, {"ETag": '"2"'}))

    script.answer_range = answer_range
    script.answer_first = lambda request, body: request.hang_up()
    url = serve(script).url
    if whole:
        owner = store_on(url)
        assert owner.value["a"] == OTHER
    else:
        with file_at(f"{url}/a") as file, pytest.raises(lazyres.ChangedError):
            file.read(0, SIZE)


def test_checksum_of_the_whole_covers_every_range(serve):
    script = SideBySide()
    script.headers["x-amz-checksum-crc32"] = CRC

    script.answer_range = lambda r: r.send_file(OTHER if len(server.requests) <= 4 else DATA)
    server = serve(script)
    owner = store_on(server.url, "s3")
    assert (owner.value["a"] == DATA, len(server.requests) > 4) == (True, True)


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_faults_on_a_third_of_requests_change_no_byte(tmp_path, serve_s3, kind):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/a").write_bytes(DATA)
    faults = {"503": 0.08, "reset": 0.08, "truncate": 0.17}
    server = serve_s3(tmp_path, delay_ms=1, faults=faults)
    owner = store_on(f"{server.url}/bucket" if kind == "http" else server.url, kind)
    spans = [(0, None), (3, None), (999, 4_700_000), (0, SIZE + 9)] * 3
    server.fail_next("", *faults)

    def is_read_right(start, stop):
        return owner.value.read("a", start, stop) == DATA[start:stop]

    results = gather([functools.partial(is_read_right, *span) for span in spans], 3)
    assert results == [True] * len(spans)
    assert server.stats()["fault_truncate"] > 2


class Endless:
    """Sends too slowly to finish, and notes which connections are still being read."""

    def __init__(self, when_all_are_open):
        self.all_open = threading.Barrier(4, when_all_are_open)
        self.closed = threading.Semaphore(0)

    def __call__(self, request):
        try:
            body = send_head(request, DATA)
            self.all_open.wait(30)
            for start in range(0, len(body), 100):
                request.wfile.write(body[start : start + 100])
                time.sleep(0.01)
        finally:
            self.closed.release()

    def all_close(self):
        return all(self.closed.acquire(timeout=20) for _ in range(4))


@posix_only("a signal that interrupts a receive")
def test_ctrl_c_ends_every_range(serve):
    script = Endless(lambda: os.kill(os.getpid(), signal.SIGINT))
    owner = store_on(serve(script).url)
    with pytest.raises(KeyboardInterrupt):
        owner.value["a"]
    assert script.all_close()


def test_cancelled_sample_ends_every_range(serve):
    is_reading = threading.Event()
    script = Endless(is_reading.set)

    class Failing:
        store = lazyres.object_store(serve(script).url)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            if index:
                return self.store["a"]
            with lazyres.waiting():
                is_reading.wait(30)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        lazyres.Concurrent(Failing(), 2).__getitems__([0, 1])
    assert script.all_close()
