"""What the processes of a check are to read, and what each writes down."""

import dataclasses
import itertools
import math
import pickle
import random
from collections.abc import Callable
from typing import Any

from lazyres.diagnose.processes.events import Failure
from lazyres.diagnose.worker_runs.fingerprint import Fingerprint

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
