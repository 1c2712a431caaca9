"""Virtual datasets, external links and external storage."""

import gc
import os
import weakref

import h5py
import numpy as np
import pytest

from tests.support import posix_only, run_script
from tests.support.hdf5 import FileRows, Rows, assert_same, numbers, on_s3, write

pytestmark = pytest.mark.quick

DATA = numbers(6, 4)


def virtual(path, sources, name="x", mode="w"):
    """Two rows from each (file, dataset). Any further rows stay unmapped."""
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    for i, source in enumerate(sources):
        layout[2 * i : 2 * i + 2] = h5py.VirtualSource(*source, shape=(2, 4))
    with h5py.File(path, mode) as file:
        file.create_virtual_dataset(name, layout, fillvalue=-1)
    return path


@pytest.fixture
def whole(bucket):
    for i in range(3):
        write(bucket / f"part{i}.h5", DATA[2 * i : 2 * i + 2])
    return virtual(bucket / "whole.h5", [(f"part{i}.h5", "x") for i in range(3)])


either_field = pytest.mark.parametrize("kind", [Rows, FileRows])


@either_field
def test_virtual_dataset_reads_its_sources(whole, kind):
    rows = kind(whole)
    for index in (5, slice(1, 4), ..., slice(0)):
        assert_same(rows[index], DATA[index])


def test_sources_close_with_the_owner(whole):
    owner = weakref.ref(rows := Rows(whole))
    rows[:]
    del rows
    gc.collect()
    assert owner() is None
    h5py.File(whole.with_name("part1.h5"), "w").close()  # which HDF5 refuses for an open file


def test_rows_that_no_source_covers_read_as_the_fill_value(whole):
    path = virtual(whole.with_name("gaps.h5"), [("part0.h5", "x")])
    assert Rows(path)[1:3, 0].tolist() == [4, -1]


def test_sources_that_moved_together_with_the_virtual_file_are_found(whole):
    path = virtual(whole.with_name("moved.h5"), [("/no/longer/here/part0.h5", "x")])
    assert_same(Rows(path)[1], DATA[1])


def test_sources_are_found_through_the_prefix_variable(whole, tmp_path):
    whole.rename(tmp_path / "whole.h5")
    script = """
        import lazyres
        class Data:
            x = lazyres.h5_array("whole.h5", "x")
        print(Data().x[5, 0])
    """
    assert run_script(tmp_path, script, env={"HDF5_VDS_PREFIX": str(whole.parent)}) == "20.0\n"


FAULTS = {
    "missing": lambda path: path.unlink(),
    "cut off": lambda path: os.truncate(path, path.stat().st_size - 4),
    "without the dataset": lambda path: h5py.File(path, "w").close(),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("when", ["before opening", "while open"])
@either_field
def test_faulty_source_is_an_error_and_not_fill_values(whole, fault, when, kind):
    rows = kind(whole)
    if when == "while open":
        rows[0]
    fault(whole.with_name("part2.h5"))
    with pytest.raises(OSError, match=r"part2\.h5") as caught:
        rows[5]
    assert "whole.h5" in str(caught.value)


def test_every_way_to_read_an_h5_file_notices_a_missing_source(whole):
    virtual(whole, [("absent.h5", "x")], "group/x", "a")
    file = (rows := FileRows(whole)).file
    visited = file["group"].visititems(lambda _, member: member)
    for dataset in (file["group/x"], file.get("group").get("x"), *file["group"].values(), visited):
        for read in (np.asarray, list, lambda x: x.astype("f8")[0]):
            with pytest.raises(OSError, match=r"absent\.h5 is missing"):
                read(dataset)
    assert_same(rows[5], DATA[5])


@pytest.mark.parametrize("source", [".", "part.h5"])
def test_source_that_is_shorter_than_its_mapping(tmp_path, source):
    layout = h5py.VirtualLayout((4, 4), DATA.dtype)
    layout[:] = h5py.VirtualSource(source, "short", DATA.shape)[2:]
    for name in ("part.h5", "a.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["short"], file["neighbour"] = DATA[:3], -DATA
            file.create_virtual_dataset("x", layout)
    with pytest.raises(OSError, match=r"'short' in .* has the shape \(3, 4\)"):
        Rows(tmp_path / "a.h5")[3]


def test_mappings_that_are_empty_endless_or_a_pattern(whole):
    empty = h5py.VirtualLayout((2, 4), DATA.dtype)
    empty[:0] = h5py.VirtualSource("absent.h5", "x", (2, 4))[:0]
    endless, rows = h5py.VirtualLayout((2, 4), DATA.dtype, (None, 4)), slice(h5py.UNLIMITED)
    endless[rows] = h5py.VirtualSource("part0.h5", "x", (2, 4), maxshape=(None, 4))[rows]
    space = h5py.h5s.create_simple(DATA.shape, (h5py.UNLIMITED, 4))
    space.select_hyperslab((0, 0), (h5py.UNLIMITED, 1), (2, 1), (2, 4))
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_virtual(space, b"part%b.h5", b"x", h5py.h5s.create_simple((2, 4)))
    with h5py.File(whole, "w") as file:
        file.create_virtual_dataset("empty", empty)
        file.create_virtual_dataset("endless", endless)
        h5py.h5d.create(file.id, b"pattern", h5py.h5t.NATIVE_FLOAT, space, plist)
    for name, expected in {"empty": 0 * DATA[:2], "endless": DATA[:2], "pattern": DATA}.items():
        assert_same(Rows(whole, name=name)[:], expected)


def test_missing_source_of_a_source(whole):
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[:] = h5py.VirtualSource("whole.h5", "x", DATA.shape)
    with h5py.File(outer := whole.with_name("outer.h5"), "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_same(Rows(outer)[:], DATA)
    gc.collect()  # Windows deletes no open file
    whole.with_name("part1.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"outer\.h5.*part1\.h5 is missing"):
        Rows(outer)[0]


@pytest.mark.parametrize("source", [".", "b.h5"])
def test_sources_that_lead_in_a_circle(tmp_path, source):
    virtual(tmp_path / "b.h5", [("a.h5", "x")])
    with pytest.raises(OSError, match=r"a\.h5.*circle"):
        Rows(virtual(tmp_path / "a.h5", [(source, "x")]))[0]


@either_field
def test_source_in_the_same_file_works_remotely_too(server, bucket, kind):
    path = virtual(write(bucket / "a.h5", DATA[:2]), [(".", "x")], "good", "a")
    virtual(path, [(".", "absent")], "bad", "a")
    for rows in (kind(path, name="good"), on_s3(server, path, name="good", kind=kind)):
        assert_same(rows[1], DATA[1])
    for rows in (kind(path, name="bad"), on_s3(server, path, name="bad", kind=kind)):
        with pytest.raises(OSError, match=r"a\.h5 has no dataset 'absent'"):
            rows[0]


@pytest.fixture
def linking(bucket):
    """Its own "x" is what h5py reads by mistake when it follows a reference in a file object."""
    write(bucket / "other.h5", DATA[:2])
    path = virtual(write(bucket / "a.h5", -DATA[:2]), [("other.h5", "x")], "virtual", "a")
    with h5py.File(path, "a") as file:
        file["link"] = h5py.ExternalLink("other.h5", "x")
        file["broken"] = h5py.ExternalLink("absent.h5", "x")
        file.create_dataset("raw", data=DATA, external=[(bucket / "raw.bin", 0, DATA.nbytes)])
    return path


@pytest.mark.parametrize("name", ["virtual", "link", "raw"])
@either_field
def test_local_references_are_followed(linking, name, kind):
    assert_same(kind(linking, name=name)[1], DATA[1])


def test_faulty_local_references(linking):
    with pytest.raises(KeyError, match=r"a\.h5 has 'broken', but"):
        Rows(linking, name="broken")[0]
    rows = Rows(linking, name="link")
    rows[0]
    os.truncate(linking.with_name("other.h5"), 100)
    with pytest.raises(OSError, match=r"other\.h5.*has changed"):
        rows[1]
    os.truncate(linking.with_name("raw.bin"), 10)
    with pytest.raises(OSError, match=r"raw\.bin, which is cut off"):
        Rows(linking, name="raw")[1]


@either_field
@pytest.mark.parametrize("name", ["virtual", "link", "raw"])
@pytest.mark.parametrize("has_local_namesake", [False, True])
def test_remote_reference_is_an_error_and_not_the_wrong_dataset(
    server, linking, kind, name, has_local_namesake, monkeypatch
):
    if has_local_namesake:
        monkeypatch.chdir(linking.parent)
    with pytest.raises(OSError, match=r"a\.h5 refers to another file"):
        on_s3(server, linking, name=name, kind=kind)[1]


@posix_only("a limit on descriptors")
def test_more_sources_than_descriptors(tmp_path):
    script = """
        import resource, h5py, lazyres
        layout = h5py.VirtualLayout((150,), "i8")
        for i in range(150):
            with h5py.File(f"{i}.h5", "w") as file:
                file["x"] = [i]
            layout[i : i + 1] = h5py.VirtualSource(f"{i}.h5", "x", (1,))
        with h5py.File("whole.h5", "w") as file:
            file.create_virtual_dataset("x", layout, fillvalue=-1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

        class Data:
            x = lazyres.h5_array("whole.h5", "x")

        data = Data()
        assert list(data.x) == list(range(150))
        try:
            assert data.x[:].tolist() == list(range(150))
        except OSError as error:
            assert "whole.h5" in str(error)
        assert data.x[149] == 149
    """
    run_script(tmp_path, script)
