"""Networks as they are: connections that die while idle, throttling, many servers, odd ETags."""

import itertools
import math
import threading

import pytest
from botocore.exceptions import ClientError

import lazyres
from lazyres._storage import retry
from lazyres._storage.http import pool
from tests.support import eventually, posix_only
from tests.support.buckets import ByClient, ByFilesystem, ByStore, Objects, content
from tests.support.servers import encode_head, owner_of, s3_listing
from tests.support.storage import set_retry_policy, skip_waits, use_proxy

pytestmark = pytest.mark.timeout(60)


class ByWeb(Objects):
    web = lazyres.object_store(lambda self: f"{self.url}/bucket/data", hedge=False)

    def read(self, key):
        return self.web[key]


class ByUnhedgedStore(ByStore):
    s3 = lazyres.object_store("s3://bucket/data", endpoint_url=lambda self: self.url, hedge=False)


class Connections:
    """An `answer` that knows its clients' connections. It answers `together` requests at once."""

    def __init__(self, together):
        self.seen = set()
        self._barrier = threading.Barrier(together)

    def __call__(self, request):
        self.seen.add(request.connection)
        if request.path.endswith("/together"):
            self._barrier.wait(30)
        request.send_file(b"data")

    def count_open(self):
        return sum(connection.fileno() >= 0 for connection in self.seen)


def read_together(dataset, count):
    dataset.read("first")  # which builds the field
    threads = [threading.Thread(target=dataset.read, args=["together"]) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *itertools.product([ByWeb, ByUnhedgedStore], ["silent", "silent by proxy", "half a body"]),
        (ByClient, "silent"),
    ],
)
def test_retry_after_a_timeout_takes_a_new_connection(serve, monkeypatch, kind, way):
    connections = Connections(6)
    dead = set()
    tried = []

    def answer(request):
        if request.connection not in dead:
            return connections(request)
        tried.append(request.connection)
        if way == "half a body":
            request.wfile.write(encode_head(200, {"Content-Length": 4}) + b"da")
        return request.hold()

    set_retry_policy(monkeypatch, timeout=0.25)
    server = serve(answer)
    if "proxy" in way:
        use_proxy(monkeypatch, server.url)
    dataset = kind(server.url)
    read_together(dataset, 6)
    dead.update(connections.seen)
    assert (dataset.read("a"), len(tried)) == (b"data", 1)


@posix_only("a limit on descriptors")
@pytest.mark.parametrize("proxied", [False, True])
def test_idle_connections_are_bounded_over_all_servers(serve, monkeypatch, proxied):
    connections = Connections(8)
    servers = [serve(connections) for _ in range(4)]
    if proxied:
        use_proxy(monkeypatch, servers[0].url)
    # The real limit is left alone, since the servers are in this process too.
    monkeypatch.setattr("lazyres._storage.http.idle.descriptor_limit", lambda: 40)
    kinds = [ByWeb, ByUnhedgedStore, ByClient, ByWeb]
    datasets = [kind(server.url) for kind, server in zip(kinds, servers, strict=True)]
    for dataset in datasets:
        read_together(dataset, 8)
    eventually(lambda: connections.count_open() == 10, seconds=5)

    read_together(datasets[-1], 8)
    assert len(connections.seen) == 32, "the latest server's connections were kept"
    assert [dataset.read("a") for dataset in datasets] == [b"data"] * 4


def test_redirects_to_ever_new_servers_leave_few_pools(serve, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_POOLS", 3, raising=False)
    connections = Connections(1)
    targets = iter([serve(connections) for _ in range(6)])
    server = serve(lambda request: request.send(302, b"", {"Location": next(targets).url}))
    dataset = ByWeb(server.url)
    assert [dataset.read("a") for _ in range(6)] == [b"data"] * 6
    eventually(lambda: connections.count_open() <= 3, seconds=5)


def throttling(clock, until):
    """An `answer` that serves the key "good", and any other only from that second on."""

    def answer(request):
        if request.path.endswith("/good") or clock.now >= until:
            request.send_file(b"data")
        else:
            request.send_s3_error(503, "SlowDown")

    return answer


@pytest.mark.parametrize("kind", [ByWeb, ByStore, ByClient])
def test_throttling_is_borne_for_minutes_with_one_read_at_a_time(serve, monkeypatch, kind, caplog):
    clock = skip_waits(monkeypatch)
    dataset = kind(serve(throttling(clock, until=3600 + 120)).url)
    dataset.read("good")
    clock.now += 3600  # a pause, as for validation
    assert dataset.read("a") == b"data"
    assert caplog.text.count("keeps asking for fewer requests") == 1


@pytest.mark.parametrize("kind", [ByWeb, ByStore, ByClient, ByFilesystem])
def test_new_worker_bears_a_bucket_that_throttles_most_requests(serve, monkeypatch, kind):
    def answer(request):
        if len(server.requests) % 25:
            request.send_s3_error(503, "SlowDown")
        else:
            request.send_file(b"data")

    monkeypatch.setattr(retry, "backoff_delay", lambda *_: 0.0001)
    server = serve(answer)
    assert (kind(server.url).read("a"), len(server.requests)) == (b"data", 25)


@pytest.mark.parametrize(
    ("others", "minutes"),
    [("never", 1), ("elsewhere", 1), ("before", 5), ("meanwhile", 15)],
)
def test_throttling_ends_in_an_error_by_what_else_the_server_serves(
    serve, monkeypatch, others, minutes
):
    clock = skip_waits(monkeypatch)
    server, elsewhere = (serve(throttling(clock, until=math.inf)) for _ in range(2))
    other = ByWeb(elsewhere.url if others == "elsewhere" else server.url)

    def wait(seconds):
        clock.now += seconds
        if others in ("elsewhere", "meanwhile"):
            other.read("good")

    monkeypatch.setattr(retry, "cancellable_sleep", wait)
    if others == "before":
        other.read("good")
    with pytest.raises(ClientError, match=r"s3://bucket/data/a.*SlowDown"):
        ByStore(server.url).read("a")
    assert round(clock.now / 60) == minutes


def test_other_faults_during_throttling_do_not_add_up(serve, monkeypatch):
    clock = skip_waits(monkeypatch)
    throttle = throttling(clock, until=200)
    server = serve(lambda r: throttle(r) if len(server.requests) % 3 else r.send(500))
    dataset = ByWeb(server.url)
    assert [dataset.read("good"), dataset.read("a")] == [b"data"] * 2


def test_attempts_that_the_user_has_set_hold_for_throttling_too(serve, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    server = serve(throttling(skip_waits(monkeypatch), until=math.inf))
    with pytest.raises(ClientError, match="SlowDown"):
        ByStore(server.url).read("a")
    assert len(server.requests) == 3


@pytest.mark.parametrize("windows", [3, math.inf])
def test_windows_of_a_quota_are_waited_out_for_a_quarter_of_an_hour(serve, monkeypatch, windows):
    clock = skip_waits(monkeypatch)

    def answer(request):
        if len(server.requests) > windows:
            request.send_file(b"data")
        else:
            request.send(429, b"", {"RateLimit": '"resolvers";r=0;t=300'})

    server = serve(answer)
    if windows == math.inf:
        with pytest.raises(ConnectionError, match="429"):
            ByWeb(server.url).read("a")
    else:
        assert ByWeb(server.url).read("a") == b"data"
    assert clock.now == 900


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("kind", [ByWeb, ByStore])
def test_cloudflares_errors_are_retried(serve, kind):
    statuses = [520, 521, 522, 523, 524]
    server = serve(lambda r: r.send(statuses.pop()) if statuses else r.send_file(b"data"))
    assert (kind(server.url).read("a"), len(server.requests)) == (b"data", 6)


MD5 = "0123456789abcdef" * 2
LARGE = content("large", 300_000)  # which a mount reads in ranges of the listed version


def bucket_with_etag(listed, stated, accepted):
    """An `answer` with one object. `If-Match` must be spelt exactly as `accepted`."""

    def answer(request):
        if "list-type" in request.path:
            request.send(200, s3_listing([("a", len(LARGE), listed)]))
        elif request.headers.get("If-Match", accepted) != accepted:
            request.send_s3_error(412, "PreconditionFailed")
        else:
            request.send_file(LARGE, {"ETag": stated, "Last-Modified": "Mon, 01 Jan 2024 00:00:00"})

    return answer


def read_mounted(server, **options):
    root = lazyres.mount("s3://bucket", endpoint_url=server.url, **options)
    with open(f"{root}/a", "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("listed", "stated", "accepted"),
    [
        (MD5, f'"{MD5}"', f'"{MD5}"'),
        (f'"{MD5}"', MD5, MD5),
        (f'"{MD5}"', f'"{MD5}"', MD5),
        (f"&amp;quot;{MD5}&amp;quot;", f'"{MD5}"', f'"{MD5}"'),
        (f"&quot;{MD5}&quot;", f'W/"{MD5}"', f'"{MD5}"'),
        (f'"{MD5}-3"', f'"{MD5.upper()}-3"', f'"{MD5.upper()}-3"'),
    ],
    ids=["bare in listing", "bare in header", "bare in If-Match", "escaped", "weak", "capitals"],
)
def test_spellings_of_an_etag_are_one_version(serve, listed, stated, accepted):
    assert read_mounted(serve(bucket_with_etag(listed, stated, accepted))) == LARGE


@pytest.mark.parametrize(("listed", "stated"), [(MD5, f'"{MD5[::-1]}"'), ("aGk", '"agk"')])
def test_another_etag_is_another_version(serve, listed, stated):
    with pytest.raises(lazyres.ChangedError):
        read_mounted(serve(bucket_with_etag(listed, stated, stated)))


def test_listing_confirms_what_is_cached_under_another_spelling(serve, tmp_path):
    server = serve(bucket_with_etag(MD5, f'"{MD5}"', f'"{MD5}"'))
    cache = {"cache": "100MB", "cache_dir": tmp_path}
    owner = owner_of(lazyres.object_store("s3://bucket", endpoint_url=server.url, **cache))
    assert owner.value["a"] == LARGE
    server.requests.clear()
    assert read_mounted(server, **cache) == LARGE
    assert ["list-type" in seen.path for seen in server.requests] == [True]
