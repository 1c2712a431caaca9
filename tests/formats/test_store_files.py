"""`store.size`, `store.open` and `store.path`."""

import contextlib
import io
import mmap
import os
import random
import signal
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import lazyres
from lazyres._storage import copies
from tests.support import epoch, loader, needs_fork
from tests.support.buckets import ByStore, content, fill
from tests.support.servers import owner_of

pytestmark = pytest.mark.quick

MB = 1 << 20
BIG = content("big", 20 * MB)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.fixture
def server(tmp_path, serve_s3):
    fill(tmp_path, 1)
    (tmp_path / "bucket/data/big.nii.gz").write_bytes(BIG)
    return serve_s3(tmp_path)


def store_on(server, **options):
    return owner_of(lazyres.object_store("s3://bucket/data", endpoint_url=server.url, **options))


@contextlib.contextmanager
def cost(server):
    spent, before = {}, server.stats()
    yield spent
    spent.update({name: server.stats()[name] - before[name] for name in ("requests", "bytes")})


def test_missing_key_is_a_key_error_and_size_moves_no_body(server):
    owner = store_on(server)
    with cost(server) as spent:
        assert owner.value.size("big.nii.gz") == len(BIG)
    assert spent == {"requests": 1, "bytes": 1}
    for method in (owner.value.size, owner.value.open, lambda k: owner.value.path(k).__enter__()):
        with pytest.raises(KeyError, match="s3://bucket/data/none"):
            method("none")
        with pytest.raises(TypeError, match="are strings"):
            method(5)


@pytest.mark.parametrize("size", [0, 1, 3000, MB])
def test_file_answers_as_a_local_one(tmp_path, size):
    (tmp_path / "file").write_bytes(content("x", size))
    owner, draws = owner_of(lazyres.object_store(tmp_path)), random.Random(size)

    def outcome(file, name, *arguments):
        try:
            if name == "readinto":
                return file.readinto(target := bytearray(*arguments)), target
            return file.peek(1)[:1] if name == "peek" else getattr(file, name)(*arguments)
        except (OSError, ValueError) as error:
            return type(error)

    with open(tmp_path / "file", "rb") as local, owner.value.open("file") as remote:
        for step in range(600):
            count = draws.choice([0, 1, 100, 40_000, 300_000, size, size + 1])
            offset = draws.randint(-count, count)
            call = draws.choice(
                [
                    *[
                        ("read", count),
                        ("readinto", count),
                        ("readline", count + 1),
                        ("read", None),
                    ],
                    *[("seek", offset, whence) for whence in range(3)],
                    *[("tell",), ("peek",), ("readline",), ("seekable",), ("read", None)],
                ]
            )
            assert outcome(remote, *call) == outcome(local, *call), call
            if step == 400:
                assert os.read(remote.fileno(), 9) == content("x", size)[local.tell() :][:9]
            if step == 580:
                local.close(), remote.close()
    with pytest.raises(io.UnsupportedOperation):
        owner.value.open("file").write(b"x")


def test_file_fetches_about_what_is_read(server):
    owner = store_on(server)
    with cost(server) as spent, owner.value.open("big.nii.gz") as file:
        for start in range(MB, 11 * MB, MB):
            file.seek(start)
            assert file.read(8) + file.read(1000) == BIG[start : start + 1008]
    assert spent["requests"] == 11
    assert spent["bytes"] < MB / 2
    with cost(server) as spent, owner.value.open("big.nii.gz") as file:
        assert b"".join(iter(lambda: file.read(5000), b"")) == BIG
    assert spent["requests"] < 10
    assert spent["bytes"] == len(BIG) + 1


def test_file_never_mixes_versions(server, tmp_path):
    owner = store_on(server)
    with owner.value.open("big.nii.gz") as file:
        file.read(10)
        (tmp_path / "bucket/data/big.nii.gz").write_bytes(BIG[::-1])
        with pytest.raises(lazyres.ChangedError):
            file.read()


class Kept(ByStore):
    """The sample that opens a file leaves it to the others."""

    files = lazyres.LazyResource(lambda self: {})

    def read(self, start):
        if not self.files:
            file, archive = self.s3.open("big.nii.gz"), zipfile.ZipFile(self.s3.open("big.zip"))
            self.files.update(file=file, archive=archive)
        self.files["file"].seek(start)
        rows = self.files["file"].read(5) + self.files["file"].read(40_000)
        return rows, self.files["archive"].read(str(start))


@pytest.mark.parametrize("concurrency", [8, "auto"])
def test_file_that_samples_share_keeps_its_position(server, tmp_path, concurrency):
    starts = range(0, len(BIG) - MB, MB)
    with zipfile.ZipFile(tmp_path / "bucket/data/big.zip", "w") as archive:
        for start in starts:
            archive.writestr(str(start), BIG[start : start + MB])
    batches = loader(lazyres.Concurrent(Kept(server.url, starts), concurrency), workers=0)
    assert epoch(batches) == [(BIG[i : i + 40_005], BIG[i : i + MB]) for i in starts]


class InWith(ByStore):
    def read(self, key):
        with self.s3.open(key) as file:
            file.seek(-100, os.SEEK_END)
            return file.read()


class NeverClosed(ByStore):
    def read(self, key):
        return self.s3.open(key).read()[-100:]


class ByDescriptor(ByStore):
    def read(self, key):
        with self.s3.open(key) as file:
            return np.fromfile(file, "u1")[-100:].tobytes()


class ByPath(ByStore):
    def read(self, key):
        with self.s3.path(key) as path:
            return Path(path).read_bytes()[-100:]


@pytest.mark.parametrize("kind", [InWith, NeverClosed, ByDescriptor, ByPath])
def test_reads_overlap(tmp_path, serve_s3, kind):
    keys, server = fill(tmp_path, 8, MB), serve_s3(tmp_path, delay_ms=100)
    batches = loader(lazyres.Concurrent(kind(server.url, keys)), workers=0, batch_size=8)
    ticks, original = [], lazyres.waiting.__enter__

    def enter(self):
        original(self)
        ticks.append(self._sample is not None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazyres.waiting, "__enter__", enter)
        assert epoch(batches) == [content(key, MB)[-100:] for key in keys]
    assert sum(ticks) == server.stats()["requests"] == 16  # each request gave up the turn
    assert (server.stats()["bytes"] < 1000) == (kind is InWith)


def test_path_is_a_copy_with_the_suffix_that_the_cache_fills(server, temporary, tmp_path):
    owner = store_on(server, cache="30MB", cache_dir=tmp_path / "cache")
    for requests in (range(1, 9), [0]):
        with cost(server) as spent, owner.value.path("big.nii.gz") as path:
            assert (Path(path).suffixes, Path(path).read_bytes()) == ([".nii", ".gz"], BIG)
        assert spent["requests"] in requests
        assert list(temporary.iterdir()) == []


def test_copy_that_a_library_leaves_open_is_removed_once_it_is_closed(server, temporary):
    owner = store_on(server)
    with owner.value.path("0000") as path:
        left_open = open(path, "rb")  # noqa: SIM115
    with left_open:
        assert left_open.read() == content("0000")
    with owner.value.path("0000"):
        pass
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("name", ["a.\\..\\..\\b.gz", "a.b:c.gz", "a.b?.gz"])
def test_copy_takes_no_suffix_that_a_system_would_misread(temporary, name):
    with copies.temporary_copy(name, [b"data"]) as path:
        assert (list(temporary.iterdir()), Path(path).suffixes) == ([Path(path)], [".gz"])


@needs_fork
def test_copy_of_a_killed_process_is_removed_by_the_next(server, temporary):
    def in_child(is_killed):
        if (pid := os.fork()) == 0:
            try:
                with owner.value.path("0000"):
                    if is_killed:
                        os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        return len(list(temporary.iterdir()))

    owner = store_on(server)
    with owner.value.path("0000"):
        assert [in_child(True), in_child(True), in_child(False)] == [2, 2, 1]


def test_mapped_file_is_copied_once_and_few_copies_are_kept(
    server, temporary, tmp_path, monkeypatch, caplog
):
    def mapped(key):
        with owner.value.open(key) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    no_copies_yet = copies._TemporaryCopies()
    monkeypatch.setattr(copies, "_temporary_copies", lambda: no_copies_yet)
    monkeypatch.setattr(copies, "_KEPT_BYTES", MB)
    owner, keys = store_on(server), fill(tmp_path, 3, MB)
    with cost(server) as spent:
        assert [mapped("big.nii.gz")[-9:] for _ in range(3)] == [BIG[-9:]] * 3
    assert spent["bytes"] < 1.9 * len(BIG)  # a large object's first response is given up
    assert [mapped(key)[:] for key in keys] == [content(key, MB) for key in keys]
    assert (len(list(temporary.iterdir())), caplog.text) == (2, "")
    assert np.fromfile(owner.value.open(keys[0]), "u1").tobytes() == content(keys[0], MB)
    assert (caplog.text, mapped("big.nii.gz")[:9]) == ("", BIG[:9])
    assert "copied to the local disk again and again" in caplog.text
