"""The manual's and the examples' datasets are healthy, and the manual shows the real report."""

import pickle
import re
import runpy

import h5py
import numpy as np
import PIL.Image
import pytest

import lazyres
from tests.support import ROOT, run_script
from tests.support.check import Holder, forked, needs_forking_check
from tests.support.pages import BLOCK


@pytest.mark.programs
@needs_forking_check
def test_every_dataset_on_the_troubleshooting_page_has_no_findings(tmp_path, moto_url, moto_bucket):
    client, bucket = moto_bucket
    for number in range(8):
        client.put_object(Bucket=bucket, Key=f"{number}.jpg", Body=bytes([number]))
    page = (ROOT / "docs/troubleshooting.md").read_text().replace('"photos"', repr(bucket))
    source = [
        "import multiprocessing; multiprocessing.set_start_method('fork')",
        (ROOT / "tests/pages/troubleshooting.py").read_text(),
        *BLOCK.findall(page),
        "dataset.config = Config(size=1)",
        "noise = lazyres.Concurrent(Noise())  # as the page advises",
        "for each in [dataset, Arrays(), Objects(), Shards(), Labels(), Lines(), noise]:",
        "    next(iter(each))",
        "    print(lazyres.check(each, start_methods=['fork'], samples=2))",
    ]
    printed = run_script(tmp_path, "\n".join(source), env={"AWS_ENDPOINT_URL": moto_url})
    assert printed == "lazyres check: no problems. Workers ran under fork.\n" * 7


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name / "dataset.py"))


def test_datasets_of_the_examples_have_no_findings(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"] = np.eye(4)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({i: (i, i) for i in range(4)}))
    for number in range(2):
        folder = tmp_path / "pairs" / str(number)
        folder.mkdir(parents=True)
        for name in ("input.png", "target.png"):
            PIL.Image.effect_noise((16, 16), 50).save(folder / name)
    features = example("h5_features")["RegionFeatures"](tmp_path / "a.h5", tmp_path / "a.pkl")
    pairs = example("s3_pix2pix")["Pairs"](str(tmp_path / "pairs"))
    for dataset in (features, lazyres.Concurrent(pairs)):
        assert forked(dataset) == lazyres.Report([], [], ["fork"])


@needs_forking_check
def test_diagnosis_page_shows_the_report_as_it_is_printed(data_file):
    (shown,) = re.findall(r"```text\n(.*?)\n```", (ROOT / "docs/diagnosis.md").read_text(), re.S)
    with data_file.open("rb") as file:
        printed = str(lazyres.check(Holder(file=file)))
    # Python words this error differently from one version to the next.
    assert re.sub("TypeError.*", "", printed) == re.sub("TypeError.*", "", shown)
