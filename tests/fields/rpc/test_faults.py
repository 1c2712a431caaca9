"""Servers that die, restart, stall or are something else."""

import random
import signal
import socket
import threading
import time

import pytest

import lazyres
from lazyres.fields.rpc import client
from tests.fields.rpc.support import KEY, Rows, fake_server, is_rows, server_process, until_closed
from tests.helpers import eventually, in_forked_child, loader, run_script


@pytest.fixture
def dead_address():
    with socket.socket() as reserved:  # bound, so that the port is nobody else's
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_a_server_killed_and_restarted_in_mid_epoch_loses_no_sample():
    with server_process() as (process, address):
        dataset = lazyres.Concurrent(Rows(address, "read", 0.02, length=160, timeout=60))
        batches = iter(loader(dataset, batch_size=8))
        samples = next(batches) + next(batches)
        process.kill()
        process.wait()
        with server_process("tests.fields.rpc.support:Store", "--listen", address):
            samples += [sample for batch in batches for sample in batch]
    assert is_rows(samples, 160)


def test_a_dead_server_is_a_connection_error_and_retries_draw_no_random_numbers(dead_address):
    state, started = random.getstate(), time.monotonic()
    with pytest.raises(ConnectionError, match=f"{dead_address}.*refused"):
        Rows(dead_address, timeout=0.4)[0]
    assert 0.4 <= time.monotonic() - started < 5
    assert random.getstate() == state


def test_a_failed_sample_ends_the_retries_of_its_batch(dead_address):
    class FirstFails(Rows):
        def __getitem__(self, index):
            if index:
                return super().__getitem__(index)
            with lazyres.waiting():
                time.sleep(0.1)
            raise LookupError("the first")

    with pytest.raises(LookupError, match="the first"):
        lazyres.Concurrent(FirstFails(dead_address, timeout=1000)).__getitems__(range(4))


def test_a_silent_server_is_a_timeout():
    with fake_server(until_closed) as address, pytest.raises(TimeoutError, match=address):
        Rows(address, timeout=0.3)[0]


def test_a_trickle_does_not_stretch_the_timeout():
    def trickle(sock):
        for byte in b"lazyres\1" + bytes(32):
            sock.sendall(bytes([byte]))
            time.sleep(0.2)

    started = time.monotonic()
    with fake_server(trickle) as address, pytest.raises(TimeoutError):
        Rows(address, timeout=0.5)[0]
    assert time.monotonic() - started < 6


def test_a_connection_that_is_never_greeted_is_replaced(monkeypatch):
    monkeypatch.setattr(client, "_CONNECT_SECONDS", 0.1)
    attempts = []
    with (
        fake_server(lambda sock: attempts.append(until_closed(sock))) as address,
        pytest.raises(TimeoutError),
    ):
        Rows(address, timeout=1)[0]
    assert len(attempts) > 1


def test_a_late_answer_never_reaches_the_next_call(address, store):
    owner = Rows(address)
    len(owner.ref)
    with pytest.raises(TimeoutError, match=rf"{address} did not answer held\(\) within 0.2 s"):
        owner.ref.rpc_sync(timeout=0.2).held("late")
    store.gate.set()
    assert [owner.ref.held(number) for number in range(3)] == [0, 1, 2]
    assert store.calls.count("late") == 1


def test_nor_does_the_answer_to_an_interrupted_call(ref, store):
    def interrupt():
        eventually(lambda: store.calls)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            ref.held("late")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    store.gate.set()
    assert ref.held("next") == "next"


def test_a_call_whose_caller_has_given_up_is_not_started(start, store):
    ref = Rows(start(max_calls=1)).ref
    first = threading.Thread(target=ref.held, args=("first",))
    first.start()
    eventually(lambda: store.calls)
    threads = set(threading.enumerate())
    with pytest.raises(TimeoutError):
        ref.rpc_sync(timeout=0.2).held("abandoned")
    eventually(lambda: set(threading.enumerate()) <= threads)
    store.gate.set()
    first.join()
    assert store.calls == ["first"]


@pytest.mark.parametrize(
    ("greeting", "named"),
    [(b"SSH-2.0\r\n", "other than the lazyres protocol"), (b"lazyres\2", "version 2")],
)
def test_another_protocol_is_an_error_at_once(greeting, named):
    with (
        fake_server(lambda sock: sock.sendall(greeting)) as address,
        pytest.raises(ConnectionError, match=f"{address} sent .*{named}"),
    ):
        Rows(address, timeout=1000)[0]


def test_a_forked_child_cannot_close_the_server(store):
    with lazyres.serve(store, authkey=KEY) as server:
        ref = Rows(server.address, timeout=5).ref
        len(ref)
        in_forked_child(server.close)
        assert len(ref) == len(Rows(server.address, key=KEY.encode(), timeout=6).ref) == 40


def test_a_forked_child_does_not_keep_a_dead_servers_port(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import os, lazyres

        names, lifeline = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            server = lazyres.serve([], authkey="key")
            if not os.fork():
                os.close(lifeline[1])
                os.write(names[1], server.address.encode())
                os.read(lifeline[0], 1)  # until the script ends
            os._exit(0)
        address = os.read(names[0], 100).decode()
        os.waitpid(pid, 0)
        print(lazyres.serve([], address, authkey="key").address == address)
        """,
    )
    assert printed == "True\n"
