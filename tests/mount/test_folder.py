"""A mount in one process: what it shows, what it refuses, and what that costs."""

import errno
import functools
import glob
import http.server
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import cv2
import h5py
import numpy as np
import pandas
import pytest
import torch
from PIL import Image

import lazyres
from tests.mount.comparison import differences
from tests.support import WINDOWS, in_forked_child
from tests.support.buckets import content
from tests.support.folder_datasets import write_files
from tests.support.mount import mount

pytestmark = [pytest.mark.versions, pytest.mark.quick]

MB = 1 << 20


def cost(server, action):
    before = server.stats()
    action()
    return server.stats() - before


def test_every_call_answers_as_on_a_folder_in_a_bucket(data, server):
    assert differences(data, lambda: mount(server), seed=10) == []


def test_every_call_answers_as_on_a_folder_where_the_listing_tells_no_sizes(data):
    assert differences(data, lambda: lazyres.mount(data, cache="9MB"), seed=11) == []


def test_comparison_notices_a_file_that_is_missing(data):
    def mount_less():
        next(path for path in sorted(data.glob("[!.]*/[!.]*")) if path.is_file()).unlink()
        return lazyres.mount(data)

    assert {"walk", "glob", "rglob"} <= {name for name, *_ in differences(data, mount_less, 12)}


def test_loaders_of_libraries_read_it(data, server):
    weights, pixels = {"w": torch.arange(100_000)}, np.arange(3072, dtype="u1").reshape(32, 32, 3)
    torch.save(weights, data / "new.pt")
    torch.save(weights, data / "old.pt", _use_new_zipfile_serialization=False)
    (data / "rows.csv").write_text("a,b\n1,2\n")
    (data / "rows.json").write_text('{"é": 1}', "utf-8")
    Image.fromarray(pixels).save(data / "packed.tiff", compression="tiff_lzw")
    Image.fromarray(pixels[..., 0]).save(data / "mapped.pgm")
    root = mount(server)
    for name in ("new.pt", "old.pt"):
        assert torch.load(f"{root}/{name}")["w"].equal(weights["w"])
    assert pandas.read_csv(f"{root}/rows.csv").to_dict("list") == {"a": [1], "b": [2]}
    assert json.loads(Path(root, "rows.json").read_text("utf-8")) == {"é": 1}
    assert np.array_equal(Image.open(f"{root}/packed.tiff"), pixels)
    assert np.array_equal(Image.open(f"{root}/mapped.pgm"), pixels[..., 0])
    for name, flags in [("packed.tiff", 17), ("rows.csv", 1), ("none.png", 1), ("", 1)]:
        local, remote = (cv2.imread(filename=f"{p}/{name}", flags=flags) for p in (data, root))
        assert np.array_equal(local, remote)


def test_h5py_reads_by_ranges(data, server):
    with h5py.File(data / "rows.h5", "w") as file:
        file["rows"] = rows = np.arange(4 * MB).reshape(4096, -1)
    root = mount(server)

    class Subclass(h5py.File):
        pass

    for kind in (h5py.File, Subclass):
        with kind(name=Path(root, "rows.h5"), locking=False) as file:
            assert isinstance(file, kind)
            assert np.array_equal(file["rows"][4000], rows[4000])
    assert h5py.File(f"{root}/rows.h5", "r", "sec2", "latest")["rows"].shape == rows.shape
    assert server.stats()["bytes"] < MB
    with pytest.raises(FileNotFoundError):
        h5py.File(f"{root}/none.h5")


def test_fields_read_a_mounted_path_as_its_url(data, server, tmp_path):
    with h5py.File(data / "rows.h5", "w") as file:
        file["rows"] = rows = np.arange(4 * MB).reshape(4096, -1)
    (data / "labels.pkl").write_bytes(pickle.dumps({"a": 1}))
    root = mount(server)

    class Fields:
        array = lazyres.h5_array(f"{root}/rows.h5", "rows")
        cached = lazyres.h5_array(f"{root}/rows.h5", "rows", cache="1MB")
        file = lazyres.h5_file(f"{root}/rows.h5")
        labels = lazyres.pickle_dict(f"{root}/labels.pkl")

        def read(self):
            return [
                int(x[9][0]) for x in (self.array, self.cached, self.file["rows"])
            ], self.labels["a"]

    fields = Fields()
    assert fields.read() == ([rows[9][0]] * 3, 1)
    assert WINDOWS or in_forked_child(fields.read) == fields.read()
    assert server.stats()["bytes"] < 4 * MB


def test_writing_and_what_the_system_would_have_to_see_fail_loudly(data, server, tmp_path):
    torch.save(torch.ones(3), data / "a")
    root, outside = mount(server), tmp_path / "outside"
    old, new = f"{root}/a", Path(root, "new")
    outside.touch()
    for write in [
        *(lambda m=mode: open(old, m) for mode in ("w", "ab", "r+b", "x")),  # noqa: SIM115
        *(lambda: new.write_text(""), new.touch, new.mkdir, lambda: os.makedirs(new / "deep")),
        *(lambda: os.remove(old), lambda: os.rmdir(root), lambda: os.truncate(old, 0)),
        *(lambda: os.chmod(old, 0), lambda: os.utime(old), lambda: os.open(old, os.O_RDWR)),
        *(lambda: os.rename(old, outside), lambda: os.replace(src=outside, dst=new)),
        *(lambda: os.symlink(outside, new), lambda: shutil.copy(outside, root)),
        *(lambda: np.save(new, 1), lambda: np.memmap(old)),
        lambda: h5py.File(old, "a"),
    ]:
        with pytest.raises(OSError, match="Read-only") as caught:
            write()
        assert caught.value.errno == errno.EROFS
    os.makedirs(root, exist_ok=True)
    assert not os.access(root, os.W_OK)
    for enter in (lambda: os.chdir(root), lambda: Path(tmp_path, "link").symlink_to(old)):
        with pytest.raises(OSError, match=r"lazyres\.mount"):
            enter()
    with pytest.raises((RuntimeError, OSError), match="Omit mmap" if WINDOWS else "No such file"):
        torch.load(old, mmap=True)
    with pytest.raises(OSError, match="Read-only" if WINDOWS else "no descriptor"):
        shutil.rmtree(root)
    assert (
        subprocess.run(
            [sys.executable, "-c", f"import os; os.stat({root!r})"], capture_output=True
        ).returncode
        != 0
    )


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_walking_is_free_and_a_small_file_is_one_request(data, server, scheme):
    write_files(data)
    (data / "large").write_bytes(content("large", MB))
    root = mount(server, scheme)
    assert server.stats()["requests"] == (1 if scheme == "s3" else 3)

    def look():
        paths = [os.path.join(top, name) for top, _, names in os.walk(root) for name in names]
        assert len(paths) == 25
        assert all(os.path.isfile(path) and Path(path).is_file() for path in paths)
        assert len(glob.glob(f"{root}/*/*.png")) == len(list(Path(root).rglob("*.h5"))) == 8

    assert cost(server, look)["requests"] == 0
    assert cost(server, Path(root, "class0/000.png").read_bytes)["requests"] == 1
    large = [cost(server, Path(root, "large").read_bytes)["requests"] for _ in range(2)]
    assert large == [1 if scheme == "s3" else 3, 1]


@pytest.mark.parametrize("side", [20, 600])
def test_file_that_a_library_opens_again_to_map_it_is_fetched_once(data, server, side):
    pixels = np.random.default_rng(0).integers(256, size=(side, side), dtype="u1")
    Image.fromarray(pixels).save(data / "raw.pgm")
    np.save(data / "raw.npy", pixels)
    root = mount(server)

    class Mapped:
        def __getitem__(self, index):
            if index == 0:
                return np.array(Image.open(f"{root}/raw.pgm"))
            return np.load(f"{root}/raw.npy", mmap_mode="r")

    samples = lazyres.Concurrent(Mapped()).__getitems__([0, 1])
    assert [np.array_equal(sample, pixels) for sample in samples] == [True, True]
    assert server.stats()["get"] == 2


def test_listing_confirms_what_an_earlier_job_has_cached(data, server, tmp_path):
    sizes = {"small": 100, "large": MB, "replaced": 100, "replaced large": MB}
    for name, size in sizes.items():
        (data / name).write_bytes(content(name, size))

    def read_all():
        root = mount(server, cache="9MB", cache_dir=tmp_path / "cache")
        read = in_forked_child(lambda: [Path(root, name).read_bytes() for name in sizes])
        assert read == [(data / name).read_bytes() for name in sizes]

    assert [cost(server, read_all)["get"] for _ in range(2)] == [4, 0]
    for name in ("replaced", "replaced large"):
        (data / name).write_bytes(content("new", sizes[name]))
    assert cost(server, read_all)["bytes"] < MB + 9000
    assert cost(server, read_all)["get"] == 0


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_outage_is_an_error_and_never_a_missing_file(data, server, scheme, no_backoff):
    write_files(data, 1)
    root = mount(server, scheme)
    path = f"{root}/class0/000.png"
    with server.outage():
        assert os.path.exists(path)
        assert len(next(os.walk(f"{root}/class0"))[2]) == 3
        for read in [
            *(lambda: cv2.imread(path), lambda: Image.open(path), lambda: mount(server, scheme)),
            lambda: h5py.File(path.replace("png", "h5")),
            *[lambda: os.path.getsize(path)] * (scheme == "http"),
        ]:
            with pytest.raises(Exception, match=r"SlowDown|503"):
                read()
    assert cv2.imread(path).shape == (24, 24, 3)


@pytest.mark.parametrize("cache", [None, "9MB"])
def test_disk_that_has_vanished_is_no_missing_file(data, cache):
    (data / "a").write_text("a")
    path = f"{lazyres.mount(data, cache=cache)}/a"
    shutil.rmtree(data)

    def errors():
        codes = []
        for read in (open, os.path.getsize, cv2.imread, h5py.File):
            with pytest.raises(OSError, match="Cannot read") as caught:
                read(path)
            codes.append(caught.value.errno)
        return codes

    assert errors() == [errno.EIO] * 4
    assert WINDOWS or in_forked_child(errors) == [errno.EIO] * 4


def test_object_that_has_changed_since_the_listing_is_an_error(data, server):
    for name, size in {"small": 9, "large": MB}.items():
        (data / name).write_bytes(bytes(size))
    root = mount(server)
    (data / "small").write_bytes(b"new")
    (data / "large").write_bytes(b"x" * MB)
    for name in ("small", "large"):
        with pytest.raises(lazyres.ChangedError, match=r"call lazyres\.mount again"):
            Path(root, name).read_bytes()


@pytest.mark.parametrize(
    ("size", "scheme", "cache"), [(9, "s3", None), (MB, "s3", None), (MB, "http", "9MB")]
)
def test_deleted_object_is_a_bad_sample_whatever_its_size(data, server, size, scheme, cache):
    for name in ("0", "1"):
        (data / name).write_bytes(bytes(size))
    root = mount(server, scheme, cache=cache)
    assert os.path.getsize(f"{root}/0") == size
    (data / "0").unlink()
    for read in (cv2.imread, h5py.File, lambda path: Path(path).read_bytes()):
        with pytest.raises(FileNotFoundError, match="bucket/data/0"):
            read(f"{root}/0")

    class Files:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return Path(root, str(index)).read_bytes()

    assert lazyres.Concurrent(Files(), max_failures=1).__getitems__([0, 1]) == [bytes(size)] * 2


def test_copying_a_file_leaves_no_second_copy(data, server, tmp_path, monkeypatch):
    (data / "large").write_bytes(content("large", MB))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    root = mount(server)
    shutil.copytree(root, tmp_path / "tree")
    for copy in (tmp_path / "tree/large", shutil.copy(f"{root}/large", tmp_path)):
        assert Path(copy).read_bytes() == content("large", MB)
    assert os.listdir(tmp_path / "temporary") == []


@pytest.mark.parametrize("size", [999, MB])
def test_file_and_its_descriptor_have_one_position(data, server, size):
    (data / "a").write_bytes(whole := content("a", size))
    root = mount(server)
    for _ in range(2):  # the second time, a large file's copy is there from the start
        with open(f"{root}/a", "rb", buffering=0) as file:
            for start in (500, 7):
                file.seek(start)
                assert os.read(file.fileno(), 9) == whole[start : start + 9]
                assert file.read(9) == whole[start + 9 : start + 18]
                assert os.read(file.fileno(), 9) == whole[start + 18 : start + 27]
                assert file.tell() == start + 27


def test_keys_are_shown_where_a_disk_would_have_put_them(moto_url, moto_bucket):
    client, bucket = moto_bucket
    paths = {"a.txt": "a.txt", "a/b": "a/b", "x/y": "x//y", "z": "/z", "x/w/v": "x/./w///v"}
    for key in paths.values():
        client.put_object(Bucket=bucket, Key=f"data/{key}", Body=key.encode())
    for marker in ("a", "a/", "x/w", "empty/"):
        client.put_object(Bucket=bucket, Key=f"data/{marker}", Body=b"")
    root = lazyres.mount(f"s3://{bucket}/data", endpoint_url=moto_url)
    files = [path for path in Path(root).rglob("*") if path.is_file()]
    assert {path.relative_to(root).as_posix(): path.read_text() for path in files} == paths
    assert sorted(os.listdir(root)) == ["a", "a.txt", "x", "z"]
    assert os.path.getsize(f"{root}/x//y") == len("x//y")


@pytest.mark.parametrize(
    ("key", "reason"),
    [("a/..", "no path"), ("a//b", "has the same path"), ("a", "a folder has the same name")]
    + [(key, "no path") for key in ("a\\b", "a/c:b", "a/b.", "a /b") if WINDOWS],
)
def test_key_that_a_mount_cannot_show_is_an_error(moto_url, moto_bucket, key, reason):
    client, bucket = moto_bucket
    for name in ("a/b", key):
        client.put_object(Bucket=bucket, Key=name, Body=b"data")
    with pytest.raises(OSError, match=reason) as caught:
        lazyres.mount(f"s3://{bucket}", endpoint_url=moto_url)
    assert repr(key) in str(caught.value)


@pytest.mark.skipif(not WINDOWS, reason="needs the paths of Windows")
def test_windows_spells_a_path_in_many_ways(moto_url, moto_bucket):
    client, bucket = moto_bucket
    keys = ["a/b", "a/B", "at 12:00"]
    for key in keys:
        client.put_object(Bucket=bucket, Key=key, Body=key.encode())
    root = lazyres.mount(f"s3://{bucket}", endpoint_url=moto_url)
    files = [Path(top, name) for top, _, names in os.walk(root) for name in names]
    assert sorted(path.resolve(strict=True).read_text() for path in files) == sorted(keys)
    for start in (root, root.lower(), root[2:], f"\\\\?\\{root}", Path(root).as_posix()):
        for rest in ("\\a\\b", "/a\\b", "\\none\\..\\a/b"):
            with open(start + rest) as file:
                assert file.read() == "a/b"
    assert not os.path.exists(f"{root}\\A\\b")


def test_second_mount_lists_anew_at_the_same_path(data, tmp_path, serve_s3, monkeypatch):
    with pytest.raises(FileNotFoundError, match="nothing below"):
        lazyres.mount(data)
    (data / "a").write_bytes(content("a", MB))
    root = lazyres.mount(data)
    with open(f"{root}/a", "rb") as kept:
        (data / "b").touch()
        assert os.listdir(root) == ["a"]
        monkeypatch.chdir(data)
        assert lazyres.mount(".", cache="1MB") == root
        assert (os.listdir(root), kept.read()) == (["a", "b"], content("a", MB))
    first, second = serve_s3(tmp_path), serve_s3(tmp_path)
    with_keys = mount(first, aws_access_key_id="other", aws_secret_access_key="other")
    assert mount(first) == with_keys != mount(second)
    with pytest.raises(FileNotFoundError, match="s3://bucket/dat"):
        lazyres.mount("s3://bucket/dat", endpoint_url=first.url)


def test_server_that_ignores_ranges_gives_whole_files(data):

    (data / "small").write_bytes(b"small")
    (data / "large").write_bytes(content("large", MB))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=data)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        web.handle_error = lambda *_: None  # the client hangs up on a body that it did not ask for
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        root = lazyres.mount(f"http://127.0.0.1:{web.server_port}/")
        assert Path(root, "small").read_bytes() == b"small"
        for _ in range(2):  # the second time, its size is known
            with open(f"{root}/large", "rb") as file:
                assert (file.seek(MB - 9), file.read()) == (MB - 9, content("large", MB)[-9:])
            assert os.path.getsize(f"{root}/large") == MB
        web.shutdown()
