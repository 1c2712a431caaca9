"""NumPy arrays and CPU tensors as a description and raw bytes.

A description comes from the network, so it is held to a short grammar before NumPy or torch sees
it. Above all, no dtype may contain objects: the peer's bytes would be taken for pointers.
"""

from __future__ import annotations

import functools
import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

_SIMPLE_DTYPE = re.compile(r"[<>|][biufcSUVmM]\d{1,9}(\[([1-9]\d{0,8})?[A-Za-z]{1,2}\])?", re.ASCII)
# Not the quantized types, whose tensors are more than their bytes.
_TENSOR_DTYPE = re.compile(r"bool|bfloat16|(u?int|float|complex)\d+|float8_\w+", re.ASCII)


@functools.lru_cache(maxsize=256)
def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """A string, `(base, shape)` for a subarray, or `[itemsize, (name, dtype, offset), ...]`."""
    description: Any = dtype.str
    if dtype.subdtype is not None:
        description = describe_dtype(dtype.subdtype[0]), dtype.subdtype[1]
    elif dtype.fields is not None:
        description = [dtype.itemsize]
        for name in dtype.names or ():
            member, *offset_and_title = dtype.fields[name]
            description.append((name, describe_dtype(member), *offset_and_title))
    try:
        # Another library's dtype may call itself "<V2", and would arrive as meaningless bytes.
        if parse_dtype(description) == dtype:
            return description
    except ValueError:
        pass
    raise TypeError(
        f"An ndarray of dtype {dtype} cannot be sent. Convert it with .astype() or .tolist()."
    )


@functools.lru_cache(maxsize=256)
def _simple_dtype(text: str) -> np.dtype[Any]:
    if not _SIMPLE_DTYPE.fullmatch(text):
        raise ValueError("an unknown dtype")
    return np.dtype(text)


def parse_dtype(description: Any) -> np.dtype[Any]:
    if type(description) is str:
        return _simple_dtype(description)
    if type(description) is tuple:
        base, shape = description
        # In the place of a shape, NumPy would also take a second dtype.
        if type(shape) is tuple and all(type(length) is int for length in shape):
            return np.dtype((parse_dtype(base), shape))
    if type(description) is list:
        itemsize, *fields = description
        layout: Any = {
            "names": [field[0] for field in fields],
            "formats": [parse_dtype(field[1]) for field in fields],
            "offsets": [field[2] for field in fields],
            "titles": [field[3] if len(field) > 3 else None for field in fields],
            "itemsize": itemsize,
        }
        dtype: np.dtype[Any] = np.dtype(layout)
        return dtype
    raise ValueError("an unknown dtype")


def array_bytes(array: NDArray[Any]) -> Bytes:
    """The elements in C order: a view, where the array is laid out that way."""
    return array.ravel().view(np.uint8)


def describe_tensor(tensor: Any) -> str:
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.device.type != "cpu":
        raise TypeError(f"A Tensor on {tensor.device} cannot be sent. Call .cpu() first.")
    if tensor.layout != torch.strided or tensor.is_nested or not _TENSOR_DTYPE.fullmatch(name):
        raise TypeError("A sparse, nested or quantized Tensor cannot be sent. Make it dense first.")
    return name


def tensor_dtype(name: Any) -> Any:
    if type(name) is not str or not _TENSOR_DTYPE.fullmatch(name):
        raise ValueError("an unknown tensor dtype")
    import torch  # only now: a server that never meets a tensor does without torch

    return getattr(torch, name)


def empty_tensor(shape: tuple[int, ...], dtype: Any) -> Any:
    import torch

    return torch.empty(shape, dtype=dtype, device="cpu")


def tensor_bytes(tensor: Any) -> Bytes:
    """Like `array_bytes`. It goes by way of uint8, since NumPy has no bfloat16."""
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not `reshape`, which leaves the stride of a lone element as it is.
    raw: Bytes = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return raw
