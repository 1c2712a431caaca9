"""`max_failures`: another sample in the place of one that raises."""

import errno
import random
import socket
import ssl
from collections.abc import Callable
from typing import Any

from lazyres.core.errors import ResourceError, add_note
from lazyres.core.worker import logger
from lazyres.scheduling import traffic
from lazyres.storage.backend import ChangedError
from lazyres.system.limits import shortage

_NOT_THE_SAMPLES = (
    *(ConnectionError, TimeoutError, PermissionError, socket.gaierror, ssl.SSLError),
    *(ResourceError, ChangedError, ImportError),
)
_OF_THE_SYSTEM = {
    *(errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.ENOTCONN, errno.EROFS),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
# Clients of HTTP, clouds and databases have classes of their own, with such words in their names.
_WORDS = ("Connect", "Timeout", "Credential", "Unavailable", "OperationalError", "OutOfMemory")


class Failures:
    """The samples that have failed in one worker."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._failed: set[int] = set()

    def load(self, dataset: Any, index: Any, seed: Any, load: Callable[[Any], Any]) -> Any:
        """`load(index)`, or else of another index that depends on `seed` and `index` alone."""
        others, tried = None, set()
        while True:
            try:
                return load(index)
            except Exception as error:
                # A key that is no position, such as a name, gives no way to draw another.
                if not hasattr(index, "__index__") or not is_bad_sample(error):
                    raise
                index = int(index)
                self._count(index, error)
                tried.add(index)
                if len(tried) >= len(dataset):
                    raise
            others = others or random.Random(repr((seed, index)))
            while index in tried:
                index = others.randrange(len(dataset))

    def _count(self, index: int, error: Exception) -> None:
        text = f"{type(error).__name__}: {error}"
        is_new = index not in self._failed
        self._failed.add(index)
        if len(self._failed) > self._limit:
            add_note(error, f"More than max_failures={self._limit} samples failed in this worker.")
            raise error
        if is_new:
            logger.warning("Sample %d failed, and another takes its place. %s", index, text)
        traffic.get().failures.append((index, text))


def is_bad_sample(error: BaseException | None) -> bool:
    """False for an outage, denied access or an exhausted resource, which any sample would meet."""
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
