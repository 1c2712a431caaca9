"""`gs://` and `az://` are read as S3 is: what a read costs, and what it survives."""

import gzip
import itertools
import json
import os
import pickle
import random
from pathlib import Path

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyres
from lazyres._storage import schemes
from testbed.clouds import Azure, Google, Hub
from tests.support.archives import zip_of
from tests.support.servers import owner_of, scripted_server
from tests.support.storage import set_retry_policy

pytestmark = pytest.mark.versions

SMALL = random.Random(0).randbytes(100_000)
LARGE = random.Random(1).randbytes(1_000_000)
LABELS = {f"{number}.jpg": number for number in range(1000)}


@pytest.fixture(params=[Google, Azure])
def cloud(request):
    with request.param() as cloud:
        cloud.put("small", SMALL)
        cloud.put("large", LARGE)
        yield cloud


def downloads(cloud):
    """The requests that may move an object's bytes."""
    wanted = "alt=media" if isinstance(cloud, Google) else "/bucket/"
    return [request for request in cloud.requests if wanted in request]


def test_the_services_own_client_reads_the_stand_in_alike(cloud, store_on):
    for number in range(30):
        cloud.put(f"many/{number}", b"x")
    cloud.page_size = 7
    fs = fsspec.filesystem(cloud.url[:2], skip_instance_cache=True, **cloud.options)
    store = store_on(cloud)
    assert fs.cat_file("bucket/small", 5, 50) == store.read("small", 5, 50) == SMALL[5:50]
    assert fs.find("bucket/many") == [f"bucket/{key}" for key in store.list("many/")]
    assert len(store) == 32


@pytest.mark.parametrize("cache", [None, "9MB"])
def test_a_small_mounted_file_is_one_request_and_its_size_none(cloud, cache):
    root = lazyres.mount(cloud.url, cache=cache, **cloud.options)
    cloud.requests.clear()
    assert os.path.getsize(f"{root}/large") == len(LARGE)
    assert Path(root, "small").read_bytes() == SMALL
    assert len(cloud.requests) == 1
    assert Path(root, "large").read_bytes() == LARGE
    assert downloads(cloud) == cloud.requests


def test_an_archive_is_a_folder(cloud):
    cloud.put("data.zip", zip_of({"small": SMALL}))
    root = lazyres.mount(f"{cloud.url}/data.zip", **cloud.options)
    cloud.requests.clear()
    assert Path(root, "small").read_bytes() == SMALL
    assert len(cloud.requests) == 1
    root = lazyres.mount(cloud.url, archives=True, **cloud.options)
    assert Path(root, "data.zip/small").read_bytes() == SMALL


def test_a_mounted_file_that_was_replaced_is_an_error(cloud):
    root = lazyres.mount(cloud.url, **cloud.options)
    cloud.put("large", LARGE[::-1])
    with pytest.raises(lazyres.ChangedError, match="large"):
        Path(root, "large").read_bytes()


def test_a_listing_confirms_the_cache_for_a_new_dataset(cloud, store_on, tmp_path):
    options = {"cache": "9MB", "cache_dir": tmp_path}
    assert dict(store_on(cloud, **options)) == {"small": SMALL, "large": LARGE}
    cloud.put("small", b"new")
    cloud.requests.clear()
    assert dict(store_on(cloud, **options)) == {"small": b"new", "large": LARGE}
    assert not any("large" in request for request in cloud.requests)


def test_reads_that_were_cached_through_fsspec_are_hits(cloud, tmp_path, monkeypatch, counts):
    options = {"cache": "9MB", "cache_dir": tmp_path, **cloud.options}
    with monkeypatch.context() as patch:
        patch.delitem(schemes._SCHEMES, cloud.url[:2])
        earlier = owner_of(lazyres.object_store(cloud.url, **options))
        assert earlier.value["small"] == SMALL
        assert earlier.value.read("large", 0, 600_000) == LARGE[:600_000]
        lazyres.close(earlier)

    before = counts.bytes
    later = owner_of(lazyres.object_store(cloud.url, **options))
    assert later.value["small"] == SMALL
    assert later.value.read("large", 0, 600_000) == LARGE[:600_000]
    root = lazyres.mount(cloud.url, **options)
    with open(f"{root}/large", "rb") as file:
        assert file.read(1000) == LARGE[:1000]
    assert counts.bytes == before
    assert later.value["large"] == LARGE
    assert counts.bytes == before + 400_000


def test_a_dict_that_was_converted_through_fsspec_is_kept(cloud, value_of, tmp_path, monkeypatch):
    def labels():
        url = f"{cloud.url}/labels.pkl"
        return value_of(lazyres.pickle_dict(url, cache_dir=tmp_path, storage_options=cloud.options))

    cloud.put("labels.pkl", pickle.dumps(LABELS))
    with monkeypatch.context() as patch:
        patch.delitem(schemes._SCHEMES, cloud.url[:2])
        assert labels()["7.jpg"] == 7
    (converted,) = tmp_path.glob("*.lazydict")
    assert dict(labels()) == LABELS
    assert list(tmp_path.glob("*.lazydict")) == [converted]
    cloud.put("labels.pkl", pickle.dumps({**LABELS, "7.jpg": 8}))
    assert labels()["7.jpg"] == 8


@pytest.mark.parametrize("fault", ["stall", "truncate", "corrupt", 429])
def test_a_bad_answer_is_asked_for_again(cloud, store_on, monkeypatch, no_backoff, fault):
    set_retry_policy(monkeypatch, timeout=0.3)
    store = store_on(cloud)
    cloud.faults = iter([fault])
    assert store["small"] == SMALL
    assert len(cloud.requests) >= 2
    cloud.faults = iter([fault])
    assert store.list() == ["large", "small"]


def test_the_clients_own_option_sets_the_timeout(cloud, store_on, no_backoff):
    option = "requests_timeout" if isinstance(cloud, Google) else "read_timeout"
    store = store_on(cloud, **{option: 0.02})
    cloud.faults = itertools.repeat("stall")
    with pytest.raises(ConnectionError, match=r"bucket/small.*timed out"):
        store["small"]
    assert len(cloud.requests) == 10


def test_a_late_request_is_hedged(cloud, store_on, counts):
    store = store_on(cloud)
    for _ in range(64):
        store.read("small", 0, 10)
    cloud.faults = iter(["stall"])
    assert store["small"] == SMALL
    assert counts.hedges >= 1
    assert counts.retries == 0


def test_a_large_object_comes_in_ranges_side_by_side(cloud, store_on):
    data = LARGE * 26
    cloud.put("huge", data)
    store = store_on(cloud, hedge=False)
    requests = []
    # On a busy machine the first response may reach a range before that has been asked for.
    while 3 not in requests:
        assert len(requests) < 5, requests
        before = len(cloud.requests)
        assert store["huge"] == data
        requests.append(len(cloud.requests) - before)


def test_a_packed_object_is_unpacked_in_every_way_of_reading(cloud, store_on, value_of):
    plain = pickle.dumps(LABELS)
    packed = gzip.compress(plain)
    cloud.put("labels.pkl", packed, encoding="gzip")
    assert store_on(cloud)["labels.pkl"] == plain
    assert len(cloud.requests) == 1
    assert store_on(cloud).size("labels.pkl") == len(plain)
    assert store_on(cloud).open("labels.pkl").read() == plain
    for start in (0, 10, len(packed) + 10, len(plain) + 10):
        assert store_on(cloud).read("labels.pkl", start, start + 10) == plain[start : start + 10]
    labels = lazyres.pickle_dict(f"{cloud.url}/labels.pkl", storage_options=cloud.options)
    assert dict(value_of(labels)) == LABELS
    mounted = Path(lazyres.mount(cloud.url, **cloud.options), "labels.pkl")
    assert (mounted.read_bytes(), mounted.stat().st_size) == (plain, len(plain))


def test_another_compression_is_an_error_that_names_it(cloud, store_on):
    cloud.put("packed", b"data", encoding="br")
    with pytest.raises(OSError, match="bucket/packed has the Content-Encoding br"):
        store_on(cloud)["packed"]


def test_the_ranges_of_a_packed_file_cost_one_download(cloud, store_on):
    cloud.put("packed", gzip.compress(LARGE, 1), encoding="gzip")
    store = store_on(cloud)
    with store.open("packed") as file:
        cloud.requests.clear()
        for start in range(0, len(LARGE), 100_000):
            file.seek(start)
            assert file.read(10) == LARGE[start : start + 10]
        assert cloud.requests == []
    cloud.put("packed", gzip.compress(b"replaced"), encoding="gzip")
    assert store.read("packed", 2, 7) == b"place"


def test_a_packed_object_is_confirmed_without_its_body(cloud, store_on, tmp_path, counts):
    cloud.put("packed", gzip.compress(SMALL), encoding="gzip")
    assert store_on(cloud, cache="9MB", cache_dir=tmp_path)["packed"] == SMALL
    before = counts.bytes
    assert store_on(cloud, cache="9MB", cache_dir=tmp_path)["packed"] == SMALL
    assert counts.bytes == before


@pytest.mark.parametrize("kind", [Google, Azure, Hub])
def test_a_listing_of_several_real_pages_is_whole(kind, store_on):
    with kind() as cloud:
        keys = sorted(f"class{number % 7}/{number}.jpg" for number in range(2 * kind.page_size + 9))
        for key in keys:
            cloud.put(key, b"")
        cloud.empty_pages = 2
        assert store_on(cloud).list() == keys
        assert len(cloud.requests) <= 7


def test_a_redirect_gets_no_credentials(cloud, store_on, serve):
    elsewhere = serve(lambda request: request.send(200, b"other"))
    cloud.answer = lambda request, *_: request.send(302, b"", {"Location": elsewhere.url})
    with pytest.raises(OSError, match=r"302.*bucket/small"):
        store_on(cloud)["small"]
    assert elsewhere.requests == []


GOOGLE_PAGE = {"kind": "storage#objects", "items": [{"name": "a", "size": "1", "generation": "2"}]}
PAGES = {
    Google: json.dumps(GOOGLE_PAGE),
    Azure: (
        "<?xml version='1.0' encoding='utf-8'?><EnumerationResults><Blobs><Blob><Name>a</Name>"
        "<Properties><Etag>0x1</Etag><Content-Length>1</Content-Length></Properties></Blob>"
        "</Blobs><NextMarker/></EnumerationResults>"
    ),
    Hub: json.dumps([{"type": "file", "path": "a"}]),
}
SCRAPS = ["", "null", "[]", "{}", "1e999", "-1", '"', "<", "<!DOCTYPE a>", "\0", "é", "[" * 5000]


@pytest.mark.parametrize("kind", PAGES)
def test_a_damaged_listing_is_keys_or_an_error_that_names_the_url(kind, value_of, monkeypatch):
    set_retry_policy(monkeypatch, attempts=1)
    whole = PAGES[kind]
    sent = [whole]
    with kind() as cloud, scripted_server(lambda r: r.send(200, sent[0].encode())) as server:
        cloud.endpoint = server.url
        store = value_of(lazyres.object_store(cloud.url, **cloud.options))
        assert store.list() == ["a"]

        @settings(max_examples=150)
        @given(st.integers(0, len(whole)), st.integers(0, 20), st.sampled_from(SCRAPS))
        def check(start, length, scrap):
            sent[0] = whole[:start] + scrap + whole[start + length :]
            try:
                outcome = store.list()
            except OSError as error:
                outcome = str(error)
            assert cloud.url in outcome or isinstance(outcome, list)

        check()
        for length in range(len(whole)):
            sent[0] = whole[:length]
            with pytest.raises(ConnectionError, match=cloud.url):
                store.list()
