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

# A small file's target has no signature, and so would never expire by itself.
_RECENT_SECONDS = 3600


@dataclasses.dataclass
class Target:
    url: str
    #: By `time.time`.
    resolved_at: float
    #: Whether its server has failed to answer this worker.
    has_failed: bool = dataclasses.field(default=False, compare=False)

    def is_recent(self) -> bool:
        return time.time() - self.resolved_at < _RECENT_SECONDS


@dataclasses.dataclass
class Slot:
    #: None if no worker has a recent one.
    target: Target | None


@contextlib.contextmanager
def shared_slot(key: str) -> Iterator[Slot]:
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
        targets = _load(path) if path else {}
        known = targets.pop(digest, None)
        slot = Slot(known)
        yield slot
        if slot.target is not None:
            targets[digest] = slot.target
        if path and slot.target != known:
            _save(path, targets)


def _load(path: Path) -> dict[str, Target]:
    try:
        rows = json.loads(path.read_text())
    except (OSError, ValueError):  # there is no file yet, or its writer was killed
        return {}
    targets = {digest: Target(*row) for digest, row in rows.items()}
    return {digest: target for digest, target in targets.items() if target.is_recent()}


def _save(path: Path, targets: dict[str, Target]) -> None:
    rows = {digest: (target.url, target.resolved_at) for digest, target in targets.items()}
    with contextlib.suppress(OSError):
        path.write_text(json.dumps(rows))
