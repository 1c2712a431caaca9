"""Where the Hub has redirected a dataset's files to, for all of its workers in every epoch.

Each worker may read every file, and the Hub rations redirects. So the workers keep the targets in
the job's private temporary folder. A target is a signed URL, which is good for about an hour.
"""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from lazyres._fields.version_log import job_folder
from lazyres._storage.cache_folder import file_lock

_KEPT_SECONDS = 3600


@dataclasses.dataclass
class SharedTarget:
    #: Empty if no worker has asked the Hub.
    url: str


@contextlib.contextmanager
def shared_target(key: str) -> Iterator[SharedTarget]:
    """Be the only one to look at the target for `key`, which the block may replace.

    Without a usable temporary folder, each worker is left to itself.
    """
    digest = xxh3_128_hexdigest(key.encode(errors="surrogatepass"))
    with contextlib.ExitStack() as stack:
        path = None
        with contextlib.suppress(OSError):
            # There are 256 files, however many targets they hold.
            candidate = Path(job_folder(), f"targets-{digest[:2]}")
            stack.enter_context(file_lock(candidate))
            path = candidate
        entries = _load(path) if path else {}
        known, _ = entries.get(digest, ("", 0.0))
        target = SharedTarget(known)
        yield target
        if path and target.url != known:
            entries[digest] = (target.url, time.time())
            with contextlib.suppress(OSError):
                path.write_text(json.dumps(entries))


def _load(path: Path) -> dict[str, tuple[str, float]]:
    """Return the recent targets of one file, each with the time at which it was stored."""
    try:
        entries = json.loads(path.read_text())
    except (OSError, ValueError):  # there is no file yet, or its writer was killed
        return {}
    oldest = time.time() - _KEPT_SECONDS
    return {key: (url, stored) for key, (url, stored) in entries.items() if stored > oldest}
