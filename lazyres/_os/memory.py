"""Control of this process's memory that the `mmap` and `gc` modules do not offer."""

import contextlib
import ctypes
import functools
import gc
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from typing import NamedTuple

# The mmap module has no names for these.
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_MAP_FAILED = ctypes.c_void_p(-1).value
_READ_AND_WRITE = 0x3  # Windows has no `mmap.PROT_READ`
_MREMAP_TO_ADDRESS = 0x3  # MREMAP_MAYMOVE and MREMAP_FIXED
_MFD_CLOEXEC = 0x1
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18  # from Linux 4.14
# A container's own limit, under cgroups 2 and 1.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MappedRange(NamedTuple):
    start: int
    end: int
    path: str


def memory_limit() -> int:
    """The most bytes that this process could hold, by its machine, container and `ulimit -v`."""
    most = _installed_memory()
    if sys.platform != "win32":
        import resource

        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space != resource.RLIM_INFINITY:
            most = min(most, address_space)
    return most


@functools.cache
def _installed_memory() -> int:
    if sys.platform == "win32":
        import psutil

        most = int(psutil.virtual_memory().total)
    else:
        most = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(path) as file:  # it may say "max"
            most = min(most, int(file.read()))
    return most


def page_wiped_on_fork() -> mmap.mmap | None:
    """A page that the kernel zeroes in every forked child, or None if this kernel cannot."""
    if sys.platform == "win32":
        return mmap.mmap(-1, mmap.PAGESIZE)  # there is no fork
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
            page.madvise(_MADV_WIPEONFORK)
            return page
    return None


def mapped_files() -> Iterator[MappedRange]:
    """Yield each of this process's memory maps, or nothing where there is no /proc."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            addresses, *_, path = line.rstrip(b"\n").split(maxsplit=5)
            start, end = addresses.split(b"-")
            yield MappedRange(int(start, 16), int(end, 16), os.fsdecode(path))


@functools.cache
def _c_library() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    address = ctypes.c_void_p
    size = ctypes.c_size_t
    number = ctypes.c_int
    library.mmap.argtypes = [address, size, number, number, number, ctypes.c_long]
    library.mmap.restype = address
    library.malloc.argtypes = [size]
    library.malloc.restype = address
    library.free.argtypes = [address]
    library.munmap.argtypes = [address, size]
    if sys.platform == "linux":
        library.mremap.argtypes = [address, size, size, number, address]
        library.mremap.restype = address
    return library


def _checked(result: int) -> int:
    if result in (-1, _MAP_FAILED):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def memory_file(label: str) -> int:
    """Like `os.memfd_create`, which conda's builds of Python lack. Linux only."""
    return _checked(_c_library().memfd_create(label.encode(), _MFD_CLOEXEC))


def map_over(address: int, size: int, protection: int, flags: int, descriptor: int = -1) -> None:
    """Replace the memory at `address`, which the caller must own, with a new map."""
    _checked(_c_library().mmap(address, size, protection, flags | _MAP_FIXED, descriptor, 0))


def map_file(descriptor: int, size: int, flags: int) -> "ctypes.Array[ctypes.c_char]":
    """Map a file for reading and writing, until the result is collected. It needs POSIX.

    `mmap.mmap` would keep a descriptor open for each map.
    """
    address = _checked(_c_library().mmap(None, size, _READ_AND_WRITE, flags, descriptor, 0))
    memory = (ctypes.c_char * size).from_address(address)
    unmap = weakref.finalize(memory, _c_library().munmap, address, size)
    unmap.atexit = False  # the memory may be in use until the very end
    vars(memory)["unmap"] = unmap
    return memory


def move_map(memory: "ctypes.Array[ctypes.c_char]", onto: "ctypes.Array[ctypes.c_char]") -> None:
    """Put one result of `map_file` in the place of another of its size, in one step. Linux only.

    `memory` must not be used afterwards.
    """
    source = ctypes.addressof(memory)
    target = ctypes.addressof(onto)
    _checked(_c_library().mremap(source, len(memory), len(onto), _MREMAP_TO_ADDRESS, target))
    vars(memory)["unmap"].detach()  # its addresses are free, and may soon be another map's


def prefer_huge_pages(buffer: memoryview) -> None:
    """Ask for huge pages for a fresh buffer that will be filled, as NumPy does for its arrays.

    Faulting small pages in costs as much as receiving their bytes. A refusal does no harm.
    """
    if sys.platform == "linux":
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        first_page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        _c_library().madvise(first_page, ctypes.c_size_t(len(buffer)), _MADV_HUGEPAGE)


def keep_freed_memory() -> None:
    """Have glibc keep up to 62 MB of freed memory for reuse, and not fault in fresh pages for it.

    It keeps twice the largest block that was ever freed, counting only blocks below 32 MB. So one
    such block is enough. It is never touched, and the user's own `MALLOC_` settings still hold.
    """
    if sys.platform == "linux":
        library = _c_library()
        library.free(library.malloc(31 << 20))


def make_private(path: str) -> bool:
    """Swap this process's shared maps of a file for private copies. Returns whether that worked.

    It works on Linux only, and needs /proc. No other thread may be using the maps.
    """
    if sys.platform != "linux":
        return False
    path = os.path.realpath(path)
    ranges = [mapped for mapped in mapped_files() if mapped.path == path]
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    try:
        for mapped in ranges:
            size = mapped.end - mapped.start
            content = ctypes.string_at(mapped.start, size)
            map_over(mapped.start, size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANON)
            ctypes.memmove(mapped.start, content, size)
    except OSError:
        return False
    return bool(ranges)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the garbage collector off for the block, in all threads. One that is off stays off.

    If blocks overlap on two threads, the pause ends with the block that began first.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
