"""`h5_array` gives h5py's answer, and h5py's error, for every layout, type and index."""

import ctypes
import itertools
import os
import zlib

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyres._formats.arrays import direct
from lazyres._storage import blocks
from lazyres._storage.file import LocalFile
from tests.support.hdf5 import Rows, assert_same, numbers, on_s3, without_h5py_reads, write

PLAIN_TYPES = [
    *("u1", "<i2", ">i4", ">u8", "<f2", ">f4", "<f8", "g", "<c8", ">c16", "?", "S3", "V2"),
    np.dtype([("a", ">i2"), ("b", "<f4", (2,))]),
    np.dtype([("a", "u1"), ("b", "<f8")], align=True),
    h5py.enum_dtype({"no": 0, "yes": 1}, basetype=">i2"),
]
OTHER_TYPES = [h5py.string_dtype(), np.dtype(("<f4", (2,))), h5py.opaque_dtype(np.dtype("M8[s]"))]
PLAIN_FILTERS = [{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}]
OTHER_FILTERS = [{"shuffle": True}, {"compression": "lzf"}, {"fletcher32": True}]
serial = itertools.count()


def values(shape, dtype, seed):
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    small = rng.integers(1, 100, (*shape, *dtype.shape))
    if dtype.hasobject:
        return small.astype(str).astype(object)
    if dtype.kind == "V" and not dtype.names and not dtype.shape:
        return small.astype("u2").view(dtype)
    return (small % 2 if dtype.kind == "b" or h5py.check_enum_dtype(dtype) else small).astype(
        dtype.base
    )


@st.composite
def datasets(draw):
    """A function that writes the dataset "x" to a path, and the dataset's shape."""
    shape = tuple(draw(st.lists(st.sampled_from([5, 7, 4, 2, 1, 12, 0]), max_size=3)))
    if not shape and draw(st.integers(0, 3)):
        shape = (9, 6)
    dtype = np.dtype(draw(st.sampled_from(PLAIN_TYPES + OTHER_TYPES)))
    options = {}
    if shape and all(shape) and draw(st.integers(0, 3)):
        options["chunks"] = tuple(draw(st.just(n) | st.integers(1, n)) for n in shape)
        if draw(st.booleans()):
            options["maxshape"] = tuple(draw(st.sampled_from([n, n + 5, None])) for n in shape)
        if not dtype.hasobject:
            options |= draw(st.sampled_from(PLAIN_FILTERS * 2 + OTHER_FILTERS))
    if dtype.kind in "iufS" and draw(st.booleans()):
        options["fillvalue"] = values((), dtype, 0) if dtype.kind != "S" else b"ab"
    box = tuple(draw(st.just(slice(None)) | slices(n, steps=[None])) for n in shape)
    is_written, seed = draw(st.integers(0, 9)) < 9, draw(st.integers(0, 9))
    file_options = {
        "userblock_size": draw(st.sampled_from([None, 512, 2048])),
        "libver": draw(st.sampled_from([None, "latest"])),
    }

    def create(path):
        with h5py.File(path, "w", **file_options) as file:
            dataset = file.create_dataset("x", shape, dtype, **options)
            data = values(shape, dtype, seed)
            if is_written and data[box or ...].size:
                dataset[box] = data[box or ...]
        return path

    return create, shape


def slices(n, steps=(None, None, 1, 2, 3, 5, 2**62)):
    bound = st.none() | st.integers(-n - 1, n + 1)
    return st.builds(slice, bound, bound, st.sampled_from(steps))


def indexes(shape):
    def part(n):
        inside = st.integers(-n, max(n - 1, 0))
        increasing = st.lists(st.integers(0, max(n - 1, 0)), unique=True, max_size=5).map(sorted)
        odd = st.one_of(
            st.integers(-n - 2, n + 2),
            st.lists(inside, max_size=3),
            st.lists(st.booleans(), min_size=n, max_size=n).map(np.array),
            st.sampled_from([None, ..., 1.0, True, "a", slice(None, None, -1), slice(0, 1, 0)]),
            inside.map(np.array),
        )
        kinds = [inside, inside.map(np.int64), slices(n), slices(n), increasing, odd]
        return st.sampled_from([*kinds, increasing.map(np.array)]).flatmap(lambda kind: kind)

    full = st.tuples(*map(part, shape))
    cuts = st.integers(0, len(shape))
    return st.one_of(
        part(shape[0] if shape else 1),
        full,
        st.builds(lambda parts, n: parts[:n], full, cuts),
        st.builds(lambda parts, i, j: (*parts[:i], ..., *parts[j:]), full, cuts, cuts),
    )


def compare(array, path, index, name="x"):
    with h5py.File(path) as file:
        theirs = file[name]
        assert (array.shape, array.dtype, array.ndim) == (theirs.shape, theirs.dtype, theirs.ndim)
        try:
            expected = theirs[index]
        except Exception as error:
            with pytest.raises(type(error)):
                array[index]
        else:
            assert_same(array[index], expected)


@settings(max_examples=200)
@given(dataset=datasets(), data=st.data())
def test_every_local_read_equals_h5py(tmp_path, dataset, data):
    create, shape = dataset
    rows = Rows(path := create(tmp_path / f"{next(serial)}.h5"))
    for index in [..., 0, *(data.draw(indexes(shape)) for _ in range(5))]:
        compare(rows.x, path, index)


@settings(max_examples=40)
@given(dataset=datasets(), data=st.data())
def test_every_remote_read_equals_h5py(server, bucket, dataset, data):
    create, shape = dataset
    rows = on_s3(server, path := create(bucket / f"{next(serial)}.h5"))
    for index in [..., 0, *(data.draw(indexes(shape)) for _ in range(4))]:
        compare(rows.x, path, index)


@pytest.mark.parametrize("dtype", PLAIN_TYPES, ids=str)
def test_plain_and_gzip_data_is_read_without_h5py(tmp_path, dtype):
    data = values((7, 5), dtype, 0)
    layouts = [{}, {"chunks": (2, 5)}, *({"chunks": (3, 2), **f} for f in PLAIN_FILTERS)]
    for number, options in enumerate(layouts):
        rows = Rows(write(tmp_path / f"{number}.h5", data, **options))
        with without_h5py_reads():
            for index in (6, -1, torch.tensor(2), slice(1, 6, 2), [0, 1, 5], (3, slice(1, 4))):
                assert np.array_equal(rows.x[index], data[index])


@pytest.mark.parametrize("options", [{}, {"chunks": (9, 20, 7)}, {"compression": "gzip"}], ids=str)
def test_a_large_selection_is_read_in_rounds(server, bucket, monkeypatch, options):
    monkeypatch.setattr(direct, "_SPAN_BYTES", 3000)
    monkeypatch.setattr(direct, "ROUND_BYTES", 9000)
    monkeypatch.setattr(direct, "_ROUND_PIECES", 7)
    monkeypatch.setattr(direct, "_GAP_WITHIN_ROW", 40)
    monkeypatch.setattr(blocks, "_LARGEST_REQUEST", 4000)
    data = numbers(12, 30, 30)
    path = write(bucket / "a.h5", data, **options)
    for rows in (Rows(path), on_s3(server, path)):
        for index in np.s_[..., ::5, 3, (slice(2), ..., 4), (1, ..., [0, 9, 10]), (..., slice(29))]:
            compare(rows.x, path, index)


@pytest.mark.parametrize("chunks", [None, (1, 6, 5), (7, 6, 5), (7, 4, 2), (1, 6, 1)], ids=str)
@pytest.mark.parametrize(("gap", "span"), [(0, 100), (300, 700), (1 << 15, 1 << 23)])
def test_lists_slices_and_rows_across_written_and_unwritten_chunks(
    tmp_path, monkeypatch, chunks, gap, span
):
    monkeypatch.setattr(direct, "_LOCAL_GAP", gap)
    monkeypatch.setattr(direct, "_SPAN_BYTES", span)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (60, 6, 5), ">f4", chunks=chunks, fillvalue=-1)
        x[:25], x[45:, :3] = numbers(25, 6, 5), numbers(15, 3, 5) / 2
    rows, rng = Rows(path), np.random.default_rng(0)
    lists = [np.sort(rng.choice(60, count, replace=False)) for count in (2, 9, 30, 55)]
    for first in (*lists, 0, 30, 59, slice(3, 50), slice(58, None)):
        for rest in np.s_[(), (...,), (slice(None),), (2,), (..., slice(1, 5, 2))]:
            compare(rows.x, path, (first, *rest))
    assert rows.x[lists[1], :0].shape == (9, 0, 5)


def test_close_rows_of_a_local_list_share_a_read(tmp_path, monkeypatch):
    rows, reads = Rows(write(tmp_path / "a.h5", data := numbers(30_000))), []
    assert len(rows.x) == 30_000
    read = LocalFile.readinto
    monkeypatch.setattr(LocalFile, "readinto", lambda *args: reads.append(args) or read(*args))
    index = [*range(0, 3000, 3), 29_000]
    assert_same(rows.x[index], data[index])
    assert len(reads) == 2


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 3), "compression": "gzip"}], ids=str)
def test_changing_a_result_changes_no_later_one(tmp_path, options):
    rows = Rows(write(tmp_path / "a.h5", numbers(4, 3), **options))
    for index in (0, slice(None)):
        rows.x[index][...] = -1
    assert_same(rows.x[:], numbers(4, 3))


def test_chunks_whose_writer_skipped_a_filter(tmp_path):
    data = numbers(4, 6, dtype="<i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (4, 6), "<i4", chunks=(1, 6), shuffle=True, compression="gzip")
        x[0] = data[0]
        x.id.write_direct_chunk((1, 0), zlib.compress(data[1].tobytes()), filter_mask=1)
        x.id.write_direct_chunk((2, 0), data[2].view("u1").reshape(6, 4).T.tobytes(), filter_mask=2)
        x.id.write_direct_chunk((3, 0), data[3].tobytes(), filter_mask=3)
    with without_h5py_reads():
        assert_same(Rows(tmp_path / "a.h5").x[:], data)


def create_with(path, plist, kind, data):
    with h5py.File(path, "w", libver="latest") as file:
        space = h5py.h5s.create_simple(data.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, space, plist))[...] = data
    return path


def test_edge_chunks_that_are_exempt_from_the_filters(tmp_path):
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk((4,))
    plist.set_shuffle()
    # h5py has no name for this option.
    library = ctypes.CDLL("hdf5.dll" if os.name == "nt" else h5py.h5p.__file__)
    assert library.H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) == 0
    path = create_with(tmp_path / "a.h5", plist, h5py.h5t.NATIVE_FLOAT, numbers(7))
    assert_same(Rows(path).x[:], numbers(7))


def test_types_that_hdf5_converts_and_compact_storage(tmp_path):
    shifted, spaced = h5py.h5t.STD_I32LE.copy(), h5py.h5t.FORTRAN_S1.copy()
    shifted.set_precision(12)
    shifted.set_offset(5)
    spaced.set_size(4)
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)
    cases = [(None, shifted, "i4"), (None, spaced, "S4"), (compact, h5py.h5t.STD_I32LE, "i4")]
    for number, (plist, kind, dtype) in enumerate(cases):
        data = numbers(6, dtype=dtype)
        rows = Rows(create_with(tmp_path / f"{number}.h5", plist, kind, data))
        assert rows.x[:].tolist() == data.tolist()


def test_a_later_axis_that_alone_is_unlimited_in_the_new_format(tmp_path):
    data = numbers(4, 6)
    path = write(tmp_path / "a.h5", data, "latest", chunks=(2, 4), maxshape=(4, None))
    assert_same(Rows(path).x[:], data)


def test_unusual_datasets(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["empty"] = h5py.Empty("f4")
        file["deep/er"] = numbers(3, 2)
        file["soft"] = h5py.SoftLink("/deep/er")
        file.create_dataset("unwritten", (3,), "f4", fillvalue=7)
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2]
        file.create_dataset("scaled", data=numbers(4, 3, dtype="i4"), scaleoffset=0)
        file.create_dataset("vast", (2**40, 2), "u1", chunks=(1, 2))[0] = 5
        file.create_dataset("shrunk", data=numbers(9, 9), chunks=(2, 2)).resize((3, 3))
        pair = np.dtype([("a", "i2"), ("b", "f4")])
        file.create_dataset("pairs", (4,), pair, chunks=(2,), fillvalue=np.array((1, 2), pair))
        names = ["soft", "deep/er", *(name for name in file if name != "deep")]
    for name in names:
        for index in (0, 1, slice(3), "a", *([] if name == "vast" else [()])):
            compare(Rows(path, name=name).x, path, index, name)


def test_it_acts_as_an_array(tmp_path):
    rows = Rows(write(tmp_path / "a.h5", data := numbers(5, 3)))
    assert (len(rows.x), rows.x.size, rows.x.ndim) == (5, 15, 2)
    assert_same(np.asarray(rows.x), data)
    assert_same(np.stack(list(rows.x)), data)
    assert "a.h5" in repr(rows.x)
    with pytest.raises(TypeError, match="scalar"):
        len(Rows(write(tmp_path / "b.h5", 1.0)).x)
