"""lazyres as a user gets it: installed by plain pip, and used outside the checkout."""

import os
import pickle
import shutil
import subprocess
import sys
import venv

import h5py
import pytest

from tests.support import ROOT
from tests.support.buckets import content, fill

pytestmark = pytest.mark.timeout(1200)


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A virtual environment that is put back to torch alone, since that is slow to install."""

    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.bin = folder / "bin"
        self.pip("install", "--no-compile", "torch==2.13.0")
        self.base = self.installed()

    def pip(self, *args):
        return run(self.bin / "python", "-m", "pip", *args)

    def installed(self):
        return {line.partition("==")[0] for line in self.pip("list", "--format=freeze").split()}

    def install_only(self, requirement):
        if added := self.installed() - self.base:
            self.pip("uninstall", "--yes", *added)
        self.pip("install", "--no-compile", requirement)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    yield Environment(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the sdist
    return next(folder.glob("*.whl"))


USES = {
    "": ("lazyres.object_store('bucket/data')", "value['0000']"),
    "s3": ("lazyres.object_store('s3://bucket/data', endpoint_url=URL)", "value['0000']"),
    "s3fs": ("lazyres.filesystem('s3', endpoint_url=URL)", "value.cat_file('bucket/data/0000')"),
    "http": ("lazyres.pickle_dict(URL + '/bucket/table.pkl')", "value['key']"),
    "hdf5": ("lazyres.h5_array('bucket/rows.h5', 'rows')", "value[0].tobytes()"),
}


@pytest.mark.parametrize("extra", USES)
def test_each_extra_works_alone(extra, environment, wheel, tmp_path, serve_s3):
    fill(tmp_path, 1)
    data, (field, use) = content("0000"), USES[extra]
    (tmp_path / "bucket/table.pkl").write_bytes(pickle.dumps({"key": data}))
    with h5py.File(tmp_path / "bucket/rows.h5", "w") as file:
        file.create_dataset("rows", data=[list(data)], dtype="u1")
    environment.install_only(f"{wheel}[{extra}]" if extra else str(wheel))
    source = f"""
import importlib.resources, lazyres
URL = {serve_s3(tmp_path).url!r}
class One(lazyres.LazyDataset):
    value = {field}
    def __getitem__(self, index):
        return self.{use}
[getattr(lazyres, name) for name in lazyres.__all__]
assert (importlib.resources.files("lazyres") / "py.typed").is_file()
assert "site-packages" in lazyres.__file__
dataset = lazyres.Concurrent(One())
(batch,) = lazyres.DataLoader(dataset, sampler=[0], num_workers=1, multiprocessing_context="fork")
print(batch[0].hex())
"""
    assert run(environment.bin / "python", "-c", source, cwd=tmp_path) == f"{data.hex()}\n"
    assert "serve" in run(environment.bin / "lazyres", "--help")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_copied_examples_run(origin, environment, wheel, tmp_path):
    # With a host, because the pip of a new Python 3.11 environment wants one in a git URL.
    url = wheel.as_uri() if origin == "wheel" else f"git+file://localhost{ROOT}"
    environment.install_only(f"lazyres[examples] @ {url}")
    assert "s3fs" not in environment.installed()
    examples, python = (
        shutil.copytree(ROOT / "examples", tmp_path / "copy"),
        environment.bin / "python",
    )
    assert "L1 on held-out" in run(python, "train.py", "--epochs=1", cwd=examples / "s3_pix2pix")
    source = "--source=s3" if origin == "wheel" else "--source=rpc"
    assert "accuracy" in run(python, "train.py", "--epochs=1", source, cwd=examples / "h5_features")
