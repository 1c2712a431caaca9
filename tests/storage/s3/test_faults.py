"""What each S3 field does when requests fail, stall or break off."""

import random
import socket

import pytest
import torch
from botocore import exceptions
from botocore.config import Config

import lazyres
from lazyres._storage import retry
from testbed.minio import free_port
from tests.support import epoch, loader, shown
from tests.support.buckets import ByClient, ByFilesystem, ByStore, content, fill
from tests.support.servers import WORKERS, encode_head, slow_after_three_timeouts
from tests.support.storage import renew_attempts_at_any_progress, replace_backoff, set_retry_policy

pytestmark = pytest.mark.versions

FAULTS = {"503": 0.05, "reset": 0.04, "truncate": 0.04, "stall": 0.02}
IMPATIENT = {"endpoint_url": lambda self: self.url, "config": Config(read_timeout=0.5)}


class QuickStore(ByStore):
    s3 = lazyres.object_store("s3://bucket/data", **IMPATIENT)


class QuickClient(ByClient):
    s3 = lazyres.s3_client(**IMPATIENT)


class QuickFilesystem(ByFilesystem):
    s3 = lazyres.filesystem("s3", endpoint_url=lambda s: s.url, config_kwargs={"read_timeout": 0.5})


class Augmented(lazyres.LazyDataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index], [random.random() for _ in range(300)][-1]


@pytest.mark.parametrize("kind", [QuickStore, QuickClient, QuickFilesystem])
def test_faults_on_15_percent_of_requests_change_no_batch(kind, tmp_path, serve_s3):
    keys = fill(tmp_path, 256)

    def run(server):
        torch.manual_seed(0)
        random.seed(0)
        dataset = lazyres.Concurrent(Augmented(kind(server.url, keys)))
        return epoch(loader(dataset, workers=WORKERS, batch_size=32))

    faulty = serve_s3(tmp_path, delay_ms=2, faults=FAULTS)
    samples = run(faulty)
    assert [data for data, _ in samples] == [content(key) for key in keys]
    assert samples == run(serve_s3(tmp_path))
    assert all(faulty.stats()[f"fault_{name}"] for name in FAULTS)


def test_stall_is_survived_with_the_default_timeout(tmp_path, serve_s3):
    keys = fill(tmp_path, 1)
    server = serve_s3(tmp_path, faults={"stall": 0.14}, seed=1)  # the first request stalls
    assert ByStore(server.url, keys)[0] == content(keys[0])
    assert server.stats()["fault_stall"] == 1


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("attempts", [None, 1, 3])
@pytest.mark.parametrize("kind", [ByStore, ByClient])
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("503", exceptions.ClientError),
        ("reset", exceptions.ConnectionClosedError),
        ("truncate", exceptions.ResponseStreamingError),
    ],
)
def test_attempts_are_bounded(kind, attempts, fault, error, tmp_path, serve_s3, monkeypatch):
    if attempts:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", str(attempts))
    keys = fill(tmp_path, 1)
    server = serve_s3(tmp_path, faults={fault: 1})
    with pytest.raises(error) as caught:
        kind(server.url, keys)[0]
    assert "s3://bucket/data/0000" in shown(caught.value)
    assert server.stats()["get"] == (attempts or 10)


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("fault", ["503", "reset"])
def test_s3fs_does_not_multiply_the_attempts(fault, tmp_path, serve_s3):
    keys = fill(tmp_path, 1)
    server = serve_s3(tmp_path, faults={fault: 1})
    with pytest.raises(OSError):  # noqa: PT011
        ByFilesystem(server.url, keys)[0]
    assert server.stats()["get"] in (10, 20)  # aiohttp repeats a reset request once by itself


@pytest.mark.parametrize("silent", [False, True])
def test_default_policy_backs_off_and_gives_up_within_a_minute(silent, monkeypatch):
    now = 0.0
    delays = []
    monkeypatch.setattr(retry.time, "monotonic", lambda: now)
    attempts = retry.RetryState(retry.RetryPolicy())
    while True:
        if silent:
            now += attempts.timeout
        delay = attempts.next_delay(retry.Transient(OSError(), timed_out=silent))
        if delay is None:
            break
        delays.append(delay)
        now += delay
    assert 5 < now < 50
    assert delays[:7] == sorted(delays[:7])
    assert len(delays) == (3 if silent else 9)


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("kind", [QuickStore, QuickClient])
def test_dead_or_silent_endpoint_is_an_error_in_the_loop(kind, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    dead = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(exceptions.EndpointConnectionError, match=dead):
        epoch(loader(lazyres.Concurrent(kind(dead, "abcd")), workers=WORKERS))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(exceptions.ReadTimeoutError, match=url):
            epoch(loader(lazyres.Concurrent(kind(url, "abcd")), workers=WORKERS))


@pytest.mark.parametrize("kind", [ByStore, ByClient])
def test_no_credentials_says_what_to_do(kind, tmp_path, serve_s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(exceptions.NoCredentialsError) as arrived:
        epoch(loader(kind(serve_s3(tmp_path).url, "a"), workers=WORKERS))
    assert "anonymous=True" in shown(arrived.value)


def test_broken_body_is_resumed_and_not_fetched_again(tmp_path, serve_s3, monkeypatch):
    renew_attempts_at_any_progress(monkeypatch)
    keys = fill(tmp_path, 20, 300_000)
    server = serve_s3(tmp_path, faults={"truncate": 0.4})
    dataset = ByClient(server.url, keys)
    for key in keys:
        response = dataset.s3.get_object(Bucket="bucket", Key=f"data/{key}", Range="bytes=7-")
        assert b"".join(response["Body"].iter_chunks(5000)) == content(key, 300_000)[7:]
    assert server.stats()["fault_truncate"] >= 5
    assert server.stats()["bytes"] == 20 * (300_000 - 7)


def test_object_replaced_during_a_resumed_read_is_never_spliced(tmp_path, serve_s3):
    keys = fill(tmp_path, 1, 300_000)
    server = serve_s3(tmp_path, faults={"truncate": 0.14}, seed=1)  # the first body breaks off
    dataset = ByClient(server.url, keys)
    stream = dataset.s3.get_object(Bucket="bucket", Key="data/0000")["Body"]
    (tmp_path / "bucket/data/0000").write_bytes(content("another", 300_000))
    with pytest.raises(OSError, match="s3://bucket/data/0000 changed"):
        stream.read()
    with pytest.raises(OSError, match="earlier read"):
        stream.read()


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("kind", [ByStore, ByClient])
def test_rest_of_a_broken_body_may_come_in_chunks_and_break_off_too(kind, serve):
    data = content("a")

    def answer(request):
        if len(server.requests) == 1:
            head = encode_head(200, {"ETag": '"1"', "Content-Length": 3000})
            request.wfile.write(head + data[:1000])
        elif len(server.requests) == 2:
            headers = {"Content-Range": "bytes 1000-2999/3000", "Transfer-Encoding": "chunked"}
            head = encode_head(206, {"ETag": '"1"', **headers})
            request.wfile.write(head + b"3e8\r\n" + data[1000:2000] + b"\r\n")
        else:
            request.send_file(data, chunked=True)
        request.hang_up()

    server = serve(answer)
    assert kind(server.url, "a")[0] == data
    asked = [seen.headers["Range"] for seen in server.requests]
    assert asked == [None, "bytes=1000-2999", "bytes=2000-2999"]


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize(
    ("answer_rest", "problem"),
    [
        (lambda request: request.send_file(bytes(3000), {"ETag": '"2"'}), "changed"),
        (lambda request: request.send_s3_error(404, "NoSuchKey"), "changed"),
        (lambda request: request.send(200, bytes(3000), {"ETag": '"1"'}), "ignores range requests"),
    ],
    ids=["replaced", "deleted", "range ignored"],
)
def test_client_joins_no_other_bytes_to_a_broken_body(serve, answer_rest, problem):
    def answer(request):
        if "Range" in request.headers:
            return answer_rest(request)
        head = encode_head(200, {"ETag": '"1"', "Content-Length": 3000})
        request.wfile.write(head + bytes(1000))
        return request.hang_up()

    with pytest.raises(OSError, match=f"s3://bucket/data/a {problem}"):
        ByClient(serve(answer).url, "a")[0]


def test_store_starts_over_when_the_object_is_replaced_in_mid_read(tmp_path, serve_s3, monkeypatch):
    keys = fill(tmp_path, 1)
    server = serve_s3(tmp_path)
    sleeps = []

    def replace(seconds):
        if not sleeps:
            (tmp_path / "bucket/data/0000").write_bytes(content("another", 3001))
        sleeps.append(seconds)

    replace_backoff(monkeypatch, replace)
    server.fail_next("truncate")
    assert ByStore(server.url, keys)[0] == content("another", 3001)
    assert server.stats()["get"] == 3


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("kind", [ByStore, ByClient])
@pytest.mark.parametrize("algorithm", ["crc32", "crc32c", "crc64nvme", "sha256"])
def test_corrupted_body_is_fetched_again(kind, algorithm, tmp_path, serve_s3):
    keys = fill(tmp_path, 1)
    server = serve_s3(tmp_path, checksum=algorithm)
    dataset = kind(server.url, keys)
    server.fail_next("corrupt", "", "truncate", "corrupt")  # the second time in its resumed half
    assert [dataset[0], dataset[0]] == [content(keys[0])] * 2
    assert server.stats()["get"] == 5
    with server.outage("corrupt"), pytest.raises(Exception, match=f"0000 .* {algorithm} checksum"):
        dataset[0]


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("kind", [ByStore, ByClient, ByFilesystem])
@pytest.mark.parametrize("body", [b"", b"<Error><Code>TooManyRequests</Code></Error>", b"<html>"])
def test_429_is_retried_whatever_its_body(kind, body, serve):
    def answer(request):
        if len(server.requests) < 3:
            request.send(429, body)
        else:
            request.send_file(b"data")

    server = serve(answer)
    assert (kind(server.url, "a")[0], len(server.requests)) == (b"data", 3)


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("kind", [ByStore, ByClient])
@pytest.mark.parametrize("proxied", [False, True])
def test_timeout_grows_until_a_slow_server_is_heard(kind, proxied, serve, monkeypatch):
    set_retry_policy(monkeypatch, timeout=0.05)
    server = serve(slow_after_three_timeouts(b"data"))
    if proxied:
        monkeypatch.setenv("http_proxy", server.url)
        monkeypatch.setenv("no_proxy", "none")
    assert kind(server.url, "a")[0] == b"data"
    assert len(server.requests) >= 4
    assert server.requests[0].path.startswith("http://") == proxied


@pytest.mark.parametrize("kind", [QuickStore, QuickClient])
@pytest.mark.parametrize("proxied", [False, True])
def test_body_that_drips_is_an_error(kind, proxied, tmp_path, serve_s3, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    keys = fill(tmp_path, 1, 30_000)
    server = serve_s3(tmp_path, faults={"drip": 1})
    if proxied:  # slow_s3 takes a proxy's kind of request too
        monkeypatch.setenv("http_proxy", server.url)
        monkeypatch.setenv("no_proxy", "none")
    with pytest.raises(exceptions.ReadTimeoutError):
        kind(server.url, keys)[0]


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize(
    "page",
    [
        b"",
        b"<html><body>Please sign in</body></html>",
        b"<ListBucketResult><IsTruncated>false</IsTruncated><Contents><Key>data/a",
        b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
    ],
)
def test_page_that_is_no_whole_listing_is_an_error(page, serve):
    dataset = ByStore(serve(lambda request: request.send(200, page)).url)
    with pytest.raises((ConnectionError, exceptions.ClientError), match="s3://bucket/data"):
        dataset.s3.list()


@pytest.mark.parametrize("kind", [ByStore, ByClient])
def test_malformed_secret_is_refused_and_not_shown(kind, tmp_path, serve_s3, monkeypatch):
    secret = "hunter2"
    server = serve_s3(tmp_path)
    with pytest.raises(ValueError, match="must not hold a login") as login:
        kind(server.url.replace("//", f"//me:{secret}@"), "a")[0]
    monkeypatch.setenv("AWS_SESSION_TOKEN", f"{secret}\n")
    with pytest.raises(ValueError, match="holds a line break") as token:
        kind(server.url, "a")[0]
    assert secret not in shown(login.value) + shown(token.value)


def test_gateways_own_404_is_no_missing_key(serve):
    dataset = ByStore(serve(lambda request: request.send(404, b"default backend - 404")).url)
    with pytest.raises(exceptions.ClientError, match="404"):
        dataset.s3.get("a")
