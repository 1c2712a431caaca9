import pytest

from lazyres.fields import retry
from testbed.tls import write_certificates


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.0001)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("tls"))
