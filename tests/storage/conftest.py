import contextlib

import pytest

from lazyres._runtime.sample import Traffic, traffic
from lazyres._storage import retry
from testbed.tls import write_certificates
from tests.support.servers import scripted_server


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.0001)


@pytest.fixture
def counts():
    token = traffic.set(Traffic())
    yield traffic.get()
    traffic.reset(token)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def serve():
    """Starts a `scripted_server` until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda answer: stack.enter_context(scripted_server(answer))
