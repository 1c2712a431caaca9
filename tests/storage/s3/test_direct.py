"""The direct GET is really used, really signed and really S3."""

import calendar
import copy
import datetime
import io
import json
import os
import socket
import time

import boto3
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest, AWSResponse
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import ClientError, SSLError
from botocore.utils import percent_encode
from hypothesis import given
from hypothesis import strategies as st

import lazyres
from lazyres._storage.s3.backend import RequestTemplate
from testbed import minio
from tests.support import epoch, loader, run_script, shown
from tests.support.buckets import ODD_KEYS, ByClient, ByStore, content, fill
from tests.support.servers import WORKERS, owner_of

pytestmark = pytest.mark.quick

KEYS = [key for key in ODD_KEYS if "//" not in key]  # MinIO refuses empty path segments


@pytest.fixture(scope="module", params=["http", "https"])
def minio_server(request, tmp_path_factory, certificates):
    if minio.find() is None:
        assert not os.environ.get("CI"), "CI must install MinIO"
        pytest.skip("MinIO is not installed; `make test` installs it if it finds micromamba")
    tls = certificates if request.param == "https" else None
    with minio.running(tmp_path_factory.mktemp("minio"), "eu-west-1", tls) as url:
        session = boto3.Session(minio.KEY_ID, minio.SECRET, region_name="eu-west-1")
        options = {"endpoint_url": url, "verify": str(certificates / "ca.crt")}
        s3 = session.client("s3", **options)
        s3.create_bucket(Bucket="bucket")
        for key in KEYS:
            s3.put_object(Bucket="bucket", Key=f"data/{key}", Body=content(key))
        yield url, session.client("sts", **options)


@pytest.fixture
def url(minio_server, monkeypatch, certificates):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.SECRET)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates / "ca.crt"))
    return minio_server[0]


def read(url, key, **options):
    owner = owner_of(lazyres.object_store(url, **options))
    return owner.value[key]


def count_boto3_answers(url):
    """A client that stores on `url` share, and a list that grows with each answer that it gets."""
    neighbour = ByClient(url)
    answers = []
    neighbour.s3.meta.events.register("after-call.s3.GetObject", lambda **_: answers.append(1))
    return neighbour, answers


def test_signatures_pass_for_odd_keys_and_ranges_without_boto3(url):
    _neighbour, answers = count_boto3_answers(url)
    dataset = ByStore(url, KEYS)
    for key in KEYS:
        assert (dataset.s3[key], dataset.s3.read(key, -9)) == (content(key), content(key)[-9:])
    assert answers == []
    assert list(dataset.s3) == sorted(KEYS)
    samples = epoch(loader(lazyres.Concurrent(dataset), workers=WORKERS))
    assert samples == [content(key) for key in KEYS]


def test_wrong_secret_is_refused_and_never_shown(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    dataset = ByStore(url, KEYS)
    with pytest.raises(ClientError, match="SignatureDoesNotMatch") as arrived:
        epoch(loader(dataset, workers=WORKERS))
    assert "wrong-secret" not in shown(arrived.value) + repr(arrived.value) + repr(dataset.s3)


def test_anonymous_reader_of_a_private_bucket_is_denied(url):
    class Anonymous(ByStore):
        s3 = lazyres.object_store("s3://bucket/data", endpoint_url=url, anonymous=True)

    with pytest.raises(ClientError, match=r"s3://bucket/data/a b: .*AccessDenied"):
        epoch(loader(Anonymous(url, KEYS), workers=WORKERS))


def test_signature_for_the_wrong_region_is_corrected_once(url, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    _neighbour, answers = count_boto3_answers(url)
    dataset = ByStore(url, KEYS)
    assert list(map(dataset.read, KEYS)) == list(map(content, KEYS))
    assert len(answers) == 1


def test_session_token_is_refreshed_in_mid_epoch(url, minio_server, tmp_path, monkeypatch):
    def issue(policy_effect, minutes):
        statement = {"Effect": policy_effect, "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}
        credentials = minio_server[1].assume_role(
            RoleArn="arn:aws:iam::123456789012:role/any",
            RoleSessionName="test",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}),
        )["Credentials"]
        ends = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=minutes)
        answer = {**credentials, "Version": 1, "Expiration": ends.isoformat()}
        (tmp_path / "credentials.json").write_text(json.dumps(answer))

    (tmp_path / "config").write_text(
        f"[default]\ncredential_process = cat {tmp_path}/credentials.json"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    issue("Allow", minutes=5)  # close enough to its end for botocore to ask again each time
    _neighbour, answers = count_boto3_answers(url)
    batches = iter(loader(lazyres.Concurrent(ByStore(url, KEYS)), workers=0, batch_size=2))
    assert next(batches) == list(map(content, KEYS[:2]))
    issue("Allow", minutes=5)
    assert (next(batches), answers) == (list(map(content, KEYS[2:4])), [])
    issue("Deny", minutes=60)  # proves that it is the newest token which signs
    with pytest.raises(ClientError, match="AccessDenied"):
        next(batches)


def test_certificate_is_checked_unless_that_is_turned_off(tmp_path, serve_s3, certificates):
    keys = fill(tmp_path, 1)
    server = serve_s3(tmp_path, tls=certificates)
    with pytest.raises(SSLError, match="CERTIFICATE_VERIFY_FAILED"):
        ByStore(server.url, keys)[0]
    data = read("s3://bucket", "data/0000", endpoint_url=server.url, verify=False)
    assert data == content("0000")
    assert server.stats()["direct"] == server.stats()["requests"] == 1


def test_https_works_when_gevent_patches_after_the_first_use(tmp_path, serve_s3, certificates):
    fill(tmp_path, 1)
    server = serve_s3(tmp_path, tls=certificates)
    script = """
        import lazyres

        class Both:
            store, s3 = lazyres.object_store("s3://bucket/data"), lazyres.s3_client()

        def read():
            both = Both()
            body = both.s3.get_object(Bucket="bucket", Key="data/0000")["Body"]
            return both.store["0000"].hex(), body.read().hex()

        read()
        from gevent import monkey
        monkey.patch_all()
        print(*read())
    """
    settings = {"AWS_ENDPOINT_URL": server.url, "AWS_CA_BUNDLE": server.ca_bundle}
    assert run_script(tmp_path, script, env=settings).split() == [content("0000").hex()] * 2


def test_permanent_redirect_is_followed_and_remembered(tmp_path, serve_s3):
    keys = fill(tmp_path, 10)
    server = serve_s3(tmp_path, region="ap-south-1")
    assert epoch(loader(ByStore(server.url, keys), workers=0)) == list(map(content, keys))
    assert (server.stats()["direct"], server.stats()["requests"]) == (10, 12)


def test_anonymous_and_requester_pays_reach_the_wire(tmp_path, serve_s3):
    fill(tmp_path, 1)
    server = serve_s3(tmp_path)
    for options in ({"anonymous": True}, {"requester_pays": True}):
        data = read("s3://bucket/data", "0000", endpoint_url=server.url, **options)
        assert data == content("0000")
    assert [server.stats()[name] for name in ("direct", "signed", "requester_pays")] == [2, 1, 1]


def test_connections_are_kept_and_large_bodies_are_whole(tmp_path, serve_s3):
    keys = fill(tmp_path, 5, 3_000_000)
    server = serve_s3(tmp_path)
    samples = epoch(loader(ByStore(server.url, keys), workers=0))
    assert samples == [content(key, 3_000_000) for key in keys]
    assert server.stats()["connections"] == 2  # and one for this question


def direct_share(server):
    """Which of the requests since the last call were direct GETs."""
    seen = server.requests
    server.requests = []
    return [request.headers["User-Agent"] == "lazyres" for request in seen]


@pytest.mark.parametrize("kind", [ByStore, ByClient])
def test_chunked_body_is_read_in_one_request(kind, serve):
    server = serve(lambda request: request.send_file(content("a"), chunked=True))
    assert epoch(loader(kind(server.url, "abc"), workers=0)) == [content("a")] * 3
    assert direct_share(server) == [kind is ByStore] * 3


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize(
    "error",
    [(404, "NoSuchKey"), (503, "SlowDown"), (500, "InternalError"), (403, "AccessDenied")],
    ids=str,
)
def test_no_error_reply_ends_the_direct_gets(error, serve, caplog):
    server = serve(lambda r: r.send_s3_error(*error) if "bad" in r.path else r.send_file(b"data"))
    dataset = ByStore(server.url)
    assert dataset.s3["good"] == b"data"  # or a missing key would make it list the store
    for _ in range(5):
        with pytest.raises((KeyError, ClientError)):
            dataset.s3["bad"]
    assert all(direct_share(server)) or error[0] == 403
    assert [dataset.s3["good"] for _ in range(20)] == [b"data"] * 20
    assert (direct_share(server), caplog.text) == ([True] * 20, "")


def test_server_that_refuses_direct_gets_is_logged_once_and_asked_again_later(serve, caplog):
    def answer(request):
        if refusing and request.headers["User-Agent"] == "lazyres":
            request.send_s3_error(403, "SignatureDoesNotMatch")
        else:
            request.send_file(b"d")

    server = serve(answer)
    refusing = True
    dataset = ByStore(server.url, bucket="picky")
    assert [dataset.s3["a"] for _ in range(60)] == [b"d"] * 60
    assert sum(direct_share(server)) == 6
    assert caplog.text.count("s3://picky is read through boto3") == 1
    refusing = False
    assert [dataset.s3["a"] for _ in range(20)] == [b"d"] * 20
    assert direct_share(server)[-10:] == [True] * 10


def test_mock_in_the_process_is_respected(serve):
    server = serve(lambda request: request.send(500))
    neighbour = ByClient(server.url)
    dataset = ByStore(server.url, "a")
    answer = AWSResponse("", 200, {"Content-Length": "2"}, io.BytesIO(b"hi"))
    neighbour.s3.meta.events.register("before-send.s3", lambda **_: copy.deepcopy(answer))
    assert (dataset[0], neighbour.read("a"), server.requests) == (b"hi", b"hi", [])


def test_client_gets_the_response_that_plain_boto3_gets(url):
    ours = ByClient(url)
    plain = boto3.Session().client("s3", endpoint_url=url)
    data = content("big", 3_000_000)
    where = {"Bucket": "bucket", "Key": "big é"}
    plain.put_object(**where, Body=data, Metadata={"Label": "cat"})
    for extra in ({}, {"Range": "bytes=5-9", "ResponseContentType": "a/b c"}):
        got, wanted = (client.get_object(**where, **extra) for client in (ours.s3, plain))
        got["Body"].set_socket_timeout(9)
        assert b"".join(got.pop("Body").iter_chunks(70_001)) == wanted.pop("Body").read()
        assert got.pop("ResponseMetadata")["RetryAttempts"] == 0
        assert got == {name: wanted[name] for name in wanted if name != "ResponseMetadata"}


def test_idle_connection_that_the_server_closed_costs_no_attempt(serve, monkeypatch):
    def answer(request):
        request.send(200, b"hi")
        request.hang_up()

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    server = serve(answer)
    dataset = ByStore(server.url, "a")
    assert [dataset[0], dataset[0]] == [b"hi"] * 2
    assert direct_share(server) == [True, True]


def test_server_that_ignores_ranges_is_an_error(serve):
    dataset = ByStore(serve(lambda request: request.send(200, b"hello")).url)
    with pytest.raises(OSError, match="ignores range requests"):
        dataset.s3.read("a", 1, 3)


def test_proxy_is_left_to_boto3_and_logged_once(serve, caplog):
    proxy = serve(lambda request: request.send_file(b"hi"))
    endpoint = f"http://127.0.0.1:{minio.free_port()}"
    options = {"endpoint_url": endpoint, "config": Config(proxies={"http": proxy.url})}
    assert [read("s3://proxied", "a", **options) for _ in range(2)] == [b"hi"] * 2
    assert [seen.path for seen in proxy.requests] == [f"{endpoint}/proxied/a"] * 2
    assert caplog.text.count("behind a proxy") == 1


@pytest.mark.parametrize("separator", "/:")
def test_access_point_is_a_bucket(serve, separator, monkeypatch):
    server = serve(lambda request: request.send_file(b"hi"))
    names = []

    def connect(address, timeout):
        names.append(address[0])  # an access point's name goes before the endpoint's
        return create_connection(("127.0.0.1", address[1]), timeout)

    create_connection = socket.create_connection
    monkeypatch.setattr(socket, "create_connection", connect)
    monkeypatch.setenv("no_proxy", "*")
    url = f"s3://arn:aws:s3:us-west-2:123456789012:accesspoint{separator}photos/train"
    assert read(url, "me@home", endpoint_url=f"http://localhost:{server.server_port}") == b"hi"
    assert names == ["photos-123456789012.localhost"]
    assert server.requests[0].path == "/train/me%40home"
    assert "/us-west-2/s3/" in server.requests[0].headers["Authorization"]
    assert direct_share(server) == [True]


@given(
    key=st.text(min_size=1),
    token=st.none() | st.just("to/ken+="),
    span=st.none() | st.just("bytes=1-2"),
    other=st.none() | st.just('"abc-1"'),
    base=st.sampled_from(["https://b.s3.example:443/", "http://127.0.0.1:9/b/", "http://[::1]/b/"]),
    payer=st.sampled_from([None, "requester"]),
    checksum=st.sampled_from([None, "ENABLED"]),
)
def test_signature_equals_botocores(key, token, span, other, base, payer, checksum):
    credentials = ReadOnlyCredentials("id", "se/cret", token)
    headers = {
        "Range": span,
        "If-None-Match": other,
        "x-amz-request-payer": payer,
        "x-amz-checksum-mode": checksum,
    }
    url = base + percent_encode(key, safe="/~")
    theirs = AWSRequest("GET", url, {name: value for name, value in headers.items() if value})
    S3SigV4Auth(credentials, "s3", "eu-west-3").add_auth(theirs)
    second = calendar.timegm(time.strptime(theirs.context["timestamp"], "%Y%m%dT%H%M%SZ"))
    conditions = {"Range": span, "IfNoneMatch": other}
    ours = RequestTemplate.of(theirs, key).request(key, conditions, credentials, second)
    assert f"authorization: {theirs.headers['Authorization']}\r\n".encode() in ours
