"""Nothing that a server sends is read without a bound. Most bounds are made small here."""

import errno
import gzip
import tracemalloc
import zlib

import psutil
import pytest
from botocore.exceptions import BotoCoreError, ClientError

import lazyres
from lazyres._storage import backend
from lazyres._storage.backend import Backend, Page
from lazyres._storage.reader import Reader
from tests.support import in_forked_child, linux_only, shown
from tests.support.servers import encode_head, owner_of, s3_listing
from tests.support.storage import set_retry_policy, use_proxy

pytestmark = [pytest.mark.usefixtures("no_backoff"), pytest.mark.timeout(60)]

CHUNKED = {"Transfer-Encoding": "chunked"}
CHUNK = b"1000\r\n" + bytes(0x1000) + b"\r\n"


@pytest.fixture(params=["http", "s3", "http by proxy", "s3 by proxy"])
def store_for(request, serve, monkeypatch):
    """Gives the store of a server with this `answer`. An endless one must be left unfinished."""
    kept = []

    def start(answer):
        server = serve(answer)
        if "proxy" in request.param:
            use_proxy(monkeypatch, server.url)
        if "s3" in request.param:
            field = lazyres.object_store("s3://bucket", endpoint_url=server.url)
        else:
            field = lazyres.object_store(f"{server.url}/bucket")
        kept.append((server, owner_of(field)))
        return kept[-1][1].value

    yield start
    assert not any(server.has_run_out for server, _ in kept)


def endless_body(status, headers=()):
    head = encode_head(status, {**dict(headers), **CHUNKED})
    return lambda request: request.send_endlessly(head, CHUNK)


def web_store(server):
    return owner_of(lazyres.object_store(server.url))


def shrink(monkeypatch, name, value):
    monkeypatch.setattr(f"lazyres._storage.{name}", value)


@pytest.mark.parametrize("status", [403, 500])
def test_endless_body_of_an_error_gives_that_error(store_for, monkeypatch, status):
    set_retry_policy(monkeypatch, attempts=2)
    with pytest.raises((OSError, ClientError), match=str(status)) as caught:
        store_for(endless_body(status))["a"]
    assert "bucket/a" in str(caught.value)


def test_endless_body_of_a_redirect_or_a_404_is_left_unread(serve):
    def answer(request):
        if request.path == "/target":
            return request.send_file(b"data")
        return endless_body(int(request.path[1:]), {"Location": "/target"})(request)

    owner = web_store(server := serve(answer))
    assert (owner.value["302"], owner.value.get("404")) == (b"data", None)
    assert not server.has_run_out


@pytest.mark.parametrize(
    ("status", "headers"), [(200, {}), (206, {"Content-Range": "bytes 0-9/99"})]
)
def test_answer_that_runs_past_its_range_is_given_up(store_for, status, headers):
    with pytest.raises(OSError, match="bucket/a ignores range requests"):
        store_for(endless_body(status, headers)).read("a", 0, 10)


def test_object_of_no_stated_length_has_a_limit(store_for, monkeypatch):
    shrink(monkeypatch, "backend._MAX_UNSIZED_BYTES", 100_000)

    def answer(request):
        if request.path.endswith("/fits"):
            return request.send(200, bytes(100_000), chunked=True)
        return endless_body(200)(request)

    store = store_for(answer)
    assert (store["fits"], store.size("fits")) == (bytes(100_000), 100_000)
    for ask in (store.read, store.size):
        with pytest.raises(OSError, match=r"bucket/a has no stated length.* 100,000 bytes"):
            ask("a")


@pytest.mark.parametrize("headers", [{}, {"Content-Encoding": "gzip"}])
def test_stated_length_that_no_memory_holds_is_refused(store_for, headers):
    head = encode_head(200, {"Content-Length": 10**15, **headers})
    with pytest.raises(OSError, match="bucket/a does not fit in memory") as caught:
        store_for(lambda request: request.send_endlessly(head, b"0"))["a"]
    assert caught.value.errno == errno.ENOMEM


@pytest.mark.parametrize(
    ("headers", "problem"),
    [
        ({"Content-Length": 10**15}, "does not fit in memory"),
        (CHUNKED, "has no stated length"),
        ({"Content-Length": 5, **CHUNKED}, "ignores range requests"),
    ],
)
def test_body_of_boto3s_get_object_has_the_same_limits(serve, monkeypatch, headers, problem):
    shrink(monkeypatch, "backend._MAX_UNSIZED_BYTES", 100_000)
    server = serve(lambda request: request.send_endlessly(encode_head(200, headers), CHUNK))
    owner = owner_of(lazyres.s3_client(endpoint_url=server.url))
    with pytest.raises(OSError, match=f"s3://bucket/a {problem}"):
        owner.value.get_object(Bucket="bucket", Key="a")["Body"].read()


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (b"", b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"),
        (encode_head(200, CHUNKED) + b"1\r\na\r\n0\r\n", b"Trailer: a\r\n"),
    ],
    ids=["100", "103", "trailers"],
)
def test_endless_heads_and_trailers_are_an_error(store_for, monkeypatch, start, piece):
    set_retry_policy(monkeypatch, attempts=2)
    with pytest.raises((ConnectionError, BotoCoreError), match="bucket/a"):
        store_for(lambda request: request.send_endlessly(start, piece))["a"]


def test_body_may_have_more_chunks_than_a_head_may_have_lines(store_for):
    answer = b"HTTP/1.1 103 Early Hints\r\n\r\n" + encode_head(200, CHUNKED)
    answer += b"1\r\na\r\n" * 1000 + b"0\r\n\r\n"
    assert store_for(lambda request: request.wfile.write(answer))["a"] == b"a" * 1000


def test_page_of_a_listing_has_a_limit(store_for, monkeypatch):
    shrink(monkeypatch, "http.parts._MAX_PAGE_BYTES", 100_000)
    shrink(monkeypatch, "s3.transport.MAX_BUCKET_PAGE_BYTES", 100_000)
    with pytest.raises(OSError, match=r"/bucket/? cannot be listed: .* 100,000 bytes"):
        store_for(endless_body(200)).list()


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_expansion_has_a_limit_and_damage_names_the_url(serve, monkeypatch, encoding, pack):
    shrink(monkeypatch, "http.compression._MAX_UNPACKED_BYTES", 1_000_000)
    shrink(monkeypatch, "http.parts._MAX_PAGE_BYTES", 100_000)
    text = "".join(map(str, range(250_000))).encode()  # longer, but it shrinks as text does
    fits = pack(bytes(1_000_000))
    bodies = {"/fits": fits, "/text": pack(text, 1), "/large": pack(bytes(1_000_001)), "/": fits}
    bodies |= {"/cut": fits[:-9], "/flipped": fits[:-1] + b"\xff", "/plain": b"\x07not packed"}
    headers = {"Content-Encoding": encoding}
    owner = web_store(serve(lambda request: request.send(200, bodies[request.path], headers)))
    assert (owner.value["fits"], owner.value["text"]) == (bytes(1_000_000), text)
    with pytest.raises(OSError, match="/large unpacks to more than 1,000,000 bytes"):
        owner.value["large"]
    with pytest.raises(OSError, match="/ unpacks to more than 100,000 bytes"):
        owner.value.list()
    for key in ("cut", "flipped", "plain"):
        with pytest.raises(OSError, match=f"http://.*/{key} is sent as {encoding}, but is damaged"):
            owner.value[key]


@linux_only("a limit on the address space")
@pytest.mark.parametrize("way", ["expansion", "no length", "stated length"])
def test_process_with_little_memory_gets_an_error_that_names_the_url(serve, way):
    import resource

    def answer(request):
        if way == "expansion":
            request.send(200, gzip.compress(bytes(1 << 20)) * 500, {"Content-Encoding": "gzip"})
        elif way == "no length":
            request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                request.wfile.write(bytes(1 << 20))
        else:
            request.send_endlessly(encode_head(200, {"Content-Length": 500 << 20}), b"0")

    def read():
        owner = web_store(server)
        store = owner.value
        most = psutil.Process().memory_info().vms + (50 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        try:
            store["a"]
        except OSError as error:
            return str(error)

    server = serve(answer)
    assert f"{server.url}/a " in in_forked_child(read)


def test_index_page_is_searched_once_and_bad_links_are_no_keys(serve):
    def answer(request):
        host, port = request.server.server_address
        links = ["http://[host]/x", f"http://{host}:port/x", f"http://{host}:{port - 1}/x"]
        links += [f"ftp://{host}:{port}/x", "%2e%2e/x", f"&#{'1' * 5000};"]
        links += ["a", f"http://{host}:{port}/b"]
        page = "".join(f'<a href="{link}">' for link in links) + "<a href=c>"
        request.send(200, page.encode() + b"<a " * 300_000)  # hours, if each began a search

    assert web_store(serve(answer)).value.list() == ["a", "b", "c"]


@pytest.mark.parametrize("way", ["two tokens", "new tokens", "two empty pages"])
def test_bucket_whose_pages_repeat_is_an_error(serve, way):
    def answer(request):
        count = len(server.requests)
        objects = [] if "empty" in way else [("a", 1, "e"), ("b", 1, "e")]
        token = count if way == "new tokens" else count % 2
        request.send(200, s3_listing(objects, f"t{token}" if count < 300 else None))

    server = serve(answer)
    owner = owner_of(lazyres.object_store("s3://bucket", endpoint_url=server.url))
    with pytest.raises(OSError, match=r"s3://bucket/ seems to have no end: .* repeated"):
        owner.value.list()


class Pages(Backend):
    """A listing of `count` pages, whose keys `keys_of(number)` gives. A server would be slow."""

    name = identity = "pages://"
    get = None

    def __init__(self, count, keys_of):
        self._count = count
        self._keys_of = keys_of
        self.requests = 0

    def list(self, prefix, cursor, timeout):
        self.requests += 1
        number = int(cursor or 1)
        cursors = [str(number + 1)] if number < self._count else []
        return Page(dict.fromkeys(self._keys_of(number)), cursors)


def count_keys(pages):
    return sum(1 for _ in Reader(pages).list(""))


def thousand_keys(number):
    return [f"train/{number:08}/{index:08}.jpg" for index in range(1000)]


def test_empty_pages_are_borne_until_ten_thousand_come_in_a_row():
    assert count_keys(Pages(20_002, lambda n: [] if n % 10_001 else [str(n)])) == 2
    pages = Pages(20_000, lambda number: [])
    with pytest.raises(OSError, match=r"pages:// seems to have no end: 10,000 pages in a row"):
        count_keys(pages)
    assert pages.requests == 10_001


def test_ever_new_keys_end_before_the_memory_does(monkeypatch):
    shrink(monkeypatch, "listing_limits.memory_limit", lambda: 10_000_000)
    assert count_keys(Pages(50, thousand_keys)) == 50_000
    with pytest.raises(OSError, match=r"pages:// seems to have no end: .* half of the memory"):
        count_keys(Pages(60, thousand_keys))


def test_listing_keeps_no_keys():
    tracemalloc.start()
    try:
        assert count_keys(Pages(60, thousand_keys)) == 60_000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 60_000 * 25


def test_index_pages_that_branch_without_end_are_an_error(serve, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_FOLDER_DEPTH", 12)
    server = serve(lambda request: request.send(200, b'<a href="a/"><a href="b/"><a href="c/">'))
    with pytest.raises(OSError, match="have no end") as caught:
        web_store(server).value.list()
    assert server.url in shown(caught.value)
    assert len(server.requests) <= 13 * 32
