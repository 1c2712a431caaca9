"""`array` as a field: in workers, behind each kind of path, and when its file changes."""

import json
import os
import pickle
import tarfile
import zipfile

import numpy as np
import psutil
import pytest
from torch.utils.data import ConcatDataset

import lazyres
from tests.support import QUICKEST, epoch, loader, posix_only
from tests.support.arrays import Rows, numbers, opened, options_of, saved, url_of

DATA = numbers(16, 100)


def save_tensors(file, **arrays):
    """Without the safetensors library, which does not load under Wine."""
    header = {}
    end = 0
    for name, values in arrays.items():
        kind = f"{values.dtype.kind.upper()}{8 * values.itemsize}"
        offsets = [end, end + values.nbytes]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
        end += values.nbytes
    text = json.dumps(header).encode()
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(values.tobytes() for values in arrays.values())


def write_each_kind(folder):
    """The arguments of `Rows` for a file of each kind, in which row `i` is `DATA[i]`."""
    saved(folder / "x.npy", DATA)
    np.savez(folder / "stored.npz", other=DATA + 1, x=DATA)
    np.savez_compressed(folder / "packed.npz", other=DATA + 1, x=DATA)
    with open(folder / "x.st", "wb") as file:
        save_tensors(file, x=DATA)
    DATA.tofile(folder / "x.bin")
    with tarfile.open(folder / "all.tar", "w") as tar:
        tar.add(folder / "x.npy", "inner/x.npy")
        tar.add(folder / "packed.npz", "packed.npz")
    with zipfile.ZipFile(folder / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(folder / "x.npy", "x.npy")
    return {
        "x.npy": {},
        "stored.npz": {"name": "x"},
        "packed.npz": {"name": "x"},
        "x.st": {"name": "x"},
        "x.bin": {"dtype": "(100,)i4"},
        "all.tar/inner/x.npy": {},
        "all.tar/packed.npz": {"name": "x"},
        "all.zip/x.npy": {},
    }


def test_each_kind_of_file_behind_each_kind_of_path(server, bucket, start_method):
    kinds = write_each_kind(bucket)
    url = f"s3://{bucket.name}"
    places = [
        (bucket, {}),
        (bucket, {"cache": "10MB"}),
        (url, {"options": options_of(server)}),
        (url, {"options": options_of(server), "cache": "10MB"}),
        (f"{server.url}/{bucket.name}", {}),
        (lazyres.mount(url, endpoint_url=server.url, archives=True), {}),
    ]
    parts = [
        Rows(f"{folder}/{name}", **arguments, **settings)
        for folder, settings in places
        for name, arguments in kinds.items()
    ]
    dataset = ConcatDataset(parts)
    batches = loader(dataset, start_method, batch_size=8, kind=lazyres.DataLoader, concurrency=8)
    assert epoch(batches) == DATA.tolist() * len(parts)


@pytest.mark.quick
def test_reads_overlap(bucket, serve_s3):
    server = serve_s3(bucket.parent)
    dataset = Rows(url_of(saved(bucket / "x.npy", DATA)), options=options_of(server))
    assert len(dataset) == 16
    server.hold(8, after=1)
    batches = loader(dataset, workers=0, batch_size=16, kind=lazyres.DataLoader, concurrency="auto")
    assert epoch(batches) == DATA.tolist()
    assert server.stats()["peak_in_flight"] >= 8


class FileForEachSample:
    def __init__(self, urls, options):
        self.parts = [Rows(url, options=options) for url in urls]

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, i):
        return self.parts[i][i]


@pytest.mark.parametrize("is_mounted", [False, True])
def test_openings_overlap(bucket, serve_s3, is_mounted):
    server = serve_s3(bucket.parent)
    names = [saved(bucket / f"{number}.npy", DATA).name for number in range(16)]
    folder = f"s3://{bucket.name}"
    if is_mounted:
        folder = lazyres.mount(folder, endpoint_url=server.url)
    dataset = FileForEachSample([f"{folder}/{name}" for name in names], options_of(server))
    server.hold(8)
    batches = loader(dataset, workers=0, batch_size=16, kind=lazyres.DataLoader, concurrency=16)
    assert epoch(batches) == DATA.tolist()
    assert server.stats()["peak_in_flight"] >= 8


def test_a_later_job_reads_from_the_cache(server, bucket):
    url = url_of(saved(bucket / "x.npy", numbers(16, 10_000)))
    for expected_bytes in (range(640_000, 700_000), range(2)):
        before = server.stats()
        dataset = Rows(url, options=options_of(server), cache="10MB")
        assert [row[0] for row in epoch(loader(dataset))] == list(range(0, 160_000, 10_000))
        assert (server.stats() - before)["bytes"] in expected_bytes


@posix_only("a count of descriptors")
def test_many_fields_share_few_descriptors(tmp_path):
    np.savez(tmp_path / "all.npz", **{str(number): DATA[:1] + number for number in range(100)})
    before = psutil.Process().num_fds()
    parts = [Rows(tmp_path / "all.npz", str(number)) for number in range(100)]
    parts += [Rows(saved(tmp_path / f"{n}.npy", DATA[:1] + n)) for n in range(100, 1000)]
    dataset = ConcatDataset(parts)
    assert [dataset[number][0] for number in range(1000)] == list(range(1000))
    assert psutil.Process().num_fds() - before < 60


@pytest.mark.parametrize("save", [np.savez, save_tensors])
def test_fields_of_one_file_fetch_its_listing_once(server, bucket, save):
    with open(bucket / "all", "wb") as file:
        save(file, **{f"{number:0200}": DATA[:1] + number for number in range(500)})
    before = server.stats()
    for number in range(20):
        rows = Rows(url_of(bucket / "all"), f"{number:0200}", options=options_of(server))
        assert rows[0][0] == number
    assert (server.stats() - before)["bytes"] < 400_000  # the listing has over 100 KB


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("name", ["x.npy", "stored.npz", "x.st", "x.bin", "all.tar/inner/x.npy"])
def test_a_replaced_file_is_an_error(server, bucket, name, is_remote):
    arguments = write_each_kind(bucket)[name]
    folder = f"s3://{bucket.name}" if is_remote else bucket
    dataset = Rows(
        f"{folder}/{name}", options=options_of(server) if is_remote else None, **arguments
    )
    assert dataset[0] == DATA[0].tolist()
    path = bucket / name.partition("/")[0]
    path.write_bytes(path.read_bytes().replace(DATA[5].tobytes(), DATA[6].tobytes()))
    os.utime(path, (1e9, 1e9))
    with pytest.raises(lazyres.ChangedError, match=path.name):
        dataset[5]
    dataset.x.close()
    with pytest.raises(lazyres.ChangedError, match=path.name):
        dataset[5]


@posix_only("replacing an open file")
def test_workers_refuse_another_version_than_their_parents(tmp_path, quick_start_method):
    dataset = Rows(saved(tmp_path / "x.npy", DATA))
    assert len(dataset) == 16
    os.replace(saved(tmp_path / "new.npy", DATA + 1), tmp_path / "x.npy")
    with pytest.raises(lazyres.ChangedError, match=r"x\.npy"):
        epoch(loader(dataset, quick_start_method))


def test_the_dataset_pickles_and_passes_the_check_but_the_value_does_not_pickle(tmp_path):
    dataset = Rows(saved(tmp_path / "x.npy", DATA))
    assert isinstance(dataset.x, lazyres.Array)
    assert pickle.loads(pickle.dumps(dataset))[3] == DATA[3].tolist()
    assert lazyres.check(dataset, start_methods=[QUICKEST]).findings == []
    with pytest.raises(TypeError, match="Read it from its field"):
        pickle.dumps(dataset.x)


def test_a_relative_path_outlasts_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    array = opened(saved("x.npy", DATA))
    array.close()
    monkeypatch.chdir(tmp_path.parent)
    assert array[3].tolist() == DATA[3].tolist()
