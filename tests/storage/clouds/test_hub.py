"""`hf://` within the Hub's quotas: how often a file is resolved, and the API is called."""

import io
import itertools
import pickle
import random
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from torch.utils.data import ConcatDataset

import lazyres
from testbed.clouds import Hub
from tests.support import epoch, in_forked_child, loader
from tests.support.servers import owner_of
from tests.support.storage import replace_backoff

pytestmark = pytest.mark.versions

DATA = random.Random(0).randbytes(600_000)
ROWS = np.arange(200 * 1000).reshape(200, 1000)
SHARDS = 4


@pytest.fixture
def hub():
    with Hub() as hub:
        for number in range(SHARDS):
            hub.put(f"{number}/shard", DATA)
        with h5py.File(buffer := io.BytesIO(), "w") as file:
            file["rows"] = ROWS
        hub.put("rows.h5", buffer.getvalue())
        yield hub


def slices(store, key="0/shard"):
    return b"".join(store.read(key, start, start + 1000) for start in range(0, 20_000, 1000))


def test_a_file_is_resolved_once_for_all_its_ranges(hub, store_on, value_of):
    rows = value_of(lazyres.h5_array(f"{hub.url}/rows.h5", "rows", storage_options=hub.options))
    assert all((rows[i] == ROWS[i]).all() for i in range(0, 200, 10))
    store = store_on(hub)
    assert slices(store) == DATA[:20_000]
    assert store.size("0/shard") == len(DATA)
    assert store.open("0/shard").read() == DATA
    assert (hub.used["resolvers"], hub.used["api"]) == (2, 0)


def test_a_large_file_in_parallel_ranges_is_resolved_once(hub, store_on):
    hub.put("large", DATA * 45)
    assert store_on(hub, hedge=False)["large"] == DATA * 45
    assert hub.used["resolvers"] == 1


class Shard(lazyres.LazyDataset):
    store = lazyres.object_store(
        lambda self: self.url,
        storage_options=lambda self: self.options,
        cache=lambda self: self.cache,
    )

    def __init__(self, hub, number, cache=None):
        self.url = f"{hub.url}/{number}"
        self.options = hub.options
        self.cache = cache

    def __len__(self):
        return 16

    def __getitem__(self, i):
        return self.store.read("shard", 1000 * i, 1000 * i + 1000)


def test_a_file_is_resolved_once_for_all_workers_and_epochs(hub, start_method):
    dataset = ConcatDataset(Shard(hub, number) for number in range(SHARDS))
    batches = loader(lazyres.Concurrent(dataset), start_method)
    for _ in range(1 if start_method == "spawn" else 2):
        assert b"".join(epoch(batches)) == DATA[:16_000] * SHARDS
    assert (hub.used["resolvers"], hub.used["api"]) == (SHARDS, 0)


class MountedShard:
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 16

    def __getitem__(self, i):
        with open(f"{self.root}/0/shard", "rb") as file:
            file.seek(30_000 * i)
            return file.read(30_000)


def test_a_mounted_file_is_resolved_once_for_all_workers(hub, quick_start_method):
    dataset = MountedShard(lazyres.mount(hub.url, **hub.options))
    assert b"".join(epoch(loader(dataset, quick_start_method))) == DATA[:480_000]
    assert (hub.used["resolvers"], hub.used["api"]) == (1, 1)


def test_a_cached_epoch_needs_no_hub(hub, quick_start_method):
    dataset = ConcatDataset(Shard(hub, number, "9MB") for number in range(SHARDS))
    first = epoch(loader(dataset, quick_start_method))
    hub.faults = itertools.repeat(503)
    hub.requests.clear()
    assert epoch(loader(dataset, quick_start_method)) == first
    assert b"".join(first) == DATA[:16_000] * SHARDS
    assert hub.requests == []


class Labels(lazyres.LazyDataset):
    labels = lazyres.pickle_dict(f"{Hub.url}/labels.pkl", storage_options=lambda self: self.options)

    def __init__(self, hub):
        self.options = hub.options

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return self.labels[i]


def test_a_converted_dict_needs_no_hub_in_later_epochs(hub, quick_start_method):
    hub.put("labels.pkl", pickle.dumps({i: -i for i in range(8)}))
    batches = loader(Labels(hub), quick_start_method)
    assert epoch(batches) == [-i for i in range(8)]
    hub.requests.clear()
    assert epoch(batches) == [-i for i in range(8)]
    assert hub.requests == []


def test_a_listing_confirms_the_cache_for_a_new_mount(hub, tmp_path):
    def read_all():
        root = lazyres.mount(hub.url, cache="9MB", cache_dir=tmp_path, **hub.options)
        return [Path(root, key).read_bytes() for key in ("0/shard", "small", "a.txt", "other")]

    for key in ("small", "a.txt", "other"):
        hub.put(key, b"old")
    assert read_all() == [DATA, b"old", b"old", b"old"]
    hub.put("other", b"new")
    hub.requests.clear()
    assert read_all() == [DATA, b"old", b"old", b"new"]
    resolved = {request for request in hub.requests if "/resolve" in request}
    assert resolved == {"GET /datasets/user/data/resolve/main/other"}


def test_a_revision_as_an_option_and_a_browsers_address_are_errors(hub, store_on, value_of):
    with pytest.raises(TypeError, match="name@revision"):
        store_on(hub, revision="v2")
    store = value_of(lazyres.object_store(f"{hub.url}/tree/main/0", **hub.options))
    for ask in (store.list, lambda: store["shard"]):
        with pytest.raises(FileNotFoundError, match="Leave out the `tree/main`"):
            ask()
    hub.put("tree/main/0/a", b"a folder may really have that name")
    assert (store.get("shard"), store.list("none/")) == (None, [])


def test_an_expired_target_is_resolved_again_once(hub, quick_start_method):
    batches = loader(lazyres.Concurrent(Shard(hub, 0)), quick_start_method)
    first = epoch(batches)
    hub.signature = "second"
    assert epoch(batches) == first
    assert hub.used["resolvers"] == 2


@pytest.mark.parametrize(("status", "resolutions"), [(502, 2), (503, 1)])
def test_a_failing_target_is_replaced_and_a_busy_one_is_not(hub, no_backoff, status, resolutions):
    shard = Shard(hub, 0)
    assert shard[0] == DATA[:1000]
    hub.faults = iter([status])
    assert shard[1] == DATA[1000:2000]
    assert hub.used["resolvers"] == resolutions


def test_a_worker_never_goes_back_to_older_content(hub, no_backoff):
    shard = Shard(hub, 0)
    assert in_forked_child(lambda: shard[0]) == DATA[:1000]
    hub.put("0/shard", DATA[::-1])
    assert shard.store["shard"] == DATA[::-1]
    hub.faults = iter([500])
    assert shard[0] == DATA[::-1][:1000]


def test_a_target_without_a_signature_lasts_an_hour(hub, store_on, monkeypatch):
    hub.put("notes.txt", b"old")
    store = store_on(hub)
    assert store.read("notes.txt", 0, 9) == b"old"
    hub.put("notes.txt", b"newer")
    assert store.size("notes.txt") == 3
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert store.read("notes.txt", 0, 9) == b"newer"
    hub.delete("notes.txt")
    assert store.get("notes.txt") is None
    assert "notes.txt" not in store


def test_a_new_dataset_and_a_closed_one_get_the_new_content(hub):
    old = Shard(hub, 0)
    assert old[0] == DATA[:1000]
    hub.put("0/shard", DATA[::-1])
    assert old[1] == DATA[1000:2000]
    assert Shard(hub, 0)[0] == DATA[::-1][:1000]
    lazyres.close(old)
    assert old[0] == DATA[::-1][:1000]


def test_without_a_temporary_folder_a_worker_resolves_for_itself(hub, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    owner = owner_of(lazyres.object_store(hub.url, **hub.options))
    assert slices(owner.value) == DATA[:20_000]
    assert hub.used["resolvers"] == 1


def test_the_hubs_web_url_learns_that_a_redirect_is_for_one_range(hub, value_of):
    url = f"{hub.endpoint}/datasets/user/data/resolve/main/rows.h5"
    rows = value_of(lazyres.h5_array(url, "rows"))
    assert all((rows[i] == ROWS[i]).all() for i in range(0, 200, 10))
    assert hub.used["resolvers"] == 2


def test_a_renamed_repository_is_followed(hub, value_of):
    store = value_of(lazyres.object_store("hf://datasets/user/old-name", **hub.options))
    assert store.list("0/") == ["0/shard"]
    assert slices(store) == DATA[:20_000]
    assert hub.used["resolvers"] == 2


def test_a_small_text_file_and_a_mirror_without_redirects(hub, store_on):
    hub.put("labels.json", DATA)
    assert slices(store_on(hub), "labels.json") == DATA[:20_000]
    hub.answer = lambda request, *_: request.send_data(DATA, {"ETag": '"1"'})
    hub.requests.clear()
    assert slices(store_on(hub)) == DATA[:20_000]
    assert len(hub.requests) == 21


def test_windows_of_the_quota_are_waited_out(hub, store_on, monkeypatch):
    waits = []
    replace_backoff(monkeypatch, waits.append)
    hub.quotas = {"resolvers": 1, "api": 1}
    hub.window_seconds = 300
    hub.page_size = 2
    store = store_on(hub)
    assert [store[key] for key in store if key != "rows.h5"] == [DATA] * SHARDS
    assert waits == [300] * 5


@pytest.mark.parametrize(
    "revision", ["main", "refs/convert/parquet-v2", "refs%2Fconvert%2Fparquet-v2"]
)
def test_a_revision_may_have_slashes(hub, value_of, revision):
    store = value_of(lazyres.object_store(f"{hub.url}@{revision}/0/", **hub.options))
    assert dict(store) == {"shard": DATA}


@pytest.mark.parametrize(
    ("url", "token"),
    [("datasets/user/date", False), ("datasets/user/data@mian", "dummy"), ("user/data", "dummy")],
)
def test_a_mistyped_repository_is_no_missing_key(hub, value_of, url, token):
    store = value_of(lazyres.object_store(f"hf://{url}", endpoint=hub.endpoint, token=token))
    for ask in (store.list, lambda: store.get("0/shard")):
        with pytest.raises(FileNotFoundError, match=f"repository or revision of hf://{url}/"):
            ask()


def test_a_gated_repository_gives_the_hubs_reason(hub, store_on):
    hub.is_gated = True
    with pytest.raises(PermissionError, match=r"is restricted.*hf://datasets/user/data/0/shard"):
        store_on(hub)["0/shard"]


def test_offline_mode_sends_nothing(hub, store_on, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    store = store_on(hub)
    for ask in (store.list, lambda: store["0/shard"]):
        with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE"):
            ask()
    assert hub.requests == []
