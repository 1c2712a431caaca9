"""The open files of a `filesystem` field under `Concurrent`."""

import contextlib
import gzip
import zipfile

import pytest

import lazyres
from tests.support.buckets import ByFilesystem, content, fill

SIZE = 20_000
DATA = content("0000", SIZE)


class Rows(ByFilesystem):
    """Sample i is ten bytes of one object, from i * 2000."""

    stack = lazyres.LazyResource(lambda self: contextlib.ExitStack())
    part = lazyres.pool(lambda self, key: self.open())
    own = lazyres.LazyResource(lambda self: self.open(), per="thread")

    def open(self, key="0000", **options):
        return self.s3.open(f"bucket/data/{key}", **{"block_size": 100, **options})

    def __getitem__(self, i):
        with self.file(self) as file:
            file.seek(i * 2000)
            return file.read(4) + file.read(6)


def read_all(server, file):
    dataset = Rows(server.url)
    dataset.file = file
    samples = lazyres.Concurrent(dataset).__getitems__(range(8))
    assert samples == [DATA[i * 2000 :][:10] for i in range(8)]


def kept(open_file):
    """The first sample opens the file and reads at once. The others find it there."""
    openers, files = [], []

    def file(dataset):
        openers.append(dataset)
        if len(openers) == 1:
            files.append(open_file(dataset))
        while not files:
            with lazyres.waiting():
                pass
        return contextlib.nullcontext(files[0])

    return file


@pytest.mark.parametrize(
    "open_file",
    [
        Rows.open,
        lambda dataset: dataset.open(block_size=SIZE),
        lambda dataset: dataset.stack.enter_context(dataset.open()),
        lambda dataset: gzip.GzipFile(fileobj=dataset.open("a.gz", block_size=4000)),
        lambda dataset: zipfile.Path(dataset.open("a.zip", block_size=4000), "member").open("rb"),
    ],
    ids=["large", "small", "ExitStack", "gzip", "zip"],
)
def test_a_file_that_the_dataset_keeps_gives_each_sample_its_bytes(tmp_path, serve_s3, open_file):
    fill(tmp_path, 1, SIZE)
    (tmp_path / "bucket/data/a.gz").write_bytes(gzip.compress(DATA))
    with zipfile.ZipFile(tmp_path / "bucket/data/a.zip", "w") as archive:
        archive.writestr("member", DATA)
    read_all(serve_s3(tmp_path), kept(open_file))


@pytest.mark.parametrize(
    "file",
    [
        lambda dataset: dataset.open(size=SIZE),
        lambda dataset: contextlib.closing(dataset.open(size=SIZE, block_size=SIZE)),
        lambda dataset: dataset.part(0),
        lambda dataset: contextlib.nullcontext(dataset.own),
    ],
    ids=["with", "small", "pool", "per thread"],
)
def test_reads_of_a_file_that_is_one_samples_overlap(tmp_path, serve_s3, file):
    fill(tmp_path, 1, SIZE)
    (server := serve_s3(tmp_path)).hold(2, after=1)
    read_all(server, file)
    assert server.stats()["peak_in_flight"] > 1
