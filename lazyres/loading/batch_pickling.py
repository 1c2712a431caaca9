"""How a batch leaves a worker process of `lazyres.DataLoader`.

It is pickled where it is made, so a batch that cannot be is an error. In the stock loader that
happens on the queue's own thread, and the training loop waits for ever.
"""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from lazyres.core.errors import add_note
from lazyres.loading.dataset_pickling import Reduced, reduce_class

# Handing over shared memory takes a new connection for each tensor, which costs as much as
# copying about this many bytes through the queue.
_SMALL_TENSOR_BYTES = 512 << 10


def collate_and_pack(collate: Callable[[Any], Any], samples: Any) -> Reduced:
    """Arrives in the parent as `collate(samples)`."""
    batch = collate(samples)
    try:
        data = bytes(_Pickler.dumps(batch))
    except Exception as error:
        add_note(error, "A batch must be picklable to leave its worker. Return plain data.")
        raise
    return Reduced(pickle.loads, lambda: (data,))


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_small_and_plain(value):
            value = value.resolve_conj().resolve_neg()
            raw = bytearray(value.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy().data)
            return _rebuild, (raw, value.dtype, tuple(value.shape))
        return reduce_class(value) if isinstance(value, type) else NotImplemented


def _is_small_and_plain(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_nested or vars(tensor):
        return False
    special = tensor.requires_grad or tensor.is_quantized
    return not special and 0 < tensor.nbytes <= _SMALL_TENSOR_BYTES and tensor.is_contiguous()


def _rebuild(raw: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(raw, dtype=dtype).view(shape).clone()  # aligned, and resizable
