"""One bound on the idle connections of a process, over all of its servers and pools."""

import collections
import contextlib
from typing import Protocol

from lazyres._os.files import descriptor_limit
from lazyres._runtime.scopes import process_local

#: The most connections that are kept. It is also the size to give a library's pool, where it
#: allocates nothing, and the usual 10 would drop connections.
MAX_CONNECTIONS = 1024


class Closable(Protocol):
    def close(self) -> None: ...


class IdleConnections:
    """Closes the connection that has been idle longest, once there are too many.

    Every request passes here, so there is no lock. A connection belongs to the thread that removes
    it from the dict, which is one step.
    """

    def __init__(self) -> None:
        self._oldest_first: collections.OrderedDict[Closable, bool] = collections.OrderedDict()
        self.update_bound()

    def update_bound(self) -> None:
        """Follow the limit on descriptors, which a program may change while it runs."""
        # As many as "auto" has in flight at most, so that reading one server closes none.
        self._most = min(max(descriptor_limit() // 4, 1), MAX_CONNECTIONS)

    def add(self, connection: Closable) -> None:
        """Call this before the connection's pool offers it again."""
        self._oldest_first[connection] = True
        while len(self._oldest_first) > self._most:
            with contextlib.suppress(KeyError):  # other threads have taken them all
                oldest, _ = self._oldest_first.popitem(last=False)
                oldest.close()

    def take(self, connection: Closable) -> bool:
        """Return whether the caller may use the connection. If not, it has been closed."""
        return self._oldest_first.pop(connection, False)


@process_local
def idle_connections() -> IdleConnections:
    return IdleConnections()
