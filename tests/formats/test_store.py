"""Stores and filesystems under workers. `tests/storage/test_contract.py` has each backend."""

import os
import pickle

import fsspec
import pytest

import lazyres
from tests.support import epoch, loader, needs_fork
from tests.support.buckets import ByFilesystem, ByStore, content, fill
from tests.support.servers import WORKERS, owner_of


def test_folder_markers_are_no_objects_and_a_store_does_not_travel(moto_url, moto_bucket):
    client, bucket = moto_bucket
    for key in ("", "a/", "a/b", "a_$folder$", "x//y"):
        client.put_object(Bucket=bucket, Key=f"data/{key}", Body=b"")
    dataset = ByStore(moto_url, bucket=bucket)
    assert dict(dataset.s3) == {"a/b": b"", "x//y": b""}
    assert "a/" not in dataset.s3
    with pytest.raises(TypeError, match="are strings"):
        dataset.s3[5]
    with pytest.raises(TypeError, match="Read it from its field"):
        pickle.dumps(dataset.s3)


def test_options_are_storage_options_and_keywords_which_win(tmp_path, serve_s3):
    keys = fill(tmp_path, 2)
    url = serve_s3(tmp_path).url
    ways = [
        {"storage_options": {"endpoint_url": url}},
        {"storage_options": {"endpoint_url": "not a URL"}, "endpoint_url": url, "hedge": False},
    ]
    for arguments in ways:
        owner = owner_of(lazyres.object_store("s3://bucket/data", **arguments))
        assert list(owner.value) == keys
        root = lazyres.mount("s3://bucket/data", **arguments)  # which replaces `os.listdir`
        assert sorted(os.listdir(root)) == keys


def test_listing_goes_past_a_thousand_keys(tmp_path, serve_s3):
    keys = fill(tmp_path, 2100, size=1)
    dataset = ByStore(serve_s3(tmp_path).url)
    assert list(dataset.s3) == keys


@needs_fork
def test_read_many_overlaps_also_inside_a_concurrent_batch(tmp_path, serve_s3):
    class Groups(ByStore):
        def read(self, keys):
            return self.s3.read_many(keys)

    keys, server = fill(tmp_path, 16), serve_s3(tmp_path)
    server.hold(9)
    dataset = lazyres.Concurrent(Groups(server.url, [keys[:8], keys[8:]]))
    assert epoch(epoch(loader(dataset, workers=WORKERS))) == list(map(content, keys))
    assert server.stats()["peak_in_flight"] > 8


def test_filesystem_is_never_the_cached_instance_and_sends_no_head(tmp_path, serve_s3):
    class Local:
        fs = lazyres.filesystem("file")

    assert Local().fs is not fsspec.filesystem("file")
    keys, server = fill(tmp_path, 16), serve_s3(tmp_path)
    server.hold(11)
    dataset = lazyres.Concurrent(ByFilesystem(server.url, keys))
    assert epoch(loader(dataset, workers=WORKERS, batch_size=16)) == list(map(content, keys))
    assert (server.stats()["head"], server.stats()["peak_in_flight"] > 10) == (0, True)


@needs_fork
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
    assert epoch(loader(dataset, workers=WORKERS, batch_size=8)) == [
        (data[i : i + 10], data) for i in starts
    ]


@needs_fork
def test_read_many_in_every_sample_of_a_batch_stays_under_the_descriptor_limit(tmp_path, serve_s3):
    class Clips(ByStore):
        s3 = lazyres.object_store("s3://bucket/data", endpoint_url=lambda s: s.url, hedge=False)

        def read(self, keys):
            return self.s3.read_many(keys)

    keys, server = fill(tmp_path, 32, size=9), serve_s3(tmp_path, delay_ms=100)
    dataset = lazyres.Concurrent(Clips(server.url, [keys] * 32))
    assert (
        epoch(loader(dataset, workers=WORKERS, batch_size=32))
        == [[content(key, 9) for key in keys]] * 32
    )
    assert server.stats()["connections"] <= 256 + 1
