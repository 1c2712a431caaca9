"""Ordinary things that happen to archives and their servers, and that a reader may get wrong."""

import io
import random
import struct
import sys
import zipfile

import h5py
import numpy as np
import pytest

import lazyres
from lazyres._storage import blocks, progress
from tests.support import epoch, loader
from tests.support.archives import Place, below, members, on, tar_of, traffic, zip_of

FILES = members(20, 10_000)


@pytest.mark.parametrize("share_done", [0, 0.3, 0.85])
def test_download_that_reserved_its_space_and_never_finished_is_an_error(place, share_done):
    whole = tar_of(FILES)
    place.write("data.tar", whole[: int(share_done * len(whole))].ljust(len(whole), b"\0"))
    with pytest.raises(OSError, match=r"data\.tar.*unfinished"):
        place.stored(archives=True)


def test_zip_of_zeros_is_no_empty_tar(place):
    place.write("good.zip", zip_of(FILES))
    place.write("data.zip", bytes(2048))
    with pytest.raises(OSError, match=r"data\.zip.*damaged"):
        place.stored(archives=True)


@pytest.mark.parametrize("blocks_per_record", [1, 20, 64, 126, 2048])
def test_tar_may_be_padded_to_any_usual_record(place, blocks_per_record):
    whole = tar_of(FILES)
    place.write("data.tar", whole + bytes(-len(whole) % (512 * blocks_per_record)))
    assert place.stored("data.tar") == FILES


@on("s3")
def test_compressed_tars_in_a_zip_are_not_fetched_for_each_member(place, server, monkeypatch):
    shards = {f"{i}.tar": tar_of(members(20, 10_000, seed=i)) for i in range(8)}
    archive = zip_of(shards, zipfile.ZIP_DEFLATED)
    place.write("data.zip", archive)
    monkeypatch.setattr(blocks.chunk_cache(), "_limit", 500_000)  # which holds two of them
    expected = {}
    for i in range(8):
        expected |= below(f"{i}.tar", members(20, 10_000, seed=i))
    with place.store("data.zip", archives=True) as store, traffic(server) as counts:
        for key in random.Random(0).sample(sorted(expected), len(expected)):
            assert store[key] == expected[key]
    assert counts["bytes"] < 4 * len(archive)


class Rows(lazyres.LazyDataset):
    rows = lazyres.h5_array(lambda self: f"{self.folder}/data.tar/rows.h5", "rows")
    store = lazyres.object_store(lambda self: self.folder, archives=True)

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return int(self.rows[index]), self.store["data.tar/000.bin"]


@pytest.mark.filterwarnings("ignore:This dataset reads remote data")
def test_new_permissions_are_no_new_version(place, tmp_path, cache_dir, quick_start_method):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.arange(4)
    place.write("data.tar", tar_of({"rows.h5": (tmp_path / "rows.h5").read_bytes(), **FILES}))
    dataset = Rows(place.url)
    assert dataset[0] == (0, FILES["000.bin"])
    (place.folder / "data.tar").chmod(0o640)
    samples = epoch(loader(dataset, quick_start_method))
    assert samples == [(index, FILES["000.bin"]) for index in range(4)]


def test_web_folder_named_like_a_zip_on_a_server_that_ignores_ranges(serve, tmp_path):
    def answer(request):
        if request.path.endswith("/a"):
            return request.send(200, b"content", {})
        page = b'<!DOCTYPE html><a href="a">a</a>'.ljust(200)
        return request.send(200, page, {"Content-Type": "text/html"})

    assert Place(tmp_path, serve(answer).url, {}).stored("data.zip") == {"a": b"content"}


def test_expired_signature_is_told_as_such(serve, tmp_path):
    server = serve(lambda request: request.send(403, b"expired", {}))
    with pytest.raises(PermissionError, match=r"403.*data\.zip"):
        Place(tmp_path, server.url, {}).stored("data.zip?signature=1")


@pytest.mark.parametrize("name", ["data.tar", ""])
@pytest.mark.parametrize("is_terminal", [True, False])
def test_indexing_shows_progress_only_on_a_terminal(place, monkeypatch, name, is_terminal):
    place.write("data.tar", tar_of(members(128, 1)))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    place.stored(name, archives=True)
    assert ("Indexing" in screen.getvalue()) is is_terminal
    assert (": 128 members" in screen.getvalue()) is is_terminal


def test_zip_with_too_many_members_is_refused_before_its_directory_is_read(place):
    count = 20_000_001
    end_64 = struct.pack("<4sQ4xIIQQQQ", b"PK\6\6", 44, 0, 0, count, count, 0, 0)
    locator = struct.pack("<4sIQI", b"PK\6\7", 0, 0, 1)
    place.write("data.zip", end_64 + locator + zip_of({}))
    with pytest.raises(OSError, match=r"data\.zip.*more than 20,000,000 members"):
        place.stored("data.zip")
