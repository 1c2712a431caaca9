"""`lazyres://` URLs. `tests/storage/test_contract.py` has what holds for every backend."""

import contextlib
import os
import pickle
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import lazyres
from lazyres._remote import codec
from lazyres._remote.protocol import CALL_ID
from lazyres._storage import retry
from lazyres._storage.served import ServedBackend, ServedFolder
from tests.support import LINUX, WINDOWS, epoch, loader, posix_only
from tests.support.files import change_time
from tests.support.remote import KEY, Store, fake_server, greet, server_process
from tests.support.storage import file_at, replace_backoff, serve_folder

DATA = random.Random(0).randbytes(1000)
FEATURES = np.random.default_rng(0).random((16, 512), np.float32)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    replace_backoff(monkeypatch, lambda seconds: None)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "data").write_bytes(DATA)
    return root


@contextlib.contextmanager
def store_at(address, path="", **options):
    class Owner:
        store = lazyres.object_store(f"lazyres://{address}{path}", **{"authkey": KEY, **options})

    owner = Owner()
    try:
        yield owner.store
    finally:
        lazyres.close(owner)


@contextlib.contextmanager
def store_of(served):
    with lazyres.serve(served, authkey=KEY) as server, store_at(server.address) as store:
        yield store


class Everything(lazyres.LazyDataset):
    def options(self):
        return {"authkey": KEY}

    store = lazyres.object_store(lambda self: self.url, authkey=KEY)
    rows = lazyres.h5_array(lambda self: f"{self.url}/f.h5", "features", storage_options=options)
    file = lazyres.h5_file(lambda self: f"{self.url}/f.h5", storage_options=options)
    labels = lazyres.pickle_dict(lambda self: f"{self.url}/labels.pkl", storage_options=options)

    def __init__(self, url):
        self.url = url

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        rows = self.rows[i].tolist(), self.file["features"][i].tolist()
        return self.store.read("data", i, i + 9), self.labels[i], *rows


def test_every_field_reads_what_the_command_serves(tmp_path, quick_start_method):
    name = str(tmp_path / "served") if WINDOWS else "at 12:00"  # with a colon either way
    root = tmp_path / name / "é"
    root.mkdir(parents=True)
    (root / "data").write_bytes(DATA)
    (root / "labels.pkl").write_bytes(pickle.dumps({i: -i for i in range(16)}))
    with h5py.File(root / "f.h5", "w") as file:
        file["features"] = FEATURES
    with server_process(name, cwd=tmp_path) as (_, address):
        dataset = lazyres.Concurrent(Everything(f"lazyres://{address}/é"))
        expected = [(DATA[i : i + 9], -i, *[FEATURES[i].tolist()] * 2) for i in range(16)]
        assert epoch(loader(dataset, quick_start_method)) == expected


class Watched(ServedFolder):
    """Notes where each read starts, and runs `before[n]` ahead of the nth."""

    def __init__(self, root, before=()):
        super().__init__(root)
        self.starts, self.before = [], dict(before)

    def get_file_range(self, path, start, stop):
        self.starts.append(start)
        self.before.get(len(self.starts), lambda: None)()
        return super().get_file_range(path, start, stop)


class Cached(lazyres.LazyDataset):
    store = lazyres.object_store(lambda self: self.url, cache="1MB")
    rows = lazyres.h5_array(lambda self: f"{self.url}/f.h5", "features", cache="1MB")

    def __init__(self, address):
        self.url = f"lazyres://{address}"

    def __len__(self):
        return len(FEATURES)

    def __getitem__(self, i):
        return self.store["data"], self.rows[i].tolist()


def test_cache_spares_the_line_until_the_files_are_replaced(root, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYRES_AUTHKEY", KEY)
    monkeypatch.setenv("LAZYRES_CACHE_DIR", str(tmp_path / "cache"))
    served = Watched(root)
    with lazyres.serve(served) as server:
        dataset = Cached(server.address)
        for data, features in [(DATA, FEATURES), (DATA[::-1], -FEATURES)]:
            (root / "data").write_bytes(data)
            with h5py.File(root / "f.h5", "w") as file:
                file["features"] = features
            expected = [(data, row) for row in features.tolist()]
            assert [dataset[i] for i in range(len(dataset))] == expected
            served.starts.clear()
            samples = epoch(loader(lazyres.Concurrent(dataset), "spawn" if WINDOWS else "fork"))
            assert (samples, served.starts) == (expected, [])
            lazyres.close(dataset)


@pytest.fixture
def small_messages(monkeypatch):
    monkeypatch.setattr("lazyres._storage.served.MAX_READ_BYTES", 300)
    monkeypatch.setattr("lazyres._storage.served.PAGE_NAMES", 2)


def test_large_file_and_folder_come_in_pieces(root, small_messages):
    odd = "\udcff is not UTF-8" if LINUX else "雪"
    names = sorted(["data", "a b", "a c", odd, *map(str, range(5))])
    for name in names:
        (root / name).touch()
    served = Watched(root)
    with store_of(served) as store:
        assert (store["data"], served.starts) == (DATA, [0, 300, 600, 900])
        assert [store.read("data", 50, stop) for stop in (650, 2000)] == [DATA[50:650], DATA[50:]]
        assert store.list() == names


def test_pieces_of_two_versions_are_never_mixed(root, small_messages):
    def replace():
        (root / "new").write_bytes(DATA[::-1])
        os.replace(root / "new", root / "data")

    with store_of(Watched(root, {3: replace})) as store:
        assert store["data"] == DATA[::-1]


def test_read_goes_on_from_the_piece_that_failed(root, small_messages):
    def fail():
        raise OSError("Stale file handle")

    served = Watched(root, {3: fail})
    with store_of(served) as store:
        assert (store["data"], served.starts) == (DATA, [0, 300, 600, 600, 900])


def test_new_content_with_the_old_size_time_and_inode_is_another_version(root, monkeypatch):
    monkeypatch.setenv("LAZYRES_AUTHKEY", KEY)
    path = root / "data"
    old = path.stat()
    changed_at = change_time(path)
    with serve_folder(root) as server, file_at(f"lazyres://{server.address}/data") as file:
        while change_time(path) == changed_at:
            path.write_bytes(DATA[::-1])
            os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
        with pytest.raises(lazyres.ChangedError):
            file.read(0, 9)


def test_restart_is_waited_for_and_keeps_versions(root, monkeypatch):
    servers, sleeps = [serve_folder(root, authkey=KEY)], []
    address = servers[0].address

    def sleep(seconds):
        sleeps.append(seconds)
        if len(sleeps) == 15:
            servers.append(serve_folder(root, address, authkey=KEY))

    replace_backoff(monkeypatch, sleep)
    with file_at(f"lazyres://{address}/data", {"authkey": KEY}) as file:
        servers[0].close()
        assert file.read(5, 50) == DATA[5:50]
        servers[1].close()
        with serve_folder(root, address, authkey=KEY):  # a dead idle connection
            assert (file.read(0, 5), len(sleeps)) == (DATA[:5], 15)


def assert_fails(store, kind, match):
    for ask in (store.get, store.__contains__, store.list, lambda key: store.list(f"{key}/")):
        with pytest.raises(kind, match=match) as caught:
            ask("data")
        assert not isinstance(caught.value, FileNotFoundError)


def test_outage_is_never_a_missing_key_or_an_empty_listing(root):
    with (
        serve_folder(root, authkey=KEY) as server,
        store_at(server.address) as store,
    ):
        assert store["data"] == DATA
        root.rename(root.with_name("unmounted"))
        assert_fails(store, OSError, "The server cannot read lazyres://")
        server.close()
        assert_fails(store, ConnectionError, "any tunnel")


@pytest.mark.parametrize("is_slow", [True, False])
def test_timeout_is_for_silence_and_not_for_a_slow_line(monkeypatch, is_slow):
    def trickle(sock):
        channel = greet(sock)
        channel.reader.read(CALL_ID.size)
        codec.decode(channel.reader, 1000)
        (reply,) = codec.encode((True, (DATA * 8, 8000, "tag")), 9000).parts
        for start in range(0, len(reply) if is_slow else 1, 400):
            time.sleep(0.06)
            channel.send([reply[start : start + 400]])
        channel.reader.read(1)

    monkeypatch.setattr(ServedBackend, "policy", retry.RetryPolicy(1, 1.0 if is_slow else 0.2))
    with fake_server(trickle) as address, store_at(address) as store:
        if is_slow:
            assert store["data"] == DATA * 8
        else:
            with pytest.raises(ConnectionError, match="timed out"):
                store["data"]


def test_full_server_counts_as_throttling(counts):
    def full(sock):
        greet(sock, has_room=False)

    with fake_server(full) as address, store_at(address) as store:
        with pytest.raises(ConnectionError, match="max_connections"):
            store["data"]
        assert counts.throttles == ServedBackend.policy.attempts


def test_server_of_an_object_is_said_to_have_no_files():
    with store_of(Store()) as store:
        assert_fails(store, OSError, "serves an object, and not files")


def test_folder_is_read_side_by_side(root):
    barrier = threading.Barrier(4, timeout=30)
    served = Watched(root, dict.fromkeys(range(1, 5), barrier.wait))
    with store_of(served) as store, ThreadPoolExecutor(4) as pool:
        pieces = list(pool.map(lambda start: store.read("data", start, 9), range(4)))
    assert pieces == [DATA[start:9] for start in range(4)]
    assert not barrier.broken


@posix_only("symbolic links")
@pytest.mark.parametrize(
    ("target", "named"),
    [
        ("../..", "leads out"),
        ("/no such disk", "leads out"),
        ("none", "nothing"),
        ("cats", "nothing"),
    ],
)
def test_listing_with_a_link_that_cannot_be_served_is_an_error(root, target, named):
    (root / "train").mkdir()
    (root / "train/cats").symlink_to(target)
    with store_of(ServedFolder(root)) as store:
        with pytest.raises(PermissionError, match=named) as caught:
            store.list()
        assert "'train/cats'" in str(caught.value)
        assert (store.list("da"), store["data"]) == (["data"], DATA)


def test_refusals_are_explained_at_once(root, monkeypatch):
    replace_backoff(monkeypatch, lambda seconds: pytest.fail("a retry"))
    with serve_folder(root, authkey=KEY) as server:
        with store_at(server.address, authkey="another") as store:
            assert_fails(store, PermissionError, "same authkey")
        with store_at(server.address, "/none") as store, pytest.raises(OSError, match="not found"):
            store.list()
        with store_at(server.address, "/") as store:
            assert (
                store.get(f"/{root.relative_to(root.anchor).as_posix()}/data"),
                store.list("/"),
            ) == (None, [])
            if WINDOWS:
                with pytest.raises(PermissionError, match="is refused: the server runs on Windows"):
                    store["data:stream"]
            else:
                (root / "out").symlink_to(__file__)
                with pytest.raises(PermissionError, match="/out is refused: a link leads out"):
                    store["out"]


@pytest.mark.parametrize(
    ("rest", "options", "named"),
    [
        ("127.0.0.1/data", {}, "HOST:PORT"),
        ("secret@{}", {}, "LAZYRES_AUTHKEY"),
        ("{}/../beside", {}, "relative to the served folder"),
        ("{}//home/data", {}, "relative to the served folder"),
        ("{}", {"authkey": ""}, "need a key"),
        ("{}", {"key": "secret"}, "authkey, but not key"),
    ],
)
def test_bad_url_or_option_is_explained(rest, options, named):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        rest = rest.format(f"127.0.0.1:{unused.getsockname()[1]}")
        with (
            pytest.raises((ValueError, TypeError), match=named) as caught,
            store_at(rest, **options),
        ):
            pass
    assert "secret@" not in str(caught.value)
