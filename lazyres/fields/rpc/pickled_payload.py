"""Any picklable value, wrapped as plain data. For the relay alone.

torch RPC carries whatever pickles, and code that uses it must keep working. A payload goes only
between a process and its own workers, over a private Unix socket: never to or from a network.
"""

import io
import pickle
from typing import Any

import numpy as np

from lazyres.rpc import arrays


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        import torch

        # A tensor's own pickle is slow, and holds the whole storage of a view.
        if type(value) is torch.Tensor and not value.requires_grad and not vars(value):
            try:
                return torch.from_numpy, (value.numpy(),)
            except (TypeError, RuntimeError):  # NumPy has nothing like it
                pass
        return NotImplemented


def pack(value: object) -> tuple[bytes, list[arrays.Bytes]]:
    """The pickle, and beside it the arrays' buffers, which are not copied."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    except (pickle.PicklingError, AttributeError, RuntimeError) as error:
        raise TypeError(f"Only what can be pickled can go through torch_rref: {error}") from error
    return file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def unpack(payload: tuple[bytes, list[arrays.Bytes]]) -> Any:
    return pickle.loads(payload[0], buffers=payload[1])
