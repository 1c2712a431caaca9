import contextlib
import gc
import os
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lazyres
from tests.support import in_forked_child, shown
from tests.support.fields import Handle

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def make(max_open):
    opened = []

    class Parts:
        @lazyres.pool(max_open=max_open)
        def part(self, key):
            if key == "bad":
                raise OSError("cannot open")
            handle = Handle()
            handle.key = key
            opened.append(handle)
            return handle

    return Parts, lambda: [handle.key for handle in opened if not handle.closed]


def use(owner, *keys):
    for key in keys:
        with owner.part(key) as handle:
            assert (handle.key, handle.closed) == (key, 0)
    return handle


@pytest.mark.parametrize(("size", "kept"), [(1, "d"), (2, "ad"), (3, "acd")])
def test_least_recently_used_value_is_closed(size, kept):
    Parts, still_open = make(size)
    owner = Parts()
    use(owner, *"abcad")
    assert sorted(still_open()) == list(kept)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_bound_is_shared_by_instances_and_values_are_not(size):
    Parts, still_open = make(size)
    owners = [Parts() for _ in range(5)]
    assert len({use(owner, "a") for owner in owners}) == 5
    assert len(still_open()) == size


@pytest.mark.parametrize("size", [1, 2, 3])
def test_fully_leased_pool_overflows_and_then_shrinks(size):
    Parts, still_open = make(size)
    owner = Parts()
    with contextlib.ExitStack() as stack:
        handles = [stack.enter_context(owner.part(key)) for key in "abcda"]
        assert handles[0] is handles[-1]
        assert still_open() == list("abcd")
    assert len(still_open()) == size


def test_close_spares_a_leased_value_until_it_is_returned():
    Parts, still_open = make(3)
    owner = Parts()
    use(owner, "a")
    with owner.part("b"):
        assert lazyres.stats(owner)["part"][::2] == (2, True)
        lazyres.close(owner)
        assert still_open() == ["b"]
    assert still_open() == []


@pytest.mark.parametrize("cyclic", [False, True])
def test_dead_owner_gives_up_its_values_and_their_room(cyclic):
    Parts, still_open = make(2)
    owner = Parts()
    owner.itself = owner if cyclic else None
    use(owner, "a", "b")
    del owner
    gc.collect()
    assert still_open() == []
    heir = Parts()
    use(heir, "c", "d")
    assert still_open() == ["c", "d"]


def test_failure_names_the_key_and_takes_no_room():
    Parts, still_open = make(2)
    owner = Parts()
    with pytest.raises(OSError, match="cannot open") as caught:
        use(owner, "bad")
    assert "Parts.part('bad')" in shown(caught.value)
    use(owner, "a", "b")
    assert still_open() == ["a", "b"]


@pytest.fixture
def frequent_switches():
    """By default a thread runs for 5 ms at a time, and would seldom be stopped within a lease."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_racing_threads_never_see_a_closed_value(frequent_switches, size):
    Parts, still_open = make(size)
    owner = Parts()
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: use(owner, *random.Random(n).choices("abcde", k=500)), range(6)))
    assert len(still_open()) == size


class Generated:
    @lazyres.pool
    def part(self, key):
        handle = Handle()
        handle.key = key
        yield handle
        handle.closed = "by the generator"


def test_values_do_not_travel_and_a_generator_cleans_up():
    owner = Generated()
    handle = use(owner, "a")
    assert use(pickle.loads(pickle.dumps(owner)), "a") is not handle
    assert in_forked_child(lambda: (use(owner, "a").pid == os.getpid(), handle.closed)) == (True, 0)
    lazyres.close(owner)
    assert handle.closed == "by the generator"


def test_bad_declarations_are_refused():
    with pytest.raises(ValueError, match="at least 1"):
        lazyres.pool(max_open=0)
    with pytest.raises(TypeError, match="lambda self, key"):
        lazyres.pool()(lambda self: 1)
