"""Rows from another process: `rpc_ref` and `torch_rref` against what users write by hand."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import secrets
import tempfile
import threading
import time
import warnings
from multiprocessing.connection import Client, Listener

import numpy as np
from torch.distributed import rpc
from torch.utils.data import DataLoader, Dataset

import lazyres
from benchmarks.harness import medians, table, target

ROWS, SHAPE = 256, (36, 2048)
WORKERS, BATCH, DELAY = 2, 32, 0.02


@functools.cache
def rows():
    return np.random.default_rng(0).random((ROWS, *SHAPE), np.float32)


class Store:
    def read(self, index, delay):
        if delay:
            time.sleep(delay)
        return rows()[index]


class Rows(Dataset):
    """Every case reads through this class. Timed runs check a stripe of each row, on the spot."""

    def __init__(self, where, length, delay):
        self.where, self.length, self.delay = where, length, delay
        self.step = 1

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        row = self.fetch(index % ROWS)
        stripe = slice(None, None, self.step)
        if not np.array_equal(row.ravel()[stripe], rows()[index % ROWS].ravel()[stripe]):
            raise AssertionError(f"{type(self).__name__} got the wrong bytes for row {index}")
        # Without a delay, the trip from worker to trainer would cost more than what is compared.
        return row if self.delay else index


class ByHand(Rows):
    connection = None

    def fetch(self, index):
        if self.connection is None:
            self.connection = Client(self.where[0], authkey=self.where[1])
        self.connection.send((index, self.delay))
        return self.connection.recv()


class ByRef(Rows):
    store = lazyres.rpc_ref(lambda self: self.where[0], authkey=lambda self: self.where[1])

    def fetch(self, index):
        return self.store.read(index, self.delay)


class ByTorch(Rows):
    def fetch(self, index):
        return self.where.rpc_sync().read(index, self.delay)


class ByRelay(Rows):
    store = lazyres.torch_rref()

    def __init__(self, where, length, delay):
        super().__init__(None, length, delay)
        self.store = where

    def fetch(self, index):
        return self.store.read(index, self.delay)


def serve_by_hand(key, pipe):
    def attend(connection, store):
        with contextlib.suppress(EOFError, OSError):
            while True:
                connection.send(store.read(*connection.recv()))

    listener = Listener(("127.0.0.1", 0), authkey=key, backlog=128)
    pipe.send(listener.address)
    while True:
        threading.Thread(target=attend, args=(listener.accept(), Store()), daemon=True).start()


def serve_with_lazyres(key, pipe):
    server = lazyres.serve(Store(), authkey=key, max_calls=128)  # a thread each, as by hand
    pipe.send(server.address)
    server.serve_forever()


def join_group(rank, folder):
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", "You are using a Backend")  # torch, about its own call
    # The peer runs one call a thread, so its default of 16 would allow 800 calls a second.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/group", num_worker_threads=64 if rank else 16
    )
    rpc.init_rpc(["trainer", "home"][rank], rank=rank, world_size=2, rpc_backend_options=options)


def torch_peer(folder):
    join_group(1, folder)
    rpc.shutdown()


def rate(dataset, workers=WORKERS, concurrent=False):
    """Rows a second over a whole epoch, the start of its workers included."""
    loader = DataLoader(
        lazyres.Concurrent(dataset) if concurrent else dataset,
        batch_size=BATCH,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    started = time.perf_counter()
    count = sum(len(batch) for batch in loader)
    assert count == len(dataset)
    return count / (time.perf_counter() - started)


def case(kind, where, length, delay, **options):
    rate(kind(where, 2 * BATCH, delay), **options)  # warms up, and compares every byte
    dataset = kind(where, length, delay)
    dataset.step = 1021
    return functools.partial(rate, dataset, **options)


def measure(pipe):
    """In a process of its own, since an RPC agent cannot be started twice or forked from."""
    fork, key = multiprocessing.get_context("fork"), secrets.token_bytes(32)
    rows()
    with contextlib.ExitStack() as stack:

        def start(function, *args):
            process = fork.Process(target=function, args=args)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)

        def server(function):
            mine, theirs = fork.Pipe()
            start(function, key, theirs)
            return mine.recv(), key

        by_hand, served = server(serve_by_hand), server(serve_with_lazyres)
        fast = medians(
            {
                "multiprocessing.connection": case(ByHand, by_hand, 5000, 0),
                "rpc_ref": case(ByRef, served, 5000, 0),
            },
            rounds=9,
        )
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        start(torch_peer, folder)
        join_group(0, folder)
        rref = rpc.remote("home", Store)
        slow = medians(
            {
                "torch RPC, no workers": case(ByTorch, rref, 64, DELAY, workers=0),
                "torch_rref": case(ByRelay, rref, 128, DELAY),
                "rpc_ref": case(ByRef, served, 128, DELAY),
                "torch_rref, Concurrent": case(ByRelay, rref, 1536, DELAY, concurrent=True),
                "rpc_ref, Concurrent": case(ByRef, served, 3072, DELAY, concurrent=True),
            }
        )
        rpc.shutdown()
    pipe.send((fast, slow))


def main():
    spawn = multiprocessing.get_context("spawn")
    mine, theirs = spawn.Pipe()
    process = spawn.Process(target=measure, args=(theirs,))
    process.start()
    theirs.close()
    fast, slow = mine.recv()
    process.join()

    for title, rates in {"on loopback": fast, "from calls that take 20 ms": slow}.items():
        baseline = next(iter(rates.values()))
        table(
            f"36 x 2048 float32 rows {title}, 2 workers",
            ["Reader", "Rows a second", "Times the first"],
            [(name, figure, figure / baseline) for name, figure in rates.items()],
        )
    by_hand, by_torch = fast["multiprocessing.connection"], slow["torch RPC, no workers"]
    # Only rpc_ref encrypts.
    target("rpc_ref over multiprocessing.connection", fast["rpc_ref"] / by_hand, at_least=0.6)
    for field, bound in {"rpc_ref": 15, "torch_rref": 6}.items():
        figure = slow[f"{field}, Concurrent"] / by_torch
        target(f"{field} with Concurrent over torch RPC, 20 ms calls", figure, at_least=bound)
