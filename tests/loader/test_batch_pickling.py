"""What arrives from a worker of `lazyres.DataLoader` is what the stock loader would give."""

import collections
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import lazyres
from tests.support import QUICKEST, epoch, loader, needs_fork, shown

pytestmark = [pytest.mark.versions, pytest.mark.quick]

LARGE = 1 << 16  # elements


class Picture(torch.Tensor):
    pass


def labelled(tensor):
    tensor.label = "cat"
    return tensor


def tensors_of(side):
    square = torch.arange(side * side, dtype=torch.float32).reshape(side, side)
    return [
        square,
        square[1],
        square[1:],
        square.T,
        square[:, ::3],
        square[:1, 2],
        square[0].expand(5, side),
        square > 3,
        square.to(torch.bfloat16),
        (square * 1j).conj(),
        (square * 1j).conj().imag,
        square.clone().requires_grad_(),
        square[:1].requires_grad_(),
        torch.nn.Parameter(square.clone()),
        square.clone().share_memory_(),
        square.to_sparse(),
        square.as_subclass(Picture),
        labelled(square[: side // 4].as_subclass(Picture)),
        square.reshape(1, 4, side // 4, side).contiguous(memory_format=torch.channels_last),
    ]


def arrays_of(side):
    square = np.arange(side * side, dtype=np.float64).reshape(side, side)
    return [
        square,
        square.T,
        square[::-1, ::2],
        np.frombuffer(square.tobytes()),
        np.broadcast_to(square[0], (side, side)),
        square.astype(">i4"),
        square.astype("datetime64[s]"),
        square.astype("U6"),
        square.astype(object),
        square.astype([("x", "f4"), ("y", "i2")]),
        np.ma.masked_greater(square, 3),
    ]


def sent(values, method=QUICKEST, **options):
    return epoch(loader(values, method, kind=lazyres.DataLoader, **options))


@needs_fork
@pytest.mark.parametrize("side", [4, 512])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_tensors_arrive_equal_and_writable(side):
    tensors = [*tensors_of(side), torch.tensor(7), torch.empty(0, 3)]
    received = sent(tensors)
    for arrived, original in zip(received, tensors, strict=True):
        torch.testing.assert_close(arrived, original, rtol=0, atol=0)
        assert type(arrived) is type(original)
        assert arrived.requires_grad == original.requires_grad
        assert getattr(arrived, "label", None) == getattr(original, "label", None)
        if original.dim() == 4:
            assert arrived.is_contiguous(memory_format=torch.channels_last)
    for arrived in received:
        arrived.detach().zero_()
    torch.testing.assert_close(tensors[:-2], tensors_of(side), rtol=0, atol=0)


@pytest.mark.parametrize("side", [4, 512])
def test_arrays_arrive_equal_and_writable(side):
    arrays = arrays_of(side)
    for arrived, original in zip(sent(arrays), arrays, strict=True):
        np.testing.assert_array_equal(arrived, original)
        assert type(arrived) is type(original)
        assert arrived.dtype == original.dtype.newbyteorder("=")
        assert arrived.flags.writeable
        assert arrived.flags.aligned


def test_other_large_values_arrive_whole(quick_start_method):
    noise = np.random.default_rng(0).bytes(1 << 20)
    frame = pd.DataFrame({"x": np.arange(LARGE), "y": np.arange(LARGE) / 2})
    values = [noise, bytearray(noise), noise.hex(), list(range(LARGE)), b"", frame]
    *plain, arrived_frame = sent(values, quick_start_method, workers=1)
    assert plain == values[:-1]
    assert list(map(type, plain)) == list(map(type, values[:-1]))
    pd.testing.assert_frame_equal(arrived_frame, frame)


@needs_fork
def test_small_tensor_can_be_resized():
    assert sent([torch.tensor(7)])[0].add_(1).resize_(9)[0] == 8


@needs_fork
def test_row_does_not_bring_the_whole_dataset():
    table = torch.zeros(64, LARGE)
    rows = sent([table[1], table[2].as_subclass(Picture), table[:, 5]])
    assert [row.untyped_storage().nbytes() for row in rows] == [4 * LARGE, 4 * LARGE, 4 * 64]


def with_views(samples):
    batch = data.default_collate(samples)
    return batch, batch[1:], batch.numpy(), batch[:1]


def test_views_of_a_collated_batch_arrive_with_their_values():
    rows = torch.arange(8.0 * LARGE).reshape(8, LARGE)
    batches = loader(rows, kind=lazyres.DataLoader, collate_fn=with_views)
    for (whole, tail, array, head), known in zip(batches, rows.split(4), strict=True):
        arrived = (whole, tail, torch.from_numpy(array), head)
        torch.testing.assert_close(arrived, (known, known[1:], known, known[:1]), rtol=0, atol=0)


@needs_fork
def test_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    with pytest.raises(TypeError, match="cannot pickle") as arrived:
        sent([threading.Lock()])
    assert "A batch must be picklable" in shown(arrived.value)


# With `default_collate`, each sample is copied into its batch as soon as it is loaded.

Pair = collections.namedtuple("Pair", "x y")


def large(i, dtype=torch.float32):
    return (torch.arange(LARGE) + i).to(dtype)


LEAVES = [
    large,
    lambda i: large(i).numpy(),
    lambda i: large(i, torch.bfloat16).view(256, -1).T,
    lambda i: large(i, torch.int32 if i % 2 else torch.float64),
    lambda i: large(i, torch.int32 if i % 2 else torch.float64).numpy(),
    lambda i: Pair(large(i), i) if i % 4 == 1 else (large(i), i),
    lambda i: dict(sorted({1: large(i), 2: i}.items(), reverse=i % 2)),
    lambda i: {name: large(i + name) for name in range(12)},
    lambda i: torch.full((2,), i),
    *(int, float, str, bytes, np.float32, lambda i: ()),
]
CONTAINERS = [
    list,
    tuple,
    Pair._make,
    lambda values: dict(zip("xy", values, strict=True)),
    lambda values: collections.OrderedDict(enumerate(values)),
]
# A leaf, or a container with two more of these.
LAYOUTS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), inner, inner),
    max_leaves=4,
)


def sample_of(layout, i):
    if callable(layout):
        return layout(i)
    container, *parts = layout
    return container([sample_of(part, i) for part in parts])


def described(value):
    """Something that is equal only for the same types, dtypes, shapes and values."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, hash(value.double().numpy().tobytes())
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return value


@needs_fork
@settings(max_examples=30)
@given(layout=LAYOUTS, seed=st.sampled_from([None, 0]))
def test_collated_batches_are_the_stock_loaders(layout, seed):
    dataset = data.Subset([sample_of(layout, i) for i in range(9)], range(2, 9))
    known = list(loader(dataset, workers=1, collate_fn=None))
    batches = list(loader(dataset, workers=1, collate_fn=None, kind=lazyres.DataLoader, seed=seed))
    assert described(batches) == described(known)


@needs_fork
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(
    "samples", [["a", "b", "c"], [b"a", bytes(1 << 18), b"c"]], ids=["str", "bytes"]
)
def test_bare_strings_and_bytes_are_collated_into_lists(samples, seed):
    batches = loader(samples, batch_size=2, collate_fn=None, kind=lazyres.DataLoader, seed=seed)
    assert list(batches) == [samples[:2], samples[2:]]


@needs_fork
def test_samples_of_unequal_size_are_the_stock_loaders_error():
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        sent([large(0), large(1).repeat(2)], collate_fn=None)


@needs_fork
def test_collate_function_that_the_user_has_registered_is_called(monkeypatch):
    def add_up(tensors, collate_fn_map):
        return sum(tensors)

    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, torch.Tensor, add_up)
    (batch,) = loader([large(0), large(1)], collate_fn=None, kind=lazyres.DataLoader)
    assert batch.equal(large(0) + large(1))


@needs_fork
def test_collate_function_for_a_container_gets_the_samples_own_tensors(monkeypatch):
    functions = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(functions, list, lambda lists, collate_fn_map: lists)
    crops = [[large(0)], [large(1), large(2)]]
    (batch,) = loader([{"crops": c} for c in crops], collate_fn=None, kind=lazyres.DataLoader)
    torch.testing.assert_close(batch, {"crops": crops}, rtol=0, atol=0)
