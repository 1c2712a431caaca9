"""The files of format 1, as docs/cache.md describes them, and the `lazyres cache` command."""

import json
import pickle
import shutil
import struct
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

import lazyres
from lazyres._cli import main
from lazyres._os.files import pread
from lazyres._storage.backend import Backend, Part, Version
from lazyres._storage.cache import table
from lazyres._storage.location import Location, reader_for
from tests.support.cache import content, files_of, in_another_job
from tests.support.servers import owner_of

pytestmark = pytest.mark.quick

#: What `read_all` left in an empty folder. Never write it again: a new format gets a new folder.
STORED = Path(__file__).parent / "reads-1"
URL = "https://example.invalid/data/"
OBJECTS = {"small": content("small", 50), "größer": content("large", 300_000)}
RANGES = [("small", 0, None), ("größer", 4000, 4300), ("größer", 260_000, 266_000)]


class InMemory(Backend):
    """A source whose name, unlike a test server's, is the same in every run."""

    name = identity = URL
    moved = 0

    def get(self, key, start, stop, version, timeout):
        self.moved += len(data := OBJECTS[key][start:stop])
        return Part(data, self.stat(key, timeout))

    def stat(self, key, timeout):
        return Version(len(OBJECTS[key]), f'"{key}"', "Thu, 01 Jan 2026 00:00:00 GMT")

    def list(self, prefix, cursor, timeout):
        raise NotImplementedError


def read_all(folder):
    """The bytes that the source had to send."""
    with reader_for(backend := InMemory(), Location.of(URL, {}, "1GB", folder)) as reader:
        for key, start, stop in RANGES:
            assert reader.read(key, start, stop) == OBJECTS[key][start:stop]
    return backend.moved


def test_stored_entries_are_still_hits(tmp_path):
    shutil.copytree(STORED, tmp_path / "reads-1").chmod(0o700)
    assert read_all(tmp_path) == 0


def test_new_entries_are_as_the_manual_says(tmp_path):
    assert read_all(tmp_path) == 50 + 300 + 6000
    identity = f"{URL}{{}}".encode()
    stem = tmp_path / "reads-1" / f"{xxh3_128_intdigest(identity):032x}"
    index, data, jobs = (stem.with_suffix(s).read_bytes() for s in (".index", ".data", ".jobs"))
    name, (_, stamp, _, _) = map(json.loads, jobs.split())
    assert (name, index[:16]) == (URL, b"lazyres reads 1\n")

    both = xxh3_128_intdigest(b"small", xxh3_64_intdigest(identity))
    number, tag, seed = both >> 104, (both >> 64) % 2**40, both % 2**64
    slots = struct.iter_unpack("<QQ", index.ljust(4096, b"\0")[number % 4 * 1024 :][:1024])
    ((label, place),) = [(a >> 40, b) for a, b in slots if a % 2**40 == tag]
    record = data[place >> 20 :][: place % 2**20]
    text = b'=50\0"small"\0Thu, 01 Jan 2026 00:00:00 GMT'
    text_sum = xxh3_64_intdigest(text, seed)
    header = stamp ^ text_sum, text_sum, xxh3_64_intdigest(OBJECTS["small"], text_sum)
    assert (label, record) == (len(text), struct.pack("<QQQ", *header) + text + OBJECTS["small"])


def test_a_million_entries_are_neither_read_nor_held_to_open_the_cache(tmp_path, monkeypatch):
    read_all(tmp_path)
    (index,) = files_of(tmp_path, ".index")
    slots = (
        np.frombuffer(index.read_bytes().ljust(1024 * 21844, b"\0"), "<u8").reshape(-1, 2).copy()
    )
    others = np.flatnonzero(slots[:, 1] == 0)[:1_000_000]  # which fills six levels, and more
    slots[others] = np.random.default_rng(0).integers(1, 2**63, (len(others), 2), "u8")
    index.write_bytes(slots.tobytes())

    lengths = []
    monkeypatch.setattr(table, "pread", lambda fd, n, at: lengths.append(n) or pread(fd, n, at))
    tracemalloc.start()
    try:
        assert read_all(tmp_path) == 0
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    assert 0 < sum(lengths) < 200_000


def test_entries_are_found_in_every_level_of_the_index(tmp_path, monkeypatch):
    for number in range(1500):
        monkeypatch.setitem(OBJECTS, str(number), b"%d" % number)
    with reader_for(backend := InMemory(), Location.of(URL, {}, "1GB", tmp_path)) as reader:
        for _ in range(2):
            backend.moved = 0
            assert all(reader.read(str(number)) == b"%d" % number for number in range(1500))
    assert backend.moved == 0
    assert 20 * 1024 < files_of(tmp_path, ".index")[0].stat().st_size <= 84 * 1024


def test_the_command_lists_and_clears_all_that_is_ours(new_bucket, tmp_path, monkeypatch, capsys):
    running, ended = new_bucket().fill(10, 100_000), new_bucket().fill(2, 100_000)
    monkeypatch.setenv("LAZYRES_CACHE_DIR", str(folder := running.cache_dir))
    in_another_job(ended.dataset().shuffled)
    running.epoch_cost(dataset := running.dataset())
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": 1}))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(300), chunks=(1,))
    mapping = owner_of(lazyres.pickle_dict(tmp_path / "a.pkl"))
    array = owner_of(lazyres.h5_array(tmp_path / "a.h5", "x"))
    assert (mapping.value["a"], array.value[7]) == (1, 7)
    (folder / "notes.json").write_text("the user's own")

    assert main(["cache"]) == 0
    first, second, *rest, total = (
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines()
    )
    assert first == f"1.0 MB cached reads in use {running.url}/"
    assert second.endswith(f"{ended.url}/")
    assert "in use" not in second
    assert sorted(" ".join(line.split()[2:4]) for line in rest) == ["chunk index", "converted dict"]
    assert total == f"1.2 MB in {folder}"

    assert main(["cache", "--clear"]) == 0
    left = [path.name for path in folder.rglob("*") if path.suffix not in (".claim", ".removed")]
    assert sorted(left) == ["notes.json", "reads-1"]
    assert (mapping.value["a"], array.value[7], running.epoch_cost(dataset)) == (1, 7, 10)


def test_the_command_makes_no_folder(tmp_path, capsys):
    assert main(["cache", str(tmp_path / "none")]) == 0
    assert capsys.readouterr().out.split() == ["0", "B", "in", str(tmp_path / "none")]
    assert not (tmp_path / "none").exists()
