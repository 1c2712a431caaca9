"""A real two-process torch RPC group. `main` reports on each scenario as JSON.

An RPC agent can be started only once in a process, and must not be left in pytest's.
"""

import copy
import dataclasses
import gc
import json
import multiprocessing
import os
import pickle
import signal
import stat
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch.distributed import rpc

import lazyres
from lazyres._remote.client import Client
from tests.support import epoch, eventually, in_forked_child, loader
from tests.support.remote import Store, first_batch, is_rows, row


@dataclasses.dataclass
class Box:
    content: object


class Peer(Store):
    def seen(self):
        return self.calls

    def release(self):
        self.gate.set()

    def crash(self):
        raise RuntimeError("a timeout of its own")

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Relayed:
    ref = lazyres.torch_rref()

    def __init__(self, rref, method="read", *args, length=32):
        self.ref = rref
        self.method, self.args, self.length = method, args, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return getattr(self.ref.rpc_sync(), self.method)(index, *self.args)


class Mixed(Relayed, lazyres.LazyDataset):
    pass


class CopiesItsDict(Relayed):
    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        for name, value in state.items():
            setattr(self, name, value)


class ListsItsState(Relayed):
    def __getstate__(self):
        return {name: getattr(self, name) for name in ("ref", "method", "args", "length")}


def eight_forked_workers_call_side_by_side(rref):
    dataset = Relayed(rref, "meet", 8)
    assert len(dataset.ref) == 40  # a use in the parent
    assert is_rows(epoch(loader(dataset, "fork", workers=8)), 32)


def spawned_and_forkserver_workers_and_none_get_the_same_rows(rref):
    assert is_rows(epoch(loader(Mixed(rref), "spawn", workers=1)), 32)
    assert is_rows(epoch(loader(Relayed(rref), "forkserver", workers=1)), 32)
    assert is_rows(epoch(loader(Relayed(rref), workers=0)), 32)


def calls_overlap_under_concurrent(rref):
    dataset = lazyres.Concurrent(Relayed(rref, "meet", 4))
    assert is_rows(epoch(loader(dataset, workers=1)), 32)


def every_kind_of_copy_works_and_keeps_the_rref_alive(_):
    for kind in (Relayed, Mixed, CopiesItsDict, ListsItsState):
        for duplicate in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
            original = kind(rpc.remote("home", Peer))
            len(original.ref)
            twin = duplicate(original)
            del original
            assert np.array_equal(twin[1], row(1)), (kind, duplicate)
        assert in_forked_child(lambda twin=twin: np.array_equal(twin[2], row(2))), kind


def the_rref_is_released_with_its_last_dataset(_):
    rref = rpc.remote("home", Peer)
    dataset, watch = Relayed(rref), weakref.ref(rref)
    dataset[0]
    pickled = pickle.dumps(dataset)
    del dataset, rref
    eventually(lambda: gc.collect() is not None and watch() is None)
    with pytest.raises(ConnectionError, match="has dropped it"):
        pickle.loads(pickled)[0]


def a_forked_child_may_drop_its_dataset(_):
    datasets = [Relayed(rpc.remote("home", Peer))]
    datasets[0][0]
    assert in_forked_child(lambda: (datasets.clear(), gc.collect(), "alive")[-1]) == "alive"
    assert np.array_equal(datasets[0][1], row(1))


def what_torch_carries_is_carried(rref):
    sent = Box({1j}), torch.arange(9.0)[::2], torch.ones(2, dtype=torch.bfloat16), row(1).T
    sent[3].flags.writeable = False
    (box, view, half, array), named = Relayed(rref).ref.echo(*sent, name=range(3))
    assert (box, named) == (sent[0], {"name": range(3)})
    assert torch.equal(view, sent[1])
    assert torch.equal(half, sent[2])
    assert np.array_equal(array, sent[3])
    # Writable until Python 3.14, whose pickles keep the flag.
    assert array.flags.writeable == rref.rpc_sync().echo(sent[3])[0][0].flags.writeable
    with pytest.raises(TypeError, match="pickled"):
        Relayed(rref).ref.echo(lambda: None)


def it_is_a_field_and_the_same_proxy(_):
    dataset = Relayed(rpc.remote("home", Peer))
    assert not lazyres.stats(dataset)["ref"].is_open
    assert (dataset.ref._secret(), len(dataset.ref), 3 in dataset.ref) == ("hidden", 40, True)
    assert np.array_equal(dataset.ref[4], row(4))
    lazyres.close(dataset)
    assert dataset.ref.seen() == ["_secret"]
    assert lazyres.stats(dataset)["ref"].builds == 2
    assert Relayed(dataset.ref).ref.seen() == ["_secret"]
    dataset.ref = rpc.remote("home", Peer)
    assert dataset.ref.seen() == []
    dataset.ref = "a fake"
    assert (dataset.ref, in_forked_child(lambda: dataset.ref)) == ("a fake", "a fake")
    assert len(Relayed(rpc.RRef([1, 2])).ref) == 2  # one that this process owns


def remote_errors_are_faithful(rref):
    with pytest.raises(KeyError) as caught:
        first_batch(loader(Relayed(rref, "evaluate"), workers=1))
    assert isinstance(caught.value, lazyres.RemoteError)
    assert str(caught.value).startswith("KeyError: 0\n")
    assert "in evaluate\n" in caught.value.remote_traceback
    for name, kind in {"IndexError": IndexError, "UnicodeError": ValueError}.items():
        with pytest.raises(kind, match=f"^{name}: 'on purpose'") as caught:
            Relayed(rref).ref.fail(name)
        assert caught.value.remote_traceback.endswith(f"{name}: on purpose")
    with pytest.raises(lazyres.RemoteError, match="RuntimeError: 'a timeout of its own'"):
        Relayed(rref).ref.crash()
    with pytest.raises(lazyres.RemoteError, match=r"AttributeError.*'missing'"):
        Relayed(rref).ref.missing()


def a_killed_worker_and_a_late_answer_disturb_no_other_call(_):
    dataset = Relayed(rpc.remote("home", Peer))
    worker = multiprocessing.get_context("fork").Process(target=dataset.ref.held, args=("killed",))
    worker.start()
    eventually(lambda: dataset.ref.seen() == ["killed"])
    worker.kill()
    worker.join()
    with pytest.raises(TimeoutError):
        dataset.ref.rpc_sync(timeout=0.3).held("late")
    dataset.ref.release()
    assert dataset.ref.held("next") == "next"
    assert is_rows(epoch(loader(dataset)), 32)


def the_relay_is_private_and_wants_its_key(rref):
    dataset = Relayed(rref)
    handle = vars(dataset)["ref"]
    assert stat.S_IMODE(os.stat(os.path.dirname(handle.path)).st_mode) == 0o700
    assert repr(handle.key) not in repr([vars(dataset), dataset.ref])
    with pytest.raises(PermissionError):
        Client(handle.path, b"another key").call("forward", (), {}, 30.0)


def check_finds_nothing(rref):
    dataset = Mixed(rref)
    dataset[0]
    report = lazyres.check(dataset, start_methods=["fork"])
    assert report.ok, str(report)


def shutdown_ends_cleanly_and_later_calls_fail(rref):
    dataset = Relayed(rref, "read", 0.01, length=1000)
    prefetching = iter(loader(lazyres.Concurrent(dataset)))
    next(prefetching)
    rpc.shutdown()
    del prefetching
    with pytest.raises(ConnectionError, match="agent has been shut down"):
        first_batch(loader(dataset))


def a_dead_peer_is_an_error(rref):
    dataset = Relayed(rref)
    with pytest.raises(ConnectionError, match="'home'"):
        dataset.ref.die()
    with pytest.raises(ConnectionError, match="'home'"):
        first_batch(loader(dataset))
    rpc.shutdown(graceful=False)


#: The scenarios of each run, in order. The last of each ends the group.
RUNS = {
    "healthy": [
        eight_forked_workers_call_side_by_side,
        spawned_and_forkserver_workers_and_none_get_the_same_rows,
        calls_overlap_under_concurrent,
        every_kind_of_copy_works_and_keeps_the_rref_alive,
        the_rref_is_released_with_its_last_dataset,
        a_forked_child_may_drop_its_dataset,
        what_torch_carries_is_carried,
        it_is_a_field_and_the_same_proxy,
        remote_errors_are_faithful,
        a_killed_worker_and_a_late_answer_disturb_no_other_call,
        the_relay_is_private_and_wants_its_key,
        check_finds_nothing,
        shutdown_ends_cleanly_and_later_calls_fail,
    ],
    "dying": [a_dead_peer_is_an_error],
}


def join(rank):
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.getcwd()}/group")
    rpc.init_rpc(["trainer", "home"][rank], rank=rank, world_size=2, rpc_backend_options=options)


def be_peer():
    join(1)
    rpc.shutdown()


def main(run):
    peer = multiprocessing.get_context("fork").Process(target=be_peer, daemon=True)
    peer.start()
    join(0)
    rref, report = rpc.remote("home", Peer), {}
    with open("dataset.pickle", "wb") as file:
        pickle.dump(Relayed(rref), file)
    for scenario in RUNS[run]:
        try:
            report[scenario.__name__] = scenario(rref)
        except BaseException:
            report[scenario.__name__] = traceback.format_exc()
    peer.join(30)
    print(json.dumps({**report, "peer's exit code": peer.exitcode}))
