import pytest

import lazyres
from tests.support.servers import owner_of


@pytest.fixture
def value_of():
    """Builds a field's value, which is closed when the test ends."""
    owners = []
    yield lambda field: owners.append(owner_of(field)) or owners[-1].value
    for owner in owners:
        lazyres.close(owner)


@pytest.fixture
def store_on(value_of):
    """Builds a store of a stand-in's whole bucket."""
    return lambda cloud, **options: value_of(
        lazyres.object_store(cloud.url, **{**cloud.options, **options})
    )
