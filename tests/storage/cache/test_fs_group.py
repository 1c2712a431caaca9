"""Kubernetes opens a volume with `fsGroup` to that group whenever a pod starts."""

import os
import pickle
import stat

import h5py
import numpy as np
import pytest

import lazyres
from lazyres._storage.cache_folder import cache_folder
from tests.support import posix_only
from tests.support.cache import in_another_job
from tests.support.servers import owner_of

pytestmark = [pytest.mark.quick, posix_only("mode bits")]


def start_pod(volume):
    for path in [volume, *volume.rglob("*")]:
        if not path.is_symlink():
            path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("is_shared", [False, True], ids=["own folder", "the volume's top"])
def test_the_cache_is_used_and_private_after_each_start(bucket, tmp_path, is_shared):
    folder = private = bucket.fill(4, 1000).cache_dir
    if is_shared:
        folder.mkdir()
        start_pod(folder)
        private = folder / f"lazyres-{os.geteuid()}"
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"cat": 1}))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(300), chunks=(1,))

    def job():
        labels = owner_of(lazyres.pickle_dict(tmp_path / "a.pkl", cache_dir=folder))
        field = lazyres.h5_array(tmp_path / "a.h5", "x", cache="9MB", cache_dir=folder)
        array = owner_of(field)
        return labels.value["cat"], int(array.value[7]), bucket.dataset().shuffled()

    def converted_files():
        paths = [*private.glob("*.lazydict"), *private.glob("h5-index-*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    in_another_job(job)
    converted = converted_files()
    assert len(converted) == 2
    for _ in range(2):
        start_pod(folder)
        with bucket.traffic() as counts:
            assert in_another_job(job) == (1, 7, bucket.objects)
        assert counts["bytes"] < 1000
        assert converted_files() == converted
        assert {mode(path) for path in [private, *private.rglob("*")]} == {0o700, 0o600}
    assert mode(folder) & stat.S_IWGRP == (stat.S_IWGRP if is_shared else 0)


def test_a_running_job_keeps_its_hits_when_another_pod_starts(bucket, monkeypatch):
    monkeypatch.setattr("lazyres._storage.cache.source._CHECK_SECONDS", 0)
    dataset = bucket.fill(4, 1000).dataset()
    bucket.epoch_cost(dataset)
    start_pod(bucket.cache_dir)
    assert bucket.epoch_cost(dataset) == 0


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    path.touch()
    os.chown(path, 1234, -1)


FOREIGN = {
    "the user's file": lambda folder: (folder / "notes.txt").touch(),
    "another user's file": lambda folder: give_away(folder / f"{'0' * 32}.lazydict"),
    "a link": lambda folder: (folder / "reads-1" / "a.data").symlink_to(folder.parent),
    "open to all": lambda folder: (folder / "reads-1").chmod(0o777),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_folder_with_anything_else_is_neither_changed_nor_trusted(tmp_path, kind):
    folder = cache_folder(tmp_path / "cache")
    (folder / "reads-1").mkdir(0o700)
    FOREIGN[kind](folder)
    start_pod(folder)
    assert cache_folder(folder) == folder / f"lazyres-{os.geteuid()}"
    assert mode(folder) == 0o2770
