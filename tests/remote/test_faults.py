"""Servers that die, restart, stall or are something else."""

import queue
import random
import re
import select
import signal
import socket
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import lazyres
from lazyres._remote import client, sockets
from lazyres._remote import server as server_module
from tests.support import (
    WINDOWS,
    eventually,
    in_forked_child,
    linux_only,
    loader,
    needs_fork,
    run_script,
)
from tests.support.remote import (
    KEY,
    Items,
    Rows,
    authenticated,
    dumps,
    fake_server,
    is_rows,
    server_process,
    unauthenticated,
    until_closed,
)


@pytest.fixture
def dead_address():
    # The port is nobody else's. One that is only bound would not refuse a connection on macOS.
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reserved.connect(listener.getsockname())
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_a_server_killed_and_restarted_in_mid_epoch_loses_no_sample(quick_start_method):
    with server_process("tests.support.remote:SlowItems") as (process, address):
        dataset = lazyres.Concurrent(Items(address, length=160, timeout=60))
        batches = iter(loader(dataset, quick_start_method, batch_size=8))
        samples = next(batches) + next(batches)
        process.kill()
        process.wait()
        with server_process("tests.support.remote:SlowItems", "--listen", address):
            samples += [sample for batch in batches for sample in batch]
    assert is_rows(samples, 160)


def test_a_dead_server_is_a_connection_error_and_retries_draw_no_random_numbers(dead_address):
    state, started = random.getstate(), time.monotonic()
    timeout = 2.9 if WINDOWS else 0.4  # which takes 2 s to give up a refused connection
    with pytest.raises(ConnectionError, match=dead_address) as caught:
        Rows(dead_address, timeout=timeout)[0]
    assert isinstance(caught.value.__cause__, ConnectionRefusedError)
    assert str(caught.value.__cause__) in str(caught.value)
    assert timeout <= time.monotonic() - started < timeout + 5
    assert random.getstate() == state


def test_a_failed_sample_ends_the_retries_of_its_batch(dead_address, monkeypatch):
    is_retrying = threading.Event()
    real_backoff = client.cancellable_sleep

    def backoff(seconds):
        is_retrying.set()
        real_backoff(seconds)

    monkeypatch.setattr(client, "cancellable_sleep", backoff)

    class FirstFails(Rows):
        def __getitem__(self, index):
            if index:
                return super().__getitem__(index)
            with lazyres.waiting():
                assert is_retrying.wait(30)
            raise LookupError("the first")

    with pytest.raises(LookupError, match="the first"):
        lazyres.Concurrent(FirstFails(dead_address, timeout=1000)).__getitems__(range(4))


def test_a_silent_server_is_a_timeout():
    with fake_server(until_closed) as address, pytest.raises(TimeoutError, match=address):
        Rows(address, timeout=0.3)[0]


def test_a_trickle_does_not_stretch_the_timeout():
    def trickle(sock):
        for byte in b"lazyres\2" + bytes(32):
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


def test_the_answer_to_an_interrupted_call_never_reaches_the_next(ref, store):
    def interrupt():
        eventually(lambda: store.calls)
        if WINDOWS:
            signal.raise_signal(signal.SIGINT)
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        ref.held("late")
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


def test_a_hang_up_at_the_deadline_is_a_timeout(start, store, monkeypatch):
    def oversleep(sock, buffer, recv_into=socket.socket.recv_into):
        """As on a busy machine, the caller wakes only after the server's timer has fired too."""
        if threading.current_thread() is threading.main_thread():
            select.select([sock], [], [])
        return recv_into(sock, buffer)

    address = start(max_calls=1)
    with authenticated(address) as first:
        first.request(dumps(("held", ("first",), {}, 60.0)))
        eventually(lambda: store.calls)
        monkeypatch.setattr(socket.socket, "recv_into", oversleep)
        with pytest.raises(TimeoutError):
            Rows(address, timeout=0.3).ref.held("abandoned")
        store.gate.set()


def test_a_queued_call_whose_caller_has_hung_up_is_not_started(store):
    class Permits(queue.SimpleQueue):
        def get(self, timeout):
            queued.set()
            return super().get(timeout=timeout)

    queued = threading.Event()
    with lazyres.serve(store, authkey=KEY) as server:
        server._permits = Permits()
        with authenticated(server.address) as channel:
            channel.request(dumps(("close", (), {}, 1000.0)))
            assert queued.wait(30)
        server._permits.put(None)
        eventually(lambda: not server._admission.sockets())
    assert store.calls == []


def test_closing_ends_every_thread_where_shutdown_wakes_none(store, monkeypatch):
    """As on Windows, and for `accept` on macOS."""
    monkeypatch.setattr(socket.socket, "shutdown", lambda *_: None)
    monkeypatch.setattr(sockets, "_STEP_SECONDS", 0.05)
    monkeypatch.setattr(server_module, "_CLOSE_SECONDS", 30)
    with lazyres.serve(store, authkey=KEY) as server, authenticated(server.address):
        threads = server._threads.copy()
        server.close()
        assert [thread.is_alive() for thread in threads] == [False, False]


needs_limits = linux_only("the limits of a running process")


def limit_memory(process):
    used = process.memory_info().vms
    process.rlimit(psutil.RLIMIT_AS, (used + (30 << 20), psutil.RLIM_INFINITY))


def limit_descriptors(process):
    process.rlimit(psutil.RLIMIT_NOFILE, (3, process.rlimit(psutil.RLIMIT_NOFILE)[1]))


@needs_limits
def test_a_server_without_memory_for_a_request_says_so_and_goes_on():
    with server_process() as (process, address):
        ref = Rows(address).ref
        len(ref)
        limit_memory(psutil.Process(process.pid))
        with pytest.raises(lazyres.RemoteError, match="MemoryError: no memory is left"):
            ref.echo(np.zeros(200 << 20, np.uint8))
        assert "Memory has run out" in process.stderr.readline()
        assert len(ref) == 40


@needs_limits
def test_a_server_without_descriptors_says_so():
    with server_process() as (process, address):
        limit_descriptors(psutil.Process(process.pid))
        with unauthenticated(address):  # `accept` may have reserved a descriptor for this one
            assert "descriptors have run out: raise `ulimit -n`" in process.stderr.readline()
        with pytest.raises(TimeoutError, match="out of file descriptors"):
            Rows(address, timeout=0.2)[0]


@pytest.mark.parametrize(
    ("limit", "zeros", "timeout", "expected"),
    [
        (limit_memory, np.zeros, 30, "MemoryError.*This process has no memory left"),
        (limit_memory, torch.zeros, 30, "MemoryError.*This process has no memory left"),
        (limit_descriptors, np.zeros, 0.3, "ConnectionError.*Too many open files.*ulimit -n"),
    ],
)
@needs_limits
def test_a_client_that_runs_out_blames_no_server(address, store, limit, zeros, timeout, expected):
    def call():
        ref = Rows(address, timeout=timeout).ref
        limit(psutil.Process())
        try:
            ref.large()
        except Exception as error:
            return repr(error)

    store.large = lambda: zeros(50_000_000)
    assert re.match(expected, in_forked_child(call))


@pytest.mark.parametrize(
    ("greeting", "named"),
    [
        (b"SSH-2.0\r\n", "other than the lazyres protocol"),
        (b"lazyres\1", "version 1.*Upgrade lazyres on the server"),
        (b"lazyres\3", "version 3.*Upgrade lazyres on this side"),
    ],
)
def test_another_protocol_is_an_error_at_once(greeting, named):
    def answer(sock):
        sock.sendall(greeting)
        until_closed(sock)

    with (
        fake_server(answer) as address,
        pytest.raises(ConnectionError, match=f"{address} sent .*{named}"),
    ):
        Rows(address, timeout=1000)[0]


def test_a_forked_child_cannot_close_the_server(store):
    with lazyres.serve(store, authkey=KEY) as server:
        ref = Rows(server.address, timeout=5).ref
        len(ref)
        in_forked_child(server.close)
        assert len(ref) == len(Rows(server.address, key=KEY.encode(), timeout=6).ref) == 40


@needs_fork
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
