from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed import gunicorn
from tests.support import needs_fork

pytestmark = [needs_fork, pytest.mark.programs]


@pytest.mark.parametrize("preload", [False, True])
@pytest.mark.parametrize("worker_class", ["gevent", "gthread", "sync"])
def test_requests_are_scored_and_leak_nothing(worker_class, preload):
    with gunicorn.running(worker_class, preload) as post, ThreadPoolExecutor(2) as clients:
        assert post("lazyres") == gunicorn.SCORES
        descriptors, _ = post("usage")
        assert list(clients.map(post, ["lazyres", "concurrent"] * 4)) == [gunicorn.SCORES] * 8
        after, threads = post("usage")
    assert (after <= descriptors + 4, threads) == (True, 0)
