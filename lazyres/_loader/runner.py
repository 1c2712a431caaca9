"""What surrounds one sample of a concurrent batch: its own state, and its replacement.

Noticing that a worker's first samples block in calls that are not marked as waits.

`max_failures`: another sample in the place of one that raises.
"""

import contextlib
import errno
import functools
import itertools
import pickle
import random
import socket
import ssl
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any, NoReturn, TypeVar

from torch.utils.data import Subset

from lazyres._os.files import shortage
from lazyres._os.processes import times_blocked
from lazyres._runtime.errors import ResourceError, add_note
from lazyres._runtime.sample import ReplacedSample, context_sample, traffic
from lazyres._runtime.scopes import logger, worker_info
from lazyres._storage.backend import ChangedError

T = TypeVar("T")

_NONE_LEFT = object()
_NOT_THE_SAMPLES = (
    *(ConnectionError, TimeoutError, PermissionError, socket.gaierror, ssl.SSLError),
    *(ResourceError, ChangedError, ImportError, NameError, NotImplementedError),
)
_OF_THE_SYSTEM = {
    *(errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.ENOTCONN, errno.EROFS),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
# Clients of HTTP, clouds and databases have classes of their own, with such words in their names.
_WORDS = ("Connect", "Timeout", "Credential", "Unavailable", "OperationalError", "OutOfMemory")

# Enough for a replacement, unless the data has a long run of bad samples.
_REMEMBERED = 256

_NO_REPLACEMENT = (
    "max_failures has no sample to put in its place: it takes one that the same loader reads, and "
    "knows of none here. Pass max_failures to lazyres.DataLoader instead."
)


class Failures:
    """The samples that have failed in one worker."""

    def __init__(self, limit: int, dataset: Any) -> None:
        self._limit = limit
        self._dataset = dataset
        self._failed: set[Hashable] = set()
        #: Indices that this worker's loader is known to read.
        self._known: list[Any] = []

    def start_epoch(self) -> None:
        self._failed.clear()
        self._known.clear()

    def remember(self, indices: Iterable[Any]) -> None:
        self._known += itertools.islice(indices, _REMEMBERED - len(self._known))

    def load(self, load: Callable[[Any], T], others: Sequence[Any], seed: int, index: Any) -> T:
        """`load(index)`, or else that of one of `others`, or else of a remembered index.

        Any other index of the dataset might be held out for validation.
        """
        # A worker process serves one loader. Elsewhere a second one may read held-out samples.
        if len(self._known) < _REMEMBERED and worker_info() is not None:
            self._known.append(index)
        candidates = self._candidates(index, others, seed)
        while True:
            try:
                return load(index)
            except Exception as error:
                if not is_bad_sample(error) or self._is_past_the_end(index):
                    raise
                self._count(index, error)
                index = next(candidates, _NONE_LEFT)
                if index is _NONE_LEFT:
                    add_note(error, _NO_REPLACEMENT)
                    raise

    def _is_past_the_end(self, index: Any) -> bool:
        """Such an index is no bad sample. Its IndexError ends a `for` over the dataset."""
        has_length = isinstance(self._dataset, Sized)
        return type(index) is int and has_length and index >= len(self._dataset)

    def _candidates(self, index: Any, others: Sequence[Any], seed: int) -> Iterator[Any]:
        tried = {_key(index)}
        generator = random.Random(seed)
        for group in (others, self._known):
            for other in generator.sample(list(group), len(group)):
                if _key(other) not in tried:
                    tried.add(_key(other))
                    yield other

    def _name(self, index: Any) -> str:
        """A position in a `Subset` does not lead to the bad file. Its index in the whole does."""
        dataset, inner = self._dataset, index
        while type(dataset) is Subset and hasattr(inner, "__index__"):
            inner = dataset.indices[inner]
            dataset = dataset.dataset
        if dataset is self._dataset:
            return repr(_key(index))
        return f"{_key(index)!r} of the Subset ({_key(inner)!r} of {type(dataset).__name__})"

    def _count(self, index: Any, error: Exception) -> None:
        key = _key(index)
        text = f"{type(error).__name__}: {error}"
        is_new = key not in self._failed
        self._failed.add(key)
        if len(self._failed) > self._limit:
            add_note(error, _too_many(self._limit))
            raise error
        if is_new:
            logger.warning(
                "Sample %s failed, and another takes its place. %s", self._name(index), text
            )
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        traffic.get().failures.append(ReplacedSample(key, text, pickled))


def raise_too_many(failure: ReplacedSample, limit: int) -> NoReturn:
    """In the training loop, for a failure that took the count over all workers past the limit."""
    error: Exception = ResourceError(f"Sample {failure.key!r} failed. {failure.text}")
    if failure.pickled is not None:
        with contextlib.suppress(Exception):
            error = pickle.loads(failure.pickled)
    add_note(error, _too_many(limit))
    raise error


def _too_many(limit: int) -> str:
    return (
        f"More than max_failures={limit} samples have failed. Mend the cause above. If it is only "
        "bad data, you can also raise the limit."
    )


def _key(index: Any) -> Hashable:
    if hasattr(index, "tolist"):  # NumPy's and torch's
        index = index.tolist()
    key: Hashable = index if isinstance(index, int | str) else repr(index)
    return key


def is_bad_sample(error: BaseException | None) -> bool:
    """False for an outage, denied access, an exhausted resource or code that is missing."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, _NOT_THE_SAMPLES) or shortage(error) or _is_refusal(error):
            return False
        if isinstance(error, OSError) and error.errno in _OF_THE_SYSTEM:
            return False
        if any(word in kind.__name__ for kind in type(error).__mro__ for word in _WORDS):
            return False
        error = error.__cause__ or error.__context__
    return True


def _is_refusal(error: BaseException) -> bool:
    """Whether it is an HTTP client's error for any other answer than "no such object"."""
    response: Any = getattr(error, "response", error)
    if isinstance(response, dict):  # botocore's
        code = response.get("Error", {}).get("Code")
        return "ResponseMetadata" in response and code not in ("NoSuchKey", "404", "InvalidRange")
    status = getattr(response, "status_code", getattr(response, "status", None))
    return isinstance(status, int) and status >= 400 and status not in (404, 410, 416)


_SAMPLES = 64
_BLOCKED_IN_A_ROW = 8
_BLOCKED_SECONDS = 0.001

_IN_OWN_CALL = (
    "If that call is safe in several threads at once, and uses no file, connection or decoder "
    "that samples share, put it inside `with lazyres.waiting():`. Otherwise read through a field "
    "such as lazyres.object_store, or raise num_workers."
)
_IN_SHARED_FILE = (
    "It reads a remote file that all samples share, and such a read cannot be a wait. Open the "
    'file in a field with per="thread", or in a `with` block in __getitem__.'
)


class UnmarkedWaits:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.samples_left = _SAMPLES
        self._blocked_in_a_row = 0

    def watch(self, load: Callable[[], T]) -> T:
        self.samples_left -= 1
        counts = traffic.get()
        marks = counts.waits + counts.cache_hits
        requests = counts.requests
        blocks = times_blocked()
        started = time.perf_counter()
        cpu = time.process_time()
        result = load()
        cpu = time.process_time() - cpu
        idle = time.perf_counter() - started - cpu
        if counts.waits + counts.cache_hits > marks:
            self.samples_left = 0
        # Idle time alone may mean that other processes had the cores.
        elif idle > max(_BLOCKED_SECONDS, cpu / 2) and times_blocked() != blocks:
            self._blocked_in_a_row += 1
        else:
            self._blocked_in_a_row = 0
        if self._blocked_in_a_row == _BLOCKED_IN_A_ROW:
            cure = _IN_SHARED_FILE if counts.requests > requests else _IN_OWN_CALL
            self._warn(
                f"Nothing overlaps: each sample blocks for about {idle * 1e3:.0f} ms in a call "
                f"that is not marked as a wait. {cure}"
            )
        return result


class SampleRunner:
    """Its methods are called on a sample's thread, with the turn."""

    def __init__(
        self,
        read: Callable[[Any], Any],
        failures: Failures | None,
        unmarked: UnmarkedWaits | None,
    ) -> None:
        self._read = read
        self._failures = failures
        self._unmarked = unmarked

    def run(self, index: Any, others: Sequence[Any]) -> Any:
        """`others` are the indices that may take this one's place."""
        load: Callable[[Any], Any] = self._load
        if self._failures is not None:
            sample = context_sample.get()
            assert sample is not None
            load = functools.partial(self._failures.load, load, others, sample.seed[2])
        try:
            if self._unmarked is not None and self._unmarked.samples_left > 0:
                return self._unmarked.watch(functools.partial(load, index))
            return load(index)
        except StopIteration as error:
            message = f"Sample {index!r} raised StopIteration, which would end the epoch early."
            raise RuntimeError(message) from error

    def _load(self, index: Any) -> Any:
        sample = context_sample.get()
        assert sample is not None
        isolation = sample.scheduler.isolation
        return self._read(index) if isolation is None else isolation.run(sample, self._read, index)
