"""Plain data as bytes, and back. docs/remote-objects.md describes the format.

A message is a stream, not a blob: large buffers are sent from where they lie and received into
their final place. Every length is checked against what the message has left before anything is
allocated for it.

NumPy arrays and CPU tensors as a description and raw bytes.

A description comes from the network, so it is held to a short grammar before NumPy or torch sees
it. Above all, no dtype may contain objects: the peer's bytes would be taken for pointers.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyres._os.files import shortage
from lazyres._remote.errors import ProtocolError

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


# Deeper than any real sample, and far from Python's recursion limit.
MAX_DEPTH = 64
# A value takes many times its nine bytes once it is a Python object, so size is too loose a bound.
MAX_VALUES = 2**22
_MAX_DIMENSIONS = 64  # NumPy's own limit

# Below this size, copying a buffer costs less than handing it to the kernel as a part of its own.
_COPY_BELOW = 8192

_SIZE = struct.Struct("<Q")
# Every value starts with a tag and eight bytes: the number itself, a length or a count.
_HEAD = struct.Struct("<cq")
_FLOAT = struct.Struct("<cd")

_CONSTANTS = {b"N": None, b"T": True, b"F": False, b".": ...}
_ALLOWED = (
    "None, bool, int, float, str, bytes, list, tuple, dict, slice, Ellipsis, NumPy arrays and "
    "scalars, and CPU tensors"
)


class Message(NamedTuple):
    """Buffers to send in order, and their size in all, without the length that leads them."""

    parts: list[Any]
    size: int


class BinaryFile(Protocol):
    """A buffered binary file: it returns less than it was asked for only at its end."""

    def read(self, size: int, /) -> bytes: ...
    def readinto(self, buffer: Any, /) -> int: ...


def encode(value: object, max_bytes: int) -> Message:
    """Raises `TypeError` for what is not plain data, and `ValueError` past a limit."""
    encoder = _Encoder(max_bytes)
    encoder.write(value, 0)
    size, parts = encoder.reserve(0), encoder.parts
    _SIZE.pack_into(parts[0], 0, size)
    return Message(parts if parts[-1] else parts[:-1], size)


def decode(file: BinaryFile, max_bytes: int) -> Any:
    """Read one message. Raises `ProtocolError` for a bad one, or `MemoryError` or `OSError`."""
    (size,) = _SIZE.unpack(read_exactly(file, _SIZE.size))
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
    if decoder.left:
        raise ProtocolError("a message with bytes to spare")
    return value


def read_exactly(file: BinaryFile, size: int) -> bytes:
    data = file.read(size)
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

    def reserve(self, more: int) -> int:
        """The size so far. Refuses `more` before a copy is made of an array that cannot be sent."""
        size = self.before + len(self.tail)
        if size + more > self.max_bytes:
            raise ValueError(
                f"A message cannot be larger than {self.max_bytes:,} bytes. Send it in pieces."
            )
        return size

    def raw(self, data: Any) -> None:
        if len(data) < _COPY_BELOW:
            self.tail += memoryview(data)
        else:
            self.before += len(self.tail) + len(data)
            self.tail = bytearray()
            self.parts += [data, self.tail]

    def sized(self, tag: bytes, data: bytes) -> None:
        self.tail += _HEAD.pack(tag, len(data))
        self.raw(data)

    def members(self, head: bytes, members: Sequence[Any], depth: int) -> None:
        self.values += len(members)
        if depth >= MAX_DEPTH:
            raise ValueError(
                f"A message cannot be nested more than {MAX_DEPTH} deep, or contain itself."
            )
        if self.values > MAX_VALUES:
            raise ValueError(
                f"A message cannot hold more than {MAX_VALUES:,} values. An array counts as a few."
            )
        self.tail += head
        for member in members:
            self.write(member, depth + 1)

    def write(self, value: Any, depth: int) -> None:
        # By exact type: a subclass, such as a masked array, would lose what makes it different.
        kind = type(value)
        if kind is int:
            if -(2**63) <= value < 2**63:
                self.tail += _HEAD.pack(b"i", value)
            else:
                self.sized(b"I", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        elif kind is str:
            # A file name that is not UTF-8 holds lone surrogates.
            self.sized(b"s", value.encode("utf-8", "surrogatepass"))
        elif kind is tuple:
            self.members(_HEAD.pack(b"(", len(value)), value, depth)
        elif kind is list:
            # From a copy: another call may change a served object's list or dict meanwhile.
            value = value.copy()
            self.members(_HEAD.pack(b"[", len(value)), value, depth)
        elif kind is dict:
            flat = [*itertools.chain.from_iterable(value.copy().items())]
            self.members(_HEAD.pack(b"{", len(flat)), flat, depth)
        elif kind is float:
            self.tail += _FLOAT.pack(b"f", value)
        elif kind is bool:
            self.tail += _HEAD.pack(b"T" if value else b"F", 0)
        elif value is None or value is ...:
            self.tail += _HEAD.pack(b"N" if value is None else b".", 0)
        elif kind is bytes:
            self.sized(b"b", value)
        elif kind is slice:
            self.members(_HEAD.pack(b":", 3), (value.start, value.stop, value.step), depth)
        elif kind is np.ndarray or kind is np.memmap:
            self.array(b"a", value, depth)
        elif issubclass(kind, np.generic):
            self.array(b"g", np.asarray(value), depth)
        else:
            self.from_torch(value, depth)

    def layout(self, tag: bytes, dtype: Any, shape: tuple[int, ...], depth: int) -> None:
        self.members(struct.pack(f"<cq{len(shape)}Q", tag, len(shape), *shape), (dtype,), depth)

    def array(self, tag: bytes, array: Any, depth: int) -> None:
        self.layout(tag, describe_dtype(array.dtype), array.shape, depth)
        if array.nbytes:
            self.reserve(array.nbytes)
            self.raw(array_bytes(array))

    def from_torch(self, value: Any, depth: int) -> None:
        kind, torch = type(value), sys.modules.get("torch")
        if torch and kind is torch.Size:
            self.write(tuple(value), depth)
        elif torch and kind in (torch.Tensor, torch.nn.Parameter):
            self.layout(b"t", describe_tensor(value), value.shape, depth)
            if value.numel():
                self.reserve(value.numel() * value.element_size())
                self.raw(tensor_bytes(value))
        else:
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            raise TypeError(f"A value of type {name} cannot be sent. Convert it to: {_ALLOWED}.")


class _Decoder:
    def __init__(self, file: BinaryFile, size: int) -> None:
        self.file, self.left, self.values = file, size, 0

    def claim(self, size: int) -> None:
        if not 0 <= size <= self.left:
            raise ProtocolError("a value that is longer than its message")
        self.left -= size

    def take(self, size: int) -> bytes:
        self.claim(size)
        return read_exactly(self.file, size)

    def fill(self, buffer: Bytes) -> None:
        if self.file.readinto(buffer) < len(buffer):
            raise ConnectionError("the connection was closed")

    def members(self, count: int, depth: int) -> list[Any]:
        self.values += count
        if depth >= MAX_DEPTH:
            raise ProtocolError(f"a message nested more than {MAX_DEPTH} deep")
        if count < 0 or self.values > MAX_VALUES:
            raise ProtocolError(f"a message of more than {MAX_VALUES:,} values")
        self.claim(count * _HEAD.size)  # for all their heads at once
        return list(map(self.read, itertools.repeat(depth + 1, count)))

    def read(self, depth: int) -> Any:
        head = read_exactly(self.file, _HEAD.size)
        tag, number = _HEAD.unpack(head)
        match tag:
            case b"i":
                return number
            case b"(":
                return tuple(self.members(number, depth))
            case b"s":
                return self.take(number).decode("utf-8", "surrogatepass")
            case b"f":
                return _FLOAT.unpack(head)[1]
            case b"{":
                members = self.members(number, depth)
                return dict(zip(members[::2], members[1::2], strict=True))
            case b"[":
                return self.members(number, depth)
            case b"T" | b"F" | b"N" | b".":
                return _CONSTANTS[tag]
            case b"a":
                return self.array(*self.layout(number, depth))
            case b"b":
                return self.take(number)
            case b"g":
                return self.array(*self.layout(number, depth)).reshape(())[()]
            case b"t":
                return self.tensor(*self.layout(number, depth))
            case b":":
                start, stop, step = self.members(number, depth)
                return slice(start, stop, step)
            case b"I":
                return int.from_bytes(self.take(number), "little", signed=True)
        raise ProtocolError(f"a value with the unknown tag {tag!r}")

    def layout(self, ndim: int, depth: int) -> tuple[Any, tuple[int, ...]]:
        if ndim > _MAX_DIMENSIONS:
            raise ProtocolError(f"an array of {ndim} dimensions")
        lengths = self.take(8 * ndim)
        return self.members(1, depth)[0], struct.unpack(f"<{ndim}Q", lengths)

    def array(self, description: Any, shape: tuple[int, ...]) -> Any:
        dtype = parse_dtype(description)
        size = math.prod(shape) * dtype.itemsize
        self.claim(size)
        buffer = np.empty(size, np.uint8)
        self.fill(buffer)
        return np.ndarray(shape, dtype, buffer)

    def tensor(self, name: Any, shape: tuple[int, ...]) -> Any:
        dtype = tensor_dtype(name)
        self.claim(math.prod(shape) * dtype.itemsize)
        tensor = empty_tensor(shape, dtype)
        if tensor.numel():
            self.fill(tensor_bytes(tensor))
        return tensor
