import re
import shutil
import subprocess
import sys

from PIL import Image

from tests.support import ROOT

EXAMPLE = ROOT / "examples/s3_pix2pix"


def train(folder, *args, launcher=(sys.executable,)):
    copy = shutil.copytree(EXAMPLE, folder / "copy")
    return subprocess.run([*launcher, "train.py", *args], cwd=copy, capture_output=True, text=True)


def assert_learnt(done, folder):
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+\d)", done.stdout).groups())
    assert last < 0.9 * first
    assert re.search(r"samples/s.*waiting for data \d+%", done.stderr)
    assert "The training loop waited" in done.stdout
    assert Image.open(folder / "copy/out/pix2pix.png").size == (6 * 128, 3 * 128)
