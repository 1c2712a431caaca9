"""What a file that is not trusted may hold, and what a pickle of the mapping gives away."""

import collections
import copy
import dataclasses
import datetime
import decimal
import json
import os
import pickle
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch

import lazyres
from lazyres._os.private.torch import STORAGE_LOADER
from tests.support import epoch, loader
from tests.support.dicts import (
    SAVERS,
    Labels,
    OnLoad,
    bytes_of,
    cached_files,
    old_torch_save,
    saved,
)

REFUSED = r"labels\.pkl: it needs \S+, which is not plain data.*trusted=True"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from testbed import slow_s3

    root = tmp_path_factory.mktemp("served")
    with slow_s3.running(root) as running:
        yield root, running.url


@pytest.fixture
def remote(server, tmp_path):
    """Puts the content on a server, and gives a dataset for its URL."""
    root, url = server
    bucket = root / tmp_path.name.replace("_", "-")
    bucket.mkdir()

    def put(content=None, **options):
        if content is not None:
            saved(bucket, content)
        return Labels(f"{url}/{bucket.name}/labels.pkl", tmp_path / "cache", **options)

    return put


@pytest.fixture
def makes_folder(tmp_path):
    return OnLoad(os.makedirs, str(tmp_path / "ran"), 0o777, True)


@dataclasses.dataclass
class Box:
    x: int


@pytest.fixture
def allow():
    before = list(torch.serialization.get_safe_globals())

    def only(*classes):
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals([*before, *classes])

    yield only
    only()


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_remote_file_holds_data_and_runs_code_only_if_trusted(remote, tmp_path, makes_folder, save):
    plain = [{1}, frozenset("a"), b"\xff", bytearray(b"a"), 1j, range(2), Path("a"), uuid.uuid4()]
    plain += [collections.defaultdict(list, a=[1]), collections.OrderedDict(a=1)]
    plain += [datetime.datetime(2020, 1, 2), decimal.Decimal("1.5"), np.float32(2), np.str_("a")]
    arrays = [np.arange(3), np.array([{1}, None]), np.ma.masked_less([1, 2], 2)]
    tensors = [torch.ones(2), torch.ones(2).bfloat16(), torch.nn.Parameter(torch.ones(1))]
    labels = remote(save({"plain": plain, "arrays": arrays + tensors})).labels
    assert labels["plain"] == plain
    assert [a.tolist() for a in labels["arrays"]] == [a.tolist() for a in arrays + tensors]

    for value in (makes_folder, np.array([makes_folder, None])):
        with pytest.raises(ValueError, match=REFUSED):
            len(remote(save({"a": value})).labels)
    assert not (tmp_path / "ran").exists()
    assert len(remote(trusted=True).labels) == 1
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", SAVERS)
def test_local_file_is_restricted_only_if_torch_saved_it(tmp_path, makes_folder, name):
    dataset = Labels(saved(tmp_path, SAVERS[name]({"a": makes_folder})))
    if "torch" in name:
        with pytest.raises(ValueError, match=REFUSED):
            len(dataset.labels)
    else:
        assert len(dataset.labels) == 1
    assert (tmp_path / "ran").exists() is ("torch" not in name)


def test_code_inside_a_nested_loader_is_refused(remote, tmp_path, makes_folder):
    load_storage = getattr(torch.storage, STORAGE_LOADER)
    for nested in (
        OnLoad(load_storage, bytes_of(old_torch_save, makes_folder)),
        OnLoad(load_storage, bytes_of(torch.save, makes_folder)),
        OnLoad(load_storage, pickle.dumps(makes_folder)),
        OnLoad(pickle.loads, pickle.dumps(makes_folder)),
    ):
        with pytest.raises(ValueError, match=REFUSED):
            len(remote({"a": nested}).labels)
    assert not (tmp_path / "ran").exists()


def test_saved_memmap_is_an_array_and_opens_no_file(remote, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    assert remote({"a": np.load(tmp_path / "a.npy", "r")}).labels["a"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"labels\.pkl"):
        len(remote({"a": OnLoad(np.memmap, str(tmp_path / "ran"), "u1", "w+", 0, 1)}).labels)
    assert not (tmp_path / "ran").exists()


def test_file_on_a_mount_is_remote_if_its_source_is(serve_s3, tmp_path):
    (tmp_path / "bucket").mkdir()
    saved(tmp_path / "bucket", {"a": Box(1)})
    root = lazyres.mount("s3://bucket", endpoint_url=serve_s3(tmp_path).url)
    with pytest.raises(ValueError, match=REFUSED):
        len(Labels(f"{root}/labels.pkl", tmp_path / "cache").labels)
    root = lazyres.mount(tmp_path / "bucket")
    assert Labels(f"{root}/labels.pkl", tmp_path / "cache").labels["a"] == Box(1)


def test_conversion_is_opened_only_with_the_trust_that_it_needs(remote, tmp_path, allow):
    assert remote({"a": Box(1)}, trusted=True).labels["a"] == Box(1)
    converted_at = cached_files(tmp_path)[0].stat().st_mtime_ns
    with pytest.raises(ValueError, match=REFUSED):
        len(remote().labels)
    allow(Box)
    assert remote().labels["a"] == Box(1)
    allow()
    with pytest.raises(ValueError, match=REFUSED):
        len(remote().labels)
    assert cached_files(tmp_path)[0].stat().st_mtime_ns == converted_at


def test_workers_may_open_what_their_parent_was_allowed(remote, allow, quick_start_method):
    allow(Box)
    dataset = remote(bytes_of(torch.save, {"a": Box(1)}), length=1)
    assert len(dataset.labels) == 1
    assert epoch(loader(dataset, quick_start_method, workers=1)) == [("a", Box(1))]


def make_record_old(folder, has_more=False):
    """As the release before `trusted` wrote it."""
    (record,) = (folder / "cache").glob("*.json")
    record.write_text(json.dumps([*json.loads(record.read_text())[:4], has_more]))


def test_older_conversion_is_used_if_it_holds_only_data(remote, tmp_path):
    len(remote({"a": np.ones(2), 2j: torch.ones(2), "b": torch.ones(2).bfloat16()}).labels)
    converted_at = cached_files(tmp_path)[0].stat().st_mtime_ns
    make_record_old(tmp_path)
    assert [value.tolist() for value in remote().labels.values()] == [[1, 1]] * 3
    assert cached_files(tmp_path)[0].stat().st_mtime_ns == converted_at


def test_older_conversion_with_code_needs_trust(remote, tmp_path):
    len(remote({"a": Box(1)}, trusted=True).labels)
    make_record_old(tmp_path)
    with pytest.raises(ValueError, match=REFUSED):
        len(remote().labels)
    assert remote(trusted=True).labels["a"] == Box(1)


def test_older_conversion_of_the_first_of_several_pickles_is_refused(remote, tmp_path):
    len(remote({"a": 1}).labels)
    make_record_old(tmp_path, has_more=True)
    with pytest.raises(ValueError, match="goes on after its first pickle"):
        len(remote().labels)


class KeepsKeys:
    def __init__(self, labels):
        self.names = labels.keys()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        options = self.names._mapping._arguments.storage_options
        return list(self.names), options["aws_secret_access_key"]


def test_kept_view_gives_its_secret_to_workers_and_copies_only(
    serve_s3, tmp_path, quick_start_method
):
    (tmp_path / "bucket").mkdir()
    saved(tmp_path / "bucket", {"a": 1})
    options = {"aws_access_key_id": "test", "aws_secret_access_key": "made-up"}
    options["endpoint_url"] = serve_s3(tmp_path).url
    labels = Labels("s3://bucket/labels.pkl", tmp_path / "cache", options).labels
    for kept in (labels, labels.keys(), labels.values(), labels.items()):
        stored = pickle.dumps(kept)
        assert b"made-up" not in stored
        assert list(pickle.loads(stored)) == list(kept)  # with the environment's credentials
    dataset = copy.deepcopy(KeepsKeys(labels))
    assert epoch(loader(dataset, quick_start_method, workers=1)) == [(["a"], "made-up")]
