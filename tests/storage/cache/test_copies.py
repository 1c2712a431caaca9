"""Whole files in the cache, as `store.path` and a file's descriptor need them."""

import errno
import mmap
import os
import tempfile
import types
from pathlib import Path

import pytest

import lazyres
from lazyres._cli import main
from lazyres._storage.backend import Version
from lazyres._storage.cache_folder import CacheSettings
from lazyres._storage.copies import local_copy
from tests.support import epoch, loader
from tests.support.buckets import content, fill
from tests.support.cache import disk_use, files_of, in_another_job, start_job
from tests.support.servers import owner_of

MB = 1 << 20


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "cache"


@pytest.fixture
def server(tmp_path, serve_s3):
    fill(tmp_path, 4, MB)
    return serve_s3(tmp_path, delay_ms=20)


def store_field(url, cache_dir, cache="10MB"):
    return lazyres.object_store(
        "s3://bucket/data", endpoint_url=url, cache=cache, cache_dir=cache and cache_dir
    )


def place_of(owner, key):
    """Where the object's copy lies."""
    with owner.value.path(key) as path:
        assert Path(path).read_bytes() == content(key, MB)
        return "cache" if Path(path).parent.name == "reads-1" else "tmp"


class Copies:
    store = store_field(lambda self: self.url, lambda self: self.cache_dir)

    def __init__(self, url, cache_dir):
        self.url = url
        self.cache_dir = cache_dir

    def __len__(self):
        return 16

    def __getitem__(self, index):
        with self.store.path("0000") as path:
            return path, Path(path).read_bytes() == content("0000", MB)


@pytest.mark.versions
def test_samples_workers_and_later_jobs_share_one_copy(server, cache_dir, quick_start_method):
    dataset = Copies(server.url, cache_dir)
    (sample,) = set(epoch(loader(lazyres.Concurrent(dataset, 4), quick_start_method)))
    assert sample[1]
    assert in_another_job(lambda: dataset[0]) == sample
    assert MB <= server.stats()["bytes"] < 1.1 * MB
    assert MB <= disk_use(cache_dir) < 1.1 * MB  # the bytes are not kept as cached reads too


def test_samples_share_one_temporary_copy_without_a_cache(server, cache_dir):
    class Uncached(Copies):
        store = store_field(server.url, None, cache=None)

    samples = lazyres.Concurrent(Uncached(server.url, None), 8).__getitems__(list(range(8)))
    assert [is_right for _, is_right in set(samples)] == [True]
    assert server.stats()["bytes"] < 1.1 * MB


def test_copies_count_towards_the_size_and_only_an_ended_jobs_are_evicted(server, cache_dir):
    url = server.url

    def places(*keys):
        owner = owner_of(store_field(url, cache_dir, "2.5MB"))
        return [place_of(owner, key) for key in keys]

    assert in_another_job(lambda: places("0000", "0001", "0002")) == ["cache", "cache", "tmp"]
    assert places("0003", "0001") == ["cache"] * 2
    assert in_another_job(lambda: places("0000", "0003")) == ["tmp", "cache"]
    assert disk_use(cache_dir) < 2.5e6 * 1.05


def test_new_version_gets_a_new_copy(server, cache_dir, tmp_path):
    place_of(owner_of(store_field(server.url, cache_dir)), "0000")
    (tmp_path / "bucket/data/0000").write_bytes(content("new", MB))
    owner = owner_of(store_field(server.url, cache_dir))
    with owner.value.path("0000") as path:
        assert Path(path).read_bytes() == content("new", MB)


def overwrite(path):
    with open(path, "rb+") as file:
        file.write(b"spoilt")


@pytest.mark.parametrize("cache", [None, "10MB"])
def test_copy_that_the_user_has_spoilt_is_made_anew(server, cache_dir, cache):
    owner = owner_of(store_field(server.url, cache_dir, cache))
    for spoil in (overwrite, os.remove, lambda path: os.truncate(path, 9)):
        with owner.value.path("0000") as path:
            spoil(path)
        place_of(owner, "0000")


def test_clearing_the_cache_leaves_a_mapped_copy_whole(server, cache_dir):
    owner = owner_of(store_field(server.url, cache_dir))
    with owner.value.open("0000") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert main(["cache", str(cache_dir), "--clear"]) == 0
    assert mapped.size() == MB
    assert mapped[:] == content("0000", MB)


def test_open_file_reads_the_copy(server, cache_dir):
    owner = owner_of(store_field(server.url, cache_dir))
    place_of(owner, "0000")
    with owner.value.open("0000") as file:
        assert file.read() == content("0000", MB)
    assert server.stats()["bytes"] < 1.1 * MB


def unpacked(cache_dir, pieces, name="unpacked.tar"):
    """Content whose size is not known beforehand."""
    cache = CacheSettings(3 * MB, str(cache_dir))
    return types.SimpleNamespace(
        name=name, identity=name, version=Version(9, "1"), cache=cache, size=None, pieces=pieces
    )


@pytest.mark.parametrize("name", ["a.tar", "a.jobs", "a.data", "a.claim", "a"])
def test_content_of_unknown_size_is_refused_once_the_room_runs_out(cache_dir, name):
    fitting = unpacked(cache_dir, lambda: [bytes(MB), b"end"], name)
    endless = unpacked(cache_dir, lambda: iter(lambda: bytes(MB), None), "endless")
    with local_copy(fitting, cache_only=True) as path:
        with pytest.raises(OSError, match="no room for endless") as caught:
            local_copy(endless, cache_only=True).__enter__()
        assert Path(path).read_bytes() == bytes(MB) + b"end"
    assert caught.value.errno == errno.ENOSPC
    assert disk_use(cache_dir) < 1.1 * MB


def die_while_copying(cache_dir):
    def pieces():
        yield bytes(2 * MB)
        os._exit(0)

    local_copy(unpacked(cache_dir, pieces), cache_only=True).__enter__()


def test_half_of_a_killed_process_is_replaced(cache_dir):
    start_job(die_while_copying, cache_dir).join()
    assert len(files_of(cache_dir, ".unfinished")) == 1
    with local_copy(unpacked(cache_dir, lambda: [b"1" * 2 * MB]), cache_only=True) as path:
        assert Path(path).read_bytes() == b"1" * 2 * MB
    assert files_of(cache_dir, ".unfinished") == []


def test_the_command_lists_all_copies_in_one_line(server, cache_dir, capsys):
    owner = owner_of(store_field(server.url, cache_dir))
    for key in ("0000", "0001"):
        place_of(owner, key)
    assert main(["cache", str(cache_dir)]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if " copy " in line]
    assert line.endswith("in use            2 files")
