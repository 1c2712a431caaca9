"""The index is built once for a version of an archive, and kept in the cache folder."""

import itertools
import os
import shutil
import sys

import pytest

from tests.support import posix_only
from tests.support.archives import (
    Place,
    archive_of,
    below,
    everywhere,
    members,
    on,
    tar_of,
    traffic,
)
from tests.support.cache import files_of, in_another_job

FILES = members(300, 3000)
both_kinds = pytest.mark.parametrize("kind", ["zip", "tar"])


def indexes(cache_dir):
    return [path for path in (cache_dir / "archives-1").rglob("*") if path.is_file()]


def listed(place, name, **options):
    with place.store(name, **options) as store:
        return list(store)


@on("s3", "http")
@both_kinds
def test_later_job_uses_the_index_of_an_earlier_one(place, server, kind, cache_dir):
    name = f"data.{kind}"
    place.write(name, archive_of(kind, FILES))
    assert in_another_job(lambda: listed(place, name)) == list(FILES)
    (index,) = indexes(cache_dir)
    built = index.stat()
    with traffic(server) as counts:
        assert listed(place, name) == list(FILES)
        place.mount(name)
    assert counts["requests"] <= 4
    assert counts["bytes"] < 5000
    assert indexes(cache_dir) == [index]
    assert index.stat().st_ino == built.st_ino


def test_index_lies_in_the_named_cache_folder(place, cache_dir, tmp_path):
    place.write("data.tar", tar_of(FILES))
    listed(place, "data.tar", cache="50MB", cache_dir=tmp_path / "named")
    assert len(indexes(tmp_path / "named")) == 1
    assert indexes(cache_dir) == []
    assert [path.name for path in place.folder.iterdir()] == ["data.tar"]


@everywhere
@pytest.mark.parametrize(
    ("kind", "cache"), [*itertools.product(["zip", "tar"], [None, "50MB"]), ("tar.gz", "50MB")]
)
def test_new_version_of_the_same_size_gets_a_new_index(place, kind, cache):
    name = f"data.{kind}"
    files = members(3)
    for version in (files, dict(reversed(files.items())), members(3, seed=1)):
        place.write(name, archive_of(kind, version))
        assert place.shown(name, cache=cache) == version
        # On Windows the folder also has the replaced file, for as long as that is open.
        with place.store(cache=cache, archives=True) as store:
            assert {key: store[key] for key in store.list(f"{name}/")} == below(name, version)


@everywhere
def test_inner_archive_gets_a_new_index_with_its_outer_one(place):
    files = members(3)
    for version in (files, dict(reversed(files.items()))):
        place.write("data.tar", tar_of({"inner.tar": tar_of(version)}))
        assert place.shown("data.tar/inner.tar", cache="50MB") == files


def test_server_that_states_no_version_never_gets_an_old_index(serve, tmp_path):
    files = members(3)
    archives = [tar_of(files), tar_of(dict(reversed(files.items())))]
    server = serve(lambda request: request.send_file(archives[0], headers=()))
    place = Place(tmp_path, server.url, {})
    assert in_another_job(lambda: place.stored("data.tar")) == files
    del archives[0]
    assert place.stored("data.tar") == files


def flip_at(share):
    def flip(data):
        offset = int(share * (len(data) - 1))
        return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]

    return flip


DAMAGE = [
    lambda data: b"",
    lambda data: data[:-1],
    lambda data: data[: len(data) // 2],
    lambda data: bytes(len(data)),
    *(flip_at(step / 8) for step in range(9)),
]


@both_kinds
def test_damaged_index_is_built_again(place, kind, cache_dir):
    name = f"data.{kind}"
    files = members(20)
    place.write(name, archive_of(kind, files))
    assert in_another_job(lambda: place.stored(name)) == files
    (index,) = indexes(cache_dir)
    whole = index.read_bytes()
    for damage in DAMAGE if sys.platform == "linux" else DAMAGE[-5:-4]:  # elsewhere a job is slow
        index.write_bytes(damage(whole))
        assert in_another_job(lambda: place.stored(name)) == files


@posix_only("removing a file that is mapped")
@on("disk", "s3")
@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_cache_folder_may_be_deleted_at_any_time(place, kind, cache_dir):
    name = f"data.{kind}"
    files = members(3)
    place.write(name, archive_of(kind, files))
    with place.store(name, cache="50MB") as store:
        assert list(store) == list(files)
        shutil.rmtree(cache_dir)
        assert dict(store) == files
    assert in_another_job(lambda: place.shown(name, cache="50MB")) == files
    assert len(indexes(cache_dir)) == 1


def test_archive_opens_where_no_cache_folder_can_be_made(place, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LAZYRES_CACHE_DIR", str(tmp_path / "file/cache"))
    place.write("data.tar", tar_of(FILES))
    assert place.shown("data.tar") == FILES


@on("disk", "s3")
def test_unpacked_tar_that_was_cut_in_the_cache_is_unpacked_again(place, cache_dir):
    place.write("data.tgz", archive_of("tar.gz", FILES))
    assert in_another_job(lambda: listed(place, "data.tgz", cache="50MB")) == list(FILES)
    (copy,) = files_of(cache_dir, "-copy.tgz")
    os.truncate(copy, copy.stat().st_size // 2)
    assert place.stored("data.tgz", cache="50MB") == FILES
