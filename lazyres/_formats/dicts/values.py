"""The bytes of one value of a converted dict: a pickle, or for small plain data marshal's form.

These bytes are a stored format. A pickle here names only NumPy, torch and the value's own classes,
and never anything of lazyres.
"""

from __future__ import annotations

import copy
import io
import marshal
import pickle
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lazyres._objects.tensors import reduce_as_array

if TYPE_CHECKING:
    from torch import Tensor

#: The first byte of a pickle. Nothing that marshal writes starts with it.
PICKLED = 0x80
PROTOCOL = 5

_MARSHAL_VERSION = 4
# Trying marshal costs two dumps and a load, which pays only for a value whose pickle is smaller.
_MARSHAL_BELOW_BYTES = 4096
_NUMBER_TYPES = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")
_ATOM_TYPES = frozenset([str, bytes, int, float, bool, type(None)])


def dump(value: object) -> bytes:
    pickled = _pickle(value)
    if len(pickled) < _MARSHAL_BELOW_BYTES:
        marshalled = _marshal(value, pickled)
        if marshalled is not None:
            return marshalled
    return without_frame(pickled)


def load(stored: bytes) -> Any:
    """The inverse of `dump`. Bytes after the value's end are ignored."""
    if stored[0] == PICKLED:
        return pickle.loads(stored)
    return marshal.loads(stored)


def without_frame(pickled: bytes) -> bytes:
    """Drop a pickle's first frame header, whose nine bytes help only a reader of streams."""
    if pickled[2:3] == pickle.FRAME:
        return pickled[:2] + pickled[11:]
    return pickled


class Pickler(pickle.Pickler):
    """Pickles arrays and tensors so that they are small and load fast."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _reduce_array(value)
        torch = sys.modules.get("torch")
        if torch is not None and issubclass(type(value), torch.Tensor):
            return _reduce_tensor(value)
        return NotImplemented


def _pickle(value: object) -> bytes:
    if type(value) in _ATOM_TYPES:
        return pickle.dumps(value, PROTOCOL)
    file = io.BytesIO()
    try:
        Pickler(file, PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        # What cloudpickle or dill saved, such as a lambda, loads with pickle but does not dump.
        import cloudpickle

        return bytes(cloudpickle.dumps(value, PROTOCOL))
    return file.getvalue()


def _marshal(value: Any, pickled: bytes) -> bytes | None:
    """The value in marshal's form, or None unless that is exact and no larger than `pickled`.

    Small plain data loads a third faster from marshal, which makes up for checking its checksum.
    """
    try:
        marshalled = marshal.dumps(value, _MARSHAL_VERSION)
        # marshal silently turns any buffer, such as an array, into bytes.
        is_exact = pickle.dumps(marshal.loads(marshalled), PROTOCOL) == pickled
    except (ValueError, TypeError, RecursionError):
        return None
    if is_exact and len(marshalled) <= len(pickled):
        return marshalled
    return None


def _reduce_array(array: NDArray[Any]) -> object:
    # NumPy's own form would describe the dtype at length in every value, and takes longer to load.
    dtype = array.dtype
    if dtype.type not in _NUMBER_TYPES or dtype.names or dtype.metadata or np.isfortran(array):
        return NotImplemented
    return np.ndarray, (array.shape, dtype.str, bytearray(array.tobytes()))


def _reduce_tensor(tensor: Tensor) -> object:
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested or tensor.is_meta:
        return NotImplemented  # torch reduces it to dense tensors, which come here one by one

    # An expanded dimension has a stride of 0, and an array would repeat its element in full.
    if all(tensor.stride()):
        reduced = reduce_as_array(tensor)
        if reduced is not None:
            return reduced

    # torch pickles the whole storage that a view was cut from, so a view is replaced by a copy.
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    unexpanded = tensor.data[index]
    if unexpanded.numel() * unexpanded.element_size() < tensor.untyped_storage().nbytes():
        compact = copy.copy(tensor)  # the user's own tensor must stay a view
        compact.data = unexpanded.clone().expand(tensor.shape)
        return compact.__reduce_ex__(PROTOCOL)  # type: ignore[no-untyped-call]
    return NotImplemented
