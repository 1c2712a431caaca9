"""Races, kills, damage, deletion and bad disks cost requests, and nothing else."""

import contextlib
import logging
import os
import random
import shutil
import stat
import tempfile
import time
from operator import itemgetter

import h5py
import psutil
import pytest

import lazyres
from lazyres._cli import main
from lazyres._storage.cache import table
from tests.support import WINDOWS, epoch, eventually, loader, needs_fork, posix_only
from tests.support.cache import (
    content,
    disk_use,
    files_of,
    folder_field,
    in_another_job,
    once,
    read_for_ever,
    start_job,
)
from tests.support.files import pwrite, remove
from tests.support.servers import WORKERS


def flip(path, draws):
    with path.open("rb+") as file:
        for _ in range(20):
            pwrite(file.fileno(), draws.randbytes(3), draws.randrange(path.stat().st_size + 1))


def overwrite(path, draws):
    with path.open("rb+") as file:
        file.write(draws.randbytes(path.stat().st_size))


DAMAGE = {
    "flipped": flip,
    "overwritten": overwrite,
    "cut off": lambda path, draws: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path, draws: os.truncate(path, 0),
    "deleted": lambda path, draws: remove(path),
}


def slots(bucket):
    index = files_of(bucket.cache_dir, ".index")[0].read_bytes()
    return {index[at : at + 16] for at in range(16, len(index), 16)}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", [".data", ".index", ".jobs"])
def test_a_full_cache_recovers_from_damage(bucket, suffix, damage, monkeypatch):
    monkeypatch.setattr("lazyres._storage.cache.source._CHECK_SECONDS", 0)
    monkeypatch.setattr("lazyres._storage.cache.budget._FULL_SECONDS", 0)
    # Or the server's port would decide where the slots lie.
    monkeypatch.setattr("lazyres._storage.location.source_identity", lambda *_: ("a", True))
    dataset = bucket.fill(20, 10_000).dataset("230KB")
    bucket.epoch_cost(dataset)
    before = slots(bucket)
    DAMAGE[damage](files_of(bucket.cache_dir, suffix)[0], random.Random(0))
    # Up to a tenth may stay waste. A slot with a damaged tag is never met, so its record also
    # keeps its room.
    after = slots(bucket) if (suffix, damage) == (".index", "flipped") else before
    eventually(lambda: bucket.epoch_cost(dataset) <= 2 + len(before - after))
    assert disk_use(bucket.cache_dir) <= 1.05 * 230_000


def test_any_changed_byte_of_a_record_gives_the_right_bytes(bucket):
    objects = {key: bucket.write(key, content(key, 300)) for key in "ab"}
    store = (dataset := bucket.dataset()).store

    def read():
        return store["a"], dataset.store.read("b", 0, 280), "b" in store

    read()
    (path,) = files_of(bucket.cache_dir, ".data")
    saved = {file: file.read_bytes() for file in (path, *files_of(bucket.cache_dir, ".index"))}
    for position in range(0, len(saved[path]), 7):
        for file, data in saved.items():
            file.write_bytes(data)
        with path.open("rb+") as file:
            pwrite(file.fileno(), bytes([saved[path][position] ^ 1]), position)
        assert read() == (objects["a"], objects["b"][:280], True)


@pytest.mark.parametrize(
    "how", [pytest.param("deleted", marks=posix_only("to delete open files' folder")), "cleared"]
)
def test_a_folder_that_is_emptied_in_mid_run_fills_again(bucket, how):
    dataset = bucket.fill(10, 1000).dataset()
    bucket.epoch_cost(dataset)
    if how == "deleted":
        shutil.rmtree(bucket.cache_dir)
    else:
        assert main(["cache", str(bucket.cache_dir), "--clear"]) == 0
    assert [bucket.epoch_cost(dataset) for _ in range(2)] == [10, 0]


@pytest.mark.parametrize("damaged", [False, True])
def test_eight_jobs_that_race_and_are_killed_stay_right_and_within_the_bound(
    new_bucket, tmp_path, damaged
):
    buckets, draws, size = (
        [new_bucket().fill(60, 9000) for _ in range(3)],
        random.Random(0),
        400_000,
    )
    cache_dir = buckets[0].cache_dir

    def start():
        return start_job(read_for_ever, draws.choice(buckets), size, draws.random(), tmp_path)

    jobs = [start() for _ in range(8)]
    try:
        for _ in range(12):
            victim = jobs.pop(draws.randrange(8))
            sign = tmp_path / str(victim.pid)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                sign.unlink()
            eventually(lambda: sign.exists() or not victim.is_alive(), 60)  # noqa: B023
            victim.kill()
            victim.join()
            assert victim.exitcode < 0  # by the signal
            jobs.append(start())
            if damaged:
                try:
                    files = files_of(cache_dir, draws.choice([".data", ".index", ".jobs"]))
                    draws.choice([*DAMAGE.values()])(draws.choice(files), draws)
                except (FileNotFoundError, IndexError):
                    shutil.rmtree(cache_dir, ignore_errors=True)
            else:
                for job in jobs:
                    psutil.Process(job.pid).suspend()
                used = disk_use(cache_dir)
                for job in jobs:
                    psutil.Process(job.pid).resume()
                assert used <= 1.05 * size
        assert all(job.is_alive() for job in jobs)
    finally:
        for job in jobs:
            job.kill()
            job.join()
    # Nothing is left to repair: a new source gets all the room.
    dataset = (last := new_bucket().fill(40, 9000)).dataset(size)
    assert [last.epoch_cost(dataset) for _ in range(2)] == [40, 0]
    assert all(f"-{os.getpid()}-" in claim.name for claim in files_of(cache_dir, ".claim"))


@pytest.mark.parametrize("in_groups", [False, True])
def test_jobs_that_read_the_same_keys_at_once_keep_each_once_and_lose_none(bucket, in_groups):
    bucket.fill(600, 300)
    time.sleep(0.05)  # a file that has only just changed is cached for one job

    def read():
        store, keys = (owner := folder_field(bucket, "9MB")).value, [*map(str, bucket.objects)]
        read_all = lazyres.Concurrent(store, "auto").__getitems__ if in_groups else store.read_many
        assert read_all(keys) == list(bucket.objects.values())
        lazyres.close(owner)

    jobs = [start_job(read) for _ in range(4)]
    for job in jobs:
        job.join()
        assert job.exitcode == 0
    (data,) = files_of(bucket.cache_dir, ".data")
    size = data.stat().st_size
    assert size < 1.5 * 600 * 400
    in_another_job(read)
    assert data.stat().st_size == size


def test_a_job_that_is_stopped_while_it_writes_holds_up_nobody(bucket, tmp_path):
    def stop_while_writing():
        table.RecordTable._append = lambda *_: ((tmp_path / "stopped").touch(), time.sleep(600))
        bucket.dataset()[0]

    dataset = bucket.fill(10, 1000).dataset()
    job = start_job(stop_while_writing)
    try:
        eventually((tmp_path / "stopped").exists, 90)
        assert [bucket.epoch_cost(dataset) for _ in range(2)] == [10, 0]
    finally:
        job.kill()
        job.join()


@pytest.fixture
def warnings(tmp_path, monkeypatch):
    """Gives the lines that this process and its forked workers have logged."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    logging.getLogger("lazyres").addHandler(handler := logging.FileHandler(tmp_path / "log"))
    yield lambda: (tmp_path / "log").read_text().splitlines()
    logging.getLogger("lazyres").removeHandler(handler)
    handler.close()


@posix_only("a limit on the size of files")
@needs_fork
def test_a_disk_that_fills_up_keeps_its_hits_and_warns_once(bucket, warnings):
    import resource

    def fill_at_100_kb(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (105_000, 105_000))

    batches = loader(bucket.fill(20, 10_000).dataset(), worker_init_fn=fill_at_100_kb)
    for expected in (20, 10):
        with bucket.traffic() as counts:
            assert dict(epoch(batches)) == bucket.objects
        assert counts["requests"] == expected
    (warning,) = warnings()
    assert str(bucket.cache_dir) in warning


@needs_fork
def test_a_folder_that_cannot_be_written_warns_once(bucket, warnings, tmp_path):
    (tmp_path / "file").touch()
    bucket.cache_dir = tmp_path / "file" / "cache"  # which stops root too
    batches = loader(bucket.fill(8, 100).dataset(), workers=WORKERS)
    assert dict(epoch(batches)) == dict(epoch(batches)) == bucket.objects
    (warning,) = warnings()
    assert "cache_dir" in warning


def test_a_cache_too_small_for_anything_is_only_useless(bucket, warnings):
    dataset = bucket.fill(3, 100).dataset("16KB")
    assert [bucket.epoch_cost(dataset) for _ in range(2)] == [3, 3]
    assert warnings() == []
    # On Windows a folder takes no block of its own, which leaves room for a source's empty files.
    assert len(files_of(bucket.cache_dir)) == (3 if WINDOWS else 0)


@posix_only("mode bits")
def test_other_users_can_read_nothing(bucket):
    bucket.cache_dir.mkdir(mode=0o755)
    before = os.umask(0)
    try:
        (dataset := bucket.fill(1, 100).dataset())[0]
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in bucket.cache_dir.rglob("*")}
    assert modes == {0o700, 0o600}
    lazyres.close(dataset)


@posix_only("mode bits")
def test_entries_that_others_could_have_planted_are_not_used(bucket, warnings):
    dataset = bucket.fill(3, 100).dataset()
    bucket.epoch_cost(dataset)
    (bucket.cache_dir / "reads-1").chmod(0o777)
    assert bucket.epoch_cost(bucket.dataset()) == 3
    assert "Other users" in warnings()[0]
    bucket.cache_dir.chmod(0o777)  # as /tmp is: this user gets a folder of their own in it
    dataset = bucket.dataset()
    assert [bucket.epoch_cost(dataset) for _ in range(2)] == [3, 0]


def test_no_secret_is_stored_and_a_new_one_finds_the_old_entries(serve, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [1, 2, 3]
    data, cache = (tmp_path / "a.h5").read_bytes(), {"cache": "1MB", "cache_dir": tmp_path / "c"}
    server = serve(lambda request: request.send_file(data, {"ETag": '"1"'}))
    for secret in ("hunter2", "hunter3"):
        headers = {"Authorization": f"Bearer {secret}"}
        store = lazyres.object_store(server.url, headers=headers, **cache)
        assert once(store, itemgetter("a")) == data
        signed = lazyres.h5_array(f"{server.url}/a?X-Amz-Signature={secret}", "x", **cache)
        assert once(signed, itemgetter(2)) == 3
    url = server.url.replace("//", "//me:hunter4@")
    assert once(lazyres.h5_array(f"{url}/a?sig=hunter5", "x", **cache), itemgetter(2)) == 3
    assert len(files_of(tmp_path / "c", ".data")) == 3
    for path in files_of(tmp_path / "c"):
        assert b"hunter" not in os.fsencode(path.name) + path.read_bytes()
