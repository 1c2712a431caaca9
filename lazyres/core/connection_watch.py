"""Noticing a connection that is opened inside a field's value that samples already share."""

from lazyres.core.errors import ResourceError
from lazyres.libraries.connections import holds_connection
from lazyres.scheduling.sample import current_sample
from lazyres.scheduling.waits import after_batch


class ConnectionWatch:
    """Looks into a value when a concurrent batch first reads it, and again at the batch's end."""

    def __init__(self, label: str, value: object, owner: object) -> None:
        self._label, self._value, self._owner_id = label, value, id(owner)
        self._is_due = False
        self._was_shared = False

    def may_share(self) -> bool:
        """Whether the running sample may have the value that the others have."""
        if not self._is_due:
            if holds_connection(self._value, self._owner_id):
                return False
            self._is_due = after_batch(self._check)
        if not self._was_shared:
            sample = current_sample()
            self._was_shared = bool(sample.scheduler.beside(sample))
        return True

    def _check(self) -> None:
        self._is_due = False
        if self._was_shared and holds_connection(self._value, self._owner_id):
            raise ResourceError(
                f"A connection was opened inside {self._label} while several samples were using "
                "that value, so they may have read each other's answers. Declare the field with "
                'per="thread", or open the connection in its factory.'
            )
