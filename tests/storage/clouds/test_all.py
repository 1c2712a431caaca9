"""`gs://`, `az://` and `hf://`, alike, against the stand-ins of `testbed`."""

import io
import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest

import lazyres
from testbed.clouds import Azure, Google, Hub
from tests.support import ROOT, epoch, eventually, loader, shown
from tests.support.servers import owner_of

pytestmark = pytest.mark.versions

DATA = bytes(range(256)) * 40
OBJECTS = {
    "a": b"plain",
    "a b+c%20&d": b"quoted",
    "a#1": b"no fragment",
    "a?b": b"no query",
    "data": DATA,
    "empty": b"",
    "sub/deep/b": b"deep",
    "sub/a": b"sub",
    "subway": b"subway",
    "é/ü": b"accents",
}
ROWS = np.arange(16 * 300, dtype="float32").reshape(16, 300)


def on(*kinds):
    return pytest.mark.parametrize("cloud", kinds, indirect=True)


def h5_bytes(rows):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.create_dataset("rows", data=rows, chunks=(1, 300), compression="gzip")
    return buffer.getvalue()


def fill(cloud):
    for key, data in OBJECTS.items():
        cloud.put(f"root/{key}", data)
    cloud.put("rooted/outside", b"no")
    cloud.put("rows.h5", h5_bytes(ROWS))
    return cloud


@pytest.fixture(params=[Google, Azure, Hub])
def cloud(request):
    with request.param() as cloud:
        yield fill(cloud)


@pytest.fixture
def store(cloud, value_of):
    return value_of(lazyres.object_store(f"{cloud.url}/root", **cloud.options))


def test_keys_reach_the_objects_that_they_name(store):
    assert {key: store[key] for key in OBJECTS} == OBJECTS
    assert {key: store.size(key) for key in OBJECTS} == {k: len(v) for k, v in OBJECTS.items()}
    assert store.read_many(OBJECTS) == list(OBJECTS.values())


def test_listings_are_complete_and_current(cloud, store):
    assert list(store) == sorted(OBJECTS)
    assert store.list("sub") == ["sub/a", "sub/deep/b", "subway"]
    assert store.list("none/") == store.list("data/") == []
    cloud.put("root/sub/deep/new", b"new")
    cloud.delete("root/sub/a")
    assert store["sub/deep/new"] == b"new"
    assert "sub/a" not in store
    assert store.list("sub/") == ["sub/deep/b", "sub/deep/new"]
    assert store.list("sub") == ["sub/deep/b", "sub/deep/new", "subway"]


def test_whole_bucket_is_a_store(cloud, value_of):
    store = value_of(lazyres.object_store(cloud.url, **cloud.options))
    assert list(store) == sorted(cloud.blobs)
    assert store["root/a"] == b"plain"


@on(Google, Azure)
def test_folder_markers_are_no_keys_and_hide_none(cloud, store):
    cloud.put("root", b"an object with the folder's name")
    cloud.put("root/", b"")
    cloud.put("root/sub/", b"")
    if isinstance(cloud, Azure):
        cloud.put("root/é", b"", hdi_isfolder="true")
    assert list(store) == sorted(OBJECTS)


def test_a_misspelt_option_is_an_error(cloud, store_on):
    assert store_on(cloud, use_listings_cache=False)["root/a"] == b"plain"
    with pytest.raises(TypeError, match=f"'cahce' is not an option of {cloud.url}"):
        store_on(cloud, cahce="9MB")


def test_a_url_that_went_through_pathlib_is_an_error():
    with pytest.raises(ValueError, match="starts with gs://"):
        lazyres.mount(Path("gs://bucket/root"))


def test_ranges_are_slices(store):
    for start, stop in [(0, 1), (5, 300), (9000, None), (-7, None), (10000, 99999), (99999, None)]:
        assert store.read("data", start, stop) == DATA[start:stop]
    assert store.read("empty", 0, 5) == b""


@pytest.mark.parametrize("key", ["none", "sub", "a#2", "../rooted/outside"])
def test_missing_key(store, key):
    assert key not in store
    for read in (store.read, store.size, lambda key: store.read(key, 1, 2)):
        with pytest.raises(KeyError, match="/root/"):
            read(key)


@pytest.mark.parametrize("mistake", ["2/root", "/ruut"], ids=["bucket", "prefix"])
def test_mistyped_url_is_an_error_and_no_empty_store(cloud, value_of, mistake):
    field = lazyres.object_store(cloud.url + mistake, **cloud.options)
    for ask in (list, lambda store: store.list("sub/"), lambda store: store.get("a")):
        with pytest.raises(FileNotFoundError, match=r"nothing below|does not exist|is not found"):
            ask(value_of(field))


@on(Google, Azure)
def test_mount_leaves_out_only_an_empty_object_that_is_named_like_a_folder(cloud):
    cloud.put("root/sub", b"")
    assert os.path.isdir(lazyres.mount(f"{cloud.url}/root", **cloud.options) + "/sub")
    cloud.put("root/sub", b"data")
    with pytest.raises(OSError, match="'sub', because a folder has the same name"):
        lazyres.mount(f"{cloud.url}/root", **cloud.options)


@pytest.mark.parametrize("fault", [503, "hang up"])
def test_short_outage_changes_nothing(cloud, value_of, no_backoff, fault):
    def despite_faults(action):
        cloud.faults = iter([fault] * 7)
        return action()

    field, state = lazyres.object_store(f"{cloud.url}/root", **cloud.options), random.getstate()
    store = despite_faults(lambda: value_of(field))
    assert despite_faults(lambda: store["data"]) == DATA
    assert despite_faults(lambda: store.read("data", 3, 9)) == DATA[3:9]
    assert despite_faults(store.list) == sorted(OBJECTS)
    assert random.getstate() == state


def is_skipped(error):
    """Whether `max_failures` replaces a sample that raises `error`."""

    class FirstFails:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index == 0:
                raise error
            return index

    try:
        lazyres.Concurrent(FirstFails(), max_failures=100).__getitems__(range(8))
    except type(error):
        return False
    return True


def test_missing_key_is_a_bad_sample(store):
    with pytest.raises(KeyError) as caught:
        store["no such key"]
    assert is_skipped(caught.value)


@pytest.mark.parametrize("fault", [503, "hang up", 401, 403])
def test_outage_or_refusal_is_no_missing_key_and_no_bad_sample(cloud, store, no_backoff, fault):
    cloud.faults = itertools.repeat(fault)
    for action in (lambda: store["a"], lambda: "a" in store, store.list):
        with pytest.raises(OSError, match=cloud.url) as caught:
            action()
        assert not is_skipped(caught.value), shown(caught.value)
        assert not isinstance(caught.value, KeyError | FileNotFoundError)


def test_listing_that_fails_halfway_is_an_error(cloud, store, no_backoff):
    cloud.page_size = 4
    cloud.faults = itertools.chain([None], itertools.repeat(500))
    with pytest.raises(ConnectionError, match="500"):
        store.list()


def test_store_reads_a_replaced_object_anew(cloud, store):
    assert (store.list("da"), store["data"], store.size("data")) == (["data"], DATA, len(DATA))
    cloud.put("root/data", b"shorter")
    assert (store["data"], store.read("data", 5), store.size("data")) == (b"shorter", b"er", 7)


@pytest.mark.parametrize("new", [h5_bytes(ROWS[::-1]), b"short"], ids=["alike", "shorter"])
def test_array_keeps_to_its_version(cloud, value_of, new):
    rows = value_of(lazyres.h5_array(f"{cloud.url}/rows.h5", "rows", storage_options=cloud.options))
    assert (rows[3] == ROWS[3]).all()
    cloud.put("rows.h5", new)
    if isinstance(cloud, Hub):  # which still serves the old content
        assert (rows[12] == ROWS[12]).all()
    else:
        with pytest.raises(lazyres.ChangedError):
            rows[12]


def test_cache_serves_a_second_pass_until_it_is_closed(cloud, tmp_path):
    url = f"{cloud.url}/root"
    owner = owner_of(lazyres.object_store(url, cache="9MB", cache_dir=tmp_path, **cloud.options))
    assert {key: owner.value[key] for key in OBJECTS} == OBJECTS
    cloud.put("root/a", b"other")
    cloud.requests.clear()
    assert {key: owner.value[key] for key in OBJECTS} == OBJECTS
    assert cloud.requests == []
    lazyres.close(owner)
    assert (owner.value["a"], owner.value["data"]) == (b"other", DATA)
    lazyres.close(owner)


def test_cache_tells_azure_accounts_from_the_environment_apart(value_of, tmp_path, monkeypatch):
    for data in (b"first", b"other"):
        with Azure() as cloud:
            cloud.put("a", data)
            account = cloud.options["connection_string"]
            monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", account)
            store = value_of(lazyres.object_store(cloud.url, cache="9MB", cache_dir=tmp_path))
            assert store["a"] == data


def test_close_hangs_up(cloud):
    owner = owner_of(lazyres.object_store(cloud.url, **cloud.options))
    assert owner.value["root/a"] == b"plain"
    assert cloud.connections
    lazyres.close(owner)
    eventually(lambda: not cloud.connections)


def test_mount(cloud):
    root = lazyres.mount(f"{cloud.url}/root/sub", **cloud.options)
    with open(f"{root}/deep/b", "rb") as file:
        assert file.read() == b"deep"


@on(Google, Azure)
def test_chained_url(cloud, value_of, tmp_path):
    options = {cloud.url[:2]: cloud.options, "simplecache": {"cache_storage": str(tmp_path)}}
    store = value_of(lazyres.object_store(f"simplecache::{cloud.url}/root", **options))
    assert {key: store[key] for key in store} == OBJECTS


@on(Hub)
@pytest.mark.parametrize("url", ["hf://datasets/user/data@main", "hf://buckets/user/data"])
def test_hub_revision_and_bucket(cloud, value_of, url):
    import huggingface_hub

    if "buckets" in url and not hasattr(huggingface_hub, "bucket_info"):
        pytest.skip("needs a huggingface_hub that has buckets")
    store = value_of(lazyres.object_store(f"{url}/root", **cloud.options))
    assert {key: store[key] for key in store} == OBJECTS


class Samples(lazyres.LazyDataset):
    """Reads an object and a row from each of the clouds."""

    def __init__(self, clouds):
        self.sources = [Source(cloud.url, cloud.options) for cloud in clouds]

    def __len__(self):
        return len(OBJECTS)

    def __getitem__(self, i):
        key = sorted(OBJECTS)[i]
        return [(source.store[key], source.rows[i].tolist()) for source in self.sources]


class Source:
    rows = lazyres.h5_array(
        lambda self: f"{self.url}/rows.h5", "rows", storage_options=lambda self: self.options
    )

    def __init__(self, url, options):
        self.url, self.options = url, options
        self.store = lazyres.per_worker(lazyres.object_store(f"{url}/root", **options))


def test_workers_read_after_their_parent_has(start_method):
    with Google() as google, Azure() as azure, Hub() as hub:
        samples = Samples(map(fill, (google, azure, hub)))
        expected = [[(OBJECTS[key], ROWS[i].tolist())] * 3 for i, key in enumerate(sorted(OBJECTS))]
        assert samples[0] == expected[0]
        assert epoch(loader(lazyres.Concurrent(samples), start_method)) == expected
        assert samples[4] == expected[4]


@on(Azure)
def test_a_chain_leaves_the_users_own_filesystem_working(cloud, value_of):
    url, options = f"simplecache::{cloud.url}/root", {"az": dict(cloud.options)}
    assert value_of(lazyres.object_store(url, **options))["a"] == b"plain"
    assert fsspec.filesystem("az", **cloud.options).cat_file(f"{cloud.url}/root/a") == b"plain"


def test_missing_client_names_its_extra():
    script = """if True:
        import sys, lazyres
        sys.modules.update(gcsfs=None, adlfs=None, huggingface_hub=None)
        for url in sys.argv[1:]:
            try:
                lazyres.per_worker(lazyres.object_store(url))["key"]
            except ModuleNotFoundError as error:
                print(error)
    """
    urls = {"gs://b": "gs", "az://b": "az", "hf://u/d": "hf", "zip://::abfs://b/a.zip": "az"}
    command = [sys.executable, "-c", script, *urls]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [line.partition("lazyres[")[2][:2] for line in lines] == list(urls.values())


@pytest.mark.parametrize("chain", ["simplecache::file://{}/root", "dir://root::file://{}"])
def test_keys_of_a_local_folder_use_slashes_and_stay_inside(chain, value_of, tmp_path):
    (tmp_path / "root" / "sub").mkdir(parents=True)
    (tmp_path / "root" / "sub" / "a").write_bytes(b"inside")
    (tmp_path / "secret").write_bytes(b"outside")
    store = value_of(lazyres.object_store(chain.format(tmp_path.as_posix())))
    assert dict(store) == {"sub/a": b"inside"}
    for key in ("../secret", "..\\secret", "sub\\..\\..\\secret", str(tmp_path / "secret")):
        assert key not in store
        with pytest.raises(KeyError):
            store[key]
    assert store.list("../") == store.list("..\\/") == store.list("sub\\..\\../") == []


def test_backslash_cannot_lead_out_where_the_filesystem_takes_it_for_a_slash(value_of):
    fsspec.filesystem("memory").pipe_file("/slashes/root/..\\secret", b"outside, on Windows")
    assert "..\\secret" not in value_of(lazyres.object_store("memory://slashes/root"))
