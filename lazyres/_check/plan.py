"""What became of each process of a round of trials, which run side by side.

What the processes of a check are to read, and what each writes down.

The random generators that a dataset holds, and their states.

A sample as short digests, one for each of its parts, that are the same in any process.

Parts are kept apart so that a label can still be compared when the image beside it is augmented.
"""

import dataclasses
import hashlib
import itertools
import math
import pickle
import random
import sys
import time
import types
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lazyres._check.events import Failure, Outcome
from lazyres._objects.walk import ATOMS
from lazyres._os.private.python import global_random

Fingerprint = dict[str, str]

_PARTS = 32  # a longer sequence is one part
_DEPTH = 24


class Fingerprinter:
    def __init__(self) -> None:
        #: Bytes of arrays and tensors seen, which a loader passes through shared memory.
        self.array_bytes = 0
        #: Objects seen that are not plain data, and may not survive the trip from a worker.
        self.objects: list[Any] = []
        self._known: dict[int, tuple[Any, str]] = {}

    def parts(self, sample: Any, path: str = "", depth: int = 3) -> Fingerprint:
        steps: dict[str, Any] = {}
        if depth and isinstance(sample, dict | list | tuple) and len(sample) <= _PARTS:
            pairs = sample.items() if isinstance(sample, dict) else enumerate(sample)
            steps = {f"[{key!r}]": item for key, item in pairs if type(key) in (str, int)}
        if not steps or len(steps) < len(sample):
            return {path: self.digest(sample)}
        self._note(sample)
        return {
            part: digest
            for step, item in steps.items()
            for part, digest in self.parts(item, path + step, depth - 1).items()
        }

    def digest(self, value: Any, depth: int = _DEPTH) -> str:
        if type(value) in (bytes, bytearray):
            return _short(value)
        if type(value) in ATOMS:
            return _short(hex(value) if type(value) is int else repr(value))  # all NaNs are equal
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            try:
                content = self._content(value, depth - 1) if depth else None
            except Exception:
                content = None  # known by its type alone
            self._known[id(value)] = value, _short(repr((type(value).__name__, content)))
        return self._known[id(value)][1]

    def _note(self, value: Any) -> None:
        if type(value) not in (dict, list, tuple, set, frozenset):
            self.objects.append(value)

    def _content(self, value: Any, depth: int) -> Any:
        numpy, torch = sys.modules["numpy"], sys.modules["torch"]
        if isinstance(value, torch.Tensor):
            if value.requires_grad and not value.is_leaf:
                self._note(value)
            if value.layout != torch.strided:
                sparse = value.to_sparse_coo().coalesce()
                return self._content([sparse.indices(), sparse.values()], depth)
            dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = dense.reshape(-1).view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), self._checksum(data)
        if isinstance(value, numpy.ndarray | numpy.generic):
            array = numpy.asarray(value)
            if array.dtype.hasobject or array.dtype.names:  # pointers, or padding between fields
                return self._content(array.reshape(-1).tolist(), depth)
            return array.dtype.str, array.shape, self._checksum(array.ravel().view(numpy.uint8))
        self._note(value)
        if isinstance(value, Mapping):  # unordered, as equality has it
            return sorted((self.digest(k, depth), self.digest(v, depth)) for k, v in value.items())
        if isinstance(value, set | frozenset):
            return sorted(self.digest(item, depth) for item in value)
        if isinstance(value, list | tuple):
            return [self.digest(item, depth) for item in value]
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return value.__qualname__  # its module may be __main__ here and __mp_main__ there
        # Not pickle's bytes, which depend on which equal strings happen to be one object.
        _, *recipe = value.__reduce_ex__(2)
        noted = len(self.objects)
        digest = self.digest([*recipe[:2], *(list(part or ()) for part in recipe[2:4])], depth)
        del self.objects[noted:]
        return digest

    def _checksum(self, data: Any) -> int:
        self.array_bytes += data.nbytes
        return zlib.crc32(data)


def _short(data: str | bytes | bytearray) -> str:
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.blake2b(raw, digest_size=8).hexdigest()


def is_own_generator(value: Any) -> bool:
    """Whether `value` is a random generator, other than the three that the loader seeds."""
    from lazyres._os.private.data_libraries import global_random_state  # it imports NumPy

    numpy, torch, kind = sys.modules["numpy"], sys.modules["torch"], type(value)
    seeded = (global_random(), global_random_state(), torch.default_generator)
    if issubclass(kind, random.SystemRandom) or any(value is other for other in seeded):
        return False
    kinds = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
    return any(base in kinds for base in kind.__mro__)


def state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return str(hash(generator.getstate()[1]))  # numbers hash alike in every process
    if hasattr(generator, "bit_generator"):
        return Fingerprinter().digest(generator.bit_generator.state)
    return Fingerprinter().digest(generator.get_state())


def seed_globals(seed: int) -> None:
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def global_states() -> list[str]:
    import torch

    from lazyres._os.private.data_libraries import global_random_state

    return list(map(state, (global_random(), global_random_state(), torch.default_generator)))


_DRAWN = 4096

#: By the `repr` of an index, its sample in each pass.
Reads = dict[str, list[Fingerprint]]


@dataclasses.dataclass(frozen=True)
class Plan:
    num_workers: int
    samples: int
    worker_init_fn: Callable[[int], object] | None = None
    #: Only if a loader is checked.
    collate_fn: Callable[[Any], object] | None = None
    #: The length of a stream's batches. None if `collate_fn` takes single samples.
    batch_size: int | None = None
    #: From `draw`. The caller must not unpickle it, as an index may be of any class.
    drawn: bytes = b""
    #: Whether workers are started by `lazyres.DataLoader`.
    by_value: bool = False
    #: The arguments of the `Concurrent` that such a loader puts around the dataset, if it does.
    concurrent_options: dict[str, Any] | None = None
    #: Whether a forked worker watches the descriptors that it has inherited.
    watches: bool = True
    #: Read this index alone.
    only: str | None = None
    #: Seconds to spend on reads beyond the necessary ones.
    extra_seconds: float = 1.0
    deadline: float = math.inf
    #: For the processes that read without workers, so that they can be compared.
    seed: int = dataclasses.field(default_factory=lambda: random.SystemRandom().getrandbits(48))


@dataclasses.dataclass
class Drawn:
    """The start of an epoch, by a loader's sampler."""

    first_batch: list[Any]
    #: None if the sampler gives every whole number below the dataset's length.
    indices: list[Any] | None


def draw(dataset: Any, sampler: Any, batch_sampler: Any) -> bytes:
    from torch.utils import data

    if isinstance(dataset, data.IterableDataset):
        return b""
    is_batched = batch_sampler is not None
    batches = iter(batch_sampler if is_batched else ([i] for i in sampler))
    first = list(next(batches, ()))
    is_stock = not is_batched or type(batch_sampler) is data.BatchSampler
    sampler = batch_sampler.sampler if is_batched and is_stock else sampler
    if is_stock and type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return pickle.dumps(Drawn(first, None))
    rest = itertools.islice(itertools.chain.from_iterable(batches), _DRAWN)
    return pickle.dumps(Drawn(first, [*first, *rest]))


@dataclasses.dataclass
class Source:
    """The first items of what was given to `shard`, those for other workers included."""

    items: list[Fingerprint] = dataclasses.field(default_factory=list)
    #: Whether random numbers were drawn for its items after the first.
    is_augmented: bool = False
    #: The paths of the held generators that it drew from.
    generators: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Reading:
    """What one process read."""

    #: A map-style dataset: each index, in each pass.
    samples: Reads = dataclasses.field(default_factory=dict)
    #: The same under `Concurrent`.
    overlapped: Reads = dataclasses.field(default_factory=dict)
    #: Whether the global generators were drawn from, in each pass.
    drew: list[bool] = dataclasses.field(default_factory=list)
    #: The states in which the first pass found those that it drew from.
    first_states: set[str] = dataclasses.field(default_factory=set)
    #: The parts of a sample that follow `get_worker_info().seed`.
    seeded: set[str] = dataclasses.field(default_factory=set)
    #: An IterableDataset (a stream): its first items, in each pass.
    streams: list[list[Fingerprint]] = dataclasses.field(default_factory=list)
    stream_ended: bool = False
    sources: list[Source] = dataclasses.field(default_factory=list)
    #: By its path, the states that a held generator went through.
    states: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    sample_bytes: int = 0
    #: By its path, the size of a large value that a field has built.
    large_fields: dict[str, float] = dataclasses.field(default_factory=dict)
    #: The name of a sample that cannot leave its worker, and why.
    unpicklable_sample: tuple[str, Failure] | None = None


_GRACE_SECONDS = 5.0


@dataclasses.dataclass
class TrialResults:
    #: The process that read the same samples without workers.
    reference: Outcome | None = None
    #: How it was started. It shares any failure that this start method causes.
    reference_method: str = "fork"
    #: One that did so with the caller's own values in the fields that replaced attributes.
    as_caller: Outcome | None = None
    #: By its text, one that did so after a fix.
    fixed: dict[str, Outcome] = dataclasses.field(default_factory=dict)
    #: By start method. If the workers never started, the one outcome is their parent's.
    workers: dict[str, list[Outcome]] = dataclasses.field(default_factory=dict)
    skipped: list[str] = dataclasses.field(default_factory=list)

    @property
    def expected(self) -> Reading | None:
        return self.reference.last(Reading) if self.reference else None

    def outcomes(self) -> list[tuple[str, Outcome]]:
        return [(method, outcome) for method, each in self.workers.items() for outcome in each]

    def readings(self) -> dict[str, list[Reading]]:
        """By start method, where every worker got to the end."""
        return {
            method: [reading for outcome in outcomes for reading in outcome.all(Reading)]
            for method, outcomes in self.workers.items()
            if outcomes and all(outcome.last(Reading) for outcome in outcomes)
        }


def wait_for(
    workers: Iterable[Any], others: Iterable[Any], deadline: float, grace: float = 0
) -> None:
    """A dataset may work in workers alone, so the others get only so much longer than those."""
    started = time.monotonic()
    for child in workers:
        child.wait(deadline)
    now = time.monotonic()
    for child in others:
        child.wait(min(deadline, now + max(_GRACE_SECONDS, grace, now - started)))
