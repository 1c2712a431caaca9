import gc
import io

import pytest

import lazyres
from lazyres._fields.factory import shared

pytestmark = pytest.mark.versions


class User:
    @lazyres.resource
    def client(self):
        with shared(User, io.BytesIO) as client:
            yield client


def test_close_gives_a_new_value_while_another_owner_keeps_the_old_one():
    train, val, late = User(), User(), User()
    old = train.client
    assert val.client is old
    lazyres.close(train)
    new = train.client
    assert new is not old
    assert (val.client, old.closed) == (old, False)
    del val
    gc.collect()
    assert (old.closed, new.closed, late.client) == (True, False, new)
    lazyres.close(train)
    lazyres.close(late)
    assert new.closed


def test_a_collected_owner_leaves_the_value_shared_even_during_a_close():
    class Collector:
        value = lazyres.LazyResource(lambda self: 0, close=lambda _: gc.collect())

    keeper, dropped, late, collector = User(), User(), User(), Collector()
    assert (dropped.client, collector.value) == (keeper.client, 0)
    del dropped
    lazyres.close(collector)
    assert late.client is keeper.client
    lazyres.close(keeper)
