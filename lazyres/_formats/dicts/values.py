"""Storing one value on its own, so that it is small and loads fast.

Its pickle names only NumPy, torch and the value's own classes, never anything of lazyres.
"""

import contextlib
import copy
import io
import marshal
import pickle
import sys
from typing import Any

import numpy as np

#: The first byte of a pickle. Nothing that marshal writes starts with it.
PICKLED = 0x80

PROTOCOL, _MARSHAL_VERSION = 5, 4
_SMALL = 4096
_NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")
_ATOMS = frozenset([str, bytes, int, float, bool, type(None)])


def dump(value: Any) -> bytes:
    pickled = _dumps(value)
    if len(pickled) < _SMALL and (marshalled := _marshal(value, pickled)):
        return marshalled
    return without_frame(pickled)


def without_frame(pickled: bytes) -> bytes:
    # A frame only helps a reader of streams, and its nine bytes add up over small values.
    return pickled[:2] + pickled[11:] if pickled[2:3] == pickle.FRAME else pickled


def load(stored: bytes) -> Any:
    """What `dump` stored. Bytes after its end are ignored."""
    return pickle.loads(stored) if stored[0] == PICKLED else marshal.loads(stored)


def _marshal(value: Any, pickled: bytes) -> bytes | None:
    """Small plain data loads a third faster from marshal, which pays for its checksum."""
    try:
        marshalled = marshal.dumps(value, _MARSHAL_VERSION)
        # marshal turns any buffer, such as an array, into bytes without a word.
        is_exact = pickle.dumps(marshal.loads(marshalled), PROTOCOL) == pickled
    except (ValueError, TypeError, RecursionError):
        return None
    return marshalled if is_exact and len(marshalled) <= len(pickled) else None


def _dumps(value: Any) -> bytes:
    if type(value) in _ATOMS:
        return pickle.dumps(value, PROTOCOL)
    buffer = io.BytesIO()
    try:
        Pickler(buffer, PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        # What cloudpickle or dill saved, such as a lambda, loads with pickle but does not dump.
        import cloudpickle

        return bytes(cloudpickle.dumps(value, PROTOCOL))
    return buffer.getvalue()


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _reduce_array(value)
        torch = sys.modules.get("torch")
        if torch and issubclass(type(value), torch.Tensor):
            return _reduce_tensor(torch, value)
        return NotImplemented


def _reduce_array(array: Any) -> Any:
    # NumPy's own form would describe the dtype at length in every value, and takes longer to load.
    dtype = array.dtype
    if dtype.type not in _NUMBERS or dtype.names or dtype.metadata or np.isfortran(array):
        return NotImplemented
    return np.ndarray, (array.shape, dtype.str, bytearray(array.tobytes()))


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return NotImplemented  # the parts of a sparse or nested one come here in their turn
    if type(tensor) is torch.Tensor and not vars(tensor) and all(tensor.stride()):
        # torch's own form runs a whole `torch.load` for each tensor. NumPy refuses some dtypes, and
        # tensors that require a gradient.
        with contextlib.suppress(TypeError, RuntimeError):
            return torch.from_numpy, (tensor.numpy(),)
    # A view's pickle would carry all that it was cut from. An expanded dimension stays one.
    core = tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if core.numel() * core.element_size() < tensor.untyped_storage().nbytes():
        compact = copy.copy(tensor)  # the user's own tensor must stay a view
        compact.data = core.clone().expand(tensor.shape)
        return compact.__reduce_ex__(PROTOCOL)
    return NotImplemented
