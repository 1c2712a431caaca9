"""Generated archives show what `zipfile` and `tarfile` extract."""

import random
import tarfile
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.archives import (
    COMPRESSORS,
    by_tarfile,
    by_zipfile,
    everywhere,
    tar_of,
    zip_of,
)

pytestmark = pytest.mark.versions

# "-" and "0" sort on either side of "/". Only files have a suffix, so none is named like a folder.
STEPS = st.text("ab-0 %+é雪😀", min_size=1, max_size=3).map(lambda text: f"{text}x")
FOLDERS = st.lists(st.sampled_from(["a", "a-", "a0", "雪", "long" * 30]) | STEPS, max_size=3)
NAMES = st.builds(lambda folders, stem: "/".join([*folders, f"{stem}.f"]), FOLDERS, STEPS)
SIZES = st.sampled_from([0, 1, 511, 512, 513, 70_000, 300_000]) | st.integers(0, 3000)
BOUNDS = st.none() | st.integers(-600, 600) | st.integers(0, 400_000)
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def content(seed, size, period):
    """Bytes that repeat after `period`, and so compress well or not at all."""
    return (random.Random(seed).randbytes(period) * (size // period + 1))[:size]


CONTENTS = st.builds(content, st.integers(0, 1000), SIZES, st.sampled_from([7, 5000]))
FILES = st.lists(st.tuples(NAMES, CONTENTS), min_size=1, max_size=6)


def assert_shows(place, name, expected, data, **options):
    with place.store(name, **options) as store:
        assert list(store) == sorted(expected)
        key = data.draw(st.sampled_from(sorted(expected)))
        start = data.draw(BOUNDS)
        stop = data.draw(BOUNDS)
        assert store.read(key, start, stop) == expected[key][start:stop]
        assert store.read_many(expected) == list(expected.values())
        assert {key: store.size(key) for key in store} == {k: len(v) for k, v in expected.items()}

        prefix = key[: data.draw(st.integers(1, len(key)))]
        assert store.list(prefix) == sorted(key for key in expected if key.startswith(prefix))
        assert (prefix in store) == (prefix in expected)

        with store.open(key) as file:
            for position in (len(expected[key]) // 2, 0):
                file.seek(position)
                assert file.read() == expected[key][position:]
    assert place.mounted(name, **options) == expected


@everywhere
@settings(max_examples=15)
@given(FILES, st.sampled_from(METHODS), st.sampled_from([None, "50MB"]), st.data())
def test_zip_shows_what_zipfile_extracts(place, files, method, cache, data):
    archive = zip_of(files, method)
    place.write("data.zip", archive)
    assert_shows(place, "data.zip", by_zipfile(archive), data, cache=cache)


@everywhere
@settings(max_examples=15)
@given(
    FILES,
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from(["tar", "tar", "tar", *COMPRESSORS]),
    st.data(),
)
def test_tar_shows_what_tarfile_extracts(place, files, tar_format, kind, data):
    archive = tar_of(files, tar_format)
    cache = data.draw(st.sampled_from([None, "50MB"]))
    if kind in COMPRESSORS:
        archive = COMPRESSORS[kind](archive)
        cache = "50MB"
    place.write(f"data.{kind}", archive)
    assert_shows(place, f"data.{kind}", by_tarfile(archive), data, cache=cache)
