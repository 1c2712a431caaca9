import io
import re
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import lazyres
from tests.support import epoch, loader, not_under_wine
from tests.support.examples import EXAMPLE, assert_learnt, train

pytestmark = pytest.mark.programs


@not_under_wine("moto answers only five requests a second")
def test_copied_example_learns_from_the_embedded_bucket(tmp_path):
    assert_learnt(done := train(tmp_path, "--epochs", "2", "--cache", "50MB"), tmp_path)
    assert re.search(r"epoch 2/2.* [1-9]\d* cache hits, 0 requests", done.stderr)


@pytest.fixture
def upload(moto_url, moto_bucket, monkeypatch):
    """Puts one picture under each of the given keys, and returns their URL."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    (client, bucket), file = moto_bucket, io.BytesIO()
    pixels = np.random.default_rng(0).integers(256, size=(80, 90, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, "PNG")

    def upload(*keys):
        for key in keys:
            client.put_object(Bucket=bucket, Key=f"pairs/{key}", Body=file.getvalue())
        return f"s3://{bucket}/pairs"

    return upload


def test_folder_without_exactly_one_pair_is_named(tmp_path, upload):
    good, twice = ["P1/a.png", "P1/b.png"], ["P3/input.png", "P3/input2.png"]
    done = train(tmp_path, "--data", upload(*good, "Pair_71/input.png", *twice))
    assert done.returncode == 1
    assert re.findall(r"(\w+)/ holds", done.stderr) == ["P3", "Pair_71"]
    assert "Traceback" not in done.stderr


def test_one_augmentation_serves_both_images_which_are_cached(upload, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYRES_CACHE_DIR", str(tmp_path))
    Pairs = runpy.run_path(EXAMPLE / "dataset.py")["Pairs"]
    pairs = Pairs(upload("P/a_target.png", "P/b.JPG", "P/.DS_Store", "README.txt"), cache="1MB")
    assert pairs.pairs == [("P/b.JPG", "P/a_target.png")]
    # The stock loader could not send a class from `run_path` to a spawned worker.
    samples = epoch(loader(pairs, kind=lazyres.DataLoader, concurrency="auto", sampler=[0] * 16))
    assert all(torch.equal(source, target) for source, target in samples)
    assert len({source.sum().item() for source, _ in samples}) > 8
    assert next(tmp_path.glob("reads-1/*.data")).stat().st_size > 2 * 80 * 90 * 3
