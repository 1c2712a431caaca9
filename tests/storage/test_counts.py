"""What reads add to the counts of traffic."""

import dataclasses

import pytest

import lazyres
from lazyres._runtime.sample import Traffic
from tests.support import eventually
from tests.support.servers import owner_of

pytestmark = pytest.mark.quick

DATA = bytes(range(250)) * 20


def reader_of(kind, url):
    if kind == "client":
        owner = owner_of(lazyres.s3_client(endpoint_url=url, anonymous=True))
        return lambda: owner.value.get_object(Bucket="b", Key="k")["Body"].read()
    arguments = {
        "s3": ("s3://b", {"endpoint_url": url, "anonymous": True}),
        "http": (url, {}),
        "fsspec": (url, {"client_kwargs": {}}),
    }[kind]
    owner = owner_of(lazyres.object_store(arguments[0], **arguments[1]))
    return lambda: owner.value["k"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("kind", ["s3", "http", "fsspec", "client"])
def test_every_attempt_counts_and_only_some_failures_are_throttles(
    serve, no_backoff, counts, kind, chunked
):
    failures = [(503, "SlowDown"), (500, "InternalError"), (429, "TooManyRequests")]

    def answer(request):
        if failures:
            return request.send_s3_error(*failures.pop())
        return request.send_file(DATA, chunked=chunked)

    assert reader_of(kind, serve(answer).url)() == DATA
    assert untimed(counts) == Traffic(requests=4, bytes=len(DATA), retries=3, throttles=2)


def test_a_throttle_that_boto3_gets_counts_once(serve, no_backoff, counts):
    failures = [(503, "SlowDown"), (403, "AccessDenied")]  # a refusal sends the GET to boto3

    def answer(request):
        return request.send_s3_error(*failures.pop()) if failures else request.send_file(DATA)

    assert reader_of("s3", serve(answer).url)() == DATA
    assert (counts.throttles, counts.retries) == (1, 1)


@pytest.mark.parametrize("kind", ["s3", "http", "client"])
def test_bytes_count_before_the_body_and_once_if_it_breaks_off(serve, no_backoff, counts, kind):
    early = []

    def answer(request):
        if "Range" in request.headers:
            return request.send_file(DATA)
        request.wfile.write(b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 5000\r\n\r\n')
        eventually(lambda: counts.bytes, seconds=4)
        early.append(dataclasses.replace(counts))
        request.wfile.write(DATA[:1000])
        request.close_connection = True
        return None

    assert reader_of(kind, serve(answer).url)() == DATA
    assert early == [Traffic(requests=1, bytes=len(DATA))]
    assert untimed(counts) == Traffic(requests=2, bytes=len(DATA), retries=1)


def test_a_folder_counts_too(tmp_path, counts):
    (tmp_path / "k").write_bytes(DATA)
    owner = owner_of(lazyres.object_store(tmp_path))
    assert (owner.value.list(), owner.value["k"]) == (["k"], DATA)
    assert untimed(counts) == Traffic(requests=2, bytes=len(DATA), local_reads=1)


def test_s3fs_counts_its_requests_and_bytes(serve, counts):
    url = serve(lambda request: request.send_file(DATA)).url
    owner = owner_of(lazyres.filesystem("s3", anon=True, endpoint_url=url))
    assert owner.value.cat_file("b/k") == DATA
    assert (counts.requests, counts.bytes) == (1, len(DATA))


def untimed(counts):
    return dataclasses.replace(counts, reading=0.0, receiving=0.0)
