"""Large and deep mounts: their listing is right, and its cost is in step with its size."""

import contextlib
import errno
import itertools
import os
import posixpath
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyres
from lazyres._mount import listing
from lazyres._remote.server import ReadOnlyObject
from lazyres._storage import tree
from tests.support import WINDOWS, posix_only
from tests.support.remote import KEY

pytestmark = pytest.mark.quick


class Listed(ReadOnlyObject):
    """Lists its `sizes` in their own order, and has no files."""

    page_length = 1

    def list_file_page(self, prefix, after, listing):
        start = int(after or 0)
        stop = start + self.page_length
        files = {key: (size, "tag") for key, size in self.sizes[start:stop]}
        return files, str(stop) if stop < len(self.sizes) else ""


@pytest.fixture(scope="module")
def mount_sizes():
    """Mounts a list of keys, each with its size."""
    listed = Listed()

    def mount(sizes, page_length=1000):
        listed.sizes = sizes
        listed.page_length = page_length
        return lazyres.mount(f"lazyres://{server.address}", authkey=KEY)

    with lazyres.serve(listed, authkey=KEY) as server:
        yield mount


def sizes_below(root):
    paths = [os.path.join(top, name) for top, _, names in os.walk(root) for name in names]
    return [(path[len(root) + 1 :].replace(os.sep, "/"), os.path.getsize(path)) for path in paths]


@contextlib.contextmanager
def small_parts(size):
    with (
        mock.patch.object(tree, "_FILES_PER_PAGE", size),
        mock.patch.object(listing, "_RECORDS_PER_RUN", 3),
        mock.patch.object(listing, "_RECORDS_PER_BLOCK", 2),
    ):
        yield


# " " and "." sort before "/", and "0" after.
NAMES = st.sampled_from(["a", "a b", "a.b", "a0", "é"])
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)


@settings(max_examples=100)
@given(st.lists(PATHS, min_size=1, max_size=14), st.lists(PATHS, max_size=9), st.integers(1, 5))
def test_keys_in_any_order_show_once_without_their_markers(mount_sizes, keys, others, page_size):
    folders = {key[:end] for key in keys for end in range(len(key)) if key[end] == "/"}
    files = {key: len(key) for key in keys if key not in folders}
    with small_parts(page_size):
        root = mount_sizes([(key, files.get(key, 0)) for key in keys], page_length=2)
    assert sorted(sizes_below(root)) == sorted(files.items())
    for path in keys + others:
        found = os.path.isfile(f"{root}/{path}"), os.path.isdir(f"{root}/{path}")
        assert found == (path in files, path in folders)


def test_object_with_data_is_no_marker_however_far_from_its_folder(mount_sizes):
    between = [(f"a-{number}", 1) for number in range(300)]
    with pytest.raises(OSError, match="'a', because a folder has the same name"):
        mount_sizes([("a/b", 1), *between, ("a", 1)])


def test_records_are_never_all_python_objects(mount_sizes, monkeypatch):
    sizes = [(f"{number * 7919 % 10_000:04}", 1) for number in range(10_000)]
    monkeypatch.setattr(listing, "_RECORDS_PER_RUN", 500)
    monkeypatch.setattr(listing, "_RECORDS_PER_BLOCK", 10)
    made = listing.make_record
    count = {"now": 0, "most": 0}

    class Record(str):
        def __reduce__(self):
            return str, (str(self),)

        def __del__(self):
            count["now"] -= 1

    def make_record(path, listed):
        count["now"] += 1
        count["most"] = max(count.values())
        return Record(made(path, listed))

    monkeypatch.setattr(listing, "make_record", make_record)
    assert sorted(sizes_below(mount_sizes(sizes))) == sorted(sizes)
    assert count["most"] <= 1000


@pytest.mark.skipif(WINDOWS, reason="Windows resolves `..` in the text")
def test_odd_paths_end_as_on_a_disk(tmp_path):
    (tmp_path / "a/a/a").mkdir(parents=True)
    for folder in ("", "a", "a/a/a"):
        (tmp_path / folder / "f").touch()
    root = lazyres.mount(tmp_path)

    def outcome(path):
        try:
            os.stat(path)
        except OSError as error:
            return error.errno
        return os.path.isdir(path)

    for count in range(1, 5):
        for steps in itertools.product(["a", "f", "none", "", ".", ".."], repeat=count):
            path = "./" + "/".join(steps)
            if not posixpath.normpath(path).startswith(".."):
                assert outcome(f"{root}/{path}") == outcome(f"{tmp_path}/{path}"), path


@pytest.mark.parametrize(
    ("end", "code"), [("none", errno.ENOENT), ("no/ne", errno.ENOENT), ("f/x/y", errno.ENOTDIR)]
)
def test_missing_path_takes_few_lookups_however_deep(mount_sizes, end, code):
    folder = "a/" * 200
    root = mount_sizes([(folder + "f", 1)])
    spy = mock.patch.object(tree.Tree, "is_folder", autospec=True, side_effect=tree.Tree.is_folder)
    with spy as is_folder, pytest.raises(OSError, match=end) as caught:
        os.stat(f"{root}/{folder}{end}")
    assert caught.value.errno == code
    assert is_folder.call_count < 20


@posix_only("symbolic links")
def test_link_deep_in_a_local_folder_costs_a_few_calls_a_level(tmp_path):
    deepest = tmp_path / ("a/" * 100)
    deepest.mkdir(parents=True)
    (tmp_path / "b").mkdir()
    (tmp_path / "b/f").touch()
    lazyres.mount(tmp_path)  # so that the spy is not patched
    (deepest / "link").symlink_to(tmp_path / "b")
    with mock.patch.object(os, "lstat", side_effect=os.lstat) as lstat:
        root = lazyres.mount(tmp_path)
    assert os.listdir(f"{root}/{'a/' * 100}link") == ["f"]
    assert lstat.call_count < 500
