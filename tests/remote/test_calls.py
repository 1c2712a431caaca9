"""`rpc_ref` against a healthy server."""

import copy
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

import lazyres
from tests.support import epoch, eventually, in_forked_child, loader, shown
from tests.support.remote import KEY, Rows, first_batch, is_rows, row

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def server_threads():
    return sum(thread.name == "lazyres-server" for thread in threading.enumerate())


def test_workers_read_the_same_rows_after_use_in_the_parent(address, start_method):
    dataset = Rows(address)
    assert np.array_equal(dataset[3], row(3))
    assert is_rows(epoch(loader(dataset, start_method)), 16)
    assert np.array_equal(dataset[5], row(5))


def test_methods_items_length_and_membership_are_forwarded(ref):
    assert ref.echo(1, (2,), name="x", self_=None) == ((1, (2,)), {"name": "x", "self_": None})
    assert np.array_equal(ref[np.int64(-1)], row(39))
    assert np.array_equal(ref.rpc_sync().read(2), row(2))
    assert (len(ref), 39 in ref, 40 in ref) == (40, True, False)
    assert is_rows(list(ref), 40)  # ends at the remote IndexError


def test_a_message_of_many_large_buffers_arrives_whole(ref):
    arrays = [np.full(3000, number) for number in range(700)]
    (arrived, tensor), _ = ref.echo(arrays, torch.arange(2_000_000))
    assert np.array_equal(arrived, arrays)
    assert torch.equal(tensor, torch.arange(2_000_000))


def test_messages_of_sizes_around_a_record_and_a_chunk_arrive_whole(ref):
    data = np.random.default_rng(0).bytes(2**20)
    for edge in (2**13, 2**14, 2**19):
        for size in range(edge - 130, edge + 2, 3):
            assert ref.echo(data[:size]) == ((data[:size],), {})


def test_private_names_and_attributes_are_not_served(ref, store):
    with pytest.raises(AttributeError, match="'_secret' is private"):
        ref._secret()
    with pytest.raises(lazyres.RemoteError, match=r"Store\.size is not a method"):
        ref.size()
    with pytest.raises(lazyres.RemoteError, match=r"AttributeError.*'gate\.set'"):
        getattr(ref, "gate.set")()
    assert store.calls == []


@pytest.mark.parametrize(
    ("name", "builtin"),
    [
        ("KeyError", KeyError),
        ("IndexError", IndexError),
        ("UnicodeError", ValueError),
        ("OSError", None),
        ("StopIteration", None),
        ("SystemExit", None),
    ],
)
def test_a_remote_exception_names_its_type_and_shows_its_traceback(ref, name, builtin):
    with pytest.raises(lazyres.RemoteError) as caught:
        ref.fail(name)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(error).startswith(f"{name}: ")
        assert error.remote_type == name
        assert "in fail\n" in error.remote_traceback
        assert error.remote_traceback.rstrip() in str(error)
        kinds = (KeyError, IndexError, ValueError, OSError, StopIteration)
        assert [k for k in kinds if isinstance(error, k)] == ([builtin] if builtin else [])
    assert len(ref) == 40


def test_a_remote_error_reaches_the_training_loop_whole(address, quick_start_method):
    with pytest.raises(KeyError) as caught:
        first_batch(loader(Rows(address, "evaluate"), quick_start_method, workers=1))
    assert isinstance(caught.value, lazyres.RemoteError)
    assert caught.value.remote_type == "KeyError"
    assert "in evaluate\n" in caught.value.remote_traceback
    assert "in __getitem__" in shown(caught.value)


def test_another_type_is_a_type_error_in_both_directions(ref):
    with pytest.raises(TypeError, match="type object cannot be sent"):
        ref.echo(object())
    with pytest.raises(TypeError, match="type set cannot be sent"):
        ref.evaluate("set")
    with pytest.raises(TypeError, match="dtype object cannot be sent"):
        ref.evaluate("objects")


def test_closing_hangs_up_and_never_calls_the_remote_close(address, store):
    owner = Rows(address)
    len(owner.ref)
    connected = server_threads()
    lazyres.close(owner)
    eventually(lambda: server_threads() < connected)
    assert store.calls == []
    owner.ref.close()
    assert store.calls == ["close"]


def test_concatenated_datasets_share_their_connections(address):
    before = server_threads()
    dataset = ConcatDataset([Rows(address, length=1) for _ in range(50)])
    assert all(np.array_equal(dataset[index], row(0)) for index in range(50))
    assert server_threads() <= before + 1


def test_a_proxy_kept_across_a_fork_leaves_the_parents_connection_alone(ref, store):
    len(ref)
    threads = []
    store.echo = lambda: threads.append(threading.current_thread())
    ref.echo()
    assert in_forked_child(lambda: ref.echo() is None)
    ref.echo()
    assert threads[0] is threads[2] is not threads[1]


def test_calls_overlap_under_concurrent(start, quick_start_method):
    dataset = lazyres.Concurrent(Rows(start(max_calls=16), "meet", 16, length=32), 8)
    assert is_rows(epoch(loader(dataset, quick_start_method, batch_size=8)), 32)


def test_an_argument_is_sent_as_it_was_when_the_call_began(address):
    class Reusing(Rows):
        buffer = np.zeros(10_000)

        def __getitem__(self, index):
            self.buffer[:] = index
            return set(self.ref.echo(self.buffer)[0][0])

    assert lazyres.Concurrent(Reusing(address)).__getitems__(range(16)) == [{i} for i in range(16)]


def test_an_object_gets_one_call_at_a_time_and_may_reuse_its_buffer(tmp_path):
    class Records:
        buffer = np.zeros(1_000_000, np.uint8)

        def read(self, index):
            file.seek(index)
            time.sleep(0.001)
            self.buffer[:] = file.read(1)[0]
            return self.buffer

    (tmp_path / "records").write_bytes(bytes(range(16)))
    with open(tmp_path / "records", "rb") as file, lazyres.serve(Records(), authkey=KEY) as server:
        samples = lazyres.Concurrent(Rows(server.address), 16).__getitems__(range(16))
    assert [(sample.min(), sample.max()) for sample in samples] == [(i, i) for i in range(16)]


def test_no_more_than_max_calls_run_at_once(start, store):
    dataset = lazyres.Concurrent(Rows(start(max_calls=3), "read", 0.03))
    assert is_rows(dataset.__getitems__(range(16)), 16)
    assert store.peak <= 3
    dataset.method, dataset.args = "meet", (3,)
    assert is_rows(dataset.__getitems__(range(3)), 3)


def test_the_served_object_may_have_lazy_fields(quick_start_method):
    events = []

    class Served:
        @lazyres.resource(per="thread")
        def handle(self):
            yield threading.get_ident()
            events.append("released")

        def is_mine(self, _):
            return self.handle == threading.get_ident()

    served = Served()
    with lazyres.serve(served, authkey=KEY) as server:
        dataset = Rows(server.address, "is_mine")
        assert epoch(loader(dataset, quick_start_method)) == [True] * 16
    assert events == ["released"] * 2


def test_the_key_may_come_from_the_environment_and_is_never_shown(store, monkeypatch):
    class Plain:
        ref = lazyres.rpc_ref(lambda self: server.address)

    monkeypatch.setenv("LAZYRES_AUTHKEY", KEY)
    with lazyres.serve(store) as server:
        assert server.address.startswith("127.0.0.1:")
        owner = Plain()
        assert len(owner.ref) == len(Rows(server.address, key=KEY.encode()).ref) == 40
        assert KEY not in repr([server, owner.ref, Plain.ref, vars(owner), owner.ref.read])
        with pytest.raises(TypeError, match="holds the key"):
            copy.deepcopy(owner.ref)


def test_there_is_no_keyless_mode(store, monkeypatch):
    monkeypatch.delenv("LAZYRES_AUTHKEY", raising=False)
    for key in (None, "", b""):
        with pytest.raises(ValueError, match="LAZYRES_AUTHKEY"):
            lazyres.serve(store, authkey=key)
        with pytest.raises(ValueError, match="LAZYRES_AUTHKEY"):
            Rows("127.0.0.1:1", key=key).ref  # noqa: B018


@pytest.mark.parametrize("address", ["host", ":1", "host:", "host:70000", "tcp://h:1", ("h", 1)])
def test_a_bad_address_shows_a_good_one(address):
    with pytest.raises(ValueError, match='"host:port"'):
        Rows(address).ref  # noqa: B018


def test_bad_settings_are_named(store, address):
    with pytest.raises(ValueError, match="timeout must be"):
        Rows(address, timeout=0).ref  # noqa: B018
    with pytest.raises(ValueError, match="max_calls must be"):
        lazyres.serve(store, authkey=KEY, max_calls=0)
    with pytest.raises(OSError, match=f"Cannot listen on {address}"):
        lazyres.serve(store, address, authkey=KEY)


def test_ipv6(store):
    try:
        server = lazyres.serve(store, "[::1]:0", authkey=KEY)
    except OSError as error:
        pytest.skip(f"no IPv6 on loopback: {error}")
    with server:
        assert len(Rows(server.address, timeout=None).ref) == 40
