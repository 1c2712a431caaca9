import collections
import contextlib
import io
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from lazyres._remote import codec
from lazyres._remote.protocol import ProtocolError
from tests.support.remote import LIMIT, dumps, framed, head

pytestmark = pytest.mark.quick


def loads(data, limit=LIMIT):
    return codec.decode(io.BytesIO(data), limit)


def forged(tag, description, shape, data=b""):
    lengths = struct.pack(f"<{len(shape)}q", *shape)
    return framed(head(tag, len(shape)) + lengths + dumps(description)[8:] + data)


def canonical(value):
    """Equal only for values of the same types, in the same order, with the same bits."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.names:  # not the padding between fields
            return kind, value.dtype, value.shape, [canonical(value[n]) for n in value.dtype.names]
        return kind, value.dtype, value.shape, value.tobytes()
    if kind is dict:
        return kind, canonical(list(value.items()))
    if kind is slice:
        return kind, canonical([value.start, value.stop, value.step])
    if kind in (list, tuple):
        return kind, [canonical(member) for member in value]
    return kind, struct.pack("d", value) if kind is float else value


atoms = st.one_of(
    st.sampled_from([None, True, False, ..., 2**63, -(2**63), -(2**63) - 1, "\udcff"]),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
)
dtypes = hnp.nested_dtypes(
    hnp.scalar_dtypes() | hnp.byte_string_dtypes() | hnp.unicode_string_dtypes(), max_leaves=3
)
values = st.recursive(
    atoms
    | st.builds(slice, atoms, atoms, atoms)
    | hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=3)),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(st.text() | st.integers() | st.tuples(st.binary()), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=150)
@given(values)
def test_plain_data_survives_with_its_types(value):
    assert canonical(loads(dumps(value))) == canonical(value)


def test_values_have_these_bytes():
    value = [None, True, False, ..., -2, 2**64, 1.5, "é", b"\0", (), {1: slice(2)}]
    value += [np.array([[1, 2]], ">i2"), np.uint8(7), torch.ones(1, dtype=torch.bfloat16)]
    expected = bytes.fromhex(
        """
        5b 0e00000000000000
        4e 0000000000000000  54 0000000000000000  46 0000000000000000  2e 0000000000000000
        69 feffffffffffffff  49 0900000000000000 000000000000000001  66 000000000000f83f
        73 0200000000000000 c3a9  62 0100000000000000 00  28 0000000000000000
        7b 0200000000000000  69 0100000000000000
           3a 0300000000000000  4e 0000000000000000  69 0200000000000000  4e 0000000000000000
        61 0200000000000000 0100000000000000 0200000000000000  73 0300000000000000 3e6932  00010002
        67 0000000000000000  73 0300000000000000 7c7531  07
        74 0100000000000000 0100000000000000  73 0800000000000000 62666c6f61743136  803f
        """
    )
    assert dumps(value) == framed(expected)
    assert repr(loads(framed(expected))) == repr(value)


GRID = np.arange(24 * 512.0).reshape(24, 512)
PADDED = np.dtype([("a", "u1"), ("b", ">f8", (2,)), ("c", [("d", "S3")])], align=True)


@pytest.mark.parametrize(
    "array",
    [
        *(GRID.T, GRID[::-2, ::3], GRID[:1, 5], GRID[:0], np.broadcast_to(GRID[0], (3, 512))),
        *(np.ones(3, PADDED), np.ones(3, PADDED)[0], np.ones(2, np.longdouble), np.array(5)),
        *(np.float64(1.5), np.bool_(True), np.str_("é"), np.str_(""), np.bytes_(b"x")),
        *(np.datetime64("2020-02-29", "D"), np.complex64(1j), np.array([3], "m8[25ms]")),
    ],
    ids=lambda array: f"{array.dtype.str}{array.shape}",
)
def test_odd_layouts_and_dtypes_survive(array):
    assert canonical(loads(dumps(array))) == canonical(array)


def test_a_memory_map_arrives_as_a_writable_aligned_array(tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    _, array = loads(dumps(("odd length", np.load(tmp_path / "grid.npy", mmap_mode="r")[2:9])))
    assert canonical(array) == canonical(GRID[2:9])
    assert array.flags.writeable
    assert array.flags.aligned


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12.0).reshape(3, 4).T,
        torch.arange(12)[5::20],
        torch.tensor(2.5, dtype=torch.bfloat16),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.empty(0, 3),
        torch.nn.Parameter(torch.ones(5000)),
    ],
)
def test_tensors_survive(tensor):
    arrived = loads(dumps(tensor))
    assert (type(arrived), arrived.dtype) == (torch.Tensor, tensor.dtype)
    assert torch.equal(arrived, tensor)


def test_large_buffers_are_sent_from_where_they_lie():
    blob, tensor = bytes(100_000), torch.ones(100_000)
    parts = codec.encode([GRID, blob, tensor], LIMIT).parts
    assert np.shares_memory(parts[1], GRID)
    assert parts[3] is blob
    assert np.shares_memory(parts[5], tensor.numpy())


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({1}, "type set"),
        (1j, "type complex"),
        (collections.Counter(), "collections.Counter"),
        (np.ma.masked_array([1], [True]), "MaskedArray"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, [("a", "i4"), ("b", "O")]), "dtype"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones(1, device="meta"), "Tensor on meta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_type_is_a_type_error_that_names_it(value, named):
    with pytest.raises(TypeError, match=named):
        dumps({"inside": [value]})


def test_the_sender_and_the_receiver_agree_on_each_limit(monkeypatch):
    deepest = None
    for _ in range(codec.MAX_DEPTH):
        deepest = [deepest]
    assert loads(dumps(deepest)) == deepest
    with pytest.raises(ValueError, match="nested more than 64"):
        dumps([deepest])
    with pytest.raises(ProtocolError, match="nested more than 64"):
        loads(framed(head(b"[", 1) + dumps(deepest)[8:]))

    assert loads(dumps(bytes(91), 100), 100) == bytes(91)
    with pytest.raises(ValueError, match="larger than 100"):
        dumps(bytes(92), 100)
    with pytest.raises(ProtocolError, match="limit is 100"):
        loads(dumps(bytes(92)), 100)

    too_many = dumps([[1, 2], [3, 4]])
    monkeypatch.setattr(codec, "MAX_VALUES", 5)
    assert loads(dumps([[1, 2], [3]])) == [[1, 2], [3]]
    with pytest.raises(ValueError, match="more than 5 values"):
        dumps([[1, 2], [3, 4]])
    with pytest.raises(ProtocolError, match="more than 5 values"):
        loads(too_many)


def test_an_array_past_the_limit_is_refused_before_it_is_copied():
    with pytest.raises(ValueError, match="larger than"):
        dumps(np.broadcast_to(1.0, (2**45,)))


BAD = {
    "a pickle": framed(pickle.dumps(print)),
    "objects": forged(b"a", "|O", (1,), bytes(8)),
    "objects in a field": forged(b"a", [8, ("a", "O8", 0)], (1,), bytes(8)),
    "objects as a shape": forged(b"a", ("<i8", "O"), (1,), bytes(8)),
    "too many dimensions": forged(b"a", "<f8", (2**62,) * 65),
    "a field past its item": forged(b"a", [1, ("a", "<f8", 100)], (1,), bytes(1)),
    "a zero time unit": forged(b"a", "<M8[1s/0]", (1,), bytes(8)),
    "a huge array": forged(b"a", "<f8", (2**20, 2**10)),
    "a negative shape": forged(b"a", "<f8", (-1, -1), bytes(8)),
    "a huge tensor": forged(b"t", "float32", (2**30,)),
    "a torch function": forged(b"t", "load", ()),
    "a quantized tensor": forged(b"t", "qint8", (1,), bytes(1)),
    "a huge string": framed(head(b"s", 2**30)),
    "a negative length": framed(head(b"b", -1)),
    "a huge list": framed(head(b"[", 2**21)),
    "an unhashable key": framed(head(b"{", 2) + head(b"[", 0) + head(b"N", 0)),
    "spare bytes": framed(head(b"N", 0) + b"!"),
    "nothing": framed(b""),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_message_is_refused_without_allocating_what_it_claims(name):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            loads(BAD[name])
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


SAMPLE = dumps(
    {"k": [1, 2**70, 0.5, slice(1), b"b"], (1,): np.ones(2, PADDED), 2: np.str_("a")}
    | {3: torch.ones(2), 4: np.zeros(1, "M8[5s]")}
)


def test_a_message_that_is_cut_off_anywhere_is_a_lost_connection():
    for length in range(len(SAMPLE)):
        with pytest.raises(ConnectionError):
            loads(SAMPLE[:length])


edits = st.tuples(st.integers(8, len(SAMPLE)), st.integers(0, 9), st.binary(max_size=9))
tokens = st.builds(
    head, st.sampled_from([bytes([t]) for t in b"NTiIfsb([{:agt"]), st.integers(-1, 3)
)


shapes = st.lists(st.sampled_from([-1, 0, 1, 2, 2**62]), max_size=3).map(tuple)
descriptions = st.recursive(
    st.sampled_from(["|u1", "<U1", "|S0", "|V0", "|O", "<M8", "<f3", "int8", "float7"]) | atoms,
    lambda inner: (
        st.tuples(inner, shapes | inner)
        | st.tuples(st.integers(-1, 9), st.tuples(st.just("x"), inner, st.integers(-1, 9))).map(
            list
        )
    ),
    max_leaves=3,
)


@st.composite
def damaged(draw):
    data = bytearray(SAMPLE)
    for at, cut, new in draw(st.lists(edits, min_size=1, max_size=3)):
        data[at : at + (len(new) if cut % 2 else cut)] = new
    return framed(data[8:])


@settings(max_examples=800)
@given(
    damaged()
    | st.lists(tokens | st.binary(max_size=4)).map(b"".join).map(framed)
    | st.builds(forged, st.sampled_from([b"a", b"g", b"t"]), descriptions, shapes, st.binary())
)
def test_any_bytes_give_plain_data_or_a_refusal(data):
    file = io.BytesIO(data + b"the next message")
    with contextlib.suppress(ProtocolError):
        dumps(codec.decode(file, LIMIT))  # raises unless it is plain data
        assert file.tell() == len(data)
    assert file.tell() <= len(data)
