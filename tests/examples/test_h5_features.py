"""The HDF5 example runs from a copy, and learns the same from every source."""

import os
import pickle
import re
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.programs


@pytest.fixture
def train(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "h5_features", tmp_path / "copy")

    def run(*arguments, hits_in=2):
        done = subprocess.run(
            [sys.executable, "train.py", *map(str, arguments)],
            cwd=folder,
            env={
                **os.environ,
                "PYTHONPATH": str(ROOT),
                "LAZYRES_CACHE_DIR": str(tmp_path / "cache"),
            },
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert re.search(r"100%.*waited [\d.]+ s", done.stderr)  # the progress bar
        if "--cache" in arguments:
            assert re.search(rf"epoch {hits_in}.* [1-9]\d* cache hits", done.stderr)
        assert "Traceback" not in done.stderr
        losses = re.findall(r"loss=([\d.]+)", done.stderr)
        return float(re.findall(r"held-out accuracy ([\d.]+)%", done.stdout)[-1]), losses[-1]

    return run


def test_every_source_learns_the_same(train):
    sources = [["local"], ["s3", "--cache", "10MB"], ["rpc"]]
    results = [train("--source", *source, "--images", 60, "--epochs", 2) for source in sources]
    assert results[0][0] >= 75  # chance is 10
    assert results[1:] == [results[0]] * 2


def test_own_files_of_another_shape_and_type(train, tmp_path):
    labels = np.arange(100) % 3
    with h5py.File(tmp_path / "mine.h5", "w") as file:
        rows = np.repeat(np.eye(3), 100, axis=1)[labels]
        file.create_dataset("pool5", data=rows.astype(">f2"), compression="gzip")
    index = {1000 + row: (np.int64(row), labels[row]) for row in reversed(range(100))}
    (tmp_path / "mine.pkl").write_bytes(pickle.dumps(index))
    files = "--features", tmp_path / "mine.h5", "--index", tmp_path / "mine.pkl"
    cached = "--source", "rpc", "--cache", "1MB"
    # Without workers, the decoded chunks are still in memory in the second epoch.
    assert train(*files, *cached, "--name", "pool5", "--workers", 0, hits_in=1)[0] == 100
    assert next(tmp_path.glob("cache/reads-1/*.data")).stat().st_size
