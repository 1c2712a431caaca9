"""Every kind of object store behaves alike."""

import pickle
import uuid

import fsspec
import pytest

import lazyres
from tests.fields.s3.objects import ODD_KEYS, ByFilesystem, ByStore, content, fill
from tests.helpers import epoch, loader

OBJECTS = {
    **{key: content(key, 10) for key in ODD_KEYS if "//" not in key},
    "Pair_1/a": b"1a",
    "Pair_1/b": b"1b",
    "Pair_10/a": b"10a",
    "empty": b"",
}


class Owner:
    store = lazyres.object_store(lambda self: self.url)

    def __init__(self, url):
        self.url = url


@pytest.fixture(params=["s3", "folder", "memory"])
def store(request, tmp_path, monkeypatch):
    files = {**{f"root/{key}": data for key, data in OBJECTS.items()}, "rooted/outside": b"no"}
    if request.param == "s3":
        monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("moto_url"))
        client, bucket = request.getfixturevalue("moto_bucket")
        for key, data in {
            **files,
            "root/": b"",
            "root/Pair_1/": b"",
            "root/x_$folder$": b"",
        }.items():
            client.put_object(Bucket=bucket, Key=key, Body=data)
        base = f"s3://{bucket}"
    else:
        base = str(tmp_path) if request.param == "folder" else f"memory://{uuid.uuid4()}"
        fs, path = fsspec.core.url_to_fs(base, auto_mkdir=True)
        for key, data in files.items():
            fs.pipe_file(f"{path}/{key}", data)
    owner = Owner(f"{base}/root")
    yield owner.store
    lazyres.close(owner)


def test_store_is_a_sorted_mapping_without_folder_markers(store):
    assert list(store.items()) == sorted(OBJECTS.items())
    assert len(store) == len(OBJECTS)
    assert store.list("Pair_1/") == ["Pair_1/a", "Pair_1/b"]
    assert store.list("Pair_1") == ["Pair_1/a", "Pair_1/b", "Pair_10/a"]
    assert store.list("none/") == []
    assert all(key in store for key in OBJECTS)
    assert store.read_many(reversed(OBJECTS)) == list(reversed(OBJECTS.values()))


def test_ranges_are_slices(store):
    for key in ("a b", "empty"):
        for start in (None, 0, 3, 10, 99, -4, -99):
            for stop in (None, 0, 3, 99, -2):
                assert store.read(key, start, stop) == OBJECTS[key][start:stop], (key, start, stop)


def test_what_is_not_an_object_is_a_key_error_with_its_url(store):
    for key in ("gone", "Pair_1", "Pair_1/", "", "empty/x"):
        assert (key in store, store.get(key)) == (False, None)
        with pytest.raises(KeyError, match=f"root/{key}"):
            store.read(key, 2, 2)
    with pytest.raises(KeyError, match="root/gone"):
        store.read_many(["empty", "gone", "gone too"])
    with pytest.raises(TypeError, match="are strings"):
        store[5]
    with pytest.raises(TypeError, match="Read it from its field"):
        pickle.dumps(store)


def test_folder_listing_follows_links_and_keys_stay_inside(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/file").write_bytes(b"0123456789" * 30)
    (tmp_path / "root/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/alias").symlink_to(tmp_path / "elsewhere/file")
    (tmp_path / "root/loop").symlink_to(tmp_path / "root")
    owner = Owner(tmp_path / "root")
    assert list(owner.store) == ["alias", "linked/file"]
    assert owner.store.read("alias", -3) == b"789"
    assert "../elsewhere/file" not in owner.store
    with pytest.raises(FileNotFoundError, match="No such folder"):
        Owner(tmp_path / "gone").store  # noqa: B018


def test_listing_goes_past_a_thousand_keys(tmp_path, serve_s3):
    keys = fill(tmp_path, 2100, size=1)
    dataset = ByStore(serve_s3(tmp_path).url)
    assert list(dataset.s3) == keys


def test_read_many_overlaps_also_inside_a_concurrent_batch(tmp_path, serve_s3):
    class Groups(ByStore):
        def read(self, keys):
            return self.s3.read_many(keys)

    keys, server = fill(tmp_path, 16), serve_s3(tmp_path, delay_ms=500)
    dataset = lazyres.Concurrent(Groups(server.url, [keys[:8], keys[8:]]))
    assert epoch(epoch(loader(dataset))) == list(map(content, keys))
    assert server.stats()["peak_in_flight"] > 8


def test_filesystem_is_never_the_cached_instance_and_sends_no_head(tmp_path, serve_s3):
    class Local:
        fs = lazyres.filesystem("file")

    assert Local().fs is not fsspec.filesystem("file")
    keys, server = fill(tmp_path, 16), serve_s3(tmp_path, delay_ms=500)
    dataset = lazyres.Concurrent(ByFilesystem(server.url, keys))
    assert epoch(loader(dataset, batch_size=16)) == list(map(content, keys))
    assert (server.stats()["head"], server.stats()["peak_in_flight"] > 10) == (0, True)


def test_file_shared_between_samples_keeps_its_position(tmp_path, serve_s3):
    class Slices(ByFilesystem):
        file = lazyres.LazyResource(
            lambda self: self.s3.open("bucket/data/0000", cache_type="none")
        )

        def read(self, start):
            with self.s3.open("bucket/data/0000") as own:
                whole = own.read()
            self.file.seek(start)
            return self.file.read(5) + self.file.read(5), whole

    fill(tmp_path, 1)
    starts, data = range(0, 800, 100), content("0000")
    dataset = lazyres.Concurrent(Slices(serve_s3(tmp_path, delay_ms=5).url, starts))
    assert epoch(loader(dataset, batch_size=8)) == [(data[i : i + 10], data) for i in starts]


def test_keys_of_a_web_server_are_quoted(tmp_path, serve_s3):
    (tmp_path / "bucket").mkdir()
    keys = ["1", "1#x", "1?x", "%31", "é 1"]
    for key in keys:
        (tmp_path / "bucket" / key).write_bytes(content(key))
    owner = Owner(f"{serve_s3(tmp_path).url}/bucket")
    assert owner.store.read_many(keys) == list(map(content, keys))
    with pytest.raises(ValueError, match="has a query"):
        Owner(f"{owner.url}?token=1").store  # noqa: B018


def test_read_many_in_every_sample_of_a_batch_stays_under_the_descriptor_limit(tmp_path, serve_s3):
    class Clips(ByStore):
        def read(self, keys):
            return self.s3.read_many(keys)

    keys, server = fill(tmp_path, 32, size=9), serve_s3(tmp_path, delay_ms=100)
    dataset = lazyres.Concurrent(Clips(server.url, [keys] * 32))
    assert epoch(loader(dataset, batch_size=32)) == [[content(key, 9) for key in keys]] * 32
    assert server.stats()["connections"] <= 256 + 1
