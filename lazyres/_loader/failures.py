"""`max_failures`: telling a bad sample from an outage, and putting another sample in its place."""

import contextlib
import errno
import itertools
import operator
import pickle
import random
import socket
import ssl
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any, NoReturn, TypeVar

from torch.utils.data import Subset

from lazyres._loader.rng import Seed
from lazyres._os.files import shortage
from lazyres._runtime.errors import ResourceError, add_note
from lazyres._runtime.sample import ReplacedSample, traffic
from lazyres._runtime.scopes import logger, worker_info
from lazyres._storage.backend import ChangedError

T = TypeVar("T")

# Any other sample would meet the following errors too, so they do not make a sample a bad one.
_GENERAL_ERRORS = (
    ChangedError,
    ConnectionError,
    ImportError,
    NameError,
    NotImplementedError,
    PermissionError,
    ResourceError,
    TimeoutError,
    socket.gaierror,
    ssl.SSLError,
)
_DISK_ERRNOS = {errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.ENOTCONN, errno.EROFS}
_NETWORK_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# Clients of HTTP, clouds and databases have classes of their own, with such words in their names.
_GENERAL_ERROR_WORDS = (
    "Connect",
    "Credential",
    "OperationalError",
    "OutOfMemory",
    "Timeout",
    "Unavailable",
)

# Enough to find a replacement, unless the data has a long run of bad samples.
_REMEMBERED_INDICES = 256
_NO_INDEX_LEFT = object()

_NO_REPLACEMENT = (
    "max_failures has no sample to put in its place: it takes one that the same loader reads, and "
    "knows of none here. Pass max_failures to lazyres.DataLoader instead."
)
_TOO_MANY = (
    "More than max_failures={limit} samples have failed. Mend the cause above. If it is only "
    "bad data, you can also raise the limit."
)


class FailedSamples:
    """Replaces the bad samples of one worker, up to a limit.

    A replacement is always an index that the loader reads anyway. Any other index of the dataset
    might be held out for validation.
    """

    def __init__(self, limit: int, dataset: Any) -> None:
        self._limit = limit
        self._dataset = dataset
        self._failed_keys: set[Hashable] = set()
        #: Indices that this worker's loader is known to read.
        self._known_indices: list[Any] = []

    def start_epoch(self, first_indices: Iterable[Any]) -> None:
        self._failed_keys.clear()
        self._known_indices = list(itertools.islice(first_indices, _REMEMBERED_INDICES))

    def read_or_replace(
        self, read: Callable[[Any], T], spares: Sequence[Any], seed: Seed, index: Any
    ) -> T:
        """Return `read(index)`. If that sample is bad, try `spares`, and then the known indices."""
        # A worker process serves one loader. Elsewhere a second one may read held-out samples.
        if len(self._known_indices) < _REMEMBERED_INDICES and worker_info() is not None:
            self._known_indices.append(index)
        replacements = self._replacements(index, spares, seed)
        while True:
            try:
                return read(index)
            except Exception as error:
                if not is_bad_sample(error) or self._is_past_the_end(index):
                    raise
                self._count(index, error)
                index = next(replacements, _NO_INDEX_LEFT)
                if index is _NO_INDEX_LEFT:
                    add_note(error, _NO_REPLACEMENT)
                    raise

    def _is_past_the_end(self, index: Any) -> bool:
        """An index past the end is no bad sample: its IndexError ends a `for` over the dataset."""
        has_length = isinstance(self._dataset, Sized)
        return type(index) is int and has_length and index >= len(self._dataset)

    def _replacements(self, index: Any, spares: Sequence[Any], seed: Seed) -> Iterator[Any]:
        """Yield each candidate once, in an order that depends on the sample's seed."""
        tried = {_key_of(index)}
        generator = random.Random(seed[2])
        for candidates in (spares, self._known_indices):
            for candidate in generator.sample(list(candidates), len(candidates)):
                key = _key_of(candidate)
                if key not in tried:
                    tried.add(key)
                    yield candidate

    def _count(self, index: Any, error: Exception) -> None:
        """Log the failure and report it to the training loop. Raise it if it is one too many."""
        key = _key_of(index)
        text = f"{type(error).__name__}: {error}"
        is_new = key not in self._failed_keys
        self._failed_keys.add(key)
        if len(self._failed_keys) > self._limit:
            add_note(error, _TOO_MANY.format(limit=self._limit))
            raise error
        if is_new:
            logger.warning(
                "Sample %s failed, and another takes its place. %s", self._describe(index), text
            )
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        traffic.get().failures.append(ReplacedSample(key, text, pickled))

    def _describe(self, index: Any) -> str:
        """A position in a `Subset` does not lead to the bad file, so add its index in the whole."""
        whole = self._dataset
        index_in_whole = index
        while type(whole) is Subset and hasattr(index_in_whole, "__index__"):
            index_in_whole = whole.indices[index_in_whole]
            whole = whole.dataset
        if whole is self._dataset:
            return repr(_key_of(index))
        origin = f"{_key_of(index_in_whole)!r} of {type(whole).__name__}"
        return f"{_key_of(index)!r} of the Subset ({origin})"


def checked_max_failures(max_failures: Any) -> int:
    if not hasattr(max_failures, "__index__") or max_failures < 0:
        raise ValueError(f"max_failures must be a whole number from 0 up, not {max_failures!r}.")
    return operator.index(max_failures)


def raise_too_many(failure: ReplacedSample, limit: int) -> NoReturn:
    """Raise, in the training loop, the failure that took all workers together past the limit."""
    error: Exception = ResourceError(f"Sample {failure.key!r} failed. {failure.text}")
    if failure.pickled is not None:
        with contextlib.suppress(Exception):
            error = pickle.loads(failure.pickled)
    add_note(error, _TOO_MANY.format(limit=limit))
    raise error


def is_bad_sample(error: BaseException | None) -> bool:
    """False for an outage, denied access, an exhausted resource or missing code, at any depth."""
    seen = set()
    while error is not None and id(error) not in seen:
        if _would_hit_any_sample(error):
            return False
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return True


def _would_hit_any_sample(error: BaseException) -> bool:
    if isinstance(error, _GENERAL_ERRORS) or shortage(error) or _is_http_refusal(error):
        return True
    if isinstance(error, OSError) and error.errno in _DISK_ERRNOS | _NETWORK_ERRNOS:
        return True
    class_names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return any(word in class_names for word in _GENERAL_ERROR_WORDS)


def _is_http_refusal(error: BaseException) -> bool:
    """Whether this is an HTTP client's error for any answer but "no such object or range"."""
    response: Any = getattr(error, "response", error)
    if isinstance(response, dict):  # botocore's
        code = response.get("Error", {}).get("Code")
        return "ResponseMetadata" in response and code not in ("NoSuchKey", "404", "InvalidRange")
    status = getattr(response, "status_code", getattr(response, "status", None))
    return isinstance(status, int) and status >= 400 and status not in (404, 410, 416)


def _key_of(index: Any) -> Hashable:
    """Return a hashable form of any index."""
    if hasattr(index, "tolist"):  # NumPy's and torch's
        index = index.tolist()
    if isinstance(index, int | str):
        return index
    return repr(index)
