import os
import struct
import uuid
import zlib
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import lazyres
from lazyres._formats.dicts import dict_file, lookups
from lazyres._formats.dicts.dict_file import HEADER_SIZE, LARGE_RECORD
from lazyres._os import files
from tests.support import posix_only
from tests.support.dicts import Labels, cached_files, saved, through_cache

# What data/version-1.lazydict holds. Neither may ever change.
VERSION_1 = {
    "text": "value",
    "é": None,
    -255: [1, 2.5],
    0.75: np.arange(4, dtype=np.float32).reshape(2, 2),
    b"\x00\xff": torch.tensor([1, 2]),
    (1, "a", None, frozenset([2, 1j, float("inf")])): {"nested": True},
    uuid.UUID(int=7): "unnamed",
    "large": bytes(range(256)) * 65,
}


def open_as_converted(path, monkeypatch):
    """A `PickleDict` on a converted file that has no source."""
    file = dict_file.open_dict_file(path, bytes(32), "no source")
    monkeypatch.setattr(lookups, "open_converted", lambda *_: file)
    return lazyres.PickleDict("no source")


def test_version_1_file_still_opens(monkeypatch):
    path = Path(__file__).parent / "data" / "version-1.lazydict"
    monkeypatch.setattr(files, "remove", None)  # a failure must not discard the fixture
    labels = open_as_converted(path, monkeypatch)
    assert list(labels) == [*VERSION_1, labels.key_at(-1)]
    assert [repr(labels[key]) for key in VERSION_1] == list(map(repr, VERSION_1.values()))
    assert labels._hash_index is None  # so the index keys are still the same
    assert labels[labels.key_at(-1)] == "unique"
    assert (Fraction(3, 4) in labels, "absent" in labels) == (True, False)


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


def from_a_later_release(path):
    header = path.read_bytes()[: HEADER_SIZE - 4]
    header = header[:8] + struct.pack("=I", 2) + header[12:]
    overwrite(path, 0, header + struct.pack("=I", zlib.crc32(header)) + b"another layout")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: overwrite(path, 0, bytes(path.stat().st_size)),
        lambda path: overwrite(path, 48, b"\x07"),
        from_a_later_release,
        os.unlink,
    ],
    ids=["emptied", "cut off", "zeroed", "wrong count", "unknown version", "deleted"],
)
def test_cache_that_is_visibly_unusable_is_rebuilt(tmp_path, damage):
    through_cache(tmp_path, {"a": 1})
    damage(*cached_files(tmp_path))
    assert dict(Labels(tmp_path / "labels.pkl").labels) == {"a": 1}


def outcome(read):
    try:
        return read()
    except OSError as error:
        return "damaged" if "labels.pkl, is damaged" in str(error) else error


@pytest.mark.parametrize(
    "damage",
    [
        lambda old: bytes([old[0] ^ 1]),
        lambda old: bytes([old[0] ^ 0x80]),
        lambda old: bytes(len(old)),
    ],
    ids=["low bit", "high bit", "zeros"],
)
@pytest.mark.parametrize("unnamed", [{}, {uuid.UUID(int=1): 5}], ids=["named", "unnamed"])
def test_damage_at_any_byte_gives_the_truth_or_an_error(tmp_path, damage, unnamed):
    data = {**{f"key {i}": f"value {i}" for i in range(20)}, 3: 4, **unnamed}
    labels = through_cache(tmp_path, data)
    questions = [
        *(lambda source, key=key: source.get(key) for key in [*data, "absent", uuid.UUID(int=2)]),
        list,
        lambda source: list(source.values()),
    ]
    (path,) = cached_files(tmp_path)
    content, noticed = path.read_bytes(), 0
    with open(path, "r+b", opener=files.open_descriptor) as file:  # noticing the damage removes it
        for at in range(HEADER_SIZE, len(content)):
            files.pwrite(file.fileno(), damage(content[at : at + 40]), at)
            labels._hash_index = None
            for ask in questions:
                answer = outcome(lambda ask=ask: ask(labels))
                assert answer in (ask(data), "damaged"), at
                noticed += answer == "damaged"
            files.pwrite(file.fileno(), content, 0)
    assert noticed > len(content) / 2


@pytest.mark.parametrize("at", [100, 5000, LARGE_RECORD + 500])
def test_damage_in_a_large_value_is_an_error_and_then_a_rebuild(tmp_path, at):
    value = np.random.default_rng(0).bytes(LARGE_RECORD + 1000)
    dataset = Labels(saved(tmp_path, {"a": value}))
    assert dataset.labels["a"] == value
    (path,) = cached_files(tmp_path)
    overwrite(path, HEADER_SIZE + at, bytes([path.read_bytes()[HEADER_SIZE + at] ^ 1]))
    with pytest.raises(OSError, match=r"labels\.pkl, is damaged.*lazyres\.close"):
        dataset.labels["a"]
    lazyres.close(dataset)
    assert dataset.labels["a"] == value


def test_reader_of_a_damaged_file_does_not_discard_its_replacement(tmp_path):
    first = through_cache(tmp_path, {"a": 1})
    second = Labels(tmp_path / "labels.pkl").labels
    overwrite(*cached_files(tmp_path), HEADER_SIZE, b"?")
    assert outcome(lambda: first["a"]) == "damaged"
    assert Labels(tmp_path / "labels.pkl").labels["a"] == 1
    assert outcome(lambda: second["a"]) == "damaged"
    assert len(cached_files(tmp_path)) == 1


@posix_only("files with holes")
def test_offsets_beyond_four_gigabytes(tmp_path, monkeypatch):
    # The records start after a hole, which takes no room on the disk.
    path, data = tmp_path / "table", {f"key {i}": i for i in range(100)}
    path.touch()
    monkeypatch.setattr(dict_file, "_RECORDS_START", (1 << 32) - 1000)
    dict_file.write_dict_file(path, data, bytes(32), lambda done: None)
    labels = open_as_converted(path, monkeypatch)
    assert (dict(labels), labels == data, "absent" in labels) == (data, True, False)
