"""`check` sizes /dev/shm from the loader's own settings."""

import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import lazyres
from tests.support import ROOT
from tests.support.check import (
    Holder,
    Stream,
    found,
    inspect_only,
    needs_forking_check,
    under_fork,
)

pytestmark = needs_forking_check


@pytest.fixture
def ten_megabytes(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def array(dataset, index):
    return np.full(25_000, index, np.float32)  # 100 KB


def arrays(stream):
    return (array(stream, index) for index in lazyres.shard(range(64)))


def padded(samples):
    return torch.zeros(len(samples), 250_000)


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"batch_size": 16}, None),
        ({"batch_size": 24}, "12.0 MB"),
        ({"batch_size": 16, "num_workers": 8}, "27.2 MB"),
        ({"batch_size": 16, "prefetch_factor": 4}, "14.4 MB"),
        ({"batch_sampler": [list(range(40))] * 9}, "20.0 MB"),
        ({"batch_sampler": [list(range(40))] * 2}, None),
        ({"batch_size": 64, "collate_fn": np.stack}, None),
        ({"batch_size": 3, "collate_fn": padded}, "15.0 MB"),
        ({"batch_size": 24, "dataset": Stream(arrays)}, "12.0 MB"),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_need_follows_the_loader(options, needed, ten_megabytes):
    options = {"dataset": Holder(array, 1000), "num_workers": 2, **options}
    report = under_fork(DataLoader(**options), samples=2)
    assert len(report.findings) == (needed is not None)
    assert needed is None or f"needs about {needed} there" in report.findings[0].message


def test_a_bare_dataset_is_told_the_assumptions(ten_megabytes):
    (finding,) = under_fork(Holder(array)).findings
    assert "16.0 MB there: this assumes batch_size=32, num_workers=2" in finding.message
    assert "loader = lazyres.DataLoader(dataset" in finding.fix


def test_a_datasets_own_tensors_need_room_to_reach_spawned_workers(ten_megabytes):
    report = inspect_only(Holder(rows=torch.empty(3_000_000)))
    assert found(report) == [("unsafe-host", "dataset")]
    assert "loader = lazyres.DataLoader(dataset" in report.findings[0].fix
    assert "No safe fix" not in report.findings[0].fix


def test_our_loader_needs_no_room_for_a_datasets_own_tensors(ten_megabytes):
    dataset = Holder(rows=torch.empty(3_000_000))
    assert inspect_only(lazyres.DataLoader(dataset, num_workers=1)).findings == []


@pytest.mark.programs
def test_the_trials_survive_a_real_small_folder_and_the_fix_loads(tmp_path):
    source = """
        import torch, lazyres

        class Pictures(torch.utils.data.Dataset):
            def __len__(self):
                return 96

            def __getitem__(self, index):
                return torch.full((100_000,), index)

        dataset = Pictures()
        loader = torch.utils.data.DataLoader(
            dataset, 16, num_workers=2, multiprocessing_context="fork"
        )
        (finding,) = lazyres.check(loader).findings
        assert finding.code == "unsafe-host", finding
        exec(finding.fix)
        assert lazyres.check(loader).findings == []
        assert torch.cat([batch[:, -1] for batch in loader]).tolist() == list(range(96))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    shell = 'mount -t tmpfs -o size=4m tmpfs /dev/shm && exec "$@"'
    inside = ["unshare", "-m", "--propagation", "private", "sh", "-c", shell, "sh"]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"]).returncode:
        pytest.skip("needs the right to mount")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([*inside, sys.executable, tmp_path / "script.py"], env=environment, check=True)
