"""Late GETs. The server holds a straggler, so a test that passes has not waited it out."""

import collections
import contextlib
import pickle
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import h5py
import pytest

import lazyres
from lazyres._storage.http import pool
from tests.support.buckets import content
from tests.support.remote import until_closed
from tests.support.servers import encode_head, owner_of, scripted_server
from tests.support.storage import set_retry_policy

WARM = 50  # requests, which earn two hedges


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No retry after a timeout may pass for a hedge, and no hiccup of the machine may cause one."""
    set_retry_policy(monkeypatch, attempts=1, timeout=20)
    monkeypatch.setattr(pool, "_SHORTEST_DELAY", 0.1)


class Script:
    """Answers each key with its own bytes. `steps[key]` has what its next requests do instead."""

    def __init__(self):
        self.steps = collections.defaultdict(list)
        self.asked = collections.Counter()

    def __call__(self, request):
        key = key_of(request)
        self.asked[key] += 1
        step = self.steps[key].pop(0) if self.steps[key] else answer
        step(request)


@pytest.fixture
def script():
    return Script()


def key_of(request):
    return request.path.rpartition("/")[2]


def answer(request):
    request.send_file(content(key_of(request)))


def straggle(request):
    request.hold()
    answer(request)


def answer_late(request):
    time.sleep(0.3)  # three times the delay of a hedge
    answer(request)


def refuse(request):
    request.send_s3_error(503, "SlowDown")


def hang_up(request):
    request.hang_up()


def warm_store(url, kind="http", **options):
    if kind == "s3":
        options["endpoint_url"] = url
        url = "s3://bucket"
    owner = owner_of(lazyres.object_store(url, **options))
    # A hiccup of the machine must not spend the hedges that these requests earn.
    with mock.patch.object(pool.Hedging, "_spend", return_value=False):
        for _ in range(WARM):
            owner.value["warm"]
    return owner


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("kind", ["http", "s3"])
def test_straggler_is_sent_again_and_its_late_answer_reaches_nobody(
    script, counts, tls, kind, secure
):
    script.steps["late"] = [straggle]
    with scripted_server(script, tls if secure else None) as server:
        owner = warm_store(server.url, kind)
        threads = set(threading.enumerate())
        assert owner.value["late"] == content("late")
        assert not [t for t in set(threading.enumerate()) - threads if "lazyres" in t.name]
        assert script.asked["late"] == 2
        assert counts.requests - counts.hedges == WARM + 1
        server.release()
        assert owner.value.read_many([*"abcdef"]) == [*map(content, "abcdef")]


def test_overtaken_connection_is_closed_if_its_answer_would_be_large(script):
    data = bytes(2 << 20)
    closed = threading.Event()

    def straggler(request):
        until_closed(request.connection)
        closed.set()

    script.steps["large"] = [straggler, lambda request: request.send(200, data)]
    with scripted_server(script) as server:
        owner = warm_store(server.url)
        assert owner.value["large"] == data
        assert closed.wait(10)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("late", ["whole", "half", "chunked", "missing", "and more"])
def test_overtaken_connection_is_used_again_only_after_its_whole_answer(script, tls, secure, late):
    data = bytes(40_000)  # several records of TLS
    overtaken, sent, second = threading.Event(), threading.Event(), threading.Event()
    ports = []

    def straggler(request):
        ports.append(request.client_address[1])
        overtaken.wait(30)
        head = encode_head(200, {"Content-Length": len(data)})
        if late == "chunked":
            request.send(200, data, chunked=True)
        elif late != "missing":
            body = {"whole": data, "half": data[:20_000], "and more": data + head}[late]
            request.wfile.write(head + body)
        sent.set()

    def one_of_two(request):
        """Two requests at once need both connections."""
        ports.append(request.client_address[1])
        if len(ports) == 3:
            second.set()
        second.wait(30)
        answer(request)

    script.steps.update(late=[straggler], a=[one_of_two], b=[one_of_two])
    with scripted_server(script, tls if secure else None) as server:
        owner = warm_store(server.url)
        assert owner.value["late"] == content("late")
        overtaken.set()
        sent.wait(30)
        assert owner.value.read_many([*"ab"]) == [*map(content, "ab")]
    assert (ports[0] in ports[1:]) == (late == "whole")


@pytest.mark.parametrize("failure", [refuse, hang_up])
@pytest.mark.parametrize("failing", ["first", "hedge"])
def test_failure_of_one_request_leaves_the_answer_to_the_other(serve, script, failure, failing):
    hedged, failed = threading.Event(), threading.Event()

    def fail(request):
        hedged.wait(30)
        failure(request)
        with contextlib.suppress(OSError):  # the client may have reset the connection already
            request.connection.shutdown(socket.SHUT_WR)
            until_closed(request.connection)  # by the client, which has then seen the failure
        failed.set()

    def succeed(request):
        failed.wait(30)
        answer(request)

    first, second = (fail, succeed) if failing == "first" else (succeed, fail)

    def hedge(request):
        hedged.set()
        second(request)

    script.steps["late"] = [first, hedge]
    owner = warm_store(serve(script).url)
    assert owner.value["late"] == content("late")
    assert owner.value.read_many([*"abc"]) == [*map(content, "abc")]


def test_first_answer_wins_over_a_hedge_that_is_later_still(serve, script):
    hedged = threading.Event()

    def first(request):
        hedged.wait(30)
        answer(request)

    def hedge(request):
        hedged.set()
        straggle(request)

    script.steps["late"] = [first, hedge]
    server = serve(script)
    owner = warm_store(server.url)
    assert owner.value["late"] == content("late")
    server.release()
    assert owner.value.read_many([*"abc"]) == [*map(content, "abc")]


def test_two_silent_requests_time_out(serve, script, monkeypatch):
    script.steps["late"] = [straggle] * 2
    owner = warm_store(serve(script).url)
    set_retry_policy(monkeypatch, attempts=1, timeout=0.4)
    with pytest.raises(ConnectionError, match="timed out"):
        owner.value["late"]


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_hedging_can_be_turned_off(serve, script, kind):
    script.steps["late"] = [answer_late]
    owner = warm_store(serve(script).url, kind, hedge=False)
    assert (owner.value["late"], script.asked["late"]) == (content("late"), 1)


@pytest.mark.parametrize("hedge", [True, False, lambda self: False])
@pytest.mark.parametrize("kind", ["h5_array", "h5_file", "pickle_dict"])
def test_a_files_field_takes_hedge(serve, tmp_path, monkeypatch, kind, hedge):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [7]
    data = pickle.dumps({"x": [7]}) if kind == "pickle_dict" else (tmp_path / "a.h5").read_bytes()
    server = serve(lambda request: request.send_file(data))
    recorded = []
    monkeypatch.setattr(pool.Hedging, "record", lambda *args: recorded.append(args))
    options = {"storage_options": lambda self: {"headers": {"X": "y"}}}
    if kind == "pickle_dict":
        options["cache_dir"] = tmp_path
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
    monkeypatch.setattr(pool, "_HEDGES_PER_REQUEST", 9)  # or a busy machine uses them all up
    script.steps["0"] = [straggle]
    owner = owner_of(lazyres.object_store(serve(script).url))
    keys = [*map(str, range(48))]
    assert owner.value.read_many(keys) == [*map(content, keys)]


def test_hedges_stay_under_five_percent_when_everything_turns_slow(serve, script, counts):
    server = serve(script)
    owner = warm_store(server.url)
    keys = [*map(str, range(96))]
    server.answer = answer_late
    assert owner.value.read_many(keys) == [*map(content, keys)]
    assert 0 < counts.hedges < 0.05 * (WARM + len(keys))


def test_server_that_throttles_gets_no_hedges(serve, script, counts):
    script.steps["busy"] = [refuse] * 3
    script.steps["late"] = [answer_late]
    owner = warm_store(serve(script).url)
    for _ in range(3):
        with contextlib.suppress(ConnectionError):
            owner.value["busy"]
    assert (owner.value["late"], script.asked["late"]) == (content("late"), 1)


def test_delay_follows_the_recent_latencies():
    server = pool.Hedging(pool.KeptConnections())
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
    signals = lazyres.object_store(sys.argv[1], hedge=False)
owner = Owner()
for _ in range(70):
    owner.store["warm"]
late = gevent.spawn(owner.store.read, "late")
owner.signals["hedged"]  # which is answered once both requests for "late" are waiting
owner.store["free"]
sys.stdout.buffer.write(late.get())
"""


def test_other_greenlets_run_while_two_requests_are_awaited(serve, script):
    hedged, freed = threading.Event(), threading.Event()

    def hedge(request):
        hedged.set()
        freed.wait(30)
        answer(request)

    def answer_once_hedged(request):
        hedged.wait(30)
        answer(request)

    def free(request):
        freed.set()
        answer(request)

    script.steps["late"] = [straggle, hedge]
    script.steps["hedged"] = [answer_once_hedged]
    script.steps["free"] = [free]
    command = [sys.executable, "-c", UNDER_GEVENT, serve(script).url]
    assert subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout == content("late")
