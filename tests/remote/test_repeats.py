"""A call that has run is not run again after a lost connection."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lazyres
from lazyres._remote import connections
from lazyres._storage.served import ServedFolder
from tests.support import eventually
from tests.support.relay import Relay, hang_up
from tests.support.remote import KEY, Rows


class Work:
    def __init__(self):
        self.taken = 0
        self.buffer = np.zeros(10_000)
        self.may_return = threading.Event()
        self.may_return.set()

    def take(self):
        self.taken += 1
        self.may_return.wait(30)
        return self.taken

    def take_and_fail(self):
        raise ValueError(f"number {self.take()}")

    def take_array(self):
        self.buffer[:] = self.take()
        return self.buffer

    def __getitem__(self, _):
        return self.take()

    def __len__(self):
        return 7


@pytest.fixture
def work():
    return Work()


@contextlib.contextmanager
def relayed(served, **options):
    """Gives a proxy that is connected already, its relay, and the server."""
    with lazyres.serve(served, authkey=KEY, **options) as server, Relay(server.address) as relay:
        owner = Rows(relay.address)
        with contextlib.suppress(TypeError):  # a folder has no length
            len(owner.ref)
        yield owner.ref, relay, server


@pytest.mark.parametrize("hook", ["on_request", "on_reply"])
def test_a_call_runs_once_whichever_way_is_lost(work, hook):
    with relayed(work) as (ref, relay, _):
        for call in (ref.take, ref.take, lambda: ref[0]):
            expected = work.taken + 1
            relay.once(hook, lambda _: None)
            assert call() == work.taken == expected
        relay.once(hook, lambda _: None)
        with pytest.raises(ValueError, match="number 4"):
            ref.take_and_fail()
        assert (work.taken, len(relay.server_sockets)) == (4, 5)


def test_a_repeat_waits_for_the_call_that_is_still_running(work):
    work.may_return.clear()
    with relayed(work, max_calls=8) as (ref, relay, server), ThreadPoolExecutor() as pool:
        call = pool.submit(ref.take)
        eventually(lambda: work.taken)
        repeat_arrived = threading.Event()

        def read_and_tell(channel, read_request=server._read_request):
            request = read_request(channel)
            repeat_arrived.set()
            return request

        server._read_request = read_and_tell
        hang_up(relay.server_sockets[0])
        assert repeat_arrived.wait(30)
        work.may_return.set()
        assert call.result() == work.taken == 1


def test_a_request_that_arrives_after_its_repeat_does_not_run(work):
    with relayed(work) as (ref, relay, _):
        held_back, answered = [], threading.Event()
        relay.once("on_request", held_back.append)
        assert ref.take() == 1
        relay.once("on_reply", lambda _: answered.set())
        relay.server_sockets[0].sendall(held_back[0])
        assert answered.wait(30)
        assert work.taken == 1


def test_the_kept_reply_is_as_the_call_returned_it(work):
    def call_from_elsewhere(_):
        Rows(server.address).ref.take_array()

    with relayed(work) as (ref, relay, server):
        relay.once("on_reply", call_from_elsewhere)
        assert (set(ref.take_array()), work.taken) == ({1}, 2)


def test_a_reply_that_newer_ones_have_pushed_out_is_an_error(work, monkeypatch):
    def call_from_elsewhere(_):
        Rows(server.address).ref.take_array()

    monkeypatch.setattr(connections, "MAX_KEPT_BYTES", work.buffer.nbytes * 3 // 2)
    with relayed(work) as (ref, relay, server):
        relay.once("on_reply", call_from_elsewhere)
        with pytest.raises(ConnectionError, match=r"take_array\(\).*may have run"):
            ref.take_array()
        assert ref.take() == 3


def test_a_connection_that_the_server_has_forgotten_is_an_error(work, monkeypatch):
    def close_both_ends(_):
        hang_up(relay.server_sockets[0])
        eventually(lambda: not server._admission.sockets())

    monkeypatch.setattr(connections, "MAX_CLOSED_CONNECTIONS", 0)
    with relayed(work) as (ref, relay, server):
        relay.once("on_reply", close_both_ends)
        with pytest.raises(ConnectionError, match="may have run"):
            ref.take()
        assert work.taken == 1


@contextlib.contextmanager
def restarting(served):
    """Gives a proxy whose next reply is lost, and whose repeat reaches a new server."""
    with relayed(served) as (ref, relay, _), lazyres.serve(served, authkey=KEY) as successor:
        relay.server_address = successor.address
        relay.once("on_reply", lambda _: None)
        yield ref
        assert len(relay.server_sockets) == 2


def test_a_method_that_a_restart_interrupts_is_an_error(work):
    with restarting(work) as ref:
        with pytest.raises(ConnectionError, match=r"lost during take\(\).*__getitem__"):
            ref.take()
        assert ref.take() == 2


@pytest.mark.parametrize(
    ("read", "expected"), [(len, 3), (lambda ref: ref[1], "b"), (lambda ref: "c" in ref, True)]
)
def test_items_length_and_membership_survive_a_restart(read, expected):
    with restarting(["a", "b", "c"]) as ref:
        assert read(ref) == expected


def test_the_methods_of_a_served_folder_survive_a_restart(tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    with restarting(ServedFolder(tmp_path)) as ref:
        assert ref.get_file_range("file", 0, None)[0] == b"data"


def test_a_restart_between_two_calls_goes_unnoticed(work):
    with lazyres.serve(work, authkey=KEY) as server:
        ref = Rows(server.address).ref
        assert ref.take() == 1
    with lazyres.serve(work, server.address, authkey=KEY):
        assert ref.take() == 2
