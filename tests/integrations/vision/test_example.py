import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tarfile

import pytest
import torch

from tests.support import ROOT, eventually

EXAMPLE = ROOT / "examples/image_folder"


@pytest.fixture
def start(tmp_path):
    copy, pipes = (
        shutil.copytree(EXAMPLE, tmp_path / "copy"),
        dict.fromkeys(["stdout", "stderr"], -1),
    )
    return lambda *args: subprocess.Popen(
        [sys.executable, "train.py", *args], cwd=copy, text=True, start_new_session=True, **pipes
    )


def printed_by(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return stdout


def test_copied_example_learns_its_own_shapes_and_then_reads_the_cache(start):
    printed = printed_by(start("--cache", "20MB"))
    epochs = re.findall(r"(\d+)% of val right, (\d+) requests, (\d+) cache hits", printed)
    assert [counts for _, *counts in epochs] == [["800", "0"]] + [["0", "800"]] * 9
    assert int(epochs[-1][0]) > 70  # guessing gives 25


def test_run_on_a_bucket_that_is_killed_and_resumed_ends_with_the_same_weights(
    start, tmp_path, serve_s3, monkeypatch
):
    runpy.run_path(EXAMPLE / "shapes.py")["draw_shapes"](tmp_path / "s3/bucket/shapes")
    monkeypatch.setenv("AWS_ENDPOINT_URL", serve_s3(tmp_path / "s3", delay_ms=5).url)
    args = "--data", "s3://bucket/shapes", "--epochs", "2", "--seed", "7", "--save-every", "7"
    printed_by(start(*args, "--out", tmp_path / "whole"))
    with start(*args, "--out", tmp_path / "resumed") as killed:
        eventually((tmp_path / "resumed/checkpoint.pt").exists, 90)
        os.killpg(killed.pid, signal.SIGKILL)
    printed = printed_by(start(*args, "--out", tmp_path / "resumed", "--resume", "--cache", "1MB"))
    assert 0 < int(re.search(r"Going on after (\d+) batches", printed)[1]) < 50
    whole, resumed = (torch.load(tmp_path / n / "checkpoint.pt") for n in ("whole", "resumed"))
    assert all(value.equal(resumed["model"][name]) for name, value in whole["model"].items())


def test_zip_and_tar_shards_give_the_weights_of_the_folder(start, tmp_path, serve_s3, monkeypatch):
    bucket = tmp_path / "s3/bucket"
    runpy.run_path(EXAMPLE / "shapes.py")["draw_shapes"](bucket / "shapes")
    shutil.make_archive(bucket / "shapes", "zip", bucket / "shapes")
    for folder in (bucket / "shapes").glob("*/*"):
        shards = bucket / "shards" / folder.relative_to(bucket / "shapes")
        shards.mkdir(parents=True)
        for picture in folder.iterdir():  # by their first digits, which keeps their order
            with tarfile.open(shards / f"{picture.name[0]}.tar", "a") as shard:
                shard.add(picture, picture.name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", serve_s3(tmp_path / "s3").url)

    names = ["shapes", "shapes.zip", "shards"]
    runs = [
        start("--data", f"s3://bucket/{name}", "--epochs", "1", "--out", tmp_path / name)
        for name in names
    ]
    for printed in list(map(printed_by, runs)):
        assert "800 requests" in printed
    expected, *others = (torch.load(tmp_path / name / "checkpoint.pt")["model"] for name in names)
    for weights in others:
        assert all(value.equal(weights[name]) for name, value in expected.items())
