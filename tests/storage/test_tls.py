"""Reads over TLS: who is trusted, and bodies that come in many records or are cut short."""

import contextlib
import random
import ssl

import pytest
from botocore.exceptions import BotoCoreError

import lazyres
from testbed import slow_s3
from testbed.tls import write_certificates
from tests.support.servers import encode_head, owner_of, scripted_server
from tests.support.storage import set_retry_policy

pytestmark = [
    pytest.mark.versions,
    pytest.mark.usefixtures("no_backoff"),
    pytest.mark.parametrize("kind", ["https", "s3"]),
]

DATA = random.Random(0).randbytes(1_200_000)
REFUSED = (ConnectionError, BotoCoreError)


def store_on(url, kind):
    if kind == "s3":
        return owner_of(lazyres.object_store("s3://bucket", endpoint_url=url))
    return owner_of(lazyres.object_store(f"{url}/bucket"))


def test_bodies_of_any_number_of_records_are_whole(tls, kind):
    def answer(request):
        request.send_file(DATA[: int(request.path.rpartition("/")[2])])

    sizes = [0, 1, 4096, 16_384, 16_385, 100_000, 1_000_000, 1_200_000]
    with scripted_server(answer, tls) as server:
        owner = store_on(server.url, kind)
        bodies = [owner.value[str(size)] for size in sizes]
    assert bodies == [DATA[:size] for size in sizes]
    assert {type(body) for body in bodies} == {bytes}


def test_certificate_of_another_authority_is_refused(tls, tmp_path, kind):
    write_certificates(tmp_path)
    tls.load_cert_chain(tmp_path / "public.crt", tmp_path / "private.key")
    with scripted_server(lambda request: request.send_file(DATA), tls) as server:
        owner = store_on(server.url, kind)
        with pytest.raises(REFUSED, match="CERTIFICATE_VERIFY_FAILED"):
            owner.value["a"]
    assert not server.requests


def test_certificate_for_another_name_is_refused(tls, kind):
    with scripted_server(lambda request: request.send_file(DATA), tls) as server:
        owner = store_on(server.url.replace("127.0.0.1", "localhost"), kind)
        with pytest.raises(REFUSED, match="Hostname mismatch"):
            owner.value["a"]
    assert not server.requests


@pytest.mark.parametrize("says_goodbye", [False, True])
def test_body_that_is_cut_short_is_an_error(tls, monkeypatch, kind, says_goodbye):
    def answer(request):
        request.wfile.write(encode_head(200, {"Content-Length": 100_000}) + DATA[:99_999])
        request.hang_up()
        if says_goodbye:
            with contextlib.suppress(ssl.SSLError):
                request.connection.unwrap()

    set_retry_policy(monkeypatch, attempts=2)
    with scripted_server(answer, tls) as server:
        owner = store_on(server.url, kind)
        with pytest.raises(REFUSED):
            owner.value["a"]


def test_body_that_is_cut_short_goes_on_where_it_stopped(tls, kind):
    def answer(request):
        if "Range" in request.headers:
            return request.send_file(DATA[:100_000])
        head = encode_head(200, {"Content-Length": 100_000, "ETag": '"1"'})
        request.wfile.write(head + DATA[:50_000])
        return request.hang_up()

    with scripted_server(answer, tls) as server:
        owner = store_on(server.url, kind)
        assert owner.value["a"] == DATA[:100_000]
    assert server.requests[1].headers["Range"].startswith("bytes=50000-")


def test_benchmarks_server_sends_a_chain_that_verifies(tmp_path, monkeypatch, kind):
    pytest.importorskip("uvloop")
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket" / "small").write_bytes(DATA[:100_000])
    (tmp_path / "bucket" / "large").write_bytes(DATA)
    folder = write_certificates(tmp_path / "tls", like_s3=True)
    with slow_s3.running(tmp_path, tls=folder, static=True) as server:
        for name in ("REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"):
            monkeypatch.setenv(name, server.ca_bundle)
        owner = store_on(server.url, kind)
        assert owner.value.read_many(["small", "large"] * 4) == [DATA[:100_000], DATA] * 4
