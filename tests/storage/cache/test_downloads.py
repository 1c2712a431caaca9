"""Samples and threads that miss the same bytes at the same time share one download."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import lazyres
from lazyres._runtime.waits import no_yield
from lazyres._storage.cache.downloads import Download
from tests.support import eventually, in_forked_child, needs_fork, run_script
from tests.support.cache import content
from tests.support.servers import owner_of

pytestmark = pytest.mark.quick

DATA = content("clip", 400_000)
READS = {
    "object": (lambda store: store["clip"], DATA),
    "range": (lambda store: store.read("clip", 1000, 9000), DATA[1000:9000]),
    "end": (lambda store: store.read("clip", -500), DATA[-500:]),
    "in": (lambda store: "clip" in store, True),
}


@pytest.fixture
def followers(monkeypatch):
    """The threads that have begun to wait for another's download."""
    threads = []
    wait = Download.wait

    def noting_wait(download):
        threads.append(threading.current_thread())
        return wait(download)

    monkeypatch.setattr(Download, "wait", noting_wait)
    return threads


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def new_owner(server, folder, cache="9MB", **options):
    field = lazyres.object_store(server.url, cache=cache, cache_dir=folder, hedge=False, **options)
    return owner_of(field)


def holding_the_first(request):
    """Each answer has the request's number as its content and version."""
    number = len(request.server.requests)
    if number == 1:
        request.hold()
    request.send_file(b"%d" % number, {"ETag": f'"{number}"'})


@pytest.mark.parametrize("cache", ["9MB", "16KB"], ids=["with room", "full"])
@pytest.mark.parametrize("kind", READS)
def test_samples_in_flight_share_a_download(serve, tmp_path, followers, kind, cache):
    def answer(request):
        eventually(lambda: len(followers) == 7, 5)
        request.send_file(DATA)

    read, expected = READS[kind]
    server = serve(answer)

    class Clips:
        store = lazyres.object_store(server.url, cache=cache, cache_dir=tmp_path, hedge=False)

        def __getitem__(self, i):
            return read(self.store)

    assert lazyres.Concurrent(Clips(), 8).__getitems__(list(range(8))) == [expected] * 8
    assert len(server.requests) == (2 if kind == "end" else 1)  # the end needs the size first


def test_threads_share_a_download_between_fields(serve, tmp_path, followers, threads):
    server = serve(holding_the_first)
    owners = [new_owner(server, tmp_path) for _ in range(4)]
    stores = [owner.value for owner in owners]
    reads = [threads.submit(store.read, "clip") for store in stores]
    eventually(lambda: len(followers) == 3, 5)
    server.release()
    assert [read.result() for read in reads] == [b"1"] * 4
    assert len(server.requests) == 1


def test_a_failure_is_not_passed_to_those_that_waited(serve, tmp_path, followers, threads):
    def answer(request):
        if len(server.requests) > 1:
            return request.send_file(DATA)
        eventually(lambda: len(followers) == 3, 5)
        return request.send(403)

    server = serve(answer)
    owner = new_owner(server, tmp_path)
    first = threads.submit(owner.value.read, "clip")
    eventually(lambda: server.requests)
    others = [threads.submit(owner.value.read, "clip") for _ in range(3)]
    assert isinstance(first.exception(), PermissionError)
    assert [read.result() for read in others] == [DATA] * 3


def test_a_cancelled_sample_leaves_those_that_waited_to_fetch(serve, tmp_path, followers, threads):
    has_failed = threading.Event()

    def answer(request):
        if len(server.requests) > 1:
            return request.send_file(DATA)
        has_failed.wait(5)
        return request.send(503, b"", {"Retry-After": "20"})

    server = serve(answer)
    owner = new_owner(server, tmp_path)
    store = owner.value
    others = []

    class Clips:
        def __getitem__(self, i):
            if i == 1:
                return store["clip"]
            with lazyres.waiting():
                eventually(lambda: server.requests)
                others.append(threads.submit(store.read, "clip"))
                eventually(lambda: followers, 5)
            has_failed.set()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        lazyres.Concurrent(Clips(), 2).__getitems__([0, 1])
    assert others[0].result(10) == DATA


def test_a_sample_that_keeps_its_turn_gets_the_download_of_one_that_waits(
    serve, tmp_path, followers
):
    def answer(request):
        eventually(lambda: followers, 5)
        request.send_file(DATA)

    server = serve(answer)
    owner = new_owner(server, tmp_path)
    store = owner.value

    class Clips:
        def __getitem__(self, i):
            if i == 0:
                return store["clip"]
            eventually(lambda: server.requests)
            with no_yield():
                return store["clip"]

    assert lazyres.Concurrent(Clips(), 2).__getitems__([0, 1]) == [DATA] * 2
    assert len(server.requests) == 1


@pytest.mark.parametrize("other", ["newer dataset", "other account"])
def test_no_download_is_shared_that_may_be_of_another_version(serve, tmp_path, threads, other):
    server = serve(holding_the_first)
    first = new_owner(server, tmp_path, headers={"Cookie": "a"})
    second = new_owner(server, tmp_path, headers={"Cookie": "b"})
    held = threads.submit(first.value.read, "clip")
    eventually(lambda: server.requests)
    if other == "newer dataset":
        second = new_owner(server, tmp_path, headers={"Cookie": "a"})
    assert threads.submit(second.value.read, "clip").result(10) == b"2"
    server.release()
    assert held.result() == b"1"


@needs_fork
def test_a_forked_child_does_not_wait_for_its_parents_download(serve, tmp_path, threads):
    server = serve(holding_the_first)
    owner = new_owner(server, tmp_path)
    held = threads.submit(owner.value.read, "clip")
    eventually(lambda: server.requests)
    assert in_forked_child(lambda: owner.value["clip"]) == b"2"
    server.release()
    assert held.result() == b"1"


def test_greenlets_on_one_thread_do_not_wait_for_each_other(serve_s3, tmp_path):
    pytest.importorskip("gevent")
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/clip").write_text("data")
    script = """
        from gevent import monkey
        monkey.patch_all(thread=False)
        import sys, gevent, lazyres

        store = lazyres.per_worker(lazyres.object_store(sys.argv[1], cache="1MB"))
        read = store.read
        reads = gevent.joinall([gevent.spawn(read, "clip") for _ in range(2)], raise_error=True)
        print(*(each.value.decode() for each in reads))
    """
    url = f"{serve_s3(tmp_path, delay_ms=50).url}/bucket"
    assert run_script(tmp_path, script, url, timeout=30).split() == ["data", "data"]
