"""Saying which handle cannot be adopted, where it is, and what to write instead."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

from lazyres.retrofit.handles import Handle
from lazyres.retrofit.recipes.base import lazy

_SHOWN = 5


class Place(NamedTuple):
    """Where a value is: one step from the value that holds it."""

    parent: Place | None
    holder: Any
    #: An attribute's name, a position in a container, or None inside a function.
    step: str | int | None
    #: Steps since the nearest dataset.
    depth: int = 0

    def inside(self, holder: object, step: str | int | None) -> Place:
        return Place(self, holder, step, self.depth + 1)

    def attribute(self) -> Place:
        """The nearest attribute on the way up, which is where a field could go."""
        return self if type(self.step) is str or self.parent is None else self.parent.attribute()

    def path(self, root: str) -> str:
        steps, place = [], self
        while place.parent is not None:
            steps.append(place._spelled())
            place = place.parent
        return root + "".join(reversed(steps))

    def _spelled(self) -> str:
        if not isinstance(self.step, int):
            return f".{self.step}" if self.step else ""
        if issubclass(type(self.holder), dict):
            return f"[{reprlib.repr(list(self.holder)[self.step])}]"
        return f"[{self.step}]"


TOP = Place(None, None, None)


class Refusal(NamedTuple):
    place: Place
    handle: Handle
    #: The key of the handle, and that of the one it rests on if the obstacle is there.
    key: Hashable
    base: Hashable = None


def _is_namespace(holder: object) -> bool:
    return issubclass(type(holder), SimpleNamespace)


def explain(refusals: list[Refusal], root: object, *, decorated: bool) -> str:
    """One line for each attribute, and then the calls that declare fields for them."""
    refused = {refusal.key for refusal in refusals}
    by_attribute: dict[tuple[int, object], Refusal] = {}
    for refusal in refusals:
        # A transaction or an HDF5 dataset follows its file, once that is declared.
        if refusal.base not in refused:
            attribute = refusal.place.attribute()
            by_attribute.setdefault((id(attribute.holder), attribute.step), refusal)
    lines: list[str] = []
    calls: dict[str, list[str]] = {}
    for place, handle, *_ in list(by_attribute.values())[:_SHOWN]:
        lines.append(
            f"{place.path(type(root).__name__)} holds {handle.kind}, which cannot be reopened "
            f"because {handle.why}."
        )
        attribute = place.attribute()
        while attribute.depth > 1 and attribute.parent and _is_namespace(attribute.holder):
            attribute = attribute.parent.attribute()  # a namespace cannot be given fields
        owner = attribute.parent.path("dataset") if attribute.parent else "dataset"
        field = handle.field if attribute is place else lazy("...")
        calls.setdefault(owner, []).append(f"{attribute.step}={field}")
    if len(by_attribute) > _SHOWN:
        lines.append(f"There are {len(by_attribute) - _SHOWN} more.")
    lines.append("Declare it:" if len(by_attribute) == 1 else "Declare them:")
    for owner, fields in calls.items():
        call = (
            "@lazyres.declare(" if decorated and owner == "dataset" else f"lazyres.adopt({owner}, "
        )
        lines.append(f"    {call}{', '.join(fields)})")
    return "\n".join(lines)
