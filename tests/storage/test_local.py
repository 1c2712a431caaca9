"""Folders and local files: links, versions that only the content tells, and lost disks."""

import errno
import os
import zipfile

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

import lazyres
from lazyres._os import files
from lazyres._os.confined import open_file_below
from lazyres._storage.folder import FolderBackend
from tests.support import WINDOWS, epoch, eventually, loader, posix_only
from tests.support.hdf5 import write
from tests.support.servers import WORKERS, owner_of
from tests.support.storage import file_at

pytestmark = pytest.mark.quick


@posix_only("symbolic links")
def test_listing_follows_links_but_not_in_circles(tmp_path):
    for folder in ("root/a", "root/b", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "elsewhere/file").write_bytes(b"0123456789")
    (tmp_path / "root/a/own").touch()
    links = {"linked": "elsewhere", "alias": "elsewhere/file", "loop": "root", "up": "."}
    for name, target in {**links, "a/to_b": "root/b", "b/to_a": "root/a"}.items():
        (tmp_path / "root" / name).symlink_to(tmp_path / target)
    owner = owner_of(lazyres.object_store(tmp_path / "root"))
    assert list(owner.value) == ["a/own", "alias", "b/to_a/own", "linked/file"]
    assert owner.value.read("alias", -3) == b"789"


def test_listing_goes_on_past_a_folder_that_vanishes(tmp_path):
    for number in range(20):
        (tmp_path / str(number)).mkdir()
    children = FolderBackend(str(tmp_path)).children("", None)
    first = next(children)
    for folder in tmp_path.iterdir():
        folder.rmdir()
    assert len({first, *children}) == 20


@pytest.mark.skipif(not WINDOWS, reason="needs the errors of Windows")
def test_a_lost_network_drive_is_no_missing_file(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(None, "The network name is no longer available", path, 64)

    (tmp_path / "a").touch()
    monkeypatch.setattr(files, "open_descriptor", fail)
    with pytest.raises(OSError, match="network"), open_file_below(tmp_path, tmp_path / "a"):
        pass


@pytest.mark.skipif(not WINDOWS, reason="needs the sharing rules of Windows")
def test_a_file_stays_if_its_replacement_is_in_use(tmp_path):
    (old := tmp_path / "old").write_text("good")
    with open(tmp_path / "new", "w"), pytest.raises(PermissionError):
        files.replace(tmp_path / "new", old)
    assert old.read_text() == "good"


def test_keys_have_slashes_and_none_leads_out_of_the_folder_or_to_a_device(tmp_path):
    (tmp_path / "root/sub").mkdir(parents=True)
    (tmp_path / "root/sub/a").write_bytes(b"a\r\n\x1a")
    (tmp_path / "outside").write_bytes(b"no")
    for url in (tmp_path / "root", (tmp_path / "root").as_uri()):
        store = (owner := owner_of(lazyres.object_store(url))).value
        assert dict(owner.value) == {"sub/a": b"a\r\n\x1a"}
        outside = ["..\\outside", "sub\\..\\..\\outside", ".. /outside", str(tmp_path / "outside")]
        others = [
            "sub\\a",
            "sub/a.",
            "sub/a ",
            "sub/a::$DATA",
            "sub/?",
            "NUL",
            "sub/con.txt",
            "C:a",
        ]
        assert [key for key in outside + others if key in store] == []
        assert store.list("..\\/") == store.list(".. /") == store.list("sub./") == []


def test_chunk_index_is_saved_in_the_fields_cache_dir(tmp_path):
    path = write(tmp_path / "a.h5", np.arange(300), chunks=(1,))
    owner = owner_of(lazyres.h5_array(path, "x", cache="1MB", cache_dir=tmp_path / "cache"))
    assert owner.value[7] == 7
    assert len(list((tmp_path / "cache").glob("h5-index-*"))) == 1


def test_file_url_names_a_file(tmp_path):
    (path := tmp_path / "f").write_bytes(b"abc")
    with file_at(path.as_uri()) as file:
        assert (file.name, file.read(1, 3)) == (str(path), b"bc")


class Files(lazyres.LazyDataset):
    store = lazyres.object_store(lambda self: self.folder, cache=lambda self: self.cache)

    def __init__(self, folder, cache=None):
        self.folder, self.cache = folder, cache
        folder.mkdir()
        for i in range(len(self)):
            (folder / str(i)).write_text(folder.name)

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return self.store[str(i)]


@pytest.mark.parametrize("cache", [None, "1MB"])
@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_disk_that_is_gone_is_no_missing_key_and_no_bad_sample(tmp_path, leaves_mount_point, cache):
    cats, dogs = Files(tmp_path / "cats", cache), Files(tmp_path / "dogs")
    assert cats[0] == b"cats"
    cats.folder.rename(tmp_path / "unmounted")
    if leaves_mount_point:
        cats.folder.mkdir()
    for ask in (cats.store.get, cats.store.__contains__, cats.store.list):
        with pytest.raises(OSError, match="cats") as caught:
            ask("1")
        assert caught.value.errno == errno.EIO
    both = lazyres.Concurrent(ConcatDataset([cats, dogs]), max_failures=100)
    with pytest.raises(OSError, match="cats"):
        epoch(loader(both, workers=WORKERS))


@pytest.mark.parametrize("cache", [None, "1MB"])
def test_file_on_a_disk_that_is_gone_is_told_from_one_missing_file(tmp_path, cache):
    (tmp_path / "mount point").mkdir()
    for folder, code in [(".", errno.ENOENT), ("mount point", errno.EIO), ("gone", errno.EIO)]:
        path = tmp_path / folder / "a.h5"
        for field in (lazyres.h5_array(path, "x", cache=cache), lazyres.h5_file(path, cache=cache)):
            with pytest.raises(FileNotFoundError, match=r"a\.h5") as caught:
                owner_of(field).value  # noqa: B018
            assert caught.value.errno == code


@posix_only("symbolic links")
def test_link_to_nothing_is_an_error_where_it_is_in_the_way(tmp_path):
    (tmp_path / "train").symlink_to(tmp_path / "unmounted")
    (tmp_path / "valid").touch()
    store = (owner := owner_of(lazyres.object_store(tmp_path))).value
    for ask, key in [(store.get, "train/a"), (store.get, "train"), (store.list, "")]:
        with pytest.raises(OSError, match="train is a link to nothing") as caught:
            ask(key)
        assert caught.value.errno == errno.EIO
    with pytest.raises(OSError, match="train is a link to nothing"):
        lazyres.mount(tmp_path)
    assert (owner.value.list("v"), store.get("none")) == (["valid"], None)
    (tmp_path / "unmounted").mkdir()
    with pytest.raises(OSError, match="train is a link to nothing"):
        store.get("train/a")


def test_file_rewritten_with_its_old_size_and_time_has_changed(tmp_path):
    (path := tmp_path / "f").write_bytes(b"old")
    before = files.stat(path)

    def rewrite():
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return files.stat(path).st_ctime_ns != before.st_ctime_ns  # its clock ticks in milliseconds

    with file_at(path) as file:
        eventually(rewrite)
        with pytest.raises(lazyres.ChangedError):
            file.read(0, 3)
    with file_at(path) as again, pytest.raises(lazyres.ChangedError):
        again.require_version(file.version)


def test_file_that_is_linked_or_made_read_only_or_deleted_has_not_changed(tmp_path):
    (path := tmp_path / "f").write_bytes(b"old")
    with file_at(path) as file:
        for change in (
            lambda: path.chmod(0o400),
            lambda: path.chmod(0o600),
            lambda: os.link(path, tmp_path / "g"),
        ):
            change()
            with file_at(path) as again:
                again.require_version(file.version)
            assert file.read(0, 3) == b"old"
        files.remove(path)
        assert file.read(0, 3) == b"old"


def test_archive_behind_a_chained_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("top/a#1", b"0123456789")
        archive.writestr("top/deep/b", b"b")
    with file_at(f"zip://top/a#1::file://{tmp_path}/a.zip") as file:
        assert file.read(7, 9) == b"78"
    for root, keys in [("top", ["a#1", "deep/b"]), ("", ["top/a#1", "top/deep/b"])]:
        owner = owner_of(lazyres.object_store(f"zip://{root}::{tmp_path}/a.zip"))
        assert dict(owner.value) == dict(zip(keys, [b"0123456789", b"b"], strict=True))
