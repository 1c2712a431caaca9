"""Every index gives what NumPy gives, and fetches only about those bytes."""

import re
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.arrays import numbers, opened, options_of, saved, url_of

pytestmark = pytest.mark.versions

RECORD = np.dtype([("id", ">i2"), ("box", "<f4", (2,)), ("tag", [("a", "u1"), ("b", "S3")])])
PADDED = np.dtype([("id", "u1"), ("box", "<f8"), ("tag", "u2")], align=True)
DTYPES = ["u1", ">u2", "<i8", "f2", ">c8", "?", "S3", ">U2", "M8[s]", "m8[D]", RECORD, PADDED]


def filled(shape, dtype):
    data = np.zeros(shape, dtype)
    if not data.dtype.names:
        return numbers(*shape).astype(dtype)
    for place, name in enumerate(data.dtype.names):
        data[name] = numbers(*data[name].shape) + place
    return data


@st.composite
def parts(draw, lengths):
    """One part of an index, for the axes of these lengths, and the number of axes that it takes."""
    length = lengths[0] if lengths else 1
    is_valid = length > 0 and draw(st.integers(0, 19)) < 19
    position = st.integers(-length, length - 1) if is_valid else st.integers(-9, 9)
    kind = draw(st.sampled_from(["slice", "array", "array", "int", "mask", "new axis"]))
    if kind == "slice":
        bound = st.none() | st.integers(-7, 7)
        step = st.sampled_from([None, -1, 2, -2, 3, 2**70, -(2**62)])
        return slice(draw(bound), draw(bound), draw(step)), 1
    if kind == "int":
        return draw(st.sampled_from([int, np.int8, np.array, torch.tensor]))(draw(position)), 1
    if kind == "new axis":
        return draw(st.sampled_from([None, None, True, np.True_, np.array(True), False])), 0
    if kind == "array":
        shape = draw(st.sampled_from([(3,), (3,), (1,), (2, 1), (2, 3), (0,), (7,)]))
        array = np.array([draw(position) for _ in range(np.prod(shape))], int).reshape(shape)
        axes = 1
    else:
        axes = draw(st.integers(1, 2))
        shape = lengths[:axes] if is_valid else (2,)
        flags = [not draw(st.booleans()) for _ in range(np.prod(shape, dtype=int))]
        array = np.array(flags, bool).reshape(shape)
    return draw(st.sampled_from([np.array, np.ndarray.tolist, torch.tensor]))(array), axes


@st.composite
def indexes(draw, shape):
    index = []
    ellipsis_at = draw(st.integers(0, 7))
    while shape or not draw(st.integers(0, 3)) < 3:
        if len(index) == ellipsis_at:
            index.append(...)
            shape = shape[draw(st.integers(0, len(shape))) :]
            continue
        part, axes = draw(parts(shape))
        index.append(part)
        shape = shape[axes:]
        if draw(st.integers(0, 5)) == 5:
            break
    return index[0] if len(index) == 1 and draw(st.booleans()) else tuple(index)


def assert_as_in_numpy(array, data, index):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            expected = data[index]
        except (IndexError, KeyError, TypeError, ValueError, OverflowError) as error:
            with pytest.raises(type(error), match=re.escape(str(error))):
                array[index]
            return
        value = array[index]
    assert type(value) is type(expected)
    assert (value.shape, value.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(value, expected)
    if isinstance(value, np.ndarray):
        assert value.flags.writeable
        assert value.flags.c_contiguous
        assert min(value.strides, default=0) >= 0
        value[...] = np.zeros((), value.dtype)  # which no later read may see


SHAPES = st.lists(st.sampled_from([3, 5, 2, 4, 1, 5, 3, 0]), max_size=4).map(tuple)


@settings(max_examples=250)
@given(SHAPES, st.sampled_from(DTYPES), st.sampled_from("CF"), st.data())
def test_any_index_of_a_local_file(tmp_path, shape, dtype, order, draws):
    data = np.array(filled(shape, dtype), order=order)
    array = opened(saved(tmp_path / "x.npy", data))
    assert (array.shape, array.dtype, array.ndim, array.size) == (
        shape,
        dtype,
        len(shape),
        data.size,
    )
    for _ in range(4):
        assert_as_in_numpy(array, data, draws.draw(indexes(shape)))
    array.close()


@pytest.mark.parametrize(("order", "cache_size"), [("C", None), ("F", None), ("C", "10MB")])
def test_any_index_of_a_remote_file(server, bucket, order, cache_size):
    data = np.array(numbers(5, 4, 3, 5, dtype="U30"), order=order)  # so that some gaps are large
    url = url_of(saved(bucket / "x.npy", data))
    array = opened(url, storage_options=options_of(server), cache=cache_size)

    @settings(max_examples=60)
    @given(indexes(data.shape))
    def check(index):
        assert_as_in_numpy(array, data, index)

    check()


ODD_INDEXES = [
    *np.s_[6, -7, 1.0, 1.0:, ::0, "id", 2**70, (..., ...), (0, 0, 0, 0), [0.5], [[0], [1, 2]]],
    *np.s_[(), [], range(3), (0, (1, 2)), (1, 2, 3, ...)],
    np.s_[0, :, [1, 2]],
    np.s_[:, [0, 1], ..., [1, 2]],
    np.s_[[9], []],
    np.s_[np.uint64(2) : np.int8(5)],
    np.array([2**64 - 1, 1], "u8"),
    np.array([3, 1], "u1"),
    np.ma.array([3, 1]),
    torch.tensor([2]),
    torch.tensor(True),
    torch.tensor([1.0, 2.0]),
    {"a": 1},
]


@pytest.mark.quick
@pytest.mark.parametrize("order", "CF")
def test_odd_and_invalid_indexes(tmp_path, order):
    data = np.array(numbers(6, 4, 5), order=order)
    array = opened(saved(tmp_path / "x.npy", data))
    for index in ODD_INDEXES:
        assert_as_in_numpy(array, data, index)


@pytest.mark.parametrize("dtype", [RECORD, PADDED], ids=["packed", "padded"])
@pytest.mark.parametrize("shape", [(), (0, 2), (4,), (3, 2)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_fields_of_records(tmp_path, dtype, shape, order):
    data = np.array(filled(shape, dtype), order=order)
    array = opened(saved(tmp_path / "x.npy", data))
    lists = [["box"], ["tag", "id"], np.array(["box", "tag"]), ["id", "id"], ["id", "other"], []]
    for index in ["id", "box", "tag", "other", ("id",), ("id", 0), *lists]:
        assert_as_in_numpy(array, data, index)


def test_a_record_is_writable_and_in_its_own_memory(tmp_path):
    array = opened(saved(tmp_path / "x.npy", filled((4,), RECORD)))
    for index in (1, -3):
        record = array[index]
        record["id"] = 99
        assert (record["id"], array[index]["id"]) == (99, 1)


def test_more_points_than_are_read_in_one_round(tmp_path):
    data = numbers(600_000)
    array = opened(saved(tmp_path / "x.npy", data))
    draws = np.random.default_rng(0)
    assert_as_in_numpy(array, data, draws.integers(-600_000, 600_000, 300_000))
    assert_as_in_numpy(array, data, draws.random(600_000) < 0.5)


@pytest.mark.parametrize(
    ("shape", "index", "most_bytes"),
    [
        ((16, 224, 224, 3), np.s_[..., [2, 1, 0]], 10 << 20),
        # The gaps that are read along come to 120 MB, which is several rounds.
        ((4000, 30_000), np.s_[:, [29_999, 0]], 96 << 20),
    ],
)
def test_a_list_on_an_inner_axis_takes_bounded_memory(tmp_path, shape, index, most_bytes):
    data = np.resize(np.arange(251, dtype="u1"), shape)
    array = opened(saved(tmp_path / "x.npy", data))
    tracemalloc.start()
    try:
        value = array[index]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(value, data[index])
    assert peak < most_bytes
    array.close()
    (tmp_path / "x.npy").unlink()


def test_len_iteration_and_asarray(tmp_path):
    data = numbers(700, 1000)
    array = opened(saved(tmp_path / "x.npy", data))
    assert len(array) == 700
    assert np.array_equal(list(array), data)
    assert np.array_equal(np.asarray(array, "f8"), data)
    scalar = opened(saved(tmp_path / "scalar.npy", np.array(7)))
    assert np.asarray(scalar).tolist() == 7
    for function in (len, iter):
        with pytest.raises(TypeError, match=r"scalar\.npy is a scalar"):
            function(scalar)


WINDOWS = np.array([900_000, 5, 400_000])[:, None] + np.arange(2048)
EVERY_THIRD = np.arange(1_000_000) % 3 == 0
EVERY_THIRD[3000:] = False


@pytest.mark.parametrize(
    ("shape", "index", "requests", "most_bytes"),
    [
        ((1_000_000,), np.s_[500_000:502_048], 1, 8192),
        ((1_000_000,), np.s_[-1], 1, 4),
        ((1_000_000,), np.s_[502_047:499_999:-1], 1, 8192),
        ((1_000_000,), WINDOWS, 3, 3 * 8192),
        ((1_000_000,), EVERY_THIRD, 1, 12_000),
        ((1_000_000,), np.s_[5:5], 0, 0),
        ((1000, 1000), [900, 3, 900, 4], 2, 12_000),
        ((1000, 1000), np.s_[[900, 3], [5, 700]], 2, 8),
        ((1000, 1000), np.s_[None, 7:2:-2, [501, 500]], 3, 24),
        ((2, 10, 50_000), np.s_[1, :, :100], 10, 4000),
        ((4, 224, 224, 3), np.s_[3, :100, :100, [2, 1, 0]], 1, 100 * 224 * 12),
        ((4, 224, 224, 3), np.s_[3, ::2, [1, 5, 200]], 1, 224 * 224 * 12),
        ((4, 224, 224, 3), np.s_[3, [9, 0, 5], :10], 1, 10 * 224 * 12),
        ((4, 224, 224, 3), np.s_[3, [9, 0], [7, 100]], 1, 10 * 224 * 12),
        ((1000, 1000), np.s_[:3, [0, 500]], 3, 3 * 501 * 4),
        ((2, 10, 50_000), np.s_[1, [2, 0], :100], 2, 800),
    ],
)
def test_only_the_picked_bytes_are_fetched(server, bucket, shape, index, requests, most_bytes):
    data = numbers(*shape)
    array = opened(url_of(saved(bucket / "x.npy", data)), storage_options=options_of(server))
    array[0:0]  # opens the file again, now that its owner has gone
    before = server.stats()
    assert np.array_equal(array[index], data[index])
    used = server.stats() - before
    assert used["requests"] == requests
    assert used["bytes"] <= most_bytes


def test_a_field_is_fetched_without_the_rest_of_its_records(server, bucket):
    data = filled((20,), [("picture", "u1", (10_000,)), ("label", "<i8")])
    array = opened(url_of(saved(bucket / "x.npy", data)), storage_options=options_of(server))
    array[0:0]
    before = server.stats()
    assert array["label"].tolist() == data["label"].tolist()
    assert (server.stats() - before)["bytes"] == 20 * 8
