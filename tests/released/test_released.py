"""What users stored with a release still opens, and a seed still gives that release's batches.

Converted dicts are pinned in `tests/formats/dicts`, and the RPC protocol beside its other tests.
"""

import importlib
import io
import json
import pickle
import re
import shutil
import sys
import threading
import types
from pathlib import Path

import cloudpickle
import h5py
import pytest
import torch

import lazyres
from lazyres import _stored
from tests.released import datasets
from tests.released.relocate import STORED_FOLDER, relocated, set_times, stored_inodes
from tests.support import PICKLING, WINDOWS, available, epoch, loader, needs_fork

pytestmark = pytest.mark.versions

DATA = Path(__file__).parent / "data"
NUMBERS_A_SAMPLE = {
    "plain-with-fields": 4,
    "with-fields": 5,
    "concurrent": 5,
    "adopted": 17,
    "concurrent-adopted": 17,
    "adopted-with-fields": 7,
    "declared": 7,
    "declared-handles": 1,
    "stand-ins": 8,
    "shared": 6,
    "kept-views": 3,
    "concurrent-default": 5,
    "concurrent-auto": 5,
}
RECORDED = [path for path in sorted(DATA.glob("*/*.pkl")) if not path.stem.startswith("by-value")]
STABLE_MODULES = {"lazyres", "lazyres._stored"}
STORED = [
    (path.parent.name, path.stem)
    for path in sorted(DATA.glob("*/*.pkl"))
    if path.stem in NUMBERS_A_SAMPLE
]


@pytest.fixture(params=["ebd74b8", "fd0c03f"])
def release(request):
    return DATA / request.param


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "files", tmp_path / "files"))
    set_times(Path.cwd())
    return Path.cwd()


def expected(name):
    """Every file holds the numbers 10 to 13, and a sample reads one of them from each."""
    return [[10 + i] * NUMBERS_A_SAMPLE[name] for i in range(4)]


def unpickled(name):
    return pickle.loads((DATA / "fd0c03f" / f"{name}.pkl").read_bytes())


def unpickled_in(folder, path):
    inodes = {stored: real for real, stored in stored_inodes(folder).items()}
    return pickle.loads(relocated(path.read_bytes(), STORED_FOLDER, str(folder), inodes))


def modules_in(data):
    """Return our modules that a pickle names. Its bytes are searched, as it may nest others."""
    return {name.decode() for name in re.findall(rb"\blazyres(?:\.\w+)*", data)}


def modules_imported_by(data):
    """Like `modules_in`, for code that is stored by value, whose text names modules too."""
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    return {module for module in modules if module.startswith("lazyres")}


@pytest.mark.parametrize(("release", "name"), STORED, indirect=["release"])
def test_pickled_dataset_gives_its_samples(release, name, folder, quick_start_method):
    dataset = unpickled_in(folder, release / f"{name}.pkl")
    assert epoch(loader(dataset, workers=0)) == expected(name)
    assert epoch(loader(dataset, quick_start_method, batch_size=2)) == expected(name)
    assert epoch(loader(pickle.loads(pickle.dumps(dataset)), workers=0)) == expected(name)


@needs_fork
def test_classes_that_cloudpickle_stored_by_value_still_work(release, folder):
    path = release / "by-value-{}.{}.pkl".format(*sys.version_info)
    if not path.exists():
        pytest.skip("they were recorded with another Python")
    for stored in pickle.loads(path.read_bytes()):
        for dataset in (stored, type(stored)(), pickle.loads(cloudpickle.dumps(stored))):
            assert epoch(loader(dataset, sampler=range(4))) == [10, 11, 12, 13]
        assert modules_imported_by(cloudpickle.dumps(stored)) <= STABLE_MODULES


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_new_pickle_of_a_recorded_object_names_only_stable_modules(path, folder):
    assert modules_in(pickle.dumps(unpickled_in(folder, path))) <= STABLE_MODULES


def test_pickle_of_what_no_release_recorded_names_only_stable_modules(folder):
    dataset = datasets.Bare()
    with open("bytes", "rb") as file, h5py.File("rows.h5", driver="core") as dataset.image:
        dataset.namespace = types.SimpleNamespace(file=file)
        dataset.local = threading.local()
        dataset.local.file = file
        lazyres.adopt(dataset)
        assert modules_in(pickle.dumps(dataset)) == {"lazyres._stored"}
    assert modules_imported_by(cloudpickle.dumps(type(dataset))) == {"lazyres._stored"}


def test_every_stored_name_resolves():
    for name in _stored._HOMES:
        definition = getattr(_stored, name)
        assert (definition.__module__, definition.__name__) == ("lazyres._stored", name)


def test_every_former_name_resolves():
    for module_name, changed_names in _stored._FORMER_MODULES.items():
        module = importlib.import_module(module_name)
        for former_name, name in changed_names.items():
            assert getattr(module, former_name).__name__ == name


def test_dataset_in_a_checkpoint_keeps_its_fields(release, folder):
    dataset = torch.load(release / "checkpoint.pt", weights_only=False)["dataset"]
    assert epoch(loader(dataset, "spawn", workers=1)) == expected("adopted-with-fields")
    assert dataset.s3.meta.endpoint_url == "http://127.0.0.1:9"
    assert "127.0.0.1:9" in repr(dataset.served)
    with pytest.raises(lazyres.ResourceError, match="on Windows" if WINDOWS else "has no RRef"):
        dataset.rref  # noqa: B018


def test_fields_keep_their_options(folder, serve_s3):
    dataset = unpickled("options")
    dataset.server = serve_s3(folder.parent).url
    assert epoch(loader(dataset, PICKLING)) == expected("adopted-with-fields")
    assert epoch(loader(dataset, workers=0)) == expected("adopted-with-fields")
    assert any(path.is_file() for path in (folder / "cache").rglob("*"))
    assert dataset.h5.id.get_access_plist().get_cache()[2] == 12345
    assert dataset.s3.meta.region_name == "eu-west-1"
    assert dataset.fs.auto_mkdir
    file = dataset.file
    lazyres.close(dataset)
    assert file.closed


def test_concurrent_keeps_max_failures():
    first, second, replacement, last = epoch(loader(unpickled("max-failures"), workers=0))
    assert (first, second, last) == (0, 1, 3)
    assert replacement in (0, 1, 3)


def test_concurrent_keeps_reseed():
    samples = epoch(loader(unpickled("reseed"), batch_size=12))
    held_draws = [sample[2] for sample in samples]
    assert held_draws[:12] != held_draws[12:]  # each half is from one worker


@pytest.mark.parametrize("method", [None, "fork", "spawn", "forkserver"])
@pytest.mark.parametrize("name", ["stock", "lazyres"])
def test_seed_gives_the_released_batches(name, method):
    kind = {"stock": torch.utils.data.DataLoader, "lazyres": lazyres.DataLoader}[name]
    workers = 2 if method else 0
    # torch has since changed what its randint draws for a seed.
    file = "batches-torch-2.4.json" if torch.__version__ < "2.5" else "batches.json"
    recorded = json.loads((DATA / "ebd74b8" / file).read_text())[f"{name} {workers}"]
    batches = datasets.seeded_batches(kind, workers, available(method))
    if (name, workers) == ("lazyres", 0):
        # The samples' own draws were wrong there: a second loader got the very same ones.
        batches, recorded = (
            [[draw, [sample[0] for sample in samples]] for each in run for draw, samples in each]
            for run in (batches, recorded)
        )
    assert batches == recorded
