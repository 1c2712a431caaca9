"""What a process measures as it reads: its samples, its random generators, and its own growth.

The first two become short digests that are the same in any process, so the caller can compare them
without unpickling anything of the dataset's.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import hashlib
import itertools
import math
import random
import sys
import time
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyres._check.memory_use import LARGE_BYTES
from lazyres._objects.tensors import tensor_bytes
from lazyres._objects.walk import ATOMS
from lazyres._os.files import descriptor_limit
from lazyres._os.private.python import global_random

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

#: The digest of each part of a sample, by a path such as "['label']". The parts are kept apart so
#: that a label can still be compared when the image beside it is augmented.
Fingerprint = dict[str, str]

_MOST_PARTS = 32  # a longer sequence or dict is one part
_PART_DEPTH = 3
_DIGEST_DEPTH = 24  # a deeper object is known by its type alone

_FIRST_RUN = 16  # samples
# Measuring must not itself use up the machine's memory or the worker's descriptors.
_MOST_GROWTH_BYTES = 512 * 10**6
_SPARE_DESCRIPTORS = 32
# Whatever the limit on open files is here, this is the usual one where the training will run.
_USUAL_FILE_LIMIT = 1024
_ASSUMED_EPOCH = 10**5  # samples, for a dataset without a length


class Fingerprinter:
    """Makes the fingerprint of one sample, and notes what it met on the way."""

    def __init__(self) -> None:
        #: The bytes of arrays and tensors, and of the tensors alone.
        self.array_bytes = 0
        self.tensor_bytes = 0
        #: The objects that are not plain data, and may not survive the trip from a worker.
        self.objects: list[object] = []
        # The digests so far, by id. `_kept` keeps those objects alive, so that no id is reused.
        self._digests: dict[int, str] = {}
        self._kept: list[object] = []

    def parts(self, sample: object, path: str = "", depth: int = _PART_DEPTH) -> Fingerprint:
        items = _split(sample) if depth else {}
        if not items:
            return {path: self.digest(sample)}
        self._note_if_not_plain(sample)
        parts: Fingerprint = {}
        for subscript, item in items.items():
            parts |= self.parts(item, path + subscript, depth - 1)
        return parts

    def digest(self, value: Any, depth: int = _DIGEST_DEPTH) -> str:
        kind = type(value)
        if kind in (bytes, bytearray):
            return _short_hash(value)
        if kind is int:
            return _short_hash(hex(value))  # `repr` refuses a very long number
        if kind in ATOMS:
            return _short_hash(repr(value))  # which makes all NaNs equal
        if id(value) not in self._digests:
            self._kept.append(value)
            self._digests[id(value)] = "a cycle"
            content = None
            if depth:
                with contextlib.suppress(Exception):  # then it is known by its type alone
                    content = self._content(value, depth - 1)
            self._digests[id(value)] = _short_hash(repr((kind.__name__, content)))
        return self._digests[id(value)]

    def _content(self, value: object, depth: int) -> object:
        """Plain data whose `repr` is equal for equal values."""
        import numpy as np
        import torch

        if isinstance(value, torch.Tensor):
            return self._tensor_content(value, depth)
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            if array.dtype.hasobject or array.dtype.names:  # pointers, or padding between fields
                return self._content(array.reshape(-1).tolist(), depth)
            return array.dtype.str, array.shape, self._checksum(array.ravel().view(np.uint8))
        self._note_if_not_plain(value)
        if isinstance(value, Mapping):  # sorted, since equality ignores the order
            return sorted((self.digest(k, depth), self.digest(v, depth)) for k, v in value.items())
        if isinstance(value, set | frozenset):
            return sorted(self.digest(item, depth) for item in value)
        if isinstance(value, list | tuple):
            return [self.digest(item, depth) for item in value]
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return value.__qualname__  # its module may be __main__ here and __mp_main__ there
        return self._digest_of_state(value, depth)

    def _tensor_content(self, tensor: torch.Tensor, depth: int) -> object:
        import torch

        if tensor.requires_grad and not tensor.is_leaf:
            self._note_if_not_plain(tensor)
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()  # type: ignore[no-untyped-call]
            return self._content([sparse.indices(), sparse.values()], depth)
        self.tensor_bytes += tensor.nbytes if tensor.is_cpu else 0
        return str(tensor.dtype), tuple(tensor.shape), self._checksum(tensor_bytes(tensor.cpu()))

    def _digest_of_state(self, value: Any, depth: int) -> str:
        # Not of pickle's bytes, which depend on which equal strings happen to be one object.
        _, *reduced = value.__reduce_ex__(2)
        arguments_and_state = reduced[:2]
        items = [list(iterator or ()) for iterator in reduced[2:4]]
        noted = len(self.objects)
        digest = self.digest([*arguments_and_state, *items], depth)
        del self.objects[noted:]  # sending the object itself tests its parts
        return digest

    def _note_if_not_plain(self, value: object) -> None:
        if type(value) not in (dict, list, tuple, set, frozenset):
            self.objects.append(value)

    def _checksum(self, data: NDArray[np.uint8]) -> int:
        self.array_bytes += data.nbytes
        return zlib.crc32(data.data)


def fingerprint(sample: object) -> Fingerprint:
    return Fingerprinter().parts(sample)


def parts_of(samples: list[Fingerprint]) -> list[str]:
    return sorted({part for sample in samples for part in sample})


def column(samples: list[Fingerprint], part: str, in_any_order: bool = False) -> list[str]:
    """The digest of one part of each sample. It is empty where a sample lacks that part."""
    digests = [sample.get(part, "") for sample in samples]
    return sorted(digests) if in_any_order else digests


def _split(sample: object) -> dict[str, object]:
    """The items of a short container, by their subscripts. Empty for what stays one part."""
    if not isinstance(sample, dict | list | tuple) or len(sample) > _MOST_PARTS:
        return {}
    pairs = sample.items() if isinstance(sample, dict) else enumerate(sample)
    items = {f"[{key!r}]": item for key, item in pairs if type(key) in (str, int)}
    return items if len(items) >= len(sample) else {}


def _short_hash(data: str | bytes | bytearray) -> str:
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.blake2b(raw, digest_size=8).hexdigest()


def is_own_generator(value: object) -> bool:
    """Whether `value` is a random generator, other than the three that the loader seeds."""
    numpy = sys.modules["numpy"]  # this runs for each object, and an import would be slower
    torch = sys.modules["torch"]
    kind = type(value)
    kinds = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
    if not any(base in kinds for base in kind.__mro__) or issubclass(kind, random.SystemRandom):
        return False
    return not any(value is seeded for seeded in _global_generators())


def generator_state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return str(hash(generator.getstate()[1]))  # numbers hash alike in every process
    if hasattr(generator, "bit_generator"):
        return Fingerprinter().digest(generator.bit_generator.state)
    return Fingerprinter().digest(generator.get_state())


def global_states() -> list[str]:
    return [generator_state(generator) for generator in _global_generators()]


def seed_globals(seed: int) -> None:
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _global_generators() -> tuple[object, ...]:
    import torch

    from lazyres._os.private.data_libraries import global_random_state

    return global_random(), global_random_state(), torch.default_generator


class Footprint(NamedTuple):
    """What a process holds, or a change in that."""

    #: The bytes that no file backs. Copying a parent's page adds none, as it was counted already.
    memory: float
    #: The open descriptors.
    files: float

    @classmethod
    def measure(cls) -> Footprint:
        """This process's footprint. It is zero except on Linux."""
        if sys.platform == "linux":
            import psutil

            gc.collect()
            # Memory that is freed but kept would hide what reuses it. Only glibc has this call.
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)
            with contextlib.suppress(psutil.Error, FileNotFoundError):  # there is no /proc
                process = psutil.Process()
                memory = process.memory_info()
                return cls(memory.rss - memory.shared, process.num_fds())
        return cls(0, 0)

    def since(self, earlier: Footprint, samples: int = 1) -> Footprint:
        """The growth for each of `samples`."""
        memory = self.memory - earlier.memory
        files = self.files - earlier.files
        return Footprint(memory / samples, files / samples)


class Growth(NamedTuple):
    """The event that says what was still growing when the reading stopped."""

    samples: int
    #: The length of an epoch, if it is known.
    length: int | None
    #: The growth over all of `samples`.
    total: Footprint
    #: The growth for each sample of the last run.
    rate: Footprint
    file_limit: int
    #: The container of the dataset's that grew most.
    path: str = "dataset"


def grows_too_fast(rate: Footprint, length: int | None) -> bool:
    """Whether an epoch of `length` samples would take too much memory or too many files."""
    if length is None:
        length = _ASSUMED_EPOCH
    return rate.memory * length >= LARGE_BYTES or rate.files * length >= _file_limit()


def measure_growth(
    samples: Iterator[object], length: int | None, has_time: Callable[[], bool]
) -> Growth | None:
    """Read `samples` for as long as the process grows and can afford it. None if the growth ends.

    Many caches are bounded: a pool, an `lru_cache`, a file for each of fifty shards. So the reading
    goes on in runs, each as long as all earlier ones together, and only the last run's rate counts.
    """
    start = Footprint.measure()
    before = start
    count = 0
    growth = None
    while True:
        wanted = max(_FIRST_RUN, count)
        if growth:
            wanted = int(min(wanted, _affordable_samples(growth, before)))
        done = _read_run(samples, wanted, has_time)
        if done == 0 or done < min(wanted, _FIRST_RUN):  # too few to give a rate
            return growth
        count += done
        now = Footprint.measure()
        rate = now.since(before, done)
        before = now
        if not grows_too_fast(rate, length):
            return None
        growth = Growth(count, length, now.since(start), rate, _file_limit())
        if done < wanted or not has_time():
            return growth


def time_limit(seconds: float, deadline: float) -> Callable[[], bool]:
    """A test that holds for `seconds`, but never so long that the check would see a hang."""
    now = time.monotonic()
    until = now + min(seconds, (deadline - now) / 2)
    return lambda: time.monotonic() < until


def _affordable_samples(growth: Growth, now: Footprint) -> float:
    affordable = math.inf
    if growth.rate.files > 0:
        affordable = (_file_limit() - _SPARE_DESCRIPTORS - now.files) / growth.rate.files
    if growth.rate.memory > 0:
        bytes_left = _MOST_GROWTH_BYTES - growth.total.memory
        affordable = min(affordable, bytes_left / growth.rate.memory)
    return max(0, affordable)


def _read_run(samples: Iterator[object], wanted: int, has_time: Callable[[], bool]) -> int:
    """Read up to `wanted` samples, and return how many there were."""
    done = 0
    # An error here is no matter of growth, and no other process has read this index to compare.
    with contextlib.suppress(Exception):
        for _ in itertools.islice(samples, wanted):
            done += 1
            if not has_time():
                break
    return done


def _file_limit() -> int:
    limit = descriptor_limit()
    return limit if 0 < limit < _USUAL_FILE_LIMIT else _USUAL_FILE_LIMIT
