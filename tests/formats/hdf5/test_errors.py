"""A faulty file is an error that names it, and never wrong numbers."""

import os
import pickle
import shutil

import h5py
import pytest

import lazyres
from tests.support import epoch, loader, run_script
from tests.support.files import replace
from tests.support.hdf5 import (
    FileRows,
    Rows,
    assert_same,
    numbers,
    on_s3,
    server_without_ranges,
    write,
)

LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (1, 16)},
    "gzip": {"chunks": (1, 64), "compression": "gzip"},
    "lzf": {"chunks": (1, 64), "compression": "lzf"},
}
every_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture(params=["local array", "local file", "s3 array", "s3 file"])
def opened(request, server):
    kind = Rows if "array" in request.param else FileRows
    return lambda path: on_s3(server, path, kind=kind) if "s3" in request.param else kind(path)


def test_missing_file(opened, bucket):
    with pytest.raises(FileNotFoundError, match=r"absent\.h5"):
        opened(bucket / "absent.h5")[0]


@pytest.mark.parametrize("content", [b"", b"abc", b"a,b\n" * 5000], ids=len)
def test_file_that_is_not_hdf5(opened, bucket, content):
    (bucket / "table.h5").write_bytes(content)
    with pytest.raises(OSError, match=r"table\.h5 is not an HDF5 file"):
        opened(bucket / "table.h5")[0]


@pytest.mark.parametrize("keep", [20, 3000, -1])
def test_cut_off_file(opened, bucket, keep):
    path = write(bucket / "cut.h5", numbers(50, 64))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(OSError, match=r"cut\.h5.*(cut off|damaged)"):
        opened(path)[0]


def test_missing_dataset_lists_what_the_file_has(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["train/features"] = file["labels"] = [1]
        file["train/loop"] = file["/"]
        file["dangling"] = h5py.SoftLink("/nowhere")
    with pytest.raises(KeyError, match=r"a\.h5 has no dataset 'x'.*labels.*train/features.*more"):
        Rows(path)[0]
    with pytest.raises(KeyError, match=r"a\.h5 has no dataset 'labels/no/such'"):
        Rows(path, name="labels/no/such")[0]
    with pytest.raises(KeyError, match=r"'train' in .*a\.h5 is a group.*train/features"):
        Rows(path, name="train")[0]
    with pytest.raises(KeyError, match=r"a\.h5 has 'dangling', but"):
        Rows(path, name="dangling")[0]


def test_error_reaches_the_training_loop(tmp_path, quick_start_method):
    with pytest.raises(KeyError, match=r"a\.h5 has no dataset 'y'. It has: x"):
        epoch(loader(Rows(write(tmp_path / "a.h5", [1]), 1, "y"), quick_start_method))


@pytest.mark.parametrize("mode", ["r+", "w", "a", "x", "w-"])
def test_writing_modes_are_refused(tmp_path, mode):
    path = write(tmp_path / "a.h5", [1])
    with pytest.raises(ValueError, match="read-only"):
        lazyres.h5_file(path, mode=mode)

    class Late:
        file = lazyres.h5_file(path, mode=lambda self: mode)

    with pytest.raises(ValueError, match="read-only"):
        Late().file  # noqa: B018
    assert Rows(path)[0] == 1


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_damaged_chunk(tmp_path, compression):
    path = write(tmp_path / "a.h5", numbers(2, 999), chunks=(1, 999), compression=compression)
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((1, 0), b"\xff" * 50)
    rows = Rows(path)
    with pytest.raises(OSError, match=r"a\.h5.*damaged"):
        rows[1]
    assert_same(rows[0], numbers(999))


def test_damaged_chunk_index(tmp_path):
    path = write(tmp_path / "a.h5", numbers(9, 4), chunks=(1, 4))
    path.write_bytes(path.read_bytes().replace(b"TREE\x01", b"JUNK\x01"))
    with pytest.raises(OSError, match=r"a\.h5.*damaged"):
        Rows(path)[0]


@every_layout
@pytest.mark.parametrize("change", ["shrinks", "is rewritten in place"])
def test_local_file_that_changes_while_open(tmp_path, options, change):
    rows = Rows(path := write(tmp_path / "a.h5", numbers(50, 64), **options))
    rows[0]
    if change == "shrinks":
        os.truncate(path, 4000)
    else:
        shutil.copyfile(write(tmp_path / "b.h5", -numbers(50, 64), **options), path)
        os.utime(path, (1, 1))  # whatever the resolution of the file system's clock
    for index in (49, slice(40, 50, 2)):
        with pytest.raises(OSError, match=r"a\.h5"):
            rows[index]


@every_layout
def test_replaced_local_file_is_never_mixed_with_the_old_one(tmp_path, options):
    rows = Rows(path := write(tmp_path / "a.h5", old := numbers(50, 64), **options))
    rows[0]
    replace(write(tmp_path / "b.h5", new := -numbers(60, 64), chunks=(7, 7)), path)
    assert_same(rows[49], old[49])
    rows.x.close()  # as when other arrays push its descriptor out
    with pytest.raises(OSError, match=r"a\.h5 changed.*lazyres\.close"):
        rows[48]
    lazyres.close(rows)
    assert_same(rows[59], new[59])


@every_layout
@pytest.mark.parametrize("kind", [Rows, FileRows])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_remote_file_that_changes(server, bucket, options, kind, scheme):
    path = write(bucket / "a.h5", numbers(500, 64), **options)
    url = f"{server.url}/{bucket.name}/a.h5"
    rows = on_s3(server, path, kind=kind) if scheme == "s3" else kind(url)
    rows[0]
    write(path, -numbers(500, 64), **options)
    os.utime(path, (1, 1))
    with pytest.raises(OSError, match=r"a\.h5"):
        rows[499]


@pytest.mark.parametrize("kind", [Rows, FileRows])
def test_server_that_ignores_ranges(tmp_path, kind):
    write(tmp_path / "a.h5", numbers(500, 64))
    with server_without_ranges(tmp_path) as url, pytest.raises(OSError, match=r"a\.h5") as caught:
        kind(f"{url}/a.h5")[499]
    assert "range" in str(caught.value).lower()


def test_an_open_array_refuses_to_travel(tmp_path):
    rows = Rows(write(tmp_path / "a.h5", [1]))
    with pytest.raises(TypeError, match=r"a\.h5 cannot be pickled.*field"):
        pickle.dumps(rows.x)
    assert pickle.loads(pickle.dumps(rows))[0] == 1


def test_declaring_imports_no_backend_and_a_missing_one_is_named(tmp_path):
    script = """
        import sys, lazyres
        class Data:
            file = lazyres.h5_file("a.h5")
            x = lazyres.h5_array("s3://bucket/a.h5", "x")
        assert not {"h5py", "torch", "boto3", "fsspec"} & set(sys.modules)
        sys.modules["h5py"] = None
        for name in ("file", "x"):
            try:
                getattr(Data(), name)
            except ModuleNotFoundError as error:
                print(error)
    """
    assert run_script(tmp_path, script).count("lazyres[hdf5]") == 2


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("damage", ["two more entries", "overlap", "in the header", "far away"])
def test_impossible_chunk_index_is_an_error(tmp_path, compression, damage):
    path = write(tmp_path / "a.h5", numbers(20, 6), chunks=(1, 6), compression=compression)
    raw = bytearray(path.read_bytes())
    node = raw.index(b"TREE\x01")
    first = node + 24 + 32  # past the node's header and the first key: the first chunk's address
    if damage == "two more entries":
        raw[node + 6] ^= 2
    else:
        address = {"overlap": raw[first + 40 : first + 48], "in the header": bytes(8)}
        raw[first : first + 8] = address.get(damage, b"\0" * 7 + b"\x80")
    path.write_bytes(raw)
    with pytest.raises(OSError, match=r"a\.h5.* (damaged|cut off)"):
        Rows(path)[0]
