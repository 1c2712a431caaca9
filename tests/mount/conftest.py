import pytest

from lazyres._storage import retry
from tests.support.mount import data, server  # noqa: F401


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.0001)
