"""How a batch of `lazyres.DataLoader` gets from its worker to the training loop.

Each batch travels with a `WorkerReport`. A worker process pickles the two right where it has made
them, so a batch that cannot be pickled is an error. In the stock loader the queue's own thread
does the pickling, and after a failure there the training loop waits for ever.
"""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from lazyres._loader.report import Collate, end_handover
from lazyres._objects.pickling import Reduced, reduce_class
from lazyres._objects.tensors import tensor_bytes, tensor_from_bytes
from lazyres._runtime.errors import add_note

# Handing over shared memory takes a new connection for each tensor, which costs as much as
# copying about this many bytes through the queue.
_SMALL_TENSOR_BYTES = 512 << 10


def collate_and_pickle(collate: Collate, samples: Any) -> Reduced:
    """Return an object that arrives in the parent process as `collate(samples)`."""
    batch = collate(samples)
    try:
        data = bytes(_BatchPickler.dumps(batch))
    except Exception as error:
        add_note(error, "A batch must be picklable to leave its worker. Return plain data.")
        raise
    end_handover()
    return Reduced(pickle.loads, lambda: (data,))


class _BatchPickler(ForkingPickler):
    """Copies small tensors into the pickle. torch sends any other through shared memory."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_small_and_plain(value):
            data = bytearray(tensor_bytes(value).data)
            return tensor_from_bytes, (data, value.dtype, tuple(value.shape))
        if isinstance(value, type):
            return reduce_class(value)
        return NotImplemented


def _is_small_and_plain(tensor: torch.Tensor) -> bool:
    """Whether it is small, and its bytes, dtype and shape are all that there is to it."""
    if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_nested:
        return False
    if tensor.requires_grad or tensor.is_quantized or vars(tensor):
        return False
    return 0 < tensor.nbytes <= _SMALL_TENSOR_BYTES and tensor.is_contiguous()
