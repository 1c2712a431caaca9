"""URLs that lead into an archive, and `archives=True`."""

import os
import pickle
import zipfile
from pathlib import Path

import fsspec
import h5py
import numpy as np
import psutil
import pytest

import lazyres
from tests.support import in_forked_child, linux_only
from tests.support.archives import (
    Place,
    archive_of,
    below,
    everywhere,
    members,
    on,
    tar_blocks,
    tar_of,
    zip_of,
)
from tests.support.servers import owner_of
from tests.support.storage import serve_folder

FILES = members(3)
OTHERS = members(2, seed=1)
both_kinds = pytest.mark.parametrize("kind", ["zip", "tar"])


@pytest.mark.quick
@pytest.mark.versions
@everywhere
@both_kinds
def test_url_may_name_a_folder_inside(place, kind):
    files = below("train", FILES) | below("train2", OTHERS)
    place.write(f"data.{kind}", archive_of(kind, files))
    assert place.shown(f"data.{kind}/") == files
    assert place.shown(f"data.{kind}/train") == FILES
    assert place.shown(f"data.{kind}/train2/") == OTHERS


@everywhere
@both_kinds
def test_what_is_no_member_is_missing(place, kind):
    place.write(f"data.{kind}", archive_of(kind, below("train", FILES) | {"top": b"top"}))
    with place.store(f"data.{kind}/train") as store:
        for key in ("gone", "000", "000.bin/x", "../top", f"../../data.{kind}"):
            assert key not in store
            with pytest.raises(KeyError, match=f"data.{kind}/train"):
                store[key]
    for name in (f"data.{kind}/mistyped", f"mistyped.{kind}", f"mistyped.{kind}/train"):
        for read in (place.stored, place.mounted):
            with pytest.raises(OSError, match="mistyped"):
                read(name)


@both_kinds
def test_archive_with_no_files_is_an_error(place, kind):
    place.write(f"data.{kind}", archive_of(kind, {"folder/": b""}))
    for read in (place.stored, place.mounted):
        with pytest.raises(FileNotFoundError, match=f"data.{kind}"):
            read(f"data.{kind}")


@everywhere
def test_real_folder_named_like_an_archive_stays_a_folder(place):
    place.write("x.zip/a", b"a")
    place.write("x.zip/y.tar/b", b"b")
    place.write("x.zip/real.zip", zip_of(FILES))
    assert place.shown("x.zip/y.tar") == {"b": b"b"}
    assert place.shown("x.zip/real.zip") == FILES
    assert place.shown("x.zip") == {"a": b"a", "y.tar/b": b"b", "real.zip": zip_of(FILES)}
    unpacked = {"a": b"a", "y.tar/b": b"b", **below("real.zip", FILES)}
    assert place.shown(archives=True) == below("x.zip", unpacked)


@on("s3")
def test_empty_marker_of_a_folder_named_like_an_archive_is_no_archive(place, moto_bucket):
    client, bucket = moto_bucket
    client.put_object(Bucket=bucket, Key="x.zip", Body=b"")
    client.put_object(Bucket=bucket, Key="x.zip/a", Body=b"a")
    place.url = f"s3://{bucket}"
    place.options = {"endpoint_url": client.meta.endpoint_url}
    assert place.shown("x.zip") == {"a": b"a"}
    assert place.mounted(archives=True) == {"x.zip/a": b"a"}


def test_folder_in_an_archive_may_be_named_like_one(place):
    place.write("data.tar", tar_of(below("x.zip", FILES)))
    assert place.shown("data.tar/x.zip") == FILES
    assert place.shown("data.tar", archives=True) == below("x.zip", FILES)


def test_path_may_be_relative_or_a_file_url(place, monkeypatch):
    place.write("my data.zip", zip_of(FILES))
    monkeypatch.chdir(place.folder)
    for url in (
        "my data.zip",
        Path("my data.zip"),
        f"file://{place.folder.as_posix()}/my data.zip",
    ):
        owner = owner_of(lazyres.object_store(url))
        assert dict(owner.value) == FILES


def test_signed_url_keeps_its_query(serve):
    def answer(request):
        if request.path == "/data.zip?token=hush":
            request.send_file(zip_of(below("train", FILES)))
        else:
            request.send(403)

    url = serve(answer).url
    owner = owner_of(lazyres.object_store(f"{url}/data.zip/train?token=hush"))
    assert dict(owner.value) == FILES
    with pytest.raises(KeyError) as caught:
        owner.value["gone"]
    assert "hush" not in str(caught.value)


@on("s3", "http")
@pytest.mark.usefixtures("no_backoff")
def test_outage_is_not_taken_for_a_folder_or_for_damage(place, server):
    place.write("data.zip", zip_of(FILES))
    with server.outage("503"), pytest.raises(Exception, match=r"503|SlowDown") as caught:
        place.stored("data.zip")
    assert not isinstance(caught.value, FileNotFoundError)
    assert place.stored("data.zip") == FILES


@pytest.mark.versions
@everywhere
@pytest.mark.parametrize("kind", ["tar", "stored", "deflated"])
def test_fields_for_files_read_a_member(place, kind, tmp_path):
    rows = np.arange(200_000).reshape(200, -1)
    with h5py.File(tmp_path / "features.h5", "w") as file:
        file["plain"] = rows
        file.create_dataset("chunked", data=rows, chunks=(8, 1000), compression="gzip")
    files = {
        "in/features.h5": (tmp_path / "features.h5").read_bytes(),
        "labels.pkl": pickle.dumps({"cat": 1}),
        "others.pkl": pickle.dumps({"dog": 2}),
    }
    name = "data.tar" if kind == "tar" else "data.zip"
    method = zipfile.ZIP_DEFLATED if kind == "deflated" else zipfile.ZIP_STORED
    place.write(name, tar_of(files) if kind == "tar" else zip_of(files, method))
    url = place.url_of(name)
    options = {key: value for key, value in place.options.items() if key != "hedge"}

    class Fields(lazyres.LazyMixin):
        plain = lazyres.h5_array(f"{url}/in/features.h5", "plain", storage_options=options)
        chunked = lazyres.h5_array(f"{url}/in/features.h5", "chunked", storage_options=options)
        file = lazyres.h5_file(f"{url}/in/features.h5", storage_options=options)
        labels = lazyres.pickle_dict(f"{url}/labels.pkl", storage_options=options)
        others = lazyres.pickle_dict(f"{url}/others.pkl", storage_options=options)
        gone = lazyres.h5_file(f"{url}/gone.h5", storage_options=options)

    fields = Fields()
    for array in (fields.plain, fields.chunked, fields.file["chunked"]):
        assert np.array_equal(array[150], rows[150])
    assert dict(fields.labels) == {"cat": 1}
    assert dict(fields.others) == {"dog": 2}
    with pytest.raises(FileNotFoundError, match=r"gone\.h5"):
        _ = fields.gone
    lazyres.close(fields)


class Runs:
    def __reduce__(self):
        return os.getpid, ()


@on("s3")
def test_pickle_in_a_remote_archive_is_not_trusted(place):
    place.write("data.zip", zip_of({"a.pkl": pickle.dumps({"a": Runs()})}, zipfile.ZIP_DEFLATED))
    options = {"endpoint_url": place.options["endpoint_url"]}
    owner = owner_of(lazyres.pickle_dict(place.url_of("data.zip/a.pkl"), storage_options=options))
    with pytest.raises(Exception, match="trusted=True"):
        dict(owner.value)


@everywhere
def test_converted_dict_follows_a_replaced_archive(place):
    options = {key: value for key, value in place.options.items() if key != "hedge"}
    for label in (1, 2):
        place.write("data.tar", tar_of({"a.pkl": pickle.dumps({"cat": label})}))
        field = lazyres.pickle_dict(place.url_of("data.tar/a.pkl"), storage_options=options)
        owner = owner_of(field)
        assert dict(owner.value) == {"cat": label}


@pytest.mark.versions
@everywhere
def test_every_archive_below_the_url_is_a_folder_on_request(place):
    written = {"0.tar": tar_of(FILES), "0.tar-x": b"x", "0.tar0": b"0", "a/1.zip": zip_of(OTHERS)}
    for name, data in written.items():
        place.write(name, data)
    assert place.shown() == written

    files = {"0.tar-x": b"x", "0.tar0": b"0", **below("0.tar", FILES), **below("a/1.zip", OTHERS)}
    assert place.shown(archives=True) == files
    with place.store(archives=True) as store:
        assert store["a/1.zip/001.bin"] == OTHERS["001.bin"]  # before any listing
        for prefix in ("0.t", "0.tar", "0.tar/", "0.tar/001", "a/", "a/1.zip/0", "b.zip/"):
            assert store.list(prefix) == sorted(key for key in files if key.startswith(prefix))
        for key in ("0.tar", "0.tar/gone", "gone.tar/000.bin"):
            assert key not in store
            assert store.get(key) is None


def test_mounts_with_and_without_archives_stand_side_by_side(place):
    place.write("0.tar", tar_of(FILES))
    packed = place.mount()
    unpacked = place.mount(archives=True)
    assert os.path.isfile(f"{packed}/0.tar")
    assert os.path.isdir(f"{unpacked}/0.tar")
    assert os.path.getsize(f"{unpacked}/0.tar/000.bin") == 1000


def test_suffix_decides_what_is_an_archive(place):
    suffixes = {"zip": "zip", "tar": "tar", "tgz": "tar.gz"}
    suffixes |= {kind: kind for kind in ("tar.gz", "tar.bz2", "tar.xz")}
    expected = {"model.pth.tar": zip_of(FILES), "a.npz": zip_of(FILES), "._a.zip": b"fork"}
    expected |= {"a.gz": archive_of("tar.gz", FILES), "guitar": tar_of(FILES)}
    for name, data in expected.items():
        place.write(name, data)
    for suffix, kind in suffixes.items():
        place.write(f"a.{suffix}", archive_of(kind, FILES))
        expected |= below(f"a.{suffix}", FILES)
    assert place.shown(archives=True, cache="50MB") == expected


@everywhere
@pytest.mark.parametrize("length", [0, 2000])
def test_one_cut_shard_is_an_error_and_no_shorter_listing(place, length):
    place.write("0.tar", tar_of(FILES))
    place.write("1.tar", tar_of(FILES)[:length])
    for read in (place.stored, place.mounted):
        with pytest.raises(OSError, match=r"1\.tar"):
            read(archives=True)


@everywhere
@pytest.mark.parametrize("outer", ["tar", "zip", "deflated"])
def test_archives_in_an_archive(place, outer):
    inner = {"n01.tar": tar_of(FILES), "n02.tar": tar_of(OTHERS)}
    inner["more/n03.zip"] = zip_of(FILES, zipfile.ZIP_DEFLATED)
    name = "train.tar" if outer == "tar" else "train.zip"
    if outer == "deflated":
        place.write(name, zip_of(inner, zipfile.ZIP_DEFLATED))
    else:
        place.write(name, archive_of(outer, inner))
    options = {"cache": "50MB"} if outer == "deflated" else {}

    files = below("n01.tar", FILES) | below("n02.tar", OTHERS) | below("more/n03.zip", FILES)
    assert place.shown(name, **options) == inner
    assert place.shown(name, archives=True, **options) == files
    assert place.shown(archives=True, **options) == below(name, files)
    assert place.shown(f"{name}/n02.tar", **options) == OTHERS


def test_cut_archive_in_an_archive_does_not_read_on_into_the_next(place):
    place.write("train.tar", tar_of({"n01.tar": tar_of(FILES)[:1024], "n02.tar": tar_of(OTHERS)}))
    with pytest.raises(OSError, match=r"train\.tar/n01\.tar"):
        place.stored("train.tar", archives=True)


def nested(depth):
    """An archive in which the files lie `depth` archives deep, and their folder in it."""
    archive = zip_of(FILES)
    for _ in range(depth - 1):
        archive = zip_of({"a.zip": archive})
    return archive, "/".join(["a.zip"] * depth)


def test_archives_nest_eight_deep(place):
    archive, folder = nested(8)
    place.write("a.zip", archive)
    assert place.shown(archives=True) == below(folder, FILES)
    assert place.stored(folder) == FILES


def test_deeper_nesting_is_an_error(place):
    archive, _ = nested(9)
    place.write("a.zip", archive)
    for name in ("", "a.zip"):
        with pytest.raises(OSError, match=r"a\.zip.*\b8\b"):
            place.stored(name, archives=True)


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_archive_is_a_folder_on_other_backends_too(new_place, kind):
    place = new_place("http")
    name = f"data.{kind}"
    place.write(name, archive_of(kind, FILES))
    memory = f"memory://{place.folder.name}"
    fsspec.filesystem("memory").pipe_file(f"{memory}/{name}", archive_of(kind, FILES))
    with serve_folder(place.folder, authkey="key") as served:
        options_by_url = {
            memory: {},
            place.url: {"client_kwargs": {}},  # which fsspec reads
            f"lazyres://{served.address}": {"authkey": "key"},
        }
        for url, options in options_by_url.items():
            other = Place(place.folder, url, options)
            assert other.shown(name, cache="50MB") == FILES
            assert other.shown(archives=True, cache="50MB") == below(name, FILES)


def test_fields_find_an_archive_on_a_mount(new_place):
    place = new_place("s3")
    place.write("data.tar", tar_of({"a.pkl": pickle.dumps({"cat": 1})}))
    for root in (place.mount(), place.mount(archives=True)):
        owner = owner_of(lazyres.pickle_dict(f"{root}/data.tar/a.pkl"))
        assert dict(owner.value) == {"cat": 1}


def test_pickle_in_a_local_archive_loads_as_a_local_one(place):
    place.write("data.tar", tar_of({"a.pkl": pickle.dumps({"a": Runs()})}))
    owner = owner_of(lazyres.pickle_dict(place.url_of("data.tar/a.pkl")))
    assert list(owner.value) == ["a"]


@linux_only("a file with holes")
@both_kinds
def test_members_may_lie_beyond_eight_gigabytes(place, kind):
    gap = 9 << 30
    with open(place.folder / f"data.{kind}", "wb") as file:
        if kind == "tar":
            file.write(tar_blocks("large", size=gap))
            file.seek(gap, os.SEEK_CUR)
            file.write(tar_of(FILES))
        else:
            file.write(b"MZ")
            file.seek(gap)
            with zipfile.ZipFile(file, "w") as archive:
                for name, data in FILES.items():
                    archive.writestr(name, data)
    with place.store(f"data.{kind}") as store:
        assert store.read_many(FILES) == list(FILES.values())
        if kind == "tar":
            assert store.read("large", gap - 9) == bytes(9)


@linux_only("a limit on another process")
@pytest.mark.parametrize("kind", ["tar", "tar.gz"])
def test_more_shards_than_descriptors(place, kind):
    expected = {}
    for number in range(300):
        place.write(f"{number}.{kind}", archive_of(kind, {"a": b"%d" % number}))
        expected[f"{number}.{kind}/a"] = b"%d" % number

    def read():
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 200,) * 2)
        return place.stored(archives=True, cache="50MB")

    assert in_forked_child(read) == expected
