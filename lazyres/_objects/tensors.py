"""Tensors as raw bytes or as arrays, which travel far faster than a tensor's own pickle.

torch is imported only inside the functions, so a process that meets no tensor does without it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray


def tensor_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """The bytes of a dense CPU tensor in C order. Any dtype will do, also one that NumPy lacks.

    For a plain contiguous tensor the result is a view, so writing to it fills the tensor.
    """
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # `view` needs a stride of 1, and `reshape` would leave the stride of a lone element as it is.
    flat = dense.as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def tensor_from_bytes(
    data: bytearray | NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]
) -> torch.Tensor:
    """The inverse of `tensor_bytes`. The result has its own memory, aligned and resizable."""
    import torch

    if len(data) == 0:  # `frombuffer` refuses an empty buffer
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()


def reduce_as_array(tensor: torch.Tensor) -> tuple[Callable[..., object], tuple[object]] | None:
    """A reduce value that pickles a tensor as a NumPy array, or None if no array can stand for it.

    A tensor's own pickle runs a whole `torch.load`, and holds all the storage that a view was cut
    from. This one names only NumPy and torch, and converted dicts store it, so it must not change.
    """
    import torch

    if type(tensor) is not torch.Tensor or vars(tensor):
        return None
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # NumPy has no such dtype, layout or device, and no gradients
        return None
