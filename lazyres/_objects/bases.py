"""The base classes by which a walk recognises lazyres's own objects among a user's.

The layers above this one derive from them, so `_objects` need not import those layers.
"""

from collections.abc import Callable, Iterable
from typing import Any


class FieldBase:
    """A field, as it stands in a class."""

    __slots__ = ()

    factory: Callable[..., Any]
    #: What the class had under the field's name before `adopt` or `declare` put the field there.
    covered: Any = None


class ValueKeeper:
    """Keeps the values that a field has built for one owner."""

    __slots__ = ()

    def all_values(self) -> Iterable[tuple[str, object]]:
        """Return each value with a label. The seeds of generators depend on these labels."""
        raise NotImplementedError

    def shared_value(self) -> object:
        """Return the value that all samples of this worker use, or None if there is none."""
        return None


class StandIn:
    """What `per_worker` returns. Its field belongs to an owner that is made for it."""

    # A name without the prefix could hide an attribute of the value that this stands for.
    __slots__ = ("_lazyres_inner",)
    _lazyres_inner: Any


def owner_of(stand_in: StandIn) -> object:
    """Return the object that owns a stand-in's field."""
    return stand_in._lazyres_inner
