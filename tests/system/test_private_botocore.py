"""Each failure here means that botocore has moved a name: mend `_os/private/botocore.py`."""

import datetime
import inspect
import io

import botocore.session
import pytest
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import ClientError, ReadTimeoutError
from botocore.httpsession import URLLib3Session
from botocore.response import StreamingBody

from lazyres._os.private import botocore as private
from tests.support.servers import scripted_server

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def client(url="http://127.0.0.1:9", session=None, **options):
    session = session or botocore.session.Session()
    return session.create_client("s3", endpoint_url=url, **options)


def test_every_call_goes_through_make_api_call():
    with scripted_server(lambda request: request.send(200, b"hi")) as server:
        s3 = client(server.url)
        operations = []

        def intercept(operation, parameters):
            operations.append(operation)
            return private.call(s3, operation, parameters)

        private.intercept_calls(s3, intercept)
        assert s3.get_object(Bucket="b", Key="k")["Body"].read() == b"hi"
    assert operations == ["GetObject"]


def test_endpoint_sends_with_its_http_session():
    class Refusing:
        def send(self, request):
            raise NotImplementedError(request.stream_output)

    s3 = client()
    private.set_http_session(s3, Refusing())
    with pytest.raises(NotImplementedError, match="True"):
        s3.get_object(Bucket="b", Key="k")


def test_http_session_has_proxy_config_and_verify():
    proxy = "http://127.0.0.1:8"
    session = private.http_session(client(verify="ca.crt", config=Config(proxies={"http": proxy})))
    assert private.proxy_for(session, "http://127.0.0.1:9") == proxy
    assert private.ca_bundle(session) == "ca.crt"
    assert private.ca_bundle(private.http_session(client(verify=False))) is None


@pytest.mark.skipif(
    "read_timeout" not in inspect.getsource(URLLib3Session.send) and botocore.__version__ < "1.43",
    reason="needs a later botocore",
)
def test_http_session_obeys_the_read_timeout_in_a_requests_context():
    with scripted_server(lambda request: request.hold()) as server:
        request = AWSRequest("GET", server.url).prepare()
        private.set_read_timeout(request, 0.01)
        with pytest.raises(ReadTimeoutError):
            private.http_session(client()).send(request)


def test_retry_handler_has_the_id_retry_config_s3():
    with scripted_server(lambda request: request.send(503)) as server:
        s3 = client(server.url)
        private.remove_retries(s3)
        with pytest.raises(ClientError):
            s3.get_object(Bucket="b", Key="k")
    assert len(server.requests) == 1


def test_client_has_get_credentials_and_credentials_have_expiry_time():
    assert private.signing_credentials(client()).access_key == "dummy-key-id"
    ends = datetime.datetime.now(datetime.timezone.utc)
    assert private.expiry(RefreshableCredentials("a", "s", "t", ends, None, "test")) == ends


def test_config_has_user_provided_options():
    assert private.given_options(Config(read_timeout=9)) == {"read_timeout": 9}


def test_body_reads_from_its_raw_stream():
    raw = io.BytesIO(b"old")
    body = StreamingBody(raw, 3)
    assert private.raw_stream(body) is raw
    private.set_raw_stream(body, io.BytesIO(b"new"))
    assert body.read() == b"new"


def test_session_has_the_components_for_models_and_parsers():
    sessions = [private.new_session(None) for _ in range(2)]
    for session in sessions:
        private.set_timestamp_parser(session, lambda text: f"parsed {text}")
    with scripted_server(lambda request: request.send(200, b"", {"Last-Modified": "x"})) as server:
        first, second = (client(server.url, session) for session in sessions)
        assert first.head_object(Bucket="b", Key="k")["LastModified"] == "parsed x"
    assert first.meta.service_model.metadata is second.meta.service_model.metadata


def test_a_handler_of_one_session_does_not_reach_the_next():
    first, second = (private.new_session(None) for _ in range(2))
    assert first.emit("lazyres-test") == []
    first.register("lazyres-test", lambda **_: "called")
    assert first.emit_first_non_none_response("lazyres-test") == "called"
    assert second.emit("lazyres-test") == []
