"""Pickles a batch without /dev/shm. Large data is offered out of band, as protocol 5 allows.

What arrives is what the stock loader gives: the same types, values and flags, and writable. It is
a copy, though, where the stock loader would share a tensor that the dataset holds with the loop.
"""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lazyres._objects.pickling import reduce_class
from lazyres._objects.tensors import tensor_bytes, tensor_from_bytes
from lazyres._os.private.multiprocessing import extra_reducers

#: From this size on, data is worth a buffer of its own.
LARGE_BYTES = 128 << 10


class Chunks(list[memoryview]):
    """A file that keeps what is written to it. pickle writes large `bytes` without a copy."""

    def write(self, data: Any) -> None:
        self.append(pickle.PickleBuffer(data).raw())


class BatchPickler(pickle.Pickler):
    def __init__(self, file: Chunks, stays_in_band: Callable[[pickle.PickleBuffer], bool]) -> None:
        super().__init__(file, protocol=5, buffer_callback=stays_in_band)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if _is_small_and_plain(value):
                data = bytearray(tensor_bytes(value).data)
                return tensor_from_bytes, (data, value.dtype, tuple(value.shape))
            if _must_be_copied(value):
                return _unchanged, (_compact_copy(value),)
        elif kind is torch.UntypedStorage and value.device.type == "cpu":
            as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value)
            return storage_over, (pickle.PickleBuffer(as_bytes.numpy().data),)
        elif kind is np.ndarray:
            return _reduce_array(value)
        elif issubclass(kind, type):
            return reduce_class(value)
        # As in a queue. torch's reducers for tensors are here, and lead back to the storage above.
        reduce = extra_reducers().get(kind)
        return NotImplemented if reduce is None else reduce(value)


def pickled_in_band(value: object) -> bytes:
    chunks = Chunks()
    BatchPickler(chunks, stays_in_band=lambda data: True).dump(value)
    return b"".join(chunks)


# Tensors


def is_dense_on_cpu(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.is_cpu:
        return False
    return not tensor.is_nested and not tensor.is_quantized


def _is_small_and_plain(tensor: torch.Tensor) -> bool:
    """Whether it is small, and its bytes, dtype and shape are all that there is to it."""
    if type(tensor) is not torch.Tensor or not is_dense_on_cpu(tensor):
        return False
    if tensor.requires_grad or vars(tensor):
        return False
    return tensor.nbytes < LARGE_BYTES and tensor.is_contiguous()


def _must_be_copied(tensor: torch.Tensor) -> bool:
    """Whether sending its storage would be wasteful, as for one row of a dataset, or wrong."""
    wraps_other_tensors = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps_other_tensors or not is_dense_on_cpu(tensor) or not tensor.is_leaf:
        return False
    if tensor.is_conj() or tensor.is_neg():  # torch's reducer loses these two flags
        return True
    return tensor.untyped_storage().nbytes() > 2 * tensor.nbytes


def _compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
    copied = values.clone().as_subclass(type(tensor))
    vars(copied).update(vars(tensor))
    if tensor.requires_grad:
        copied.requires_grad = True
    return copied


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def new_storage(size: int) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()


def storage_over(data: Any) -> torch.UntypedStorage:
    """Return a storage that uses the memory of `data`, and keeps that alive."""
    if len(data) == 0:  # `frombuffer` refuses an empty buffer
        return new_storage(0)
    storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    # `share_memory_`, which a queue calls too, moves a storage and lets its old memory go. An
    # earlier `.numpy()` still points there, and holds the storage.
    vars(storage)["_lazyres_memory"] = data
    return storage


# Arrays


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    if array.nbytes < LARGE_BYTES or array.dtype.hasobject or not array.dtype.isnative:
        return array.__reduce__()  # under protocol 5, a read-only array would stay so
    order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    flat = np.require(array, requirements=[order, "WRITEABLE"]).reshape(-1, order=order)
    data = pickle.PickleBuffer(flat.view(np.uint8).data)
    return _array_over, (data, array.dtype, array.shape, order)


def _array_over(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(data, dtype).reshape(shape, order=order)
