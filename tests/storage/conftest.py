import contextlib
import ssl

import pytest

from testbed.tls import write_certificates
from tests.support.servers import scripted_server
from tests.support.storage import counts, no_backoff  # noqa: F401


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def tls(certificates, monkeypatch):
    """The context for a `scripted_server` that clients trust."""
    for name in ("REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"):
        monkeypatch.setenv(name, str(certificates / "ca.crt"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "public.crt", certificates / "private.key")
    return context


@pytest.fixture
def serve():
    """Starts a `scripted_server` until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda answer: stack.enter_context(scripted_server(answer))
