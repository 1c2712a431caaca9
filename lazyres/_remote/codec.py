"""Plain data as bytes, and back. The manual's description of the protocol gives the format.

A message is a stream, not a blob: large buffers are sent from where they lie, and received into
their final place.

What is decoded comes from the network. So every length is checked against what the message has left
before anything is allocated for it, and a dtype is held to a short grammar before NumPy or torch
sees it. Above all, no dtype may contain objects: the peer's bytes would be taken for pointers.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import math
import re
import struct
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyres._objects.tensors import tensor_bytes
from lazyres._os.files import shortage
from lazyres._remote.protocol import ProtocolError
from lazyres._remote.sockets import Buffer, read_exactly

if TYPE_CHECKING:
    from torch import Tensor

# Deeper than any real sample, and far from Python's recursion limit.
MAX_DEPTH = 64
# A value takes many times its nine bytes once it is a Python object, so size is too loose a bound.
MAX_VALUES = 2**22
# Keys with one hash take quadratic time to put in a dict, and no timeout would end that.
_MAX_KEYS_OF_ONE_HASH = 256
_MAX_DIMENSIONS = 64  # NumPy's own limit
# Below this size, copying a buffer costs less than sending it as a part of its own.
_COPY_BELOW_BYTES = 8192

# A message starts with its length.
_LENGTH = struct.Struct("<Q")
# Every value starts with a head: a tag, and eight bytes that are its number, length or count.
_HEAD = struct.Struct("<cq")
_FLOAT_HEAD = struct.Struct("<cd")
_CONSTANTS = {b"N": None, b"T": True, b"F": False, b".": ...}

# As in "<f4" or "<M8[25ms]".
_SIMPLE_DTYPE = re.compile(r"[<>|][biufcSUVmM]\d{1,9}(\[([1-9]\d{0,8})?[A-Za-z]{1,2}\])?", re.ASCII)
# Not the quantized types, whose tensors are more than their bytes.
_TENSOR_DTYPE = re.compile(r"bool|bfloat16|(u?int|float|complex)\d+|float8_\w+", re.ASCII)

_SENDABLE_TYPES = (
    "None, bool, int, float, str, bytes, list, tuple, dict, slice, Ellipsis, NumPy arrays and "
    "scalars, and CPU tensors"
)


class Message(NamedTuple):
    #: The buffers to send, in order. They may be views of the arrays that were encoded.
    parts: list[Buffer]
    #: Their size in all, without the length that leads them.
    size: int


def encode(value: object, max_bytes: int) -> Message:
    """Raises `TypeError` for what is not plain data, and `ValueError` past a limit."""
    return _Encoder(max_bytes).encode(value)


def decode(file: io.BufferedIOBase, max_bytes: int) -> object:
    """Read one message. Raises `ProtocolError` for a bad one, or `MemoryError` or `OSError`."""
    (size,) = _LENGTH.unpack(read_exactly(file, _LENGTH.size))
    if size > max_bytes:
        raise ProtocolError(f"a message of {size:,} bytes, where the limit is {max_bytes:,}")
    decoder = _Decoder(file, size)
    try:
        decoder.claim(_HEAD.size)
        value = decoder.read(0)
    except (OSError, ProtocolError):
        raise
    except Exception as error:  # Python, NumPy and torch each refuse nonsense in their own ways
        if shortage(error):
            raise MemoryError(f"no memory is left for a message of {size:,} bytes") from error
        raise ProtocolError(f"a message that cannot be decoded ({error!s:.200})") from None
    if decoder.unclaimed:
        raise ProtocolError("a message with bytes to spare")
    return value


class _Encoder:
    """Small values gather in `_tail`, the last part. A large buffer becomes a part of its own."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._value_count = 0
        self._tail = bytearray(_LENGTH.size)
        self._parts: list[Buffer] = [self._tail]
        self._size_before_tail = -_LENGTH.size  # the length itself does not count

    def encode(self, value: object) -> Message:
        first_part = self._tail
        self._write(value, 0)
        self._check_room(0)
        size = self._size_before_tail + len(self._tail)
        _LENGTH.pack_into(first_part, 0, size)
        if not self._tail:
            self._parts.pop()
        return Message(self._parts, size)

    def _write(self, value: Any, depth: int) -> None:
        # By exact type: a subclass, such as a masked array, would lose what makes it different.
        kind = type(value)
        if kind is int:
            if -(2**63) <= value < 2**63:
                self._tail += _HEAD.pack(b"i", value)
            else:
                length = value.bit_length() // 8 + 1
                self._write_bytes(b"I", value.to_bytes(length, "little", signed=True))
        elif kind is str:
            # A file name that is not UTF-8 holds lone surrogates.
            self._write_bytes(b"s", value.encode("utf-8", "surrogatepass"))
        elif kind is tuple:
            self._write_members(_HEAD.pack(b"(", len(value)), value, depth)
        elif kind is list:
            # Another call may change a served object's list or dict meanwhile, so both are copied.
            members = value.copy()
            self._write_members(_HEAD.pack(b"[", len(members)), members, depth)
        elif kind is dict:
            members = list(itertools.chain.from_iterable(value.copy().items()))
            self._write_members(_HEAD.pack(b"{", len(members)), members, depth)
        elif kind is float:
            self._tail += _FLOAT_HEAD.pack(b"f", value)
        elif kind is bool:
            self._tail += _HEAD.pack(b"T" if value else b"F", 0)
        elif value is None:
            self._tail += _HEAD.pack(b"N", 0)
        elif kind is bytes:
            self._write_bytes(b"b", value)
        elif kind is slice:
            self._write_members(_HEAD.pack(b":", 3), (value.start, value.stop, value.step), depth)
        elif kind is np.ndarray or kind is np.memmap:
            self._write_array(b"a", value, depth)
        elif issubclass(kind, np.generic):
            self._write_array(b"g", np.asarray(value), depth)
        elif value is ...:
            self._tail += _HEAD.pack(b".", 0)
        else:
            self._write_torch_value(value, depth)

    def _write_bytes(self, tag: bytes, data: bytes) -> None:
        self._tail += _HEAD.pack(tag, len(data))
        self._append(data)

    def _write_members(self, head: bytes, members: Sequence[object], depth: int) -> None:
        self._value_count += len(members)
        if depth >= MAX_DEPTH:
            raise ValueError(
                f"A message cannot be nested more than {MAX_DEPTH} deep, or contain itself."
            )
        if self._value_count > MAX_VALUES:
            raise ValueError(
                f"A message cannot hold more than {MAX_VALUES:,} values. An array counts as a few."
            )
        self._tail += head
        for member in members:
            self._write(member, depth + 1)

    def _write_array(self, tag: bytes, array: NDArray[Any], depth: int) -> None:
        self._write_shape_and_dtype(tag, array.shape, _describe_dtype(array.dtype), depth)
        if array.nbytes:
            self._check_room(array.nbytes)  # first, since `ravel` may copy
            self._append(array.ravel().view(np.uint8).data)

    def _write_torch_value(self, value: Any, depth: int) -> None:
        kind = type(value)
        torch = sys.modules.get("torch")
        if torch is not None and kind is torch.Size:
            self._write(tuple(value), depth)
        elif torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
            self._write_shape_and_dtype(b"t", value.shape, _tensor_dtype_name(value), depth)
            if value.numel():
                self._check_room(value.numel() * value.element_size())
                self._append(tensor_bytes(value).data)
        else:
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            raise TypeError(
                f"A value of type {name} cannot be sent. Convert it to: {_SENDABLE_TYPES}."
            )

    def _write_shape_and_dtype(
        self, tag: bytes, shape: tuple[int, ...], dtype: object, depth: int
    ) -> None:
        head_and_shape = struct.pack(f"<cq{len(shape)}Q", tag, len(shape), *shape)
        self._write_members(head_and_shape, (dtype,), depth)

    def _append(self, data: Buffer) -> None:
        if len(data) < _COPY_BELOW_BYTES:
            self._tail += data
        else:
            self._size_before_tail += len(self._tail) + len(data)
            self._tail = bytearray()
            self._parts += [data, self._tail]

    def _check_room(self, more_bytes: int) -> None:
        if self._size_before_tail + len(self._tail) + more_bytes > self._max_bytes:
            raise ValueError(
                f"A message cannot be larger than {self._max_bytes:,} bytes. Send it in pieces."
            )


class _Decoder:
    def __init__(self, file: io.BufferedIOBase, size: int) -> None:
        self._file = file
        self._value_count = 0
        #: The bytes of the message that no value has accounted for yet.
        self.unclaimed = size

    def claim(self, size: int) -> None:
        """Account for `size` bytes. This comes before they are read, or memory is allocated."""
        if not 0 <= size <= self.unclaimed:
            raise ProtocolError("a value that is longer than its message")
        self.unclaimed -= size

    def read(self, depth: int) -> object:
        """Read one value, whose head the caller has claimed."""
        head = read_exactly(self._file, _HEAD.size)
        tag, number = _HEAD.unpack(head)
        match tag:  # the most common first
            case b"i":
                return number
            case b"(":
                return tuple(self._read_members(number, depth))
            case b"s":
                return self._read_bytes(number).decode("utf-8", "surrogatepass")
            case b"f":
                return _FLOAT_HEAD.unpack(head)[1]
            case b"{":
                return self._read_dict(number, depth)
            case b"[":
                return self._read_members(number, depth)
            case b"T" | b"F" | b"N" | b".":
                return _CONSTANTS[tag]
            case b"a":
                return self._read_array(number, depth)
            case b"b":
                return self._read_bytes(number)
            case b"g":
                return self._read_array(number, depth).reshape(())[()]
            case b"t":
                return self._read_tensor(number, depth)
            case b":":
                start, stop, step = self._read_members(number, depth)
                return slice(start, stop, step)
            case b"I":
                return int.from_bytes(self._read_bytes(number), "little", signed=True)
        raise ProtocolError(f"a value with the unknown tag {tag!r}")

    def _read_bytes(self, size: int) -> bytes:
        self.claim(size)
        return read_exactly(self._file, size)

    def _read_members(self, count: int, depth: int) -> list[object]:
        self._value_count += count
        if depth >= MAX_DEPTH:
            raise ProtocolError(f"a message nested more than {MAX_DEPTH} deep")
        if count < 0 or self._value_count > MAX_VALUES:
            raise ProtocolError(f"a message of more than {MAX_VALUES:,} values")
        self.claim(count * _HEAD.size)
        return list(map(self.read, itertools.repeat(depth + 1, count)))  # faster than a loop

    def _read_dict(self, count: int, depth: int) -> dict[object, object]:
        members = self._read_members(count, depth)
        keys = members[::2]
        if len(keys) > _MAX_KEYS_OF_ONE_HASH:
            counts = collections.Counter(map(hash, keys))
            if max(counts.values()) > _MAX_KEYS_OF_ONE_HASH:
                raise ProtocolError(f"a dict with over {_MAX_KEYS_OF_ONE_HASH} keys of one hash")
        return dict(zip(keys, members[1::2], strict=True))

    def _read_array(self, ndim: int, depth: int) -> NDArray[Any]:
        shape, description = self._read_shape_and_dtype(ndim, depth)
        dtype = _parse_dtype(description)
        size = math.prod(shape) * dtype.itemsize
        self.claim(size)
        buffer = np.empty(size, np.uint8)
        self._fill(buffer.data)
        return np.ndarray(shape, dtype, buffer)

    def _read_tensor(self, ndim: int, depth: int) -> Tensor:
        shape, dtype_name = self._read_shape_and_dtype(ndim, depth)
        if type(dtype_name) is not str or not _TENSOR_DTYPE.fullmatch(dtype_name):
            raise ValueError("an unknown tensor dtype")
        import torch  # only now: a server that never meets a tensor does without torch

        dtype = getattr(torch, dtype_name)
        self.claim(math.prod(shape) * dtype.itemsize)
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if tensor.numel():
            self._fill(tensor_bytes(tensor).data)
        return tensor

    def _read_shape_and_dtype(self, ndim: int, depth: int) -> tuple[tuple[int, ...], object]:
        if ndim > _MAX_DIMENSIONS:
            raise ProtocolError(f"an array of {ndim} dimensions")
        lengths = self._read_bytes(8 * ndim)
        (dtype,) = self._read_members(1, depth)
        return struct.unpack(f"<{ndim}Q", lengths), dtype

    def _fill(self, buffer: memoryview) -> None:
        if self._file.readinto(buffer) < len(buffer):
            raise ConnectionError("the connection was closed")


@functools.lru_cache(maxsize=256)
def _describe_dtype(dtype: np.dtype[Any]) -> object:
    """A string, `(base, shape)` for a subarray, or `[itemsize, (name, dtype, offset), ...]`."""
    description: object = dtype.str
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        description = (_describe_dtype(base), shape)
    elif dtype.fields is not None:
        fields = []
        for name in dtype.names or ():
            member, *offset_and_title = dtype.fields[name]
            fields.append((name, _describe_dtype(member), *offset_and_title))
        description = [dtype.itemsize, *fields]

    # Another library's dtype may call itself "<V2", and would arrive as meaningless bytes. So the
    # description must lead back to the same dtype.
    with contextlib.suppress(ValueError):
        if _parse_dtype(description) == dtype:
            return description
    raise TypeError(
        f"An ndarray of dtype {dtype} cannot be sent. Convert it with .astype() or .tolist()."
    )


def _parse_dtype(description: object) -> np.dtype[Any]:
    if type(description) is str:
        return _parse_simple_dtype(description)
    if type(description) is tuple:
        base, shape = description
        # In the place of a shape, NumPy would also take a second dtype, such as that of objects.
        if type(shape) is tuple and all(type(length) is int for length in shape):
            return np.dtype((_parse_dtype(base), shape))
    if type(description) is list:
        itemsize, *fields = description
        layout: Any = {
            "names": [field[0] for field in fields],
            "formats": [_parse_dtype(field[1]) for field in fields],
            "offsets": [field[2] for field in fields],
            "titles": [field[3] if len(field) > 3 else None for field in fields],
            "itemsize": itemsize,
        }
        dtype: np.dtype[Any] = np.dtype(layout)
        return dtype
    raise ValueError("an unknown dtype")


@functools.lru_cache(maxsize=256)
def _parse_simple_dtype(text: str) -> np.dtype[Any]:
    if not _SIMPLE_DTYPE.fullmatch(text):
        raise ValueError("an unknown dtype")
    return np.dtype(text)


def _tensor_dtype_name(tensor: Tensor) -> str:
    """The name under which a tensor's dtype is sent. Raises for a tensor that cannot be sent."""
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.device.type != "cpu":
        raise TypeError(f"A Tensor on {tensor.device} cannot be sent. Call .cpu() first.")
    if tensor.layout != torch.strided or tensor.is_nested or not _TENSOR_DTYPE.fullmatch(name):
        raise TypeError("A sparse, nested or quantized Tensor cannot be sent. Make it dense first.")
    return name
