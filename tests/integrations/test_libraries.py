"""Each library that opens files in C gives the same from a mount as from the folder."""

import errno
import gc
import os
import platform
import shutil
import sys
import tempfile

import av
import cv2
import numpy as np
import pyarrow
import pytest
import rasterio
import SimpleITK
import soundfile
from pyarrow import parquet
from pyarrow.fs import LocalFileSystem

import lazyres
from testbed import slow_s3
from tests.support import THREADS, epoch, libraries, loader, needs_fork
from tests.support.libraries import RATE, Reads
from tests.support.mount import mount
from tests.support.storage import no_backoff  # noqa: F401

MB = 1 << 20
READS = [
    libraries.by_av,
    libraries.by_pydicom,
    libraries.by_rasterio,
    libraries.by_simpleitk,
    libraries.by_soundfile,
    libraries.by_zarr,
]
if sys.platform != "darwin" and platform.machine() in ("x86_64", "AMD64"):  # it has no other build
    READS.append(libraries.by_decord)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries") / "bucket/data"
    folder.mkdir(parents=True)
    libraries.write_video(folder / "large.avi", frames=40)
    libraries.write_audio(folder)
    libraries.write_rasters(folder)
    libraries.write_volumes(folder)
    libraries.write_zarr(folder)
    # These are too large to be fetched whole as they are opened.
    with soundfile.SoundFile(folder / "long.wav", "w", RATE, 1) as sound:
        sound.write(libraries.noise(9 * MB).astype("i2"))
        sound.title = "at the end, so that opening the file makes a request under soundfile's lock"
    libraries.write_raster(folder / "wide.tif", 4200, tiled=True)
    with av.open(str(folder / "long.avi"), "w") as video:
        stream = video.add_stream("rawvideo", 10, width=256, height=256, pix_fmt="bgr24")
        for frame in libraries.noise(100, 256, 256, 3):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
    return folder


@pytest.fixture
def server(data):
    with slow_s3.running(data.parents[1], indexes=True, delay_ms=3) as server:
        yield server


@pytest.mark.filterwarnings("error::DeprecationWarning:lazyres")
@pytest.mark.filterwarnings("error::rasterio.errors.RasterioDeprecationWarning")
@pytest.mark.parametrize(("scheme", "cache"), [("s3", None), ("s3", "30MB"), ("http", None)])
@pytest.mark.parametrize("read", READS)
def test_library_reads_what_it_reads_from_the_folder(data, server, tmp_path, read, scheme, cache):
    root = mount(server, scheme, cache=cache, cache_dir=cache and tmp_path)
    np.testing.assert_equal(read(root), read(str(data)))


def test_overlapping_samples_in_workers_read_the_same(data, server, tmp_path, start_method):
    expected = list(Reads(str(data), READS))
    dataset = Reads(mount(server, cache="30MB", cache_dir=tmp_path), READS * 4)
    batches = loader(dataset, start_method, 2, 14, lazyres.DataLoader, concurrency="auto")
    np.testing.assert_equal(epoch(batches), expected * 4)


def test_thread_workers_read_the_same(data, server):
    batches = loader(Reads(mount(server), READS * 2), kind=lazyres.DataLoader, **THREADS)
    np.testing.assert_equal(epoch(batches), list(Reads(str(data), READS)) * 2)


def test_zarr_is_read_in_a_wait(data, server):
    class Waiting(Reads):
        def __getitem__(self, index):
            with lazyres.waiting():
                return super().__getitem__(index)

    dataset = lazyres.Concurrent(Waiting(mount(server), [libraries.by_zarr] * 4), 4)
    np.testing.assert_equal(dataset.__getitems__([0, 1, 2, 3]), [libraries.by_zarr(data)] * 4)


def part_of_sound(sound, number):
    sound.seek(number * 500_000)
    return sound.read(9000)


def part_of_raster(raster, number):
    return raster.read(window=((number * 256, number * 256 + 9), (0, 9))), raster.overviews(1)


def part_of_video(video, number):
    video.seek(number * 500_000)
    return next(video.decode(video=0)).to_ndarray()


LARGE = {
    "long.wav": (lambda path: soundfile.SoundFile(path), part_of_sound),
    "wide.tif": (lambda path: rasterio.open(path, num_threads=2), part_of_raster),
    "long.avi": (lambda path: av.open(path), part_of_video),
}
BY_RANGES = ["long.wav", "long.avi"]


class Parts:
    def __init__(self, root, name):
        self.path = f"{root}/{name}"
        self.open, self.read = LARGE[name]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        with self.open(self.path) as reader:
            return self.read(reader, index)


class KeptParts(Parts):
    reader = None

    def __getitem__(self, index):
        if self.reader is None:
            self.reader = self.open(self.path)
        return self.read(self.reader, index)


def from_disk(data, name):
    return [Parts(data, name)[index] for index in range(16)]


@pytest.mark.parametrize("name", BY_RANGES)
def test_part_of_a_large_file_costs_about_its_bytes(data, server, name):
    np.testing.assert_equal(Parts(mount(server), name)[9], Parts(data, name)[9])
    assert server.stats()["bytes"] < 3 * MB


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("kind", [Parts, KeptParts])
def test_overlapping_samples_read_parts_of_one_large_file(data, server, name, kind):
    samples = lazyres.Concurrent(kind(mount(server), name), 8).__getitems__(list(range(16)))
    np.testing.assert_equal(samples, from_disk(data, name))


@needs_fork
@pytest.mark.parametrize("name", BY_RANGES)
def test_forked_workers_use_the_parents_reader(data, server, name):
    dataset = KeptParts(mount(server), name)
    dataset[0]
    np.testing.assert_equal(epoch(loader(dataset, "fork")), from_disk(data, name))


@pytest.mark.parametrize("name", BY_RANGES)
def test_outage_is_an_error_and_never_less_data(data, server, name, no_backoff):  # noqa: F811
    dataset = KeptParts(mount(server), name)
    dataset[0]
    with server.outage():
        for read in (lambda: dataset[12], lambda: dataset.open(dataset.path)):
            with pytest.raises(Exception, match=r"SlowDown|503"):
                read()
    np.testing.assert_equal(dataset[12], Parts(data, name)[12])


def test_outage_never_gives_a_raster_zeros(data, server, no_backoff):  # noqa: F811
    dataset = KeptParts(mount(server), "wide.tif")
    with server.outage(), pytest.raises(Exception, match=r"SlowDown|503"):
        dataset[0]
    dataset[0]
    with server.outage(), rasterio.open(data / "wide.tif") as expected:
        np.testing.assert_equal(dataset.reader.read(), expected.read())


def test_other_spellings_of_a_path_and_a_mode(data, server):
    root = mount(server)
    assert soundfile.SoundFile(f"{root}/long.wav", "rb").frames == 9 * MB
    video = cv2.VideoCapture(f"file:{root}/large.avi")
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 40


def test_parquet_table_may_be_a_folder(tmp_path):
    table = pyarrow.table({"year": [1, 1, 2], "value": [3, 4, 5]})
    parquet.write_to_dataset(table, tmp_path / "table", partition_cols=["year"])
    parquet.write_table(table, tmp_path / "one.parquet")
    root = lazyres.mount(tmp_path)
    assert parquet.read_table(f"{root}/table") == parquet.read_table(tmp_path / "table")
    assert parquet.ParquetFile(f"{root}/one.parquet", filesystem=LocalFileSystem()).read() == table


def test_writing_is_refused_and_a_missing_file_is_the_librarys_error(server):
    root = mount(server)
    for write in [
        lambda: av.open(f"{root}/new.mp4", "w"),
        lambda: rasterio.open(f"{root}/small.tif", mode="r+"),
        lambda: soundfile.write(f"{root}/a.wav", [0.0], RATE),
    ]:
        with pytest.raises(OSError, match="Read-only") as caught:
            write()
        assert caught.value.errno == errno.EROFS
    for read, error in [
        (av.open, av.FileNotFoundError),
        (rasterio.open, rasterio.RasterioIOError),
        (soundfile.read, soundfile.LibsndfileError),
        (SimpleITK.ReadImage, RuntimeError),
    ]:
        with pytest.raises(error, match=r"none\.tif"):
            read(f"{root}/none.tif")


def test_sidecars_last_as_long_as_their_raster(data, tmp_path, monkeypatch):
    for folder in ("data", "tmp"):
        (tmp_path / folder).mkdir()
    path = shutil.copy(data / "small.tif", tmp_path / "data")
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(path, "r+") as raster:
        raster.build_overviews([2])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    root = lazyres.mount(tmp_path / "data")
    raster = rasterio.open(f"{root}/small.tif")
    gc.collect()
    assert raster.overviews(1) == [2]  # GDAL looks for them only now
    del raster
    assert os.listdir(tmp_path / "tmp") == []
