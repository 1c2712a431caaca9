import contextlib

import pytest

import lazyres
from tests.support.remote import KEY, Rows, Store
from tests.support.storage import counts  # noqa: F401


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def start(store):
    """Serves `store` with the given options until the test ends, and gives the address."""
    with contextlib.ExitStack() as stack:

        def start_server(**options):
            server = lazyres.serve(store, authkey=KEY, **options)
            return stack.enter_context(server).address

        yield start_server
        store.gate.set()


@pytest.fixture
def address(start):
    return start()


@pytest.fixture
def ref(address):
    owner = Rows(address)
    yield owner.ref
    lazyres.close(owner)
