import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.minio import free_port
from tests.support import ROOT
from tests.support.buckets import content, fill
from tests.support.examples import assert_learnt, train

pytestmark = pytest.mark.timeout(300)

JOB = Path(__file__).with_name("job.py")


@pytest.fixture
def torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]


def offline():
    """Python in a network namespace with nothing but loopback: Ray listens on every interface."""
    unshare = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("network namespaces cannot be made here")
    return [*unshare, sys.executable]


def ray_settings(home):
    # Without this file Ray asks the clouds' metadata addresses where it runs, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@pytest.mark.parametrize(
    ("engine", "processes", "loaders"),
    [
        ("torchrun", 2, ["stock", "lazyres", "stream"]),
        ("lightning", 2, ["stock", "lazyres"]),
        ("accelerate", 2, ["stock", "lazyres", "stream"]),
        ("ray", None, ["stock", "lazyres"]),
        ("torchdata", 1, ["stock", "stream"]),
    ],
)
def test_each_sample_arrives_once_with_the_right_bytes(
    engine, processes, loaders, torchrun, tmp_path
):
    keys = fill(tmp_path, 64)
    launcher, environment = [sys.executable], {**os.environ, "PYTHONPATH": str(ROOT)}
    if processes == 2:
        launcher = torchrun
    elif engine == "ray":
        launcher, environment = offline(), {**environment, **ray_settings(tmp_path)}
    subprocess.run([*launcher, JOB, engine, tmp_path], cwd=tmp_path, env=environment, check=True)
    files = list(tmp_path.glob("*.txt"))
    assert processes in (len(files), None)
    assert sorted(line for file in files for line in file.read_text().splitlines()) == sorted(
        f"{name} {int(key)} {hashlib.sha256(content(key)).hexdigest()}"
        for name in loaders
        for key in keys
    )


def test_pix2pix_trains_under_torchrun(tmp_path, torchrun):
    assert_learnt(train(tmp_path, "--epochs=4", "--workers=1", launcher=torchrun), tmp_path)
