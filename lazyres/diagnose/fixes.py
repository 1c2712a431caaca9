"""Fixes are Python that can be pasted. The prose in them is in comments."""

from __future__ import annotations

import textwrap
import threading
import types

from lazyres.diagnose.inspection.graph import Node

#: Stands for the line that only the user knows.
UNKNOWN = "..."

# `adopt` cannot give these a field.
_BARE = (types.SimpleNamespace, threading.local)


def comment(text: str) -> str:
    return textwrap.fill(text, 92, initial_indent="# ", subsequent_indent="# ")


def lazily(expression: str) -> str:
    return f"lazyres.LazyResource(lambda self: {expression})"


def declare(node: Node, field: str, advice: str) -> str:
    """How to put the lazy field `field`, given as source, in the place of `node`."""
    anchor = node.anchor()
    while anchor.place == "attribute" and anchor.parent and type(anchor.parent.value) in _BARE:
        anchor = anchor.parent.anchor()
    if anchor is not node and type(anchor.value) is threading.local:
        field = lazily("threading.local()")
    elif anchor is not node:
        step = node.path.removeprefix(anchor.path)
        field = lazily(UNKNOWN)
        advice = f"Build all of it in each worker, {step} included. Fill in the dots:"
    if anchor.parent is None:
        return comment("Keep it in a lazy field of a Dataset class:") + f"\nresource = {field}"
    if anchor.place == "attribute" and anchor.key.isidentifier():
        return f"{comment(advice)}\nlazyres.adopt({anchor.parent.path}, {anchor.key}={field})"
    name = anchor.key.removesuffix("()").rpartition(".")[2]
    if anchor.place == "class":
        where = f"In the body of class {class_name(anchor.parent)}, in place of the present {name}:"
    else:
        holder = anchor.parent
        while holder.place == "variable" and holder.parent:
            holder = holder.parent
        name = name.lower().strip("_")
        where = f"In the body of class {class_name(holder)}, and use self.{name} in its methods:"
    return f"{comment(where)}\n{name} = {field}"


def class_name(node: Node) -> str:
    kind = node.value if issubclass(type(node.value), type) else type(node.value)
    return str(kind.__name__)


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
