"""What reading an archive costs in requests and bytes, with and without a cache."""

import zipfile
from pathlib import Path

import pytest

import lazyres
from tests.support.archives import (
    COMPRESSORS,
    Place,
    archive_of,
    below,
    everywhere,
    members,
    on,
    tar_of,
    traffic,
    zip_of,
)
from tests.support.cache import disk_use, in_another_job
from tests.support.samples import Function

SIZE = 100_000
FILES = members(16, SIZE)
#: The name of each archive, its bytes, and the folder in which `archives=True` shows the files.
ARCHIVES = {
    "stored": ("data.zip", zip_of(FILES), ""),
    "deflated": ("data.zip", zip_of(FILES, zipfile.ZIP_DEFLATED), ""),
    "tar": ("data.tar", tar_of(FILES), ""),
    "tar of tars": ("data.tar", tar_of({"inner.tar": tar_of(FILES)}), "inner.tar/"),
}
each_kind = pytest.mark.parametrize("kind", ARCHIVES)


@pytest.fixture(params=["store", "mount"])
def reader_of(request):
    """Writes an archive, and gives a function that reads one of `FILES` from it."""
    owners = []

    def open_archive(place, kind, **options):
        name, archive, folder = ARCHIVES[kind]
        place.write(name, archive)
        options["archives"] = bool(folder)
        if request.param == "mount":
            root = place.mount(name, **options)
            return lambda key: Path(root, folder, key).read_bytes()
        owners.append(place.store(name, **options))
        store = owners[-1].__enter__()
        store.list()
        return lambda key: store[folder + key]

    yield open_archive
    for owner in owners:
        owner.__exit__(None, None, None)


@on("s3", "http")
@each_kind
def test_member_costs_one_request_for_about_its_bytes(place, server, reader_of, kind):
    read = reader_of(place, kind)
    with traffic(server) as counts:
        assert {key: read(key) for key in FILES} == FILES
    assert counts["requests"] <= len(FILES)
    assert counts["bytes"] <= 1.05 * len(FILES) * SIZE


@each_kind
def test_reads_of_members_overlap(serve_s3, tmp_path, reader_of, kind):
    server = serve_s3(tmp_path)
    place = Place(tmp_path / "bucket", "s3://bucket", {"endpoint_url": server.url, "hedge": False})
    read = reader_of(place, kind)
    keys = list(FILES)
    server.hold(12)
    dataset = lazyres.Concurrent(Function(lambda i: read(keys[i])), 12)
    assert dataset.__getitems__(list(range(12))) == list(FILES.values())[:12]
    assert server.stats()["peak_in_flight"] >= 12


@on("s3", "http")
@each_kind
def test_second_epoch_makes_no_request(place, server, reader_of, kind):
    read = reader_of(place, kind, cache="50MB")
    assert {key: read(key) for key in FILES} == FILES
    with traffic(server) as counts:
        assert {key: read(key) for key in reversed(FILES)} == FILES
    assert counts["requests"] == 0


@on("s3", "http")
@pytest.mark.parametrize("kind", ["tar", "tar of tars"])
def test_indexing_a_tar_fills_the_cache(place, server, reader_of, kind, cache_dir):
    with traffic(server) as indexing:
        read = reader_of(place, kind, cache="50MB")
    with traffic(server) as first_epoch:
        assert {key: read(key) for key in FILES} == FILES
    assert indexing["bytes"] < 1.2 * len(FILES) * SIZE
    assert first_epoch["requests"] == 0
    assert disk_use(cache_dir) < 1.3 * len(FILES) * SIZE


@on("s3")
def test_indexing_shards_reads_each_once_and_fills_the_cache(place, server):
    expected = {}
    for number in range(6):
        files = members(5, SIZE, number)
        place.write(f"{number}.tar", tar_of(files))
        expected |= below(f"{number}.tar", files)
    with traffic(server) as counts:
        assert place.mounted(archives=True, cache="50MB") == expected
    assert counts["bytes"] < 1.1 * len(expected) * SIZE
    assert counts["requests"] < len(expected)


@on("s3")
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_cache_smaller_than_the_archive_keeps_its_size(place, kind, cache_dir):
    files = members(40, SIZE)
    place.write(f"data.{kind}", archive_of(kind, files))
    assert place.shown(f"data.{kind}", cache="1MB") == files
    assert disk_use(cache_dir) < 1_200_000


@on("s3", "http")
def test_opening_a_zip_reads_its_directory_and_not_its_members(place, server):
    files = members(2000, 3000)
    place.write("data.zip", zip_of(files))
    with traffic(server) as counts, place.store("data.zip") as store:
        assert {key: store.size(key) for key in store} == dict.fromkeys(files, 3000)
    assert counts["requests"] <= 5
    assert counts["bytes"] < 1_500_000


@on("s3", "http")
def test_tar_of_small_members_is_indexed_in_large_ranges(place, server):
    files = members(1000, 3000)
    place.write("data.tar", tar_of(files))
    with traffic(server) as counts, place.store("data.tar") as store:
        assert list(store) == list(files)
    assert counts["requests"] <= 12


@on("s3")
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_range_of_an_uncompressed_member_moves_only_about_that(place, server, kind):
    files = members(2, 2_000_000)
    place.write(f"data.{kind}", archive_of(kind, files))
    with place.store(f"data.{kind}") as store:
        store.list()
        with traffic(server) as counts:
            for start in range(0, 2_000_000, 200_000):
                assert store.read("001.bin", start, start + 99) == files["001.bin"][start:][:99]
    assert counts["requests"] <= 11  # one may be for the local header
    assert counts["bytes"] < 20_000


@on("s3")
def test_deflated_member_that_is_read_in_pieces_is_fetched_once(place, server):
    files = members(1, 3_000_000)
    place.write("data.zip", zip_of(files, zipfile.ZIP_DEFLATED))
    root = place.mount("data.zip")
    with traffic(server) as counts, open(f"{root}/000.bin", "rb") as file:
        for start in range(2_900_000, 0, -290_000):
            file.seek(start)
            assert file.read(99) == files["000.bin"][start:][:99]
    assert counts["bytes"] < 1.2 * 3_000_000


@on("s3", "http")
@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_faults_of_the_network_change_no_result(place, server, kind):
    files = members(8, SIZE)
    place.write(f"data.{kind}", archive_of(kind, files))
    faults = ["503", "", "reset", "", "truncate", ""]
    server.fail_next(*faults)
    assert place.stored(f"data.{kind}", cache="50MB") == files
    for _ in faults:  # the server is shared, so no fault may be left over
        place.stored(f"data.{kind}", cache="50MB")


@on("s3", "http")
@pytest.mark.parametrize("kind", COMPRESSORS)
def test_compressed_tar_is_unpacked_once_for_all_jobs(place, server, kind, cache_dir):
    files = members(8, SIZE)
    name = f"data.{kind}"
    place.write(name, archive_of(kind, files))
    with traffic(server) as first:
        assert in_another_job(lambda: place.stored(name, cache="50MB") == files)
    with traffic(server) as later:
        assert place.shown(name, cache="50MB") == files
    assert first["bytes"] < 1.4 * len(files) * SIZE
    assert later["bytes"] < SIZE
    assert disk_use(cache_dir) < 1.3 * len(files) * SIZE


@everywhere
@pytest.mark.parametrize("name", ["data.tar.gz", "data.tar"])
def test_compressed_tar_needs_a_cache_whatever_its_name(place, name):
    files = members(3)
    place.write(name, archive_of("tar.gz", files))
    for read in (place.stored, place.mounted):
        with pytest.raises(OSError, match=rf"(?s){name}.*cache="):
            read(name)
    assert place.shown(name, cache="50MB") == files


@on("disk", "s3")
def test_compressed_tar_that_outgrows_the_cache_is_an_error_and_leaves_nothing(place, cache_dir):
    files = {"zeros": bytes(8 << 20), "last": b"last"}
    place.write("data.tgz", archive_of("tar.gz", files))
    with pytest.raises(OSError, match=r"(?s)data\.tgz.*cache"):
        place.stored("data.tgz", cache="2MB")
    assert disk_use(cache_dir) < 500_000
    assert place.stored("data.tgz", cache="50MB") == files


def test_compressed_shards_that_outgrow_the_cache_together_are_an_error(place, cache_dir):
    for number in range(6):
        place.write(f"{number}.tgz", archive_of("tar.gz", {"zeros": bytes(1_000_000)}))
    with pytest.raises(OSError, match=r"(?s)\d\.tgz.*cache"):
        place.stored(archives=True, cache="3MB")
    assert disk_use(cache_dir) < 3_300_000


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_tar_may_be_compressed_in_several_streams(place, kind):
    """As bgzip and pbzip2 write it. The first stream ends in the midst of a member."""
    files = members(3)
    archive = tar_of(files)
    compress = COMPRESSORS[kind]
    place.write(f"data.{kind}", compress(archive[:2500]) + compress(archive[2500:]) + compress(b""))
    assert place.stored(f"data.{kind}", cache="50MB") == files
