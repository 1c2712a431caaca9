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

from tests.helpers import ROOT


@pytest.fixture
def train(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "h5_features", tmp_path / "copy")

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "train.py", *map(str, arguments)],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "100%" in done.stderr  # the progress bar
        assert "Traceback" not in done.stderr
        losses = re.findall(r"loss=([\d.]+)", done.stderr)
        return float(re.findall(r"held-out accuracy ([\d.]+)%", done.stdout)[-1]), losses[-1]

    return run


def test_every_source_learns_the_same(train):
    results = [train("--source", s, "--images", 60, "--epochs", 2) for s in ("local", "s3", "rpc")]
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
    assert train(*files, "--name", "pool5", "--workers", 0)[0] == 100
