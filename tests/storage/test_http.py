"""Web servers as they really are: redirects, proxies, mirrors, and what they leave out."""

import base64
import email.utils
import functools
import gzip
import hashlib
import itertools
import os
import threading
import time
import zipfile
import zlib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import aiohttp
import pytest
import requests

import lazyres
from lazyres._storage import file as file_module
from lazyres._storage.http.pool import Origin
from testbed.minio import free_port
from tests.support import in_forked_child, shown
from tests.support.buckets import content, fill
from tests.support.servers import hub, owner_of, slow_after_three_timeouts
from tests.support.storage import (
    file_at,
    renew_attempts_at_any_progress,
    replace_backoff,
    set_retry_policy,
)

pytestmark = [pytest.mark.usefixtures("no_backoff"), pytest.mark.quick]

DATA = content("data")
LONG_AGO = "Mon, 01 Jan 2024 00:00:00 GMT"


def store_on(url, **options):
    return owner_of(lazyres.object_store(url, **options))


def read_bytewise(file, count):
    return b"".join(file.read(start, start + 1) for start in range(count))


def test_chunked_bodies_are_read_on_one_connection(serve):
    ports = set()

    def answer(request):
        ports.add(request.client_address)
        if request.path == "/a":
            request.send_file(DATA, chunked=True)
        else:
            request.send(404, b"gone" * 500, chunked=True)

    owner = store_on(serve(answer).url)
    for _ in range(2):
        assert (owner.value["a"], owner.value.read("a", 5, 2000)) == (DATA, DATA[5:2000])
        assert "b" not in owner.value
    assert len(ports) == 1


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        b"HTTP/1.1 200 OK\nContent-Length: 5\n\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 203 OK\r\nContent-Length: 5\r\n\r\nhello",
        b"HTTP/1.1 200 OK\r\nVary: a\r\nVary: b\r\ncontent-length:5\r\n\r\nhello",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5;x=1\r\nhello\r\n0\r\nA: b\r\n\r\n",
    ],
)
@pytest.mark.parametrize("piece", [7, 1000])
def test_every_framing_is_understood_however_it_arrives(serve, answer, piece):
    def send(request):
        for start in range(0, len(answer), piece):
            request.wfile.write(answer[start : start + piece])
            time.sleep(0.002)
        request.hang_up()

    owner = store_on(serve(send).url)
    assert [owner.value["a"], owner.value["a"]] == [b"hello"] * 2


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n",
        b"HTTP/1.0 200 OK\r\nContent-Length: 9\r\n\r\nhello",
        b"SSH-2.0-OpenSSH\r\n",
    ],
)
def test_response_that_is_cut_off_or_no_http_is_an_error(serve, answer):
    def send(request):
        request.wfile.write(answer)
        request.hang_up()

    owner = store_on(serve(send).url)
    with pytest.raises(ConnectionError, match=r"Could not read http://.*/a"):
        owner.value["a"]


def test_timeout_grows_until_a_slow_server_is_heard(serve, monkeypatch):
    set_retry_policy(monkeypatch, timeout=0.05)
    server = serve(slow_after_three_timeouts(DATA))
    owner = store_on(server.url)
    assert owner.value["a"] == DATA
    assert len(server.requests) >= 4


def test_retry_after_may_be_a_date_and_is_not_sat_out_for_hours(serve, monkeypatch):
    sleeps = []
    waits = [100, 7200]
    replace_backoff(monkeypatch, sleeps.append)

    def answer(request):
        date = email.utils.formatdate(time.time() + waits.pop(0), usegmt=True)
        request.send(503, b"", {"Retry-After": date})

    owner = store_on(serve(answer).url)
    with pytest.raises(ConnectionError) as caught:
        owner.value["a"]
    assert "asks to try again in 7" in shown(caught.value)
    assert sleeps == [pytest.approx(100, abs=20)]


def digest(algorithm):
    return base64.b64encode(hashlib.new(algorithm, b"123456789").digest()).decode()


@pytest.mark.parametrize(
    "header",
    [
        # The CRCs are the check values that their specifications give for "123456789".
        ("x-amz-checksum-crc32", base64.b64encode(bytes.fromhex("cbf43926")).decode()),
        ("x-amz-checksum-crc64nvme", base64.b64encode(bytes.fromhex("ae8b14860a799888")).decode()),
        ("x-goog-hash", f"crc32c={base64.b64encode(bytes.fromhex('e3069283')).decode()}"),
        ("x-goog-hash", f"other=AA==, md5={digest('md5')}"),
        ("Content-MD5", digest("md5")),
        ("Repr-Digest", f"sha-256=:{digest('sha256')}:"),
    ],
    ids=lambda header: header[0],
)
def test_stated_checksum_is_verified_and_a_mismatch_fetched_again(serve, header):
    bodies = [b"123456789", b"123456780"]
    server = serve(lambda request: request.send_file(bodies.pop() if bodies else b"0", [header]))
    owner = store_on(server.url)
    assert (owner.value["a"], len(server.requests)) == (b"123456789", 2)
    with pytest.raises(OSError, match=r"/a does not match the \w+ checksum"):
        owner.value["a"]


@pytest.mark.parametrize(
    "headers",
    [
        {"x-amz-checksum-crc32": "AAAAAA==-3"},
        {"x-goog-hash": "crc32c=AAAAAA==", "x-goog-stored-content-encoding": "gzip"},
    ],
)
def test_checksum_of_something_else_is_no_mismatch(serve, headers):
    owner = store_on(serve(lambda request: request.send_file(DATA, headers)).url)
    assert owner.value["a"] == DATA


@pytest.mark.parametrize(
    ("encoding", "packed"),
    [
        ("gzip", gzip.compress(DATA[:9]) + gzip.compress(DATA[9:])),
        ("GZIP", gzip.compress(DATA)),
        ("deflate", zlib.compress(DATA)),
        ("deflate", zlib.compress(DATA)[2:-4]),
    ],
    ids=["two members", "capitals", "zlib", "raw"],
)
def test_store_unpacks_an_object_that_is_kept_compressed(serve, encoding, packed):
    headers = {"Content-Encoding": encoding, "ETag": '"1"'}
    owner = store_on(serve(lambda request: request.send_file(packed, headers)).url)
    assert (owner.value["a"], "a" in owner.value) == (DATA, True)
    with pytest.raises(OSError, match="range requests"):
        owner.value.read("a", 0, 5)
    headers["Content-Encoding"] = "br"
    with pytest.raises(OSError, match="compressed as br"):
        owner.value["a"]


def test_index_page_may_be_compressed_and_quote_either_way(serve):
    page = gzip.compress(b"""<a href="it's.jpg">a</a> <A class=x HREF='say "a"'>b</a>""")
    owner = store_on(
        serve(lambda request: request.send(200, page, {"Content-Encoding": "gzip"})).url
    )
    assert owner.value.list() == ["it's.jpg", 'say "a"']


@pytest.mark.parametrize(
    ("pages", "problem"),
    [
        ({}, "not found"),
        ({"/": (200, b'<a href="a/">')}, "a/ cannot be listed"),
        ({"/": (200, b"[]", {"Content-Type": "application/json"})}, "no page of links"),
        ({None: (200, b'<a href="a/">')}, "have no end"),
    ],
)
def test_server_that_cannot_be_listed_is_no_empty_store(serve, pages, problem):
    any_other_page = pages.get(None, (404,))
    server = serve(lambda request: request.send(*pages.get(request.path, any_other_page)))
    owner = store_on(server.url)
    with pytest.raises(OSError, match=problem):
        owner.value.list()


def test_login_and_cookie_follow_a_redirect_on_the_same_server(serve):
    def answer(request):
        if "Cookie" in request.headers:
            return request.send_file(DATA)
        return request.send(302, b"", {"Location": f"{server.url}/b", "Set-Cookie": "s=1; Path=/"})

    server = serve(answer)
    owner = store_on(server.url.replace("//", "//me:pw@"), headers=[("X-Note", "a\tb")])
    assert owner.value["a"] == DATA
    sent = [server.requests[-1].headers[name] for name in ("Authorization", "Cookie", "X-Note")]
    assert sent == ["Basic bWU6cHc=", "s=1", "a\tb"]


def test_remote_archive_is_retried_and_not_read_far_ahead(serve_s3, tmp_path):
    (tmp_path / "bucket").mkdir()
    with zipfile.ZipFile(tmp_path / "bucket/a.zip", "w") as archive:
        for name in "abcd":
            archive.writestr(name, DATA)
            archive.writestr(f"{name} large", bytes(1 << 20))
    server = serve_s3(tmp_path)
    owner = store_on(f"zip://::{server.url}/bucket/a.zip")
    server.fail_next(*["503"] * 4)
    assert [owner.value[name] for name in "cadb"] == [DATA] * 4
    assert server.stats()["bytes"] < 200_000


def test_target_of_a_redirect_is_kept_until_it_expires_and_gets_no_login(serve):
    signed_path = "/blob?s=1"

    def cdn(request):
        if request.path == signed_path:
            request.send_file(DATA)
        else:
            request.send(403)

    target = serve(cdn)
    origin = serve(lambda request: request.send(302, b"", {"Location": target.url + signed_path}))
    headers = {"Authorization": "Bearer t", "Cookie": "c", "PRIVATE-TOKEN": "t"}
    with file_at(f"{origin.url}/a", {"headers": headers}) as file:
        assert read_bytewise(file, 20) == DATA[:20]
        signed_path = "/blob?s=2"
        assert read_bytewise(file, 20) == DATA[:20]
    assert [seen.headers["Authorization"] for seen in origin.requests] == ["Bearer t"] * 2
    assert [name for seen in target.requests for name in headers if name in seen.headers] == []


SECRETS = {"PRIVATE-TOKEN": "secret 1", "Cookie": "a=secret2"}
LOGIN = aiohttp.BasicAuth._make(["me", "secret", "latin1"])  # calling it is deprecated


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # newer aiohttp's, of `auth`
@pytest.mark.parametrize(
    ("chain", "options", "names"),
    [
        ("", {"headers": SECRETS}, SECRETS),
        ("", {"headers": SECRETS, "client_kwargs": {}}, SECRETS),
        ("", {"client_kwargs": {"headers": SECRETS}}, SECRETS),
        ("", {"auth": LOGIN, "cookies": {"a": "b"}}, ["Authorization", "Cookie"]),
        (
            "",
            {"client_kwargs": {"auth": LOGIN, "cookies": {"a": "b"}}},
            ["Authorization", "Cookie"],
        ),
        ("simplecache::", {"http": {"headers": SECRETS}}, SECRETS),
    ],
)
def test_what_the_user_gave_goes_only_to_the_server_that_they_named(serve, chain, options, names):
    other = serve(lambda request: request.send_file(DATA))
    named = serve(lambda request: request.send(302, b"", {"Location": f"{other.url}/blob"}))
    owner = store_on(chain + named.url, **options)
    assert (owner.value["a"], owner.value.size("b")) == (DATA, len(DATA))
    assert all(name in seen.headers for seen in named.requests for name in names)
    assert [name for seen in other.requests for name in names if name in seen.headers] == []


def test_links_of_an_index_page_to_another_server_are_not_followed(serve):
    other = serve(lambda request: request.send(200, b""))
    page = f'<a href="a">a</a> <a href="{other.url}/b/">b</a>'.encode()
    named = serve(lambda request: request.send(200, page if request.path == "/" else b""))
    assert (store_on(named.url, headers=SECRETS).value.list(), other.requests) == (["a"], [])


@pytest.mark.parametrize(
    ("named", "target", "is_same"),
    [
        ("http://a.invalid", "https://a.invalid", True),
        ("https://a.invalid", "http://a.invalid", False),
        ("https://a.invalid", "http://a.invalid:443", False),
        ("http://a.invalid", "https://a.invalid:8443", False),
        ("http://a.invalid", "https://cdn.a.invalid", False),
    ],
)
def test_only_the_usual_move_to_https_stays_on_the_named_server(named, target, is_same):
    assert Origin.of(urlsplit(named)).is_same_server(Origin.of(urlsplit(target))) == is_same


@pytest.mark.parametrize(
    ("cache_control", "second"), [("no-store", b"/2"), ("", b"/2"), ("max-age=99", b"/1")]
)
def test_store_keeps_a_redirect_for_as_long_as_the_server_allows(serve, cache_control, second):
    targets = itertools.count(1)

    def answer(request):
        if request.path != "/latest":
            return request.send_file(request.path.encode())
        return request.send(307, b"", {"Location": next(targets), "Cache-Control": cache_control})

    owner = store_on(serve(answer).url)
    assert [owner.value["latest"], owner.value["latest"]] == [b"/1", second]


@pytest.mark.parametrize("location", ["/a", "file:///etc/hostname"])
def test_redirect_that_leads_nowhere_is_an_error(serve, location):
    owner = store_on(serve(lambda request: request.send(302, b"", {"Location": location})).url)
    with pytest.raises(OSError, match="in a circle, or away from the web"):
        owner.value["a"]


def test_hub_is_asked_once_however_many_ranges_are_read(serve, serve_s3, tmp_path):
    fill(tmp_path, 1)
    api = serve(hub(tmp_path / "bucket", f"{serve_s3(tmp_path).url}/bucket"))
    with file_at("hf://datasets/u/d/data/0000", {"endpoint": api.url, "token": "dummy"}) as file:
        asked = len(api.requests)
        assert read_bytewise(file, 20) == content("0000")[:20]
    assert (len(api.requests), api.requests[-1].headers["Authorization"]) == (asked, "Bearer dummy")


@pytest.mark.parametrize(
    ("settings", "is_proxied"),
    [
        ({"http_proxy": "{proxy}"}, True),
        ({"http_proxy": "{address}"}, True),
        ({"ALL_PROXY": "{proxy}"}, True),
        ({"http_proxy": "http://me:p%40ss@{address}"}, True),
        ({"https_proxy": "{proxy}"}, False),
        ({"http_proxy": "{proxy}", "no_proxy": "127.0.0.0/8"}, False),
        ({"http_proxy": "{proxy}", "NO_PROXY": "other, 127.0.0.1"}, False),
    ],
)
def test_proxy_settings_mean_what_they_mean_to_requests(serve, monkeypatch, settings, is_proxied):
    server, proxy = (serve(lambda request: request.send_file(DATA)) for _ in range(2))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in settings.items():
        monkeypatch.setenv(name, value.format(proxy=proxy.url, address=proxy.url[7:]))
    requests.get(f"{server.url}/a", timeout=30)
    owner = store_on(server.url)
    assert (owner.value["a"], owner.value.read("a", 3, 9)) == (DATA, DATA[3:9])
    theirs, *ours = [
        (seen.path, seen.headers["Proxy-Authorization"])
        for seen in (proxy if is_proxied else server).requests
    ]
    assert ours == [theirs] * 2


def test_certificate_is_checked_against_the_bundle(serve_s3, tmp_path, certificates, monkeypatch):
    fill(tmp_path, 1)
    server = serve_s3(tmp_path, tls=certificates)
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    untrusting = store_on(f"{server.url}/bucket")
    with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        untrusting.value["data/0000"]
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone.crt"))
    misled = store_on(f"{server.url}/bucket")
    with pytest.raises(FileNotFoundError):
        misled.value.get("data/0000")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", server.ca_bundle)
    trusting = store_on(f"{server.url}/bucket")
    assert trusting.value["data/0000"] == content("0000")


def test_mirrors_with_etags_of_their_own_are_one_version_and_a_new_etag_is_not(serve):
    tags = itertools.cycle(['"a"', '"b"'])
    server = serve(lambda r: r.send_file(DATA, {"ETag": next(tags), "Last-Modified": LONG_AGO}))
    with file_at(f"{server.url}/a") as file:
        assert read_bytewise(file, 9) == DATA[:9]
    tags = itertools.repeat('"old"')
    with file_at(f"{server.url}/a") as file:
        tags = itertools.repeat('"new"')
        with pytest.raises(lazyres.ChangedError):
            file.read(0, 1)


@pytest.mark.parametrize("evidence", ["never come back", "too fresh", "of another version"])
def test_changing_etags_are_no_mirrors_without_evidence(serve, evidence):
    tags = itertools.count() if evidence == "never come back" else itertools.cycle("ab")
    stated = {"Last-Modified": LONG_AGO} | ({"Date": LONG_AGO} if evidence == "too fresh" else {})
    server = serve(lambda request: request.send_file(DATA, {"ETag": f'"{next(tags)}"', **stated}))
    with file_at(f"{server.url}/a") as file:
        if evidence == "of another version":
            assert file.read(0, 1) == DATA[:1]
            tags = itertools.cycle("cd")
        with pytest.raises(lazyres.ChangedError):
            file.read(0, 1)


def test_file_written_in_this_second_is_opened_in_the_next(serve):
    state = iter([("1", LONG_AGO)])

    def answer(request):
        text, now = next(state, ("2", "Mon, 01 Jan 2024 00:00:01 GMT"))
        request.send_file(text.encode() * 9, {"Last-Modified": LONG_AGO, "Date": now})

    server = serve(answer)
    with file_at(f"{server.url}/a") as file:
        assert (len(server.requests), file.read(0, 2)) == (2, b"22")


def test_server_that_states_no_version_gets_a_warning(serve, caplog):
    server = serve(lambda request: request.send_file(DATA, {}))
    with file_at(f"{server.url}/a") as file:
        assert file.read(1, 3) == DATA[1:3]
    assert "cannot be noticed" in caplog.text


def test_server_that_ignores_ranges_serves_only_whole_files(tmp_path, monkeypatch):
    monkeypatch.setattr(file_module, "PIECE_BYTES", 1000)
    (tmp_path / "f").write_bytes(DATA)
    os.utime(tmp_path / "f", (1, 1))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        owner = store_on(url)
        assert (list(owner.value), "f" in owner.value, owner.value["f"]) == (["f"], True, DATA)
        with file_at(f"{url}/f") as file:
            for start, stop in [(0, 9), (9, len(DATA))]:
                with pytest.raises(OSError, match="ignores range requests"):
                    file.read(start, stop)
            assert b"".join(file.pieces()) == DATA
        server.shutdown()


def test_password_and_signature_of_a_url_are_sent_and_never_shown(serve):
    server = serve(lambda request: request.send(403))
    secret = "hunter2"  # in a variable, since a traceback shows the lines that use it
    for url, kind in [(server.url, PermissionError), (f"http://127.0.0.1:{free_port()}", OSError)]:
        with pytest.raises(kind, match=r"http://127\.0\.0\.1:\d+/f\b") as caught:
            file_at(url.replace("//", f"//me:{secret}@") + f"/f?s={secret}").__enter__()
        assert secret not in shown(caught.value)
    with pytest.raises(OSError, match="403") as caught:
        file_at(f"{server.url}/f?s={secret}", {"client_kwargs": {}}).__enter__()
    assert secret not in shown(caught.value)
    seen = server.requests[0]
    assert (seen.path, seen.headers["Authorization"]) == ("/f?s=hunter2", "Basic bWU6aHVudGVyMg==")
    with pytest.raises(ValueError, match="has a query"):
        store_on(f"simplecache::{server.url}?token=1").value  # noqa: B018


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_store_kept_outside_its_field_shares_no_connection_after_a_fork(
    serve, monkeypatch, scheme, proxied
):
    url = serve(lambda request: request.send_file(b"%d" % request.client_address[1])).url
    if proxied:
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "none")
    owner = store_on(url) if scheme == "http" else store_on("s3://bucket", endpoint_url=url)
    store = owner.value
    assert store["a"] == store["a"] != in_forked_child(lambda: store["a"])


def test_body_that_always_breaks_off_and_must_start_over_ends_in_an_error(serve, monkeypatch):
    def answer(request):
        request.wfile.write(b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 9\r\n\r\nhello')
        request.hang_up()

    renew_attempts_at_any_progress(monkeypatch)
    server = serve(answer)
    owner = store_on(server.url)
    with pytest.raises(OSError, match="/a"):
        owner.value["a"]
    assert len(server.requests) == 10


def test_rate_limit_that_is_used_up_is_waited_for(serve, monkeypatch):
    sleeps = []
    replace_backoff(monkeypatch, sleeps.append)

    def answer(request):
        if sleeps:
            request.send_file(DATA)
        else:
            request.send(429, b"", {"RateLimit": '"resolvers";r=0;t=250'})

    owner = store_on(serve(answer).url)
    assert (owner.value["a"], sleeps) == (DATA, [250])
