"""Plain data as bytes, and back. docs/remote-objects.md describes the format.

A message is a stream, not a blob: large buffers are sent from where they lie and received into
their final place. Every length is checked against what the message has left before anything is
allocated for it.
"""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from lazyres.fields.rpc import arrays
from lazyres.fields.rpc.errors import ProtocolError

# Deeper than any real sample, and far from Python's recursion limit.
MAX_DEPTH = 64
# One byte on the wire can become a Python object of 60, so the size alone is too loose a bound.
MAX_VALUES = 2**22

# Below this size, copying a buffer costs less than handing it to the kernel as a part of its own.
_COPY_BELOW = 8192

_SIZE = struct.Struct("<Q")
_COUNT = struct.Struct("<I")
_INT = struct.Struct("<q")
_FLOAT = struct.Struct("<d")

_CONSTANTS = {b"N": None, b"T": True, b"F": False, b".": ...}
_ALLOWED = (
    "None, bool, int, float, str, bytes, list, tuple, dict, slice, Ellipsis, NumPy arrays and "
    "scalars, and CPU tensors"
)


class Message(NamedTuple):
    """Buffers to send in order, and their size in all, without the length that leads them."""

    parts: list[Any]
    size: int


class Stream(Protocol):
    """A buffered binary file: it returns less than it was asked for only at its end."""

    def read(self, size: int, /) -> bytes: ...
    def readinto(self, buffer: Any, /) -> int: ...


def encode(value: object, max_bytes: int) -> Message:
    """Raises `TypeError` for what is not plain data, and `ValueError` past a limit."""
    encoder = _Encoder(max_bytes)
    encoder.write(value, 0)
    encoder.reserve(0)
    _SIZE.pack_into(encoder.parts[0], 0, encoder.size)
    return Message([part for part in encoder.parts if len(part)], encoder.size)


def decode(stream: Stream, max_bytes: int) -> Any:
    """Read one message. Raises `ProtocolError` for a bad one, and `OSError` if the stream fails."""
    (size,) = _SIZE.unpack(read_exactly(stream, _SIZE.size))
    if size > max_bytes:
        raise ProtocolError(f"a message of {size:,} bytes, where the limit is {max_bytes:,}")
    decoder = _Decoder(stream, size)
    try:
        value = decoder.read(0)
    except (OSError, ProtocolError):
        raise
    except Exception as error:  # Python, NumPy and torch each refuse nonsense in their own ways
        raise ProtocolError(f"a message that cannot be decoded ({error!s:.200})") from None
    if decoder.left:
        raise ProtocolError("a message with bytes to spare")
    return value


def read_exactly(stream: Stream, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise ConnectionError("the connection was closed")
    return data


class _Encoder:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.values = max_bytes, 0
        #: Small things gather in `tail`, the last part. `before` is the size of the others.
        self.tail = bytearray(_SIZE.size)
        self.parts: list[Any] = [self.tail]
        self.before = -_SIZE.size

    @property
    def size(self) -> int:
        return self.before + len(self.tail)

    def reserve(self, size: int) -> None:
        if self.size + size > self.max_bytes:
            raise ValueError(
                f"A message cannot be larger than {self.max_bytes:,} bytes. Send it in pieces."
            )

    def raw(self, data: Any) -> None:
        if len(data) < _COPY_BELOW:
            self.tail += memoryview(data)
        else:
            self.before += len(self.tail) + len(data)
            self.tail = bytearray()
            self.parts += [data, self.tail]

    def sized(self, tag: bytes, data: bytes) -> None:
        self.reserve(len(data))
        self.tail += tag + _SIZE.pack(len(data))
        self.raw(data)

    def members(self, tag: bytes, count: int, members: Iterable[Any], depth: int) -> None:
        self.values += count
        if depth >= MAX_DEPTH:
            raise ValueError(
                f"A message cannot be nested more than {MAX_DEPTH} deep, or contain itself."
            )
        if self.values > MAX_VALUES:
            raise ValueError(
                f"A message cannot hold more than {MAX_VALUES:,} values. An array counts as a few."
            )
        self.tail += tag + _COUNT.pack(count)
        for member in members:
            self.write(member, depth + 1)

    def write(self, value: Any, depth: int) -> None:
        # By exact type: a subclass, such as a masked array, would lose what makes it different.
        kind = type(value)
        if kind is int:
            if -(2**63) <= value < 2**63:
                self.tail += b"i" + _INT.pack(value)
            else:
                self.sized(b"I", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        elif kind is str:
            # A file name that is not UTF-8 holds lone surrogates.
            self.sized(b"s", value.encode("utf-8", "surrogatepass"))
        elif kind is tuple:
            self.members(b"(", len(value), value, depth)
        elif kind is list:
            # From a copy: another call may change a served object's list or dict meanwhile.
            value = value.copy()
            self.members(b"[", len(value), value, depth)
        elif kind is dict:
            value = value.copy()
            self.members(b"{", 2 * len(value), (x for item in value.items() for x in item), depth)
        elif kind is float:
            self.tail += b"f" + _FLOAT.pack(value)
        elif kind is bool:
            self.tail += b"T" if value else b"F"
        elif value is None or value is ...:
            self.tail += b"N" if value is None else b"."
        elif kind is bytes:
            self.sized(b"b", value)
        elif kind is slice:
            self.members(b":", 3, (value.start, value.stop, value.step), depth)
        elif kind is np.ndarray or kind is np.memmap:
            self.array(b"a", value, depth)
        elif issubclass(kind, np.generic):
            self.array(b"g", np.asarray(value), depth)
        else:
            self.from_torch(value, depth)

    def array(self, tag: bytes, array: Any, depth: int) -> None:
        self.members(tag, 2, (arrays.describe_dtype(array.dtype), array.shape), depth)
        if array.nbytes:
            self.reserve(array.nbytes)
            self.raw(arrays.array_bytes(array))

    def from_torch(self, value: Any, depth: int) -> None:
        kind, torch = type(value), sys.modules.get("torch")
        if torch and kind is torch.Size:
            self.write(tuple(value), depth)
        elif torch and kind in (torch.Tensor, torch.nn.Parameter):
            self.members(b"t", 2, (arrays.describe_tensor(value), tuple(value.shape)), depth)
            if value.numel():
                self.reserve(value.numel() * value.element_size())
                self.raw(arrays.tensor_bytes(value))
        else:
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            raise TypeError(f"A value of type {name} cannot be sent. Convert it to: {_ALLOWED}.")


class _Decoder:
    def __init__(self, stream: Stream, size: int) -> None:
        self.stream, self.left, self.values = stream, size, 0

    def claim(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise ProtocolError("a value that is longer than its message")

    def take(self, size: int) -> bytes:
        self.claim(size)
        return read_exactly(self.stream, size)

    def sized(self) -> bytes:
        return self.take(_SIZE.unpack(self.take(_SIZE.size))[0])

    def fill(self, buffer: arrays.Bytes) -> None:
        if self.stream.readinto(buffer) < len(buffer):
            raise ConnectionError("the connection was closed")

    def members(self, depth: int) -> list[Any]:
        (count,) = _COUNT.unpack(self.take(_COUNT.size))
        self.values += count
        if depth >= MAX_DEPTH:
            raise ProtocolError(f"a message nested more than {MAX_DEPTH} deep")
        if self.values > MAX_VALUES:
            raise ProtocolError(f"a message of more than {MAX_VALUES:,} values")
        return [self.read(depth + 1) for _ in range(count)]

    def read(self, depth: int) -> Any:
        match tag := self.take(1):
            case b"i":
                return _INT.unpack(self.take(_INT.size))[0]
            case b"s":
                return self.sized().decode("utf-8", "surrogatepass")
            case b"(":
                return tuple(self.members(depth))
            case b"[":
                return self.members(depth)
            case b"{":
                members = self.members(depth)
                return dict(zip(members[::2], members[1::2], strict=True))
            case b"f":
                return _FLOAT.unpack(self.take(_FLOAT.size))[0]
            case b"N" | b"T" | b"F" | b".":
                return _CONSTANTS[tag]
            case b"a":
                return self.array(depth)
            case b"b":
                return self.sized()
            case b"g":
                return self.array(depth).reshape(())[()]
            case b"t":
                return self.tensor(depth)
            case b":":
                start, stop, step = self.members(depth)
                return slice(start, stop, step)
            case b"I":
                return int.from_bytes(self.sized(), "little", signed=True)
        raise ProtocolError(f"a value with the unknown tag {tag!r}")

    def array(self, depth: int) -> Any:
        description, shape = self.members(depth)
        dtype = arrays.parse_dtype(description)
        size = math.prod(arrays.parse_shape(shape)) * dtype.itemsize
        self.claim(size)
        buffer = np.empty(size, np.uint8)
        self.fill(buffer)
        return np.ndarray(shape, dtype, buffer)

    def tensor(self, depth: int) -> Any:
        name, shape = self.members(depth)
        dtype = arrays.tensor_dtype(name)
        self.claim(math.prod(arrays.parse_shape(shape)) * dtype.itemsize)
        tensor = arrays.empty_tensor(shape, dtype)
        if tensor.numel():
            self.fill(arrays.tensor_bytes(tensor))
        return tensor
