"""The fields that `adopt` and `check` print for the user to paste, and the text of a refusal."""

import ast
import sys
import threading
import types
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lazyres.core.resource import Per
from lazyres.retrofit.objects import Node
from lazyres.retrofit.recipes.base import HandleInfo

_SHOWN = 5
_ONLY_OPENS = (
    "The field below only opens it. Add the settings, credentials or position that your code gave "
    "it. lazyres.check then compares the samples with this process's."
)
# Their class cannot be changed, so `adopt` cannot give them a field.
_WITHOUT_FIELDS = (types.SimpleNamespace, threading.local)


def call(function: str, *args: object, **options: object) -> str:
    """Source text of a call. An argument that is not known is `...`."""
    parts = [*map(_source, args), *(f"{name}={_source(value)}" for name, value in options.items())]
    return f"{function}({', '.join(parts)})"


def _source(value: object) -> str:
    return "..." if value is ... else repr(value)


def lazy_field(expression: str = "...", per: Per = "worker") -> str:
    """Source text of a field whose value is `expression`. The dots are for the user to fill in."""
    option = ', per="thread"' if per == "thread" else ""
    return f"lazyres.LazyResource(lambda self: {expression}{option})"


def field_for(handle: HandleInfo) -> str:
    return lazy_field(handle.source, handle.per) if handle.per else handle.source


def imports_for(source: str) -> list[str]:
    """The lines that import the modules which a field's source names, lazyres aside."""
    chains = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    modules = {ast.unparse(chain.value) for chain in chains} & sys.modules.keys()
    return [f"import {module}" for module in sorted(modules - {"lazyres", "self"})]


def attribute_for_field(node: Node) -> Node:
    """The nearest attribute, at `node` or above it, that a field can take the place of."""
    anchor = node.anchor()
    while (
        anchor.edge == "attribute"
        and anchor.parent
        and type(anchor.parent.value) in _WITHOUT_FIELDS
    ):
        anchor = anchor.parent.anchor()
    return anchor


class Refusal(NamedTuple):
    """A handle that `adopt` cannot take."""

    node: Node
    handle: HandleInfo
    #: The key of the handle, and that of the one it rests on if the obstacle is there.
    key: Hashable
    base: Hashable = None


def explain(
    refusals: list[Refusal], root: object, *, decorated: bool, given: Sequence[str] = ()
) -> str:
    """One line for each attribute, and then the calls that declare fields for them.

    `given` names the fields of the call that was refused.
    """
    refused = {refusal.key for refusal in refusals}
    by_attribute: dict[Node, Refusal] = {}
    for refusal in refusals:
        # A transaction or an HDF5 dataset follows its file, once that is declared.
        if refusal.base not in refused:
            by_attribute.setdefault(refusal.node.anchor(), refusal)
    lines = [
        f"{node.path_from(type(root).__name__)} holds {handle.kind}, which cannot be reopened "
        f"because {handle.why}."
        for node, handle, *_ in list(by_attribute.values())[:_SHOWN]
    ]
    # One call has all the fields of an object, as it would be refused with fewer.
    calls: dict[str, dict[str, str]] = {}
    imports: set[str] = set()
    for node, handle, *_ in by_attribute.values():
        attribute = attribute_for_field(node)
        owner = attribute.parent or attribute
        is_decorator = decorated and owner.parent is None
        start = "@lazyres.declare(" if is_decorator else f"lazyres.adopt({owner.path}, "
        if start in calls or len(calls) < _SHOWN:
            field = field_for(handle) if attribute is node else lazy_field()
            imports.update(imports_for(field))
            calls.setdefault(start, {})[attribute.key] = f"{attribute.key}={field}"
    if len(by_attribute) > _SHOWN:
        lines.append(f"There are {len(by_attribute) - _SHOWN} more.")
    # A field on the class serves every instance, and the line shows this one's path.
    caveat = ", and read from `self` what differs between instances, such as a path" * decorated
    lines.append(_ONLY_OPENS)
    beside = f", beside {' and '.join(given)}" if given else ""
    lines.append(f"Declare {'it' if len(by_attribute) == 1 else 'them'}{beside}{caveat}:")
    code = sorted(imports)
    for start in reversed(calls):  # helper objects first, or their holder would be refused
        code.append(f"{start}{', '.join(calls[start].values())})")
    return "\n".join([*lines, *(f"    {line}" for line in code)])
