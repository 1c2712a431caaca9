"""The two ways in which the manual has zarr read a bucket."""

import numpy as np
import pytest
import zarr

import lazyres
from tests.support import epoch, loader

zarr.config.set({"threading.max_workers": 64})

DATA = np.arange(6400, dtype="f4").reshape(64, 100)
LAYOUTS = {"chunks": {}, "shards": {"shards": (16, 100)}, "version 2": {"zarr_format": 2}}


class OnMount(lazyres.LazyDataset):
    def __init__(self, endpoint_url):
        root = lazyres.mount("s3://bucket/x.zarr", endpoint_url=endpoint_url)
        self.rows = zarr.open_array(root, mode="r")

    def __len__(self):
        return self.rows.shape[0]

    def __getitem__(self, i):
        rows = self.rows
        with lazyres.waiting():
            return rows[i].tolist()


class OnFilesystem(OnMount):
    fs = lazyres.filesystem("s3", endpoint_url=lambda self: self.endpoint_url)

    def __init__(self, endpoint_url):
        self.endpoint_url = endpoint_url

    @lazyres.resource
    def rows(self):
        return zarr.open_array(self.fs.get_mapper("bucket/x.zarr"), mode="r")


def write(folder, layout="chunks"):
    zarr.create_array(folder / "bucket/x.zarr", data=DATA, chunks=(1, 100), **LAYOUTS[layout])


@pytest.mark.parametrize("kind", [OnMount, OnFilesystem])
def test_workers_read_what_their_parent_has_opened(tmp_path, serve_s3, kind, start_method):
    write(tmp_path)
    dataset = kind(serve_s3(tmp_path).url)
    assert dataset[3] == DATA[3].tolist()
    batches = loader(dataset, start_method, kind=lazyres.DataLoader, concurrency="auto")
    assert epoch(batches) == DATA.tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [OnMount, OnFilesystem])
def test_reads_in_a_wait_overlap(tmp_path, serve_s3, kind, layout):
    write(tmp_path, layout)
    server = serve_s3(tmp_path)
    dataset = kind(server.url)
    assert len(dataset) == 64
    server.hold(12)
    batches = loader(dataset, workers=0, batch_size=16, kind=lazyres.DataLoader, concurrency=16)
    assert epoch(batches) == DATA.tolist()
    assert server.stats()["peak_in_flight"] >= 12
