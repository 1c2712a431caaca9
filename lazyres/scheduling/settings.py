"""Global settings that a sample may change for a block that has a wait in it.

`redirect_stdout` and `catch_warnings` put back what they found. If the second sample found the
first one's setting, it would put that back last, and the process would stay silent for good. So a
sample's settings are in force only during its turns.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from lazyres.system.private.warnings import set_warning_state, warning_state

Values = tuple[Any, ...]


class Changed(NamedTuple):
    """A sample's own values, and those that it found when it first changed any."""

    own: Values
    found: Values


class Settings:
    def __init__(self, get: Callable[[], Values], put: Callable[[Values], None]) -> None:
        self._get, self._put = get, put
        self._outside = get()

    def begin_turn(self, changed: Changed | None) -> None:
        self._outside = self._get()
        if changed:
            self._put(changed.own)

    def end_turn(self, changed: Changed | None) -> Changed | None:
        """Undo the sample's changes. Returns them for its next turn, if it has made any."""
        own = self._get()
        if all(map(operator.is_, own, self._outside)):
            return None
        self._put(self._outside)
        return Changed(own, changed.found if changed else self._outside)

    def end_sample(self, changed: Changed) -> None:
        """What it has put back may be outdated: the training loop has run since it began."""
        slots = zip(self._get(), changed.found, self._outside, strict=True)
        self._put(tuple(outside if own is found else own for own, found, outside in slots))


def get_output() -> Values:
    """Where `print` and warnings go."""
    return sys.stdout, sys.stderr, *warning_state()


def put_output(values: Values) -> None:
    sys.stdout, sys.stderr = values[:2]
    set_warning_state(*values[2:5])
