import contextlib

import pytest

import lazyres
from tests.support.remote import KEY, Rows, Store


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def start(store):
    """Serves `store` with the given options until the test ends, and gives the address."""
    with contextlib.ExitStack() as stack:
        yield (
            lambda **options: (
                stack.enter_context(lazyres.serve(store, authkey=KEY, **options)).address
            )
        )
        store.gate.set()


@pytest.fixture
def address(start):
    return start()


@pytest.fixture
def ref(address):
    owner = Rows(address)
    yield owner.ref
    lazyres.close(owner)
