"""Pausing the garbage collector.

Memory maps, where Python's `mmap` module falls short.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Iterator

# The mmap module has no names for these.
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_MADV_WIPEONFORK = 18  # from Linux 4.14


def page_wiped_on_fork() -> mmap.mmap | None:
    """A page that the kernel zeroes in every forked child, if this kernel can."""
    if sys.platform == "win32":
        return mmap.mmap(-1, mmap.PAGESIZE)  # there is no fork
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
            page.madvise(_MADV_WIPEONFORK)
            return page
    return None


def mapped_files() -> Iterator[tuple[int, int, str]]:
    """The start, end and path of each of this process's maps. Yields nothing without /proc."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, *_, path = line.rstrip(b"\n").split(maxsplit=5)
            start, end = span.split(b"-")
            yield int(start, 16), int(end, 16), os.fsdecode(path)


def map_over(address: int, size: int, protection: int, flags: int, descriptor: int = -1) -> None:
    """Replace the memory at `address`, which the caller must own, with a new map."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    if call(address, size, protection, flags | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def make_private(path: str) -> bool:
    """Swap this process's shared maps of a file for private copies. False if that failed.

    It works on Linux only, and needs /proc. No other thread may be using the maps.
    """
    if sys.platform != "linux":
        return False
    path = os.path.realpath(path)
    spans = [(start, end - start) for start, end, name in mapped_files() if name == path]
    try:
        for start, size in spans:
            content = ctypes.string_at(start, size)
            map_over(
                start, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON
            )
            ctypes.memmove(start, content, size)
    except OSError:
        return False
    return bool(spans)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """No thread starts a collection during the block. A collector that was off stays off."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
