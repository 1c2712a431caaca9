"""What a served folder shows and refuses, asked by a client that checks nothing itself."""

import os
import shutil
import socket
from unittest import mock

import h5py
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyres
from lazyres._formats.hdf5.served import ServedFile
from lazyres._os import confined
from lazyres._storage import served as served_module
from lazyres._storage.served import MAX_READ_BYTES, ServedFolder
from tests.support import WINDOWS, posix_only
from tests.support.remote import KEY, Rows, server_process
from tests.support.storage import replace_backoff, serve_folder

pytestmark = pytest.mark.quick

needs_links = posix_only("symbolic links")


def write(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(path)


def listed(ref, prefix=""):
    paths = []
    after = ""
    listing = os.urandom(8).hex()
    while page := ref.list_file_page(prefix, after, listing):
        files, after = page
        assert len(files) <= served_module.PAGE_NAMES
        paths += files
        if not after:
            break
    return sorted(paths)


@pytest.fixture
def root(tmp_path):
    write(tmp_path, "root/a/file", "root-beside/file")
    return tmp_path / "root"


@pytest.fixture
def ref(root):
    with serve_folder(root, authkey=KEY) as server:
        owner = Rows(server.address)
        yield owner.ref
        lazyres.close(owner)


def test_only_two_methods_are_open_to_clients(root):
    names = {name for name in dir(ServedFolder(root)) if not name.startswith("_")}
    assert names == {"get_file_range", "list_file_page"}


def test_no_path_leads_out(ref, root):
    beside = root.with_name("root-beside")
    paths = ["../root-beside", "a/../../root-beside", str(beside), beside.as_posix(), "/"]
    if WINDOWS:
        paths += ["..\\root-beside", "a\\..\\..\\root-beside", ".. /root-beside", f"{root.drive}a"]
        paths += [f"\\\\?\\{beside}", "a/file:stream", "a::$INDEX_ALLOCATION", "NUL", "a/com1.txt"]
    for path in paths:
        with pytest.raises(lazyres.RemoteError, match="PermissionError"):
            ref.get_file_range(f"{path}/file", 0, None)
        with pytest.raises(lazyres.RemoteError, match="PermissionError"):
            listed(ref, f"{path}/")


def test_names_that_windows_reads_in_its_own_way_are_known():
    special = ["a\\b", "c:a", "a:b", "a.", "a /b", "...", "a*", "nul", "a/CON.txt", "Lpt1 .a/b"]
    plain = ["", "a/", "./a/./b", ".a", "a.b c", "null", "a.con", "com10", "icon/é"]
    assert list(filter(confined._SPECIAL_ON_WINDOWS.search, special + plain)) == special


@pytest.mark.skipif(not WINDOWS, reason="POSIX opens one name at a time")
def test_file_that_turns_out_to_lie_elsewhere_is_not_read(ref, root, monkeypatch):
    """As if a folder on its way had been swapped for a junction just before it was opened."""
    real, beside = confined.files.open_descriptor, root.with_name("root-beside")
    monkeypatch.setattr(confined.files, "open_descriptor", lambda _: real(beside / "file"))
    assert ref.get_file_range("a/file", 0, None) is None


def test_what_names_no_file_is_not_found(ref):
    for path in ("none", "a/file/x", "nul\0", "\ud800", "long" * 100, "a", ""):
        assert ref.get_file_range(path, 0, None) is None


def test_listing_tells_the_version_that_a_read_does(ref, root):
    (root / "a/file").write_text("changed after it was made")
    assert ref.list_file_page("", "", "")[0] == {"a/file": ref.get_file_range("a/file", 0, 0)[1:]}


@needs_links
def test_no_link_leads_out(ref, root):
    beside = root.with_name("root-beside")
    (root / "folder").symlink_to("../root-beside")
    (root / "file").symlink_to(beside / "file")
    (root / "a/chain").symlink_to("../file")
    (root / "a/up").symlink_to("../..")
    for path in ("../root-beside", "folder", "a/up/root-beside"):
        # One answer for both, or a client could tell which files exist outside.
        for name in ("file", "none"):
            with pytest.raises(lazyres.RemoteError, match="PermissionError"):
                ref.get_file_range(f"{path}/{name}", 0, None)
        with pytest.raises(lazyres.RemoteError, match="PermissionError"):
            listed(ref, f"{path}/")
    for path in ("file", "a/chain", "a/../a/file", str(root / "a/file")):
        with pytest.raises(lazyres.RemoteError, match="PermissionError"):
            ref.get_file_range(path, 0, None)
    for after in ("", "../root-beside/", "folder/", "a/up/root-beside/"):
        with pytest.raises(lazyres.RemoteError, match="a link leads out"):
            ref.list_file_page("", after, "")


@needs_links
def test_links_within_the_folder_are_followed_but_not_round_in_circles(ref, root):
    write(root, "b/other")
    (root / "absolute").symlink_to(root / "a/file")
    for link, target in {"a/b": "../b", "b/a": "../a", "a/top": ".."}.items():
        (root / link).symlink_to(target)
    assert listed(ref) == ["a/b/other", "a/file", "absolute", "b/a/file", "b/other"]
    for path in ("absolute", "b/a/file", "a/top/a/file"):
        assert ref.get_file_range(path, 0, None)[0] == b"root/a/file"
    (root / "loop").symlink_to("loop")
    (root / "dangling").symlink_to("none")
    for path in ("loop", "loop/x", "dangling"):
        assert ref.get_file_range(path, 0, None) is None


def swap_before_opening(monkeypatch, name, swap):
    """Runs `swap` at the worst moment: after every check of `name`, and before its `open`."""
    real, swaps = os.open, [swap]

    def opening(path, *args, **kwargs):
        if os.path.basename(path) == name and swaps:
            swaps.pop()()
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", opening)
    return swaps


@pytest.mark.parametrize("is_read", [True, False])
@needs_links
def test_folder_swapped_for_a_link_after_its_check(ref, root, monkeypatch, is_read):
    def swap():
        shutil.rmtree(root / "a")
        (root / "a").symlink_to("../root-beside")

    pending = swap_before_opening(monkeypatch, "a", swap)
    assert not (ref.get_file_range("a/file", 0, None) if is_read else listed(ref))
    assert not pending


@pytest.mark.parametrize(
    "make",
    [lambda path: os.mkfifo(path), lambda path: path.symlink_to("../../root-beside/file")],
    ids=["FIFO", "link"],
)
@needs_links
def test_file_swapped_after_its_check(ref, root, monkeypatch, make):
    file = root / "a/file"
    pending = swap_before_opening(monkeypatch, "file", lambda: (file.unlink(), make(file)))
    assert (ref.get_file_range("a/file", 0, None), pending) == (None, [])


@posix_only("FIFOs")
def test_only_regular_files_are_opened(ref, root, monkeypatch):
    os.mkfifo(root / "fifo")
    (root / "link").symlink_to("fifo")
    monkeypatch.chdir(root)  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind("socket")
    pending = swap_before_opening(monkeypatch, "fifo", lambda: None)
    for path in ("fifo", "fifo/x", "link", "socket"):
        assert ref.get_file_range(path, 0, None) is None
    assert (listed(ref), listed(ref, "fifo/"), len(pending)) == (["a/file"], [], 1)


def test_reply_is_bounded_however_large_the_file(ref, root):
    large = 1 << (25 if WINDOWS else 36)  # NTFS would write it all
    os.truncate(root / "a/file", large)
    data, size, _ = ref.get_file_range("a/file", large // 2, None)
    assert (data, size) == (bytes(MAX_READ_BYTES), large)


# " " and "." sort before "/", and "0" after.
NAMES = st.sampled_from(["a", "a b", "a.b", "a0", "b"])


@settings(max_examples=40)
@given(
    st.sets(st.lists(NAMES, min_size=1, max_size=3).map("/".join), max_size=12),
    st.sampled_from(["", "a", "a/", "a/a", "b/a0/"]),
    st.integers(1, 4),
)
def test_pages_of_any_size_list_each_file_once(tmp_path_factory, paths, prefix, size):
    files = sorted(p for p in paths if not any(other.startswith(f"{p}/") for other in paths))
    root = tmp_path_factory.mktemp("tree")
    write(root, *files)
    (root / "a1/empty").mkdir(parents=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(served_module, "PAGE_NAMES", size)
        assert listed(ServedFolder(root), prefix) == [f for f in files if f.startswith(prefix)]


def test_folder_is_read_once_for_all_pages_and_anew_for_each_listing(root, monkeypatch):
    write(root, *(f"a/{number}" for number in range(9)))
    served, real, reads = ServedFolder(root), os.listdir, []
    monkeypatch.setattr(served_module, "PAGE_NAMES", 2)
    monkeypatch.setattr(os, "listdir", lambda where: reads.append(where) or real(where))
    assert (len(listed(served, "a/")), len(reads)) == (10, 1)
    write(root, "a/new")
    assert len(listed(served, "a/")) == 11


def test_folder_of_many_subfolders_is_read_once_for_all_pages(root, monkeypatch):
    write(root, *(f"a/{number}/file" for number in range(40)))
    monkeypatch.setattr(served_module, "PAGE_NAMES", 25)
    with mock.patch.object(os, "listdir", side_effect=os.listdir) as listdir:
        assert len(listed(ServedFolder(root), "a/")) == 41
    assert listdir.call_count == 1 + 40


def write_deep(root, levels):
    """Each level has a file before its subfolder, and one after."""
    paths = ["m/" * level + name for level in range(levels) for name in ("b", "z")]
    write(root, *paths)
    return sorted([*paths, "a/file"])


@posix_only("paths of this length")
def test_listing_takes_a_few_system_calls_a_level(root):
    paths = write_deep(root, 200)
    with (
        mock.patch.object(os, "open", side_effect=os.open) as opens,
        mock.patch.object(os, "lstat", side_effect=os.lstat) as lstat,
    ):
        assert listed(ServedFolder(root)) == paths
    assert opens.call_count + lstat.call_count < 6 * 200


@posix_only("ulimit")
def test_deep_folder_is_served_with_few_descriptors(root, monkeypatch):
    replace_backoff(monkeypatch, lambda seconds: pytest.fail("a retry"))
    paths = write_deep(root, 200)
    limited = ["sh", "-c", 'ulimit -n 32 && exec "$@"', "sh"]
    with server_process(root, prefix=limited) as (_, address):
        store = lazyres.per_worker(lazyres.object_store(f"lazyres://{address}", authkey=KEY))
        assert store.list() == paths
        assert store["m/" * 199 + "z"] == b"m/" * 199 + b"z"
        lazyres.close(store)


@needs_links
def test_folder_swapped_for_a_link_above_the_one_being_listed(root, monkeypatch):
    write(root, "a/b/file", "../root-beside/b/secret")

    def swap():
        (root / "a").rename(root.with_name("moved"))
        (root / "a").symlink_to("../root-beside")

    pending = swap_before_opening(monkeypatch, "b", swap)
    assert (listed(ServedFolder(root)), pending) == ([], [])


@needs_links
def test_hdf5_file_is_served_under_its_name_with_nothing_beside_it(root):
    h5py.File(root / "a/blob", "w").close()
    (root / "data.h5").symlink_to("a/blob")
    served = ServedFile(str(root / "data.h5"))
    assert served.get_file_range("data.h5", 0, None)[0] == (root / "a/blob").read_bytes()
    assert [listed(served, p) for p in ("", "da", "file", "a/")] == [["data.h5"]] * 2 + [[]] * 2
    for path in ("blob", "file", "a/file", "../a/file", str(root / "a/file"), "data.h5/../file"):
        assert served.get_file_range(path, 0, None) is None
    (root / "a/blob").unlink()
    (root / "a/blob").symlink_to("file")
    assert (served.get_file_range("data.h5", 0, None), listed(served)) == (None, [])


@posix_only("replacing an open file")
def test_datasets_of_a_replaced_hdf5_file_are_never_mixed(root):
    for name, value in [("data.h5", 1), ("new.h5", 2)]:
        with h5py.File(root / name, "w") as file:
            file["features"] = [value]
            file["labels"] = [value]
    served = ServedFile(str(root / "data.h5"))
    assert served.read("features", 0) == 1
    os.replace(root / "new.h5", root / "data.h5")
    with pytest.raises(lazyres.ChangedError, match="Restart the server"):
        served.read("labels", 0)
