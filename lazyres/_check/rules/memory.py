"""Descriptors (`worker-error`) or memory (`large-object`) that grow with each sample.

`large-object`: containers, arrays and tables that each worker would copy.
"""

import ast
import collections
import inspect
import math
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from lazyres._check import advice as replacing
from lazyres._check import graph
from lazyres._check.advice import Advice, Fix, no_fix
from lazyres._check.evidence import Evidence
from lazyres._check.graph import handle_of
from lazyres._check.measures import Growth
from lazyres._check.memory_use import (
    LARGE,
    SizeEstimator,
    data_pieces,
    item_budget,
    large_field_values,
)
from lazyres._check.report import Finding, finding, listed
from lazyres._check.rules import sharing as shared_handle
from lazyres._objects import code
from lazyres._objects.code import packages_of
from lazyres._objects.walk import ATOMS, Node
from lazyres._runtime.sizes import format_size

# Any other subclass would lose its methods and attributes.
_SHAREABLE = (list, tuple, dict, collections.OrderedDict, collections.defaultdict)
_CHANGING_METHODS = {
    *("append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse"),
    *("update", "setdefault", "move_to_end"),
}
_MOST_LINES = 12
_COPIED = (
    "each worker gets a copy: by pickle under spawn and forkserver, and page by page under fork, "
    "as reading changes reference counts."
)
_BY_HAND = no_fix(
    "Where the data is loaded, keep it in a form that workers share: lists and dicts in "
    'lazyres.share, a table as lazyres.share(frame.to_dict("records")), numbers in a tensor or a '
    "memmap. What is shared is read-only. Loading it in each worker saves nothing."
)


def find_large_object(evidence: Evidence) -> Iterator[Finding]:
    if evidence.starts_no_processes:
        return
    seen: set[int] = set()
    roots = [node for node in evidence.nodes if node.edge in ("root", "variable", "class")]
    # By id, all the names of each piece: ImageFolder's `samples` is also its `imgs`.
    names: dict[int, list[Node]] = collections.defaultdict(list)
    for root in roots:
        for piece in data_pieces(root, seen):
            names[id(piece.value)].append(piece)

    def is_copied(array: Any, node: Node) -> bool:
        return _is_pickled(evidence, array, node)

    budget, together, rest, total = item_budget(len(names)), SizeEstimator(is_copied), [], 0.0
    for aliases in names.values():
        # On its own, too: a list and an index of the same rows each keep all of them alive.
        size = SizeEstimator(is_copied).size_of(aliases[0], budget)
        if size >= LARGE:
            fix = _fix([aliases], evidence)
            yield finding("large-object", aliases[0].path, _message(aliases[0], size), fix)
        else:
            total += together.size_of(aliases[0], budget)
            rest.append((size, aliases))
    if total >= LARGE:
        yield _in_total(total, sorted(rest, key=lambda pair: -pair[0]), evidence)
    yield from _of_fields(large_field_values(evidence.nodes))


def find_in_fields(evidence: Evidence) -> Iterator[Finding]:
    workers = [reading for each in evidence.trials.readings().values() for reading in each]
    yield from _of_fields({path: size for r in workers for path, size in r.large_fields.items()})


def _of_fields(large: dict[str, float]) -> Iterator[Finding]:
    for path, size in large.items():
        message = f"This field's value takes about {format_size(size)}, and each worker builds one."
        yield finding("large-object", path, message, _BY_HAND)


def _is_pickled(evidence: Evidence, array: Any, node: Node) -> bool:
    # A memmap counts even in a check of fork alone, since any pickle would read the whole file.
    is_memmap = issubclass(type(array), sys.modules["numpy"].memmap) and evidence.loader is None
    if not (evidence.with_pickling or is_memmap) or not replacing.is_on_instance(node):
        return False
    tester = evidence.tester
    if id(evidence.dataset) in tester.failed or "polars" in packages_of(type(array)):
        return True
    return any(id(step.value) in tester.bulk for step in node.lineage())


def _message(node: Node, size: float) -> str:
    kind = type(node.value)
    start = f"This {kind.__name__} takes about {format_size(size)}"
    if issubclass(kind, sys.modules["numpy"].memmap):
        return f"{start}. It pickles its contents, so each spawn or forkserver worker gets a copy."
    is_numbers = hasattr(kind, "__array_interface__") and node.value.dtype != object
    if is_numbers or kind in ATOMS or "polars" in packages_of(kind):
        return f"{start}, and each spawn or forkserver worker gets a copy."
    return f"{start}, and {_COPIED}"


def _in_total(total: float, parts: list[tuple[float, list[Node]]], evidence: Evidence) -> Finding:
    parts = [(size, aliases) for size, aliases in parts if size >= parts[0][0] / 20]
    largest = listed(f"{aliases[0].path} ({format_size(size)})" for size, aliases in parts[:3])
    message = (
        f"Its parts take about {format_size(total)} together, and {_COPIED} The largest are "
        f"{largest}."
    )
    lineages = zip(*(aliases[0].lineage() for _, aliases in parts), strict=False)
    common = [first.path for first, *others in lineages if all(n is first for n in others)]
    fix = _fix([aliases for _, aliases in parts], evidence)
    return finding("large-object", common[-1] if common else "dataset", message, fix)


def _fix(pieces: list[list[Node]], evidence: Evidence) -> Advice:
    handles = [(aliases[0], handle_of(aliases[0].value)) for aliases in pieces]
    if all(handle and handle.reopenable for _, handle in handles) and (first := handles[0][1]):
        return shared_handle.fix_for(handles[0][0], first)
    if len(pieces) > _MOST_LINES or not all(
        _can_share(n, evidence) for each in pieces for n in each
    ):
        return _BY_HAND
    lines = []
    for aliases in pieces:
        targets = [str(replacing.target(node)) for node in aliases]
        lines.append(f"{' = '.join(targets)} = lazyres.share({targets[0]})")
    return Fix.SHARE(assignments="\n".join(lines))


def _can_share(node: Node, evidence: Evidence) -> bool:
    if type(node.value) not in _SHAREABLE or id(node.value) in evidence.tester.failed:
        return False
    anchor = node.anchor()
    owner: type = type(anchor.parent.value) if anchor.parent else object
    # What fills it for `__init__` has run by now. A `shuffle` for between epochs has not.
    later = set(code.methods(owner)) - set(code.methods_reached(owner, code.PARENT_ONLY))
    run = [*later, *code.methods_reached(owner, (*code.ENTRY_METHODS, "set_epoch"))]
    is_changed = any(_changes_in_place(method, anchor.name) for method in run)
    return not is_changed and replacing.target(node) is not None


def _changes_in_place(function: types.FunctionType, name: str) -> bool:
    """Whether it has `x.name[key] = ...`, `x.name.append(...)`, `shuffle(x.name)` or the like."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return False
    changed: list[ast.expr] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed.append(node.value)
        if isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS:
            changed.append(node.value)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("shuffle"):
            changed += node.args
    containers = (ast.unparse(target).partition("[")[0] for target in changed)
    return any(container.split(".")[-1] == name for container in containers)


def most_tensors(evidence: Evidence) -> tuple[str, Advice] | None:
    """The attribute with the most tensors, each of which a spawned worker gets as a descriptor."""
    tensor = sys.modules["torch"].Tensor
    held = [node for node in evidence.nodes if issubclass(type(node.value), tensor)]
    anchors = collections.Counter(graph.public_holder(node).anchor() for node in held)
    for anchor, count in anchors.most_common(1):
        if count > _MOST_LINES:
            return anchor.path, _fix([[anchor]], evidence)
    return None


# After fewer samples, it may still be a pool or an `lru_cache` of the usual size that is filling.
_ENOUGH_SAMPLES = 300
# Below this, what the allocator keeps for itself could explain it.
_LEAST_BYTES = 8 * 10**6

_FIX = no_fix(
    "Bound what a worker keeps. Close each file after its sample, or open files and HDF5 datasets "
    "(each has a chunk cache) in a lazyres.pool. Give a cache a size, as functools.lru_cache does."
)


def find_growing(evidence: Evidence) -> Iterator[Finding]:
    if found := next(filter(_is_certain, _all(evidence)), None):
        yield from _judged(found, evidence)


def doubts(evidence: Evidence) -> Iterator[str]:
    if (every := _all(evidence)) and not any(map(_is_certain, every)):
        yield from (f"{f.message} It may also level off." for f in _judged(every[0], evidence))


def _all(evidence: Evidence) -> list[Growth]:
    return [each for _, outcome in evidence.trials.outcomes() for each in outcome.all(Growth)]


def _is_certain(found: Growth) -> bool:
    is_much = found.total.memory >= LARGE or found.total.files >= found.file_limit / 2
    return is_much or found.samples >= _ENOUGH_SAMPLES


def _judged(found: Growth, evidence: Evidence) -> Iterator[Finding]:
    samples, length, total, rate, limit, path = found
    workers = getattr(evidence.loader, "num_workers", 0) or evidence.plan.num_workers
    files = rate.files * (length or math.inf) / workers
    if rate.files > 0 and files >= limit:
        count = f"{files:.0f} in an epoch" if length else "ever more"
        message = (
            f"A worker opened {total.files:.0f} files in {samples} samples and kept them. At that "
            f"rate each has {count}, and fails at a limit of {limit}."
        )
        yield finding("worker-error", path, message, _FIX)
    elif total.memory >= (_LEAST_BYTES if length else LARGE):
        message = (
            f"A worker's memory grew by {format_size(total.memory)} in {samples} samples, and "
            f"still by {format_size(rate.memory)} with each."
        )
        if length is not None:
            size = format_size(rate.memory * length)
            message += f" At that rate the workers take {size} in an epoch of {length} samples."
        if length is None or rate.memory * length >= LARGE:
            yield finding("large-object", path, message, _FIX)
