"""Finding an array in a file: behind the header of .npy or safetensors, in an .npz, or raw."""

from __future__ import annotations

import functools
import io
import json
import math
import operator
import re
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from lazyres._formats.arrays.indexing import Placement, placeholder
from lazyres._runtime.scopes import process_local
from lazyres._storage.archives.entries import Entry
from lazyres._storage.archives.zip import zip_member, zip_members
from lazyres._storage.backend import Version
from lazyres._storage.file import File

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

# The first request fetches this much, which holds nearly every .npy header.
_HEAD_BYTES = 4 << 10
# Enough for records of ten thousand fields. Parsing takes several hundred times this in memory.
_MAX_NPY_HEADER_BYTES = 256 << 10
# The limit of the safetensors library.
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000
_MAX_LISTED_NAMES = 30
_KEPT_LISTINGS = 4

_NPY_START = b"\x93NUMPY"
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")  # the second is that of an empty zip
# Raw values may begin with any bytes, so these patterns take in all that a format fixes.
# The header's length, and then a JSON object. If that is empty, the file ends with it.
_SAFETENSORS_START = re.compile(rb'.{4}\0{4}\s*\{\s*(\}\s*\Z|"[^\0]{6})', re.DOTALL)
# The first member's version, flags and method of compression, or the whole of an empty zip.
_ZIP_HEADER = re.compile(
    rb"PK\x03\x04[\0-\x3f].{3}[\0\x08\x09\x0c\x0e\x5d]\0|PK\x05\x06\0{16}", re.DOTALL
)
# 20240520 or 20240801, and a small version, as 32-bit integers.
_LLM_C_START = re.compile(rb"(\x88\xd8|\xa1\xd9)\x34\x01[^\0]\0{3}")
_LLM_C_HEADER_BYTES = 1024
# The kinds of file that would pass for raw values, at any offset.
_OTHER_KINDS = {
    rb"\x89HDF\r\n": "an HDF5 file. Use h5_array",
    # After the magic number come flags, a time, the level of compression and the operating system.
    rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\2\4][\0-\x13\xff]": "compressed with gzip. Decompress it first",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it first",
    rb"\xfd7zXZ\0": "compressed with xz. Decompress it first",
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": "compressed with bzip2. Decompress it first",
    rb".{257}ustar(\x0000|  \0)": "a tar. Add a member's path to the URL, as in data.tar/train.bin",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    rb"<!(DOCTYPE|doctype) ": "a web page. Check that the URL leads to the file itself",
}

# The types of safetensors, by torch's names. An item of the last holds two values.
_TORCH_TYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


class Found(NamedTuple):
    placement: Placement
    #: For safetensors, the type that the placement's integers stand for.
    torch_dtype: torch.dtype | None = None
    #: For an .npz, the member of the zip that the placement is in.
    member: NpzMember | None = None


def find_array(file: File, name: str | None) -> tuple[File, Found]:
    """Tell the format by the content. Also give the file that holds the values."""
    head = _read_head(file)
    if head.startswith(_NPY_START):
        if name is not None:
            raise KeyError(f"{file.name} is a .npy file, so it has no {name!r}. Leave `name` out.")
        return file, Found(_parse_npy(file, head))
    if head.startswith(_ZIP_STARTS):
        return _find_in_npz(file, name)
    if _SAFETENSORS_START.match(head):
        return file, _find_in_safetensors(file, head, name)
    _refuse_other_kind(file, head)
    raise OSError(
        f"{file.name} does not start as a .npy, .npz or safetensors file does. If it holds raw "
        'values, say their type, as in dtype="uint16". Otherwise it is damaged or cut off.'
    )


def _read_head(file: File) -> bytes:
    return file.read(0, min(_HEAD_BYTES, file.size))


def _read_header(file: File, head: bytes, start: int, length: int, limit: int) -> bytes:
    _require_size(file, start + length, "its header")
    if length > limit:
        _damaged(file, f"its header has {length:,} bytes, and at most {limit:,} are read")
    return head[start : start + length] + file.read(len(head), start + length)


def _require_size(file: File, end: int, what: str) -> None:
    if end > file.size:
        raise OSError(
            f"{file.name} is cut off: it has {file.size} bytes, and {what} ends at byte {end}. "
            "Copy or write it again."
        )


def _damaged(file: File, problem: str) -> NoReturn:
    raise OSError(f"Cannot read {file.name}, which may be damaged: {problem}.") from None


def _require_shape(file: File, shape: Sequence[object], dtype: np.dtype[Any]) -> None:
    try:
        placeholder(tuple(shape), dtype)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        _damaged(file, f"no array has the shape {str(shape)[:200]}")


def _require_name(file: File, name: str | None, names: Collection[str]) -> str:
    if name is not None and name in names:
        return name
    listed = sorted(names)[:_MAX_LISTED_NAMES]
    if len(names) > len(listed):
        listed.append(f"and {len(names) - len(listed):,} more")
    problem = "needs a `name`" if name is None else f"has no array {name!r}"
    raise KeyError(f"{file.name} {problem}. It has: {', '.join(listed) or 'nothing'}.")


def _parsed_once(file: File, parse: Callable[[File], dict[str, T]]) -> dict[str, T]:
    """A file may have thousands of arrays with a field for each, so its listing is kept."""
    if not file.version.tag:  # nothing would tell that the file has changed
        return parse(file)
    listing = _kept_listing(file.identity, file.version)
    if not listing:
        listing.update(parse(file))
    return listing


@functools.lru_cache(_KEPT_LISTINGS)
def _kept_listing(identity: str, version: Version) -> dict[str, Any]:
    return {}


def _refuse_other_kind(file: File, head: bytes, offset: int = 0, way_out: str = "") -> None:
    for pattern, description in _OTHER_KINDS.items():
        if re.match(pattern, head, re.DOTALL):
            raise OSError(f"{file.name} is {description}.{way_out}")
    if _LLM_C_START.match(head) and offset < _LLM_C_HEADER_BYTES:
        raise OSError(
            f"{file.name} is a token file of llm.c. Give its dtype, and "
            f"offset={_LLM_C_HEADER_BYTES}.{way_out}"
        )


# .npy and .npz


def _parse_npy(file: File, head: bytes) -> Placement:
    placement = _parse_npy_header(file, head)
    shape, dtype, _, _ = placement
    if dtype.hasobject:
        raise OSError(
            f"{file.name} holds pickled Python objects, which cannot be read by range, and are "
            "never unpickled. Save them as numbers or as strings of a fixed length."
        )
    if dtype.subdtype:
        _damaged(file, f"its type, {dtype}, has a shape")
    _require_size(file, placement.end, "its array")
    _require_shape(file, shape, dtype)
    if placement.end < file.size:  # `np.load` would leave the rest out in silence
        raise OSError(
            f"{file.name} has {file.size - placement.end:,} bytes after its array, as when several "
            "arrays or more rows are written to one file. Save each array to a file of its own. "
            "Each call of np.load on the open file reads the next array."
        )
    return placement


def _parse_npy_header(file: File, head: bytes) -> Placement:
    """After the magic string come two bytes of version, the header's length, and a dict's text."""
    _require_size(file, 10, "its header")
    major, minor = head[6:8]
    if major not in (1, 2, 3) or minor:
        _damaged(file, f"it has version {major}.{minor} of the .npy format, not 1.0, 2.0 or 3.0")
    start = 10 if major == 1 else 12
    length = int.from_bytes(head[8:start], "little")
    text = _read_header(file, head, start, length, _MAX_NPY_HEADER_BYTES)
    try:
        if major == 3:  # it differs from 2 only in being UTF-8, and NumPy has no public parser
            text = text.decode().encode("ascii", "backslashreplace")
        as_version_2 = io.BytesIO(len(text).to_bytes(4, "little") + text)
        with _parser_lock():
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(as_version_2, len(text))
    except Exception as error:  # Python's parser raises many kinds, MemoryError among them
        _damaged(file, f"its header is not valid ({type(error).__name__}: {str(error)[:200]})")
    return Placement(shape, dtype, start + length, is_fortran)


@process_local
def _parser_lock() -> threading.Lock:
    """Samples open their files side by side, and Python 3.11's `ast` is not thread-safe."""
    return threading.Lock()


class NpzMember(NamedTuple):
    name: str
    entry: Entry

    def open(self, archive: File) -> File:
        return zip_member(archive, self.name, self.entry)


def _find_in_npz(file: File, name: str | None) -> tuple[File, Found]:
    members: dict[str, NpzMember] = _parsed_once(file, _list_npz)
    if name is not None and name not in members:
        name = name.removesuffix(".npy")  # NumPy takes a member's whole name too
    member = members[_require_name(file, name, members)]
    values = member.open(file)
    head = _read_head(values)
    if not head.startswith(_NPY_START):
        _damaged(values, "it does not start as a .npy file does")
    return values, Found(_parse_npy(values, head), member=member)


def _list_npz(file: File) -> dict[str, NpzMember]:
    members = {}
    for name, entry in zip_members(file):
        if name.endswith("/data.pkl"):
            raise OSError(f"{file.name} is a pickle from torch.save. Save it as safetensors.")
        if name.endswith(".npy") and isinstance(entry, Entry):
            members[name.removesuffix(".npy")] = NpzMember(name, entry)
    return members


# safetensors


class _Tensor(NamedTuple):
    """A header's entry. Unlike the header's, its offsets count from the file's start."""

    start: int
    stop: int
    type_name: str
    shape: tuple[int, ...]


def _find_in_safetensors(file: File, head: bytes, name: str | None) -> Found:
    tensors = _parsed_once(file, functools.partial(_list_tensors, head=head))
    name = _require_name(file, name, tensors)
    start, stop, type_name, shape = tensors[name]
    torch_dtype = _torch_dtype(file, name, type_name)
    if type_name == "F4":
        if not shape or shape[-1] % 2:
            raise OSError(f"torch cannot hold {name!r} in {file.name}: F4 needs an even last axis.")
        shape = (*shape[:-1], shape[-1] // 2)
    dtype = np.dtype(f"<i{torch_dtype.itemsize}")
    _require_shape(file, shape, dtype)
    placement = Placement(shape, dtype, start)
    if placement.end != stop:
        _damaged(file, f"the size of {name!r} does not match its shape and type")
    return Found(placement, torch_dtype)


def _list_tensors(file: File, head: bytes) -> dict[str, _Tensor]:
    length = int.from_bytes(head[:8], "little")
    text = _read_header(file, head, 8, length, _MAX_SAFETENSORS_HEADER_BYTES)
    end = 8 + length
    tensors = {}
    try:
        entries = json.loads(text.decode())
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            start, stop = map(operator.index, entry["data_offsets"])
            shape = tuple(map(operator.index, entry["shape"]))
            tensors[name] = _Tensor(end + start, end + stop, str(entry["dtype"]), shape)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        _damaged(file, f"its header is not valid ({type(error).__name__}: {str(error)[:200]})")

    # The format has no checksum, but its tensors must fill the file without gaps.
    for tensor in sorted(tensors.values()):
        if tensor.start != end or tensor.stop < tensor.start:
            _damaged(file, "its tensors overlap, or have gaps between them")
        end = tensor.stop
    _require_size(file, end, "its last tensor")
    if end < file.size:
        _damaged(file, "it goes on after its last tensor")
    return tensors


def _torch_dtype(file: File, name: str, type_name: str) -> torch.dtype:
    import torch

    dtype: torch.dtype | None = getattr(torch, _TORCH_TYPES.get(type_name, ""), None)
    if dtype is None:
        raise OSError(
            f"{name!r} in {file.name} has the type {type_name[:30]}, which torch "
            f"{torch.__version__} does not have."
        )
    return dtype


# Raw values


def find_raw(file: File, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int) -> Found:
    """`shape` may start with -1, for as many rows as the file has."""
    # If the shape fills the rest of the file exactly, then what looks like a header is values.
    if Placement(shape, dtype, offset).end != file.size:
        _refuse_header(file, offset, _way_out(file.size - offset, dtype, shape))
    _require_size(file, offset, "its offset")
    if shape[:1] == (-1,):
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        count, rest = divmod(file.size - offset, row_bytes)
        shape = (count, *shape[1:])
        if rest:
            raise OSError(
                f"{file.name} has {file.size - offset:,} bytes from offset {offset} on, which is "
                f"no multiple of {row_bytes:,}. It is cut off, or dtype, shape or offset is wrong. "
                f"To leave out the last {rest:,} bytes, give shape={shape}."
            )
    placement = Placement(shape, dtype, offset)
    _require_size(file, placement.end, f"an array of shape {shape}")
    return Found(placement)


def _way_out(size: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    """A sentence with the shape that fills `size` bytes, in the given rows if they divide it."""
    count, rest = divmod(size, dtype.itemsize)
    if rest or count <= 0:
        return ""
    row_items = math.prod(shape[1:])
    exact = (count // row_items, *shape[1:]) if row_items and not count % row_items else (count,)
    return f" If it holds raw values that only begin like such a file, give shape={exact}."


def _refuse_header(file: File, offset: int, way_out: str) -> None:
    """Raise if the raw values would take in bytes that are none, such as those of a header."""
    head = _read_head(file)
    header_end = 0
    if head.startswith(_NPY_START):
        header_end = _parse_npy_header(file, head).offset
    elif _SAFETENSORS_START.match(head):
        header_end = 8 + int.from_bytes(head[:8], "little")
    elif _ZIP_HEADER.match(head):
        raise ValueError(
            f"{file.name} is an .npz or another zip, whose headers dtype would read as values. "
            "Leave out dtype, shape and offset for an .npz. Otherwise add a member's path to the "
            f"URL, as in data.zip/train.bin.{way_out}"
        )
    if offset < header_end:
        raise ValueError(
            f"{file.name} has the header of a .npy or safetensors file, which dtype would read as "
            f"values. Leave out dtype, shape and offset, since the header states them.{way_out}"
        )
    _refuse_other_kind(file, head, offset, way_out)
