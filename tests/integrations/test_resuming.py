import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from testbed.minio import free_port
from tests.integrations.resuming import BATCH_SIZE, EPOCHS, SAVED_AT, STEPS
from tests.support import ROOT, eventually
from tests.support.examples import EXAMPLE

pytestmark = pytest.mark.timeout(400)

ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def run(engines, ranks, folder, **variables):
    launcher = [sys.executable]
    if ranks > 1:
        launcher += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
        launcher += [f"--master-port={free_port()}"]
    command = [*launcher, Path(__file__).with_name("resuming.py"), folder, *engines]
    environment = os.environ | ENVIRONMENT | variables
    printed = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    assert printed.count("this rank is done") == ranks


def test_a_job_saved_on_two_ranks_goes_on_with_three(tmp_path):
    run(["torchrun"], 2, tmp_path)
    run(["torchrun"], 3, tmp_path)


@pytest.fixture(scope="module")
def with_transformers(tmp_path_factory):
    """Apart from the other packages, since it needs an older tokenizers than the lock file has."""
    folder = tmp_path_factory.mktemp("packages")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    packages = ["transformers==5.27.1", "tokenizers==0.23.3"]
    subprocess.run([*install, f"--target={folder}", *packages], check=True)
    return f"{ROOT}{os.pathsep}{folder}"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run_sees_each_sample_once_in_every_framework(ranks, tmp_path, with_transformers):
    engines = ["lightning", "fabric", "accelerate", "transformers"]  # together, to start only once
    run(engines, ranks, tmp_path, PYTHONPATH=with_transformers)


@pytest.fixture(scope="module")
def killed_runs(tmp_path_factory, with_transformers):
    folder = tmp_path_factory.mktemp("killed")
    command = [sys.executable, "-m", "tests.integrations.killed", folder]
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": with_transformers}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as job:
        try:
            assert job.wait(350) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)  # the workers that killed runs have left
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "framework", ["lightning", "estimated_steps", "fabric", "accelerate", "transformers"]
)
def test_a_killed_run_goes_on_in_a_new_process(framework, ranks, killed_runs):
    def batches(name, rank):
        log = killed_runs / f"{framework}-{ranks}" / f"{name}-{rank}.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()]

    epoch = []
    for rank in range(ranks):
        trained = batches("killed", rank)[:SAVED_AT] + batches("resumed", rank)
        assert len(trained) == EPOCHS * STEPS
        assert trained == batches("whole", rank)
        epoch += [index for batch in trained[STEPS : 2 * STEPS] for index, _ in batch]
    # Each sample once, and another in the place of the bad one.
    size = STEPS * BATCH_SIZE * ranks
    assert len(epoch) == size
    assert set(epoch) == set(range(size)) - {3}


def test_pix2pix_ends_with_the_same_weights_after_kills(tmp_path, serve_s3):
    noise = np.random.default_rng(0).integers(256, size=(30, 2, 72, 72, 3), dtype=np.uint8)
    for number, pair in enumerate(noise):
        (folder := tmp_path / f"data/bucket/pairs/{number}").mkdir(parents=True)
        for role, pixels in zip(("input", "target"), pair, strict=True):
            Image.fromarray(pixels).save(folder / f"{role}.png")
    server = serve_s3(tmp_path / "data", delay_ms=2)
    example = shutil.copytree(EXAMPLE, tmp_path / "example")

    def start(out, workers):
        command = [sys.executable, "train.py", "--data=s3://bucket/pairs", "--epochs=3", "--resume"]
        command += ["--batch-size=2", "--save-every=1", f"--workers={workers}", f"--out={out}"]
        environment = os.environ | ENVIRONMENT | {"AWS_ENDPOINT_URL": server.url}
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        return subprocess.Popen(command, cwd=example, env=environment, **options)

    def checkpoint(out):
        return torch.load(example / out / "checkpoint.pt")

    def is_in_the_middle_of(epoch):
        if not (example / "killed/checkpoint.pt").exists():
            return False
        state = checkpoint("killed")["loader"]
        return state["epoch"] == epoch and 0 < state["taken"] < 24

    with start("whole", 2) as whole:
        for epoch in (0, 1):
            with start("killed", 2) as job:
                try:
                    eventually(lambda: is_in_the_middle_of(epoch), seconds=120)  # noqa: B023
                finally:
                    os.killpg(job.pid, signal.SIGKILL)
        with start("killed", 1) as job:
            printed = job.communicate()[0]
        assert (job.returncode, whole.wait()) == (0, 0)
    assert "Going on in epoch 2" in printed
    assert "The training loop waited" in printed
    for name in ("unet", "critic"):
        expected, got = checkpoint("whole")[name], checkpoint("killed")[name]
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
