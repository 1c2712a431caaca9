import array
import collections
import sys
import threading

import cloudpickle
import numpy as np
import pytest
import torch

from tests.support.dicts import Labels, OnLoad, cached_files, saved, through_cache

pytestmark = pytest.mark.quick


def test_arrays_keep_type_shape_order_and_contents_and_are_fresh(tmp_path):
    grid = np.arange(12).reshape(3, 4)
    arrays = [
        *(grid.astype(code) for code in ["?", "u1", ">i4", "f2", "c16", "g", "U3", "M8[s]", "O"]),
        *(np.asfortranarray(grid), grid[:, ::2], np.array(2.5), np.zeros((0, 3))),
        np.zeros(2, [("a", "i4"), ("b", "f8")]),
        np.ma.masked_less(grid, 3),
        np.random.default_rng(0).random(10_001),
    ]
    labels = through_cache(tmp_path, dict(enumerate(arrays)))
    for number, wanted in enumerate(arrays):
        edited = labels[number]
        edited[...] = 0
        got = labels[number]
        assert got is not edited
        assert (type(got), got.shape, got.tolist()) == (type(wanted), wanted.shape, wanted.tolist())
        assert got.dtype.newbyteorder("=") == wanted.dtype.newbyteorder("=")
        assert (np.isfortran(got), got.flags.aligned) == (np.isfortran(wanted), True)


def test_small_values_keep_their_exact_types(tmp_path):
    plain = [None, True, -0.0, 1j, 2**70, "\udcff", b"a", (1, [2]), {"a": {1}}, frozenset("a")]
    buffers = [bytearray(b"a"), np.float64(1), np.str_("a"), np.bytes_(b"a"), array.array("b", [1])]
    data = dict(enumerate([*plain, *buffers, *([value] for value in buffers), Ellipsis, range(2)]))
    labels = through_cache(tmp_path, data)
    assert repr(dict(labels)) == repr(dict(labels.items())) == repr(data)


class Boxes(torch.Tensor):
    pass


def with_attribute(tensor):
    tensor.note = "kept"
    return tensor


VIEWS = {
    "row": lambda whole, i: whole[i],
    "column": lambda whole, i: whole[:, i],
    "scalar": lambda whole, i: whole[i, i],
    "empty": lambda whole, i: whole[i, :0],
    "bfloat16": lambda whole, i: whole.view(torch.bfloat16)[i],
    "gradient": lambda whole, i: whole[i].requires_grad_(),
    "parameter": lambda whole, i: torch.nn.Parameter(whole[i]),
    "subclass": lambda whole, i: whole[i].as_subclass(Boxes),
    "attribute": lambda whole, i: with_attribute(whole[i]),
    "expanded": lambda whole, i: whole[i].expand(2000, -1),
    "sparse": lambda whole, i: whole[i].to_sparse(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_tensor_view_is_intact_and_leaves_its_storage_behind(tmp_path, view):
    whole = torch.arange(500 * 500.0).reshape(500, 500)
    data = {i: {"x": view(whole, i)} for i in range(5)}
    torch.save(data, tmp_path / "views.pt")
    labels = Labels(tmp_path / "views.pt", trusted=type(data[0]["x"]) is Boxes).labels
    assert cached_files(tmp_path)[0].stat().st_size < whole.nbytes / 5
    for i, value in data.items():
        got, wanted = labels[i]["x"], value["x"]
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
        assert (type(got), vars(got)) == (type(wanted), vars(wanted))
        assert got.requires_grad == wanted.requires_grad


def test_tensor_is_fresh_and_writable(tmp_path):
    labels = through_cache(tmp_path, {"a": torch.ones(3)})
    assert labels["a"].zero_().tolist() == [0, 0, 0]
    assert labels["a"].tolist() == [1, 1, 1]


def test_large_tensors_convert_after_this_process_has_used_openmp(tmp_path, caplog):
    whole = torch.ones(3, 500_000, dtype=torch.bfloat16) * 2
    torch.save({"a": whole[1]}, tmp_path / "big.pt")
    assert torch.equal(Labels(tmp_path / "big.pt").labels["a"], whole[1])
    assert not caplog.records


@pytest.mark.parametrize("part", [[1], collections.deque([1])], ids=["plain", "pickled"])
def test_cycles_and_sharing_inside_a_value_are_kept(tmp_path, part):
    value = [part, part]
    value.append(value)
    got = through_cache(tmp_path, {"a": value})["a"]
    assert (got[0], got[0] is got[1], got[2] is got) == (part, True, True)


def test_function_saved_by_cloudpickle_is_a_value(tmp_path):
    assert through_cache(tmp_path, cloudpickle.dumps({"f": lambda x: x + 1}))["f"](1) == 2


def test_value_nested_deeper_than_the_recursion_limit(tmp_path):
    depth = sys.getrecursionlimit() + 100
    nested = b"}K\x00" + b"]" * (depth + 1) + b"a" * depth + b"s."  # {0: [[[...]]]}
    value = through_cache(tmp_path, nested)[0]
    for _ in range(depth):
        (value,) = value
    assert value == []


def new_lock():
    return threading.Lock()


def test_value_that_cannot_be_pickled_again_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"labels\.pkl: the entry 'guard'"):
        len(Labels(saved(tmp_path, {"guard": OnLoad(new_lock)})).labels)
