import copy
import dataclasses
import gc
import io
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cloudpickle
import pytest

import lazyres
from tests.support import eventually, shown
from tests.support.fields import Handle, Owner

pytestmark = [pytest.mark.versions, pytest.mark.quick]


class OwnState(Owner):
    def __getstate__(self):
        return dict(self.__dict__)

    def __setstate__(self, state):
        for name, value in state.items():
            setattr(self, name, value)


class Mixed(lazyres.LazyMixin, Owner):
    pass


class Slotted:
    __slots__ = ()
    handle = lazyres.LazyResource(lambda self: Handle())


@dataclasses.dataclass(frozen=True)
class Frozen:
    path: str = "a"
    handle: Handle = lazyres.LazyResource(lambda self: Handle())  # noqa: RUF009


OWNERS = [Owner, OwnState, Mixed, Slotted, Frozen]


@pytest.mark.parametrize("kind", OWNERS)
def test_value_is_built_at_first_use_once_for_each_owner(kind):
    first, second = kind(), kind()
    assert lazyres.stats(first)["handle"] == (0, 0.0, False, None)
    assert type(first.handle) is Handle
    assert first.handle is first.handle is not second.handle
    stats = lazyres.stats(first)["handle"]
    assert (stats.builds, stats.is_open) == (1, True)


@pytest.mark.parametrize("kind", OWNERS)
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_value_never_travels(kind, clone):
    owner = kind()
    handle = owner.handle
    twin = clone(owner)
    assert type(twin.handle) is Handle
    assert twin.handle is not handle
    del twin
    gc.collect()
    assert owner.handle is handle
    assert not handle.closed


@pytest.mark.parametrize("kind", OWNERS)
def test_value_is_closed_with_its_owner_although_a_copy_lives(kind):
    owner = kind()
    handle = owner.handle
    twin = copy.copy(owner)
    del owner
    assert handle.closed == 1
    assert twin.handle is not handle


def test_generator_cleans_up_when_its_owner_is_collected_newest_first():
    log = []

    class Cyclic:
        @lazyres.resource
        def cursor(self):
            yield self.connection
            log.append("cursor")

        @lazyres.resource
        def connection(self):
            yield self
            log.append("connection")

    owner = Cyclic()
    assert owner.cursor is owner
    gone = weakref.ref(owner)
    del owner
    gc.collect()
    assert (gone(), log) == (None, ["cursor", "connection"])


def test_racing_threads_share_one_build():
    class Slow:
        value = lazyres.LazyResource(lambda self: time.sleep(0.05) or Handle())

    owner, barrier = Slow(), threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        values = list(threads.map(lambda _: (barrier.wait(), owner.value)[1], range(8)))
    assert len(set(values)) == lazyres.stats(owner)["value"].builds == 1


def test_slow_factory_blocks_no_other_owner_or_field():
    started, release = threading.Event(), threading.Event()

    class Two(Owner):
        blocks = False
        slow = lazyres.LazyResource(lambda self: self.blocks and (started.set(), release.wait(60)))

    owner = Two()
    owner.blocks = True
    with ThreadPoolExecutor(1) as threads:
        pending = threads.submit(lambda: owner.slow)
        started.wait()
        assert (Two().slow, owner.handle.closed, pending.done()) == (False, 0, False)
        release.set()


def test_thread_has_its_own_value_which_ends_with_it():
    owner, seen = Owner(), []
    thread = threading.Thread(target=lambda: seen.append(owner.local))
    thread.start()
    thread.join()
    eventually(lambda: seen[0].closed == 1)
    assert owner.local is owner.local is not seen[0]
    gone = weakref.ref(seen.pop())
    eventually(lambda: gone() is None)


def test_close_releases_the_named_fields_and_the_next_use_rebuilds():
    owner = Owner()
    handle, local = owner.handle, owner.local
    lazyres.close(owner, "handle")
    assert (handle.closed, local.closed) == (1, 0)
    assert not lazyres.stats(owner)["handle"].is_open
    assert owner.handle is not handle
    lazyres.close(owner)
    lazyres.close(owner)
    assert (handle.closed, local.closed, lazyres.stats(owner)["handle"].builds) == (1, 1, 2)
    with pytest.raises(AttributeError, match=r"no lazy field 'hendle'\. Its fields: handle, local"):
        lazyres.close(owner, "hendle")


def test_close_and_stats_see_through_concurrent():
    class Data(Owner):
        def __len__(self):
            return 1

        def __getitem__(self, i):
            return self.handle

    dataset = lazyres.Concurrent(Data())
    handle = dataset[0]
    assert lazyres.stats(dataset)["handle"].is_open
    lazyres.close(dataset, "handle")
    assert handle.closed == 1


def test_failing_close_is_raised_after_the_other_values_are_closed():
    class Faulty(Owner):
        bad = lazyres.LazyResource(lambda self: 0, close=lambda value: 1 / value)

    owner = Faulty()
    handle, _ = owner.handle, owner.bad
    with pytest.raises(ZeroDivisionError):
        lazyres.close(owner)
    assert handle.closed == 1


def test_close_is_not_asked_of_a_proxy():
    class Proxy:
        def __getattr__(self, name):
            return lambda: calls.append(name)

    class Remote:
        proxy = lazyres.LazyResource(lambda self: Proxy())

    calls, owner = [], Remote()
    owner.proxy.ping()
    lazyres.close(owner)
    assert calls == ["ping"]


def test_assignment_may_wrap_the_built_value_and_is_not_closed_behind_the_users_back():
    owner, fake = Owner(), Handle()
    built = owner.handle
    owner.handle = fake
    assert (owner.handle, built.closed) == (fake, 0)
    del owner
    assert (built.closed, fake.closed) == (1, 0)


@pytest.mark.parametrize("used", [False, True])
def test_mock_patch_is_undone(used):
    owner = Owner()
    if used:
        assert not owner.handle.closed
    with mock.patch.object(owner, "handle", "fake"):
        assert owner.handle == "fake"
    assert (type(owner.handle), owner.handle.closed) == (Handle, 0)


def test_failure_keeps_its_type_gains_a_note_and_is_not_cached(tmp_path):
    class Reader:
        text = lazyres.LazyResource(lambda self: (tmp_path / "f").read_text())

    owner = Reader()
    with pytest.raises(FileNotFoundError) as caught:
        owner.text  # noqa: B018
    assert "Reader.text in the main process" in shown(caught.value)
    (tmp_path / "f").write_text("there")
    assert owner.text == "there"


@pytest.mark.parametrize("error", [AttributeError, IndexError, StopIteration])
def test_failure_that_python_would_swallow_becomes_a_resource_error(error):
    class Broken:
        @lazyres.resource
        def value(self):
            raise error("why")

        def __getattr__(self, name):
            return None

    with pytest.raises(lazyres.ResourceError, match=f"Broken.value .* {error.__name__}: why"):
        Broken().value  # noqa: B018


def test_factory_that_reads_its_own_field_is_named():
    class Loop:
        value = lazyres.LazyResource(lambda self: self.value)

    with pytest.raises(lazyres.ResourceError, match=r"Loop\.value reads its own field"):
        Loop().value  # noqa: B018


@pytest.mark.parametrize("factory", [lambda: 1, lambda a, b: 1, 5])
def test_factory_that_cannot_take_the_owner_is_refused_when_declared(factory):
    with pytest.raises(TypeError, match="lambda self"):
        lazyres.LazyResource(factory)


def test_field_on_an_instance_says_where_it_belongs():
    with pytest.raises(AttributeError, match="Declare it in the class body"):
        lazyres.s3_client().get_object  # noqa: B018
    with pytest.raises(TypeError, match="Declare it in the class body"):
        lazyres.object_store("s3://bucket")["key"]


def test_dataclass_does_not_see_the_field():
    owner = Frozen("b")
    assert repr(owner) == "Frozen(path='b')"
    assert dataclasses.replace(owner).handle is not owner.handle


def test_override_can_build_on_the_inherited_field():
    class Wrapping(Owner):
        @lazyres.resource
        def handle(self):
            return [super().handle]

    owner = Wrapping()
    (inner,) = owner.handle
    assert super(Wrapping, owner).handle is inner
    lazyres.close(owner)
    assert inner.closed == 1


def test_field_may_be_attached_after_the_class_is_made():
    class Late:
        pass

    Late.handle = lazyres.LazyResource(lambda self: Handle())
    owner = Late()
    assert owner.handle is owner.handle
    assert lazyres.stats(owner)["handle"].builds == 1


def test_an_ordinary_pickle_names_no_module_that_may_move():
    class Stored:
        rows = lazyres.pickle_dict("rows.pkl")
        part = lazyres.pool(lambda self, key: key)
        with_secret = lazyres.LazyResource(lambda self: dict(password="made-up"))  # noqa: C408
        data, handle, mapped = (lazyres.LazyResource(lambda self: [1]) for _ in range(3))

        def __init__(self):
            self.stand_in = lazyres.per_worker(list)
            self.mapped = [io.BytesIO()]

    class WithSlots:
        __slots__ = ()
        value = lazyres.LazyResource(lambda self: 1)

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    modules = set()
    owner, slotted = Stored(), WithSlots()
    owner.data = [2]
    owner.handle = io.BytesIO()
    assert slotted.value == 1
    owner, slotted = Recorder(io.BytesIO(cloudpickle.dumps((owner, slotted)))).load()
    assert (owner.data, slotted.value) == ([2], 1)
    assert {name for name in modules if name.startswith("lazyres.")} == {"lazyres._stored"}
