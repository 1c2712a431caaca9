"""NumPy memmaps, and views of them."""

import contextlib
import mmap
import sys
from typing import Any

from lazyres.retrofit.fixes import call
from lazyres.retrofit.recipes.base import LOST, SUBCLASS, WRITABLE, HandleInfo
from lazyres.retrofit.recipes.file_identity import FileIdentity, by_address

_KIND = "a NumPy memmap"


def _whole_map(array: Any) -> Any:
    """The memmap that `array` is or is a view of, else None."""
    np = sys.modules["numpy"]
    while issubclass(type(base := _exporter(array.base)), np.ndarray):
        array = base
    return array if issubclass(type(array), np.memmap) and type(array.base) is mmap.mmap else None


def _exporter(value: Any) -> Any:
    """What a memoryview looks at. Any other value is itself."""
    with contextlib.suppress(ValueError):  # released
        return value.obj if type(value) is memoryview else value
    return None


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _describe(array: Any) -> HandleInfo | None:
    whole = _whole_map(array)
    if whole is None or whole.base.closed:
        return None
    np, mapping = sys.modules["numpy"], whole.base
    file_id = by_address(_address(np.frombuffer(mapping, np.uint8)), whole.filename, len(mapping))
    order = "C" if whole.flags.c_contiguous else "F"
    layout = {"offset": whole.offset, "shape": whole.shape, "order": order}
    # A view keeps the whole map's `offset`. Its own place shows only in its address.
    view = (array.shape, _address(array) - _address(whole), array.strides)
    mode = "c" if whole.mode == "c" else "r"
    source = call(
        "numpy.memmap", file_id.path if file_id else ..., _name(whole.dtype), mode, **layout
    )
    if array is not whole:
        source = f"numpy.ndarray({view[0]}, {_name(array.dtype)!r}, {source}, {view[1]}, {view[2]})"
    why = ""
    if whole.mode != "r":
        why = f"{WRITABLE} (mode {whole.mode!r}; give it mode 'r')"
    elif file_id is None:
        why = LOST
    elif type(whole) is not np.memmap or type(array) not in (np.memmap, np.ndarray, np.recarray):
        why = SUBCLASS
    if why:
        return HandleInfo(_KIND, source, why, shared=False)
    if array is whole:
        args: tuple[Any, ...] = (file_id, whole.dtype, layout)
        return HandleInfo(_KIND, source, shared=False, reopen=_reopen, args=args)
    args = (whole, type(array), array.dtype, *view)
    return HandleInfo(_KIND, source, shared=False, reopen=_reopen_view, args=args)


def _name(dtype: Any) -> Any:
    return dtype.descr if dtype.names else dtype.str


def _reopen(file_id: FileIdentity, dtype: Any, layout: dict[str, Any]) -> Any:
    import numpy as np

    with file_id.opening() as path:
        return np.memmap(path, dtype, "r", **layout)


def _reopen_view(whole: Any, kind: Any, dtype: Any, shape: Any, offset: int, strides: Any) -> Any:
    np = sys.modules["numpy"]
    view = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:
        view.__array_finalize__(whole)  # its `filename` and `mode`
    return view


def _describe_mmap(mapping: mmap.mmap) -> HandleInfo | None:
    if mapping.closed:
        return None
    source = "mmap.mmap(..., 0, access=mmap.ACCESS_READ)"
    return HandleInfo("a memory map", source, "it does not tell which file it maps", shared=False)


def _describe_memoryview(view: memoryview) -> HandleInfo | None:
    """`np.frombuffer(self.buffer, offset=...)` is how indexed token files are usually read."""
    np, array = sys.modules.get("numpy"), _exporter(view)
    if np is None or not issubclass(type(array), np.ndarray) or not (base := _describe(array)):
        return None
    with memoryview(array) as whole:
        if (view.format, view.shape, view.strides) != (whole.format, whole.shape, whole.strides):
            return HandleInfo(_KIND, "...", "a memoryview has cut or cast it", shared=False)
    source = f"memoryview({base.source})"
    return HandleInfo(_KIND, source, base.why, shared=False, reopen=memoryview, args=(array,))


RECIPES = {
    "numpy.ndarray": _describe,
    "mmap.mmap": _describe_mmap,
    "builtins.memoryview": _describe_memoryview,
}
