import contextlib

import pytest

from testbed.tls import write_certificates
from tests.support.servers import scripted_server
from tests.support.storage import counts, no_backoff  # noqa: F401


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def serve():
    """Starts a `scripted_server` until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda answer: stack.enter_context(scripted_server(answer))
