"""What holds on every backend: ranges, versions, odd keys, listings and faults.

A new backend gets a line in `place`.
"""

import dataclasses
import os
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest

import lazyres
from lazyres._os.confined import is_special
from lazyres._storage.retry import Transient
from testbed import slow_s3
from tests.support.archives import archive_of, below, members
from tests.support.buckets import ODD_KEYS, content
from tests.support.servers import hub, owner_of
from tests.support.storage import (
    file_at,
    reader_at,
    replace_backoff,
    serve_folder,
    set_retry_policy,
)

pytestmark = [pytest.mark.usefixtures("no_backoff"), pytest.mark.versions]

DATA = content("data")
OBJECTS = {
    **{key: content(key, 10) for key in ODD_KEYS if "//" not in key and not is_special(key)},
    "Pair_1/a": b"1a",
    "Pair_1/deep/b": b"1b",
    "Pair_10/a": b"10a",
    "data": DATA,
    "empty": b"",
}
OWN_CLIENT = ["s3", "http", "hub"]
NETWORKED = [*OWN_CLIENT, "fsspec http", "simplecache", "filecache"]
UNCACHED = [*OWN_CLIENT, "fsspec http", "folder", "memory", "served"]


def on(kinds):
    return pytest.mark.parametrize("place", kinds, indirect=True)


@dataclasses.dataclass
class Place:
    url: str
    options: dict
    folder: Path

    def write(self, key, data, seconds=1):
        if self.url.startswith("memory"):
            return fsspec.filesystem("memory").pipe_file(f"{self.url}/{key}", data)
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / key).write_bytes(data)
        return os.utime(self.folder / key, (seconds, seconds))

    def file(self, key):
        return file_at(f"{self.url}/{key}", self.options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("s3")


@pytest.fixture(scope="module")
def server(root):
    with slow_s3.running(root, indexes=True) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def served(root):
    with serve_folder(root, authkey="key") as server:
        yield server


@pytest.fixture(params=[*NETWORKED, "folder", "memory", "served"])
def place(request, root, server, served, serve, tmp_path):
    bucket = root / uuid.uuid4().hex
    web = f"{server.url}/{bucket.name}"
    cache = {"cache_storage": str(tmp_path)}
    base, options = {
        "s3": (f"s3://{bucket.name}", {"endpoint_url": server.url}),
        "http": (web, {}),
        "hub": ("hf://datasets/u/d", {"endpoint": serve(hub(bucket, web)).url, "token": False}),
        "fsspec http": (web, {"client_kwargs": {}}),
        "simplecache": (f"simplecache::{web}", {"simplecache": cache}),
        "filecache": (f"filecache::{web}", {"filecache": cache}),
        "folder": (str(bucket), {}),
        "memory": (f"memory://{bucket.name}", {}),
        "served": (f"lazyres://{served.address}/{bucket.name}", {"authkey": "key"}),
    }[request.param]
    Place(base, options, bucket).write("rooted/outside", b"no")
    place = Place(f"{base}/root", options, bucket / "root")
    for key, data in OBJECTS.items():
        place.write(key, data)
    return place


@pytest.fixture
def store(place):
    owner = owner_of(lazyres.object_store(place.url, **place.options))
    yield owner.value
    lazyres.close(owner)


def cost(server, action):
    before = server.stats()
    action()
    return server.stats() - before


@on(UNCACHED)
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_is_a_folder(place, kind):
    files = members(3)
    place.write(f"packed/data.{kind}", archive_of(kind, below("inner", files)))
    owner = owner_of(lazyres.object_store(f"{place.url}/packed/data.{kind}/inner", **place.options))
    assert dict(owner.value) == files
    owner = owner_of(lazyres.object_store(f"{place.url}/packed", archives=True, **place.options))
    assert dict(owner.value) == below(f"data.{kind}/inner", files)


def test_keys_reach_the_objects_that_they_name(store):
    assert isinstance(store, lazyres.ObjectStore)
    assert {key: store[key] for key in OBJECTS} == OBJECTS
    assert all(key in store for key in OBJECTS)
    assert store.read_many(reversed(OBJECTS)) == list(reversed(OBJECTS.values()))


def test_listings_are_sorted_and_complete(store):
    assert (list(store), len(store)) == (sorted(OBJECTS), len(OBJECTS))
    assert store.list("Pair_1/") == ["Pair_1/a", "Pair_1/deep/b"]
    assert store.list("Pair_1") == ["Pair_1/a", "Pair_1/deep/b", "Pair_10/a"]
    assert store.list("Pair_1/d") == ["Pair_1/deep/b"]
    assert store.list("é/") == ["é/ü"]
    assert store.list("none/") == store.list("data/") == store.list("../") == []


def test_store_with_nothing_below_its_url_is_an_error(place):
    owner = owner_of(lazyres.object_store(f"{place.url}/mistyped", **place.options))
    questions = [list, len, lambda store: store.list("Pair_1/")]
    if "http://" not in place.url:  # a web server may have files, and no page that links to them
        questions += [lambda store: store.get("data"), lambda store: "data" in store]
    for ask in questions:
        with pytest.raises(OSError, match="mistyped"):
            ask(owner.value)


def test_prefix_without_keys_is_no_error_in_a_store_that_has_some(store):
    assert store.list("none/") == []


@on(["s3", "served"])
def test_listed_version_is_the_one_that_reads_get(place):
    with reader_at(place.url, place.options) as reader:
        assert {key: reader.read(key, version=v) for key, v in reader.list("")} == OBJECTS


def test_ranges_are_slices(store):
    for key in ("a b", "empty"):
        for start in (None, 0, 3, 10, 99, -4, -99):
            for stop in (None, 0, 3, 99, -2):
                assert store.read(key, start, stop) == OBJECTS[key][start:stop], (key, start, stop)


def test_what_is_not_an_object_is_a_key_error_with_its_url(store, place):
    for key in ("gone", "Pair_1", "Pair_1/", "", "empty/x", "../rooted/outside"):
        assert (key in store, store.get(key)) == (False, None)
        with pytest.raises(KeyError, match=f"root/{key}"):
            store.read(key, 2, 2)
    with pytest.raises(KeyError, match="root/gone'"):
        store.read_many(["empty", "gone", "gone too"])
    with pytest.raises(FileNotFoundError, match=r"root[/\\]+gone"), place.file("gone"):
        pass


def test_file_gives_exact_ranges(place):
    with place.file("data") as file:
        assert [file.read(i, i + 99) for i in range(9)] == [DATA[i : i + 99] for i in range(9)]
        file.readinto(array := np.empty((2, 3), ">f4"), 5)
        assert (array.tobytes(), b"".join(file.pieces())) == (DATA[5:29], DATA)
        with pytest.raises(OSError, match="data is cut off"):
            file.readinto(array, len(DATA) - 9)
    with place.file("empty") as file:
        assert (file.size, list(file.pieces())) == (0, [])


@on(UNCACHED)
@pytest.mark.parametrize("size", [len(DATA), 5])
def test_file_never_gives_another_version(place, size):
    with place.file("data") as file:
        place.write("data", content("another", size), seconds=2)
        for start, stop in [(0, 9), (100, 109), (0, len(DATA))]:
            with pytest.raises(lazyres.ChangedError, match=r"root.data changed"):
                file.read(start, stop)
    with place.file("data") as again:
        assert (again.identity, again.read(0, 5)) == (file.identity, content("another", size)[:5])
        with pytest.raises(lazyres.ChangedError):
            again.require_version(file.version)


@on([*OWN_CLIENT, "fsspec http"])
def test_about_the_wanted_bytes_move(place, server):
    place.write("large", content("large", 8 << 20))
    with place.file("large") as file:
        moved = cost(server, lambda: [file.read(i << 16, (i << 16) + 4096) for i in range(20)])
    assert moved["bytes"] == 20 * 4096


@on(NETWORKED)
@pytest.mark.parametrize("fault", ["503", "reset", "truncate"])
def test_faults_change_no_result(store, server, fault):
    for key in ("data", "a b"):
        # The pattern lets a cache's own requests pass too, so that its download is hit.
        server.fail_next(fault, "", fault)
        assert [store[key] for _ in range(3)] == [OBJECTS[key]] * 3
        server.fail_next(fault, fault)
        assert key in store
        while cost(server, lambda: "gone" in store)[f"fault_{fault}"]:
            pass
    server.fail_next(fault)
    assert store.list("Pair_1") == ["Pair_1/a", "Pair_1/deep/b", "Pair_10/a"]
    assert store.read("data", 5, 900) == DATA[5:900]


@on(NETWORKED)
@pytest.mark.parametrize("fault", ["503", "reset"])
def test_outage_is_never_a_missing_key_or_a_short_listing(store, place, server, fault):
    questions = [store.get, store.__contains__, lambda key: store.read(key, 1, 3)]
    questions.append(lambda key: place.file(key).__enter__())
    if not place.url.startswith("hf"):  # the Hub's listings do not come from this server
        questions.append(store.list)
    with server.outage(fault):
        for ask in questions:
            with pytest.raises(Exception) as caught:  # noqa: PT011
                ask("data")
            assert not isinstance(caught.value, KeyError | FileNotFoundError | Transient)
    assert store["data"] == DATA


@on(["http", "fsspec http", "simplecache"])
def test_listing_that_fails_in_a_subfolder_is_an_error(store, server):
    server.fail_next("", *["503"] * 10)
    with pytest.raises(Exception, match="503"):
        store.list()


@on(NETWORKED)
def test_retry_after_is_obeyed(store, server, monkeypatch):
    sleeps = []
    replace_backoff(monkeypatch, sleeps.append)
    server.fail_next("429", "429", "429")
    assert store["data"] == DATA
    assert sleeps[0] == 1


@on(OWN_CLIENT)
def test_body_that_breaks_off_goes_on_where_it_stopped(store, server):
    server.fail_next("truncate", "truncate")
    before = server.stats()["bytes"]
    assert (store["data"], server.stats()["bytes"] - before) == (DATA, len(DATA))


@pytest.fixture
def short_timeout(monkeypatch):
    set_retry_policy(monkeypatch, attempts=3, timeout=0.2)


@on(OWN_CLIENT)
@pytest.mark.parametrize("fault", ["stall", "drip"])
def test_body_that_stalls_or_drips_ends_in_an_error(short_timeout, store, server, fault):
    with server.outage(fault), pytest.raises(Exception, match=r"root/data.*(time|bytes a second)"):
        store["data"]
