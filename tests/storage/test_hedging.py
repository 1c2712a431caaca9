"""Late GETs. A straggler here waits for an event, so a test that passes has not waited it out."""

import collections
import contextlib
import pickle
import ssl
import subprocess
import sys
import threading
import time
from unittest import mock

import h5py
import pytest

import lazyres
from lazyres._storage import retry
from lazyres._storage.backend import Backend
from lazyres._storage.http import pool
from tests.storage.s3.objects import content
from tests.storage.servers import owner_of, scripted_server

WARM = 50  # requests, which earn two hedges


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No retry after a timeout may pass for a hedge, and no hiccup of the machine may cause one."""
    monkeypatch.setattr(Backend, "policy", policy := retry.RetryPolicy(attempts=1, timeout=20))
    monkeypatch.setattr("lazyres._storage.s3.retries.RetryPolicy", lambda: policy)
    monkeypatch.setattr(pool, "_SHORTEST_DELAY", 0.1)


class Script:
    """Answers each key with its own bytes. `steps[key]` has what its next requests do instead."""

    def __init__(self):
        self.steps, self.asked = collections.defaultdict(list), collections.Counter()
        self.release = threading.Event()

    def __call__(self, request):
        request.key = key = request.path.rpartition("/")[2]
        self.asked[key] += 1
        (self.steps[key].pop(0) if self.steps[key] else self.answer)(request)

    def answer(self, request):
        request.send_file(content(request.key))

    def straggle(self, request):
        self.release.wait(30)
        self.answer(request)


@pytest.fixture
def script():
    yield (script := Script())
    script.release.set()


def warm_store(url, kind="http", **options):
    if kind == "s3":
        url, options = "s3://bucket", {"endpoint_url": url, **options}
    owner = owner_of(lazyres.object_store(url, **options))
    with mock.patch.object(pool.Hedging, "_spend", return_value=False):  # on a hiccup
        for _ in range(WARM):
            owner.value["warm"]
    return owner


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("kind", ["http", "s3"])
def test_straggler_is_sent_again_and_its_late_answer_reaches_nobody(
    script, counts, certificates, monkeypatch, kind, secure
):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "public.crt", certificates / "private.key")
    for name in ("REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"):
        monkeypatch.setenv(name, str(certificates / "ca.crt"))
    script.steps["late"] = [script.straggle]
    with scripted_server(script, tls if secure else None) as server:
        owner, threads = warm_store(server.url, kind), set(threading.enumerate())
        assert owner.value["late"] == content("late")
        assert not [t for t in set(threading.enumerate()) - threads if "lazyres" in t.name]
        assert script.asked["late"] == 2
        assert counts.requests - counts.hedges == WARM + 1
        script.release.set()
        assert owner.value.read_many([*"abcdef"]) == [*map(content, "abcdef")]


def refuse(request):
    request.send_s3_error(503, "SlowDown")


def hang_up(request):
    request.close_connection = True


@pytest.mark.parametrize("failure", [refuse, hang_up])
@pytest.mark.parametrize("failing", ["first", "hedge"])
def test_failure_of_one_request_leaves_the_answer_to_the_other(serve, script, failure, failing):
    hedged, failed = threading.Event(), threading.Event()

    def fail(request):
        hedged.wait(30)
        failure(request)
        failed.set()

    def succeed(request):
        failed.wait(30)
        time.sleep(0.02)
        script.answer(request)

    first, second = (fail, succeed) if failing == "first" else (succeed, fail)
    script.steps["late"] = [first, lambda request: (hedged.set(), second(request))]
    owner = warm_store(serve(script).url)
    assert owner.value["late"] == content("late")
    assert owner.value.read_many([*"abc"]) == [*map(content, "abc")]


def test_first_answer_wins_over_a_hedge_that_is_later_still(serve, script):
    hedged = threading.Event()
    script.steps["late"] = [
        lambda request: (hedged.wait(30), script.answer(request)),
        lambda request: (hedged.set(), script.straggle(request)),
    ]
    owner = warm_store(serve(script).url)
    assert owner.value["late"] == content("late")
    script.release.set()
    assert owner.value.read_many([*"abc"]) == [*map(content, "abc")]


def test_two_silent_requests_time_out(serve, script):
    script.steps["late"] = [script.straggle] * 2
    owner = warm_store(serve(script).url)
    owner.value._reader.backend.policy = retry.RetryPolicy(attempts=1, timeout=0.4)
    with pytest.raises(ConnectionError, match="timed out"):
        owner.value["late"]


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_hedging_can_be_turned_off(serve, script, kind):
    script.steps["late"] = [lambda request: (time.sleep(0.3), script.answer(request))]
    owner = warm_store(serve(script).url, kind, hedge=False)
    assert (owner.value["late"], script.asked["late"]) == (content("late"), 1)


@pytest.mark.parametrize("hedge", [True, False, lambda self: False])
@pytest.mark.parametrize("kind", ["h5_array", "h5_file", "pickle_dict"])
def test_a_files_field_takes_hedge(serve, tmp_path, monkeypatch, kind, hedge):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [7]
    data = pickle.dumps({"x": [7]}) if kind == "pickle_dict" else (tmp_path / "a.h5").read_bytes()
    server, recorded = serve(lambda request: request.send_file(data)), []
    monkeypatch.setattr(pool.Hedging, "record", lambda *args: recorded.append(args))
    options = {"storage_options": lambda self: {"headers": {"X": "y"}}}
    options |= {"cache_dir": tmp_path} if kind == "pickle_dict" else {}
    names = ["x"] if kind == "h5_array" else []
    owner = owner_of(getattr(lazyres, kind)(f"{server.url}/a", *names, hedge=hedge, **options))
    assert (owner.value if names else owner.value["x"])[0] == 7
    assert bool(recorded) == (hedge is True)  # only a request that may be hedged is timed
    assert {request.headers["X"] for request in server.requests} == {"y"}


def test_body_that_takes_long_is_no_straggler(serve, script, monkeypatch):
    monkeypatch.setattr(pool, "_SHORTEST_DELAY", 0.4)

    def pause_in_body(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nsl")
        time.sleep(0.6)
        request.wfile.write(b"ow")

    script.steps["late"] = [pause_in_body]
    owner = warm_store(serve(script).url)
    assert (owner.value["late"], script.asked["late"]) == (b"slow", 1)


def test_first_batch_of_a_new_worker_is_hedged(serve, script, monkeypatch):
    monkeypatch.setattr(pool, "_HEDGES_A_REQUEST", 9)  # or a busy machine uses them all up
    script.steps["0"] = [script.straggle]
    owner, keys = owner_of(lazyres.object_store(serve(script).url)), [*map(str, range(48))]
    assert owner.value.read_many(keys) == [*map(content, keys)]


def test_hedges_stay_under_five_percent_when_everything_turns_slow(serve, script, counts):
    server = serve(script)
    owner, keys = warm_store(server.url), [*map(str, range(96))]
    server.answer = lambda request: (time.sleep(0.25), script(request))
    assert owner.value.read_many(keys) == [*map(content, keys)]
    assert 0 < counts.hedges < 0.05 * (WARM + len(keys))


def test_server_that_throttles_gets_no_hedges(serve, script, counts):
    script.steps["busy"] = [refuse] * 3
    script.steps["late"] = [lambda request: (time.sleep(0.3), script.answer(request))]
    owner = warm_store(serve(script).url)
    for _ in range(3):
        with contextlib.suppress(ConnectionError):
            owner.value["busy"]
    assert (owner.value["late"], script.asked["late"]) == (content("late"), 1)


def test_delay_follows_the_recent_latencies():
    server = pool.Hedging()
    for latency in (0.2, 2.0, 0.4):
        for number in range(200):
            server.record(latency * (1 if number % 20 else 10), 200)
        assert server.delay == pytest.approx(1.5 * latency)


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent, lazyres
from lazyres._storage import backend, retry
backend.Backend.policy = retry.RetryPolicy(attempts=1, timeout=20)
class Owner:
    store = lazyres.object_store(sys.argv[1])
owner = Owner()
for _ in range(70):
    owner.store["warm"]
late = gevent.spawn(owner.store.read, "late")
gevent.sleep(0.5)  # until both of its requests are waiting
owner.store["free"]
sys.stdout.buffer.write(late.get())
"""


def test_other_greenlets_run_while_two_requests_are_awaited(serve, script):
    freed = threading.Event()
    script.steps["late"] = [script.straggle, lambda r: (freed.wait(30), script.answer(r))]
    script.steps["free"] = [lambda request: (freed.set(), script.answer(request))]
    command = [sys.executable, "-c", UNDER_GEVENT, serve(script).url]
    assert subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout == content("late")
