"""`large-object`: data that each worker would copy, build, or keep from one sample to the next.

Files that are kept open from sample to sample are measured with the memory. They are a
`worker-error`, which is what they end in.
"""

import ast
import collections
import inspect
import math
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import NamedTuple

from lazyres._check import advice, graph
from lazyres._check.advice import Fix, no_fix
from lazyres._check.evidence import Evidence
from lazyres._check.measures import Growth
from lazyres._check.memory_use import (
    LARGE_BYTES,
    SizeEstimator,
    data_pieces,
    item_budget,
    large_field_values,
)
from lazyres._check.report import Advice, Finding, finding, listed
from lazyres._objects import code
from lazyres._objects.walk import ATOMS, Node
from lazyres._runtime.sizes import format_size

# Any other subclass would lose its methods and attributes in `share`.
_SHAREABLE = (list, tuple, dict, collections.OrderedDict, collections.defaultdict)
_CHANGING_METHODS = {
    *("append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse"),
    *("update", "setdefault", "move_to_end"),
}
# Nobody would paste a longer fix.
_MOST_LINES = 12
# So few tensors are not what uses up a process's descriptors.
_FEW_TENSORS = 12
# After fewer samples, it may still be a pool or an `lru_cache` of the usual size that is filling.
_ENOUGH_SAMPLES = 300
# Bytes. Below this, what the allocator keeps for itself could explain the growth.
_LEAST_GROWTH = 8 * 10**6

_COPIED = (
    "each worker gets a copy: by pickle under spawn and forkserver, and page by page under fork, "
    "as reading changes reference counts."
)
_SHARE_BY_HAND = no_fix(
    "Where the data is loaded, keep it in a form that workers share: lists and dicts in "
    'lazyres.share, a table as lazyres.share(frame.to_dict("records")), numbers in a tensor or a '
    "memmap. What is shared is read-only. Loading it in each worker saves nothing."
)
_BOUND_GROWTH = no_fix(
    "Bound what a worker keeps. Close each file after its sample, or open files and HDF5 datasets "
    "(each has a chunk cache) in a lazyres.pool. Give a cache a size, as functools.lru_cache does."
)


class _DataPiece(NamedTuple):
    """A container, array or table of the dataset's."""

    #: One for each name that it has: ImageFolder's `samples` is also its `imgs`.
    aliases: list[Node]
    size: float = 0

    @property
    def node(self) -> Node:
        return self.aliases[0]


def find_large_object(evidence: Evidence) -> Iterator[Finding]:
    if evidence.starts_no_processes:
        return

    def is_copied(array: object, node: Node) -> bool:
        return _is_pickled(array, node, evidence)

    all_aliases = _aliases_of_pieces(evidence.nodes)
    budget = item_budget(len(all_aliases))
    small_pieces = []
    together = SizeEstimator(is_copied)
    total = 0.0
    for aliases in all_aliases:
        # Each is also measured alone: a list and an index of the same rows each keep all alive.
        piece = _DataPiece(aliases, SizeEstimator(is_copied).size_of(aliases[0], budget))
        if piece.size >= LARGE_BYTES:
            fix = _sharing_fix([piece], evidence)
            yield finding("large-object", piece.node.path, _describe(piece), fix)
        else:
            total += together.size_of(piece.node, budget)
            small_pieces.append(piece)
    if total >= LARGE_BYTES:
        yield _large_in_total(total, small_pieces, evidence)
    yield from _large_fields(large_field_values(evidence.nodes))


def find_large_field(evidence: Evidence) -> Iterator[Finding]:
    """Find the large values that fields have built in workers."""
    sizes: dict[str, float] = {}
    for readings in evidence.trials.readings().values():
        for reading in readings:
            sizes |= reading.large_fields
    return _large_fields(sizes)


def most_tensors(evidence: Evidence) -> tuple[str, Advice] | None:
    """Return the path and the fix of the attribute with the most tensors, if those are many."""
    tensors = [
        node for node in evidence.nodes if code.is_subclass(type(node.value), "torch", "Tensor")
    ]
    counts = collections.Counter(graph.public_holder(node).anchor() for node in tensors)
    for anchor, count in counts.most_common(1):
        if count > _FEW_TENSORS:
            return anchor.path, _sharing_fix([_DataPiece([anchor])], evidence)
    return None


def _aliases_of_pieces(nodes: list[Node]) -> list[list[Node]]:
    seen: set[int] = set()
    by_id: dict[int, list[Node]] = {}
    for root in nodes:
        if root.edge in ("root", "variable", "class"):
            for node in data_pieces(root, seen):
                by_id.setdefault(id(node.value), []).append(node)
    return list(by_id.values())


def _is_pickled(array: object, node: Node, evidence: Evidence) -> bool:
    """Whether an array of numbers is copied into the dataset's pickle."""
    # A memmap counts even in a check of fork alone, since any pickle would read the whole file.
    always_counts = _is_memmap(array) and evidence.loader is None
    if not (evidence.with_pickling or always_counts) or not advice.is_on_instance(node):
        return False
    # The tester's `bulk` has no polars tables, and is incomplete if the pickling failed.
    tester = evidence.tester
    if id(evidence.dataset) in tester.failed or _is_of_polars(array):
        return True
    return any(id(step.value) in tester.bulk for step in node.lineage())


def _is_memmap(value: object) -> bool:
    return issubclass(type(value), sys.modules["numpy"].memmap)


def _is_of_polars(value: object) -> bool:
    return "polars" in code.packages_of(type(value))


def _describe(piece: _DataPiece) -> str:
    value = piece.node.value
    kind = type(value)
    start = f"This {kind.__name__} takes about {format_size(piece.size)}"
    if _is_memmap(value):
        return f"{start}. It pickles its contents, so each spawn or forkserver worker gets a copy."
    is_numbers = hasattr(kind, "__array_interface__") and value.dtype != object
    if is_numbers or kind in ATOMS or _is_of_polars(value):
        return f"{start}, and each spawn or forkserver worker gets a copy."
    return f"{start}, and {_COPIED}"


def _large_in_total(total: float, pieces: list[_DataPiece], evidence: Evidence) -> Finding:
    pieces = sorted(pieces, key=lambda piece: -piece.size)
    least_worth_fixing = pieces[0].size / 20
    pieces = [piece for piece in pieces if piece.size >= least_worth_fixing]
    largest = listed(f"{piece.node.path} ({format_size(piece.size)})" for piece in pieces[:3])
    message = (
        f"Its parts take about {format_size(total)} together, and {_COPIED} The largest are "
        f"{largest}."
    )
    common_holder = "dataset"
    for first, *others in zip(*(piece.node.lineage() for piece in pieces), strict=False):
        if all(other is first for other in others):
            common_holder = first.path
    return finding("large-object", common_holder, message, _sharing_fix(pieces, evidence))


def _large_fields(sizes: dict[str, float]) -> Iterator[Finding]:
    for path, size in sizes.items():
        message = f"This field's value takes about {format_size(size)}, and each worker builds one."
        yield finding("large-object", path, message, _SHARE_BY_HAND)


def _sharing_fix(pieces: list[_DataPiece], evidence: Evidence) -> Advice:
    handles = [graph.handle_of(piece.node.value) for piece in pieces]
    if handles[0] and all(handle and handle.reopenable for handle in handles):  # such as memmaps
        return advice.handle_fix(pieces[0].node, handles[0])
    if len(pieces) > _MOST_LINES:
        return _SHARE_BY_HAND
    lines = []
    for piece in pieces:
        if not all(_can_share(node, evidence) for node in piece.aliases):
            return _SHARE_BY_HAND
        targets = [str(advice.assignment_target(node)) for node in piece.aliases]
        lines.append(f"{' = '.join(targets)} = lazyres.share({targets[0]})")
    return Fix.SHARE(assignments="\n".join(lines))


def _can_share(node: Node, evidence: Evidence) -> bool:
    """Whether a read-only copy can take the place of this container."""
    if type(node.value) not in _SHAREABLE or id(node.value) in evidence.tester.failed:
        return False
    if advice.assignment_target(node) is None:
        return False
    anchor = node.anchor()
    owner: type = type(anchor.parent.value) if anchor.parent else object
    # A method that fills it for `__init__` has run by now. A `shuffle` for between epochs has not.
    still_to_run = set(code.methods(owner)) - set(code.methods_reached(owner, code.PARENT_ONLY))
    still_to_run.update(code.methods_reached(owner, (*code.ENTRY_METHODS, "set_epoch")))
    return not any(_changes_in_place(method, anchor.name) for method in still_to_run)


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


def find_growth(evidence: Evidence) -> Iterator[Finding]:
    """Find memory or open files that grow with each sample."""
    growth = next(filter(_is_certain, _growths(evidence)), None)
    if growth:
        yield from _judge_growth(growth, evidence)


def notes_on_growth(evidence: Evidence) -> Iterator[str]:
    """Describe a growth that was followed for too few samples to be a finding."""
    growths = _growths(evidence)
    if growths and not any(map(_is_certain, growths)):
        for doubtful in _judge_growth(growths[0], evidence):
            yield f"{doubtful.message} It may also level off."


def _growths(evidence: Evidence) -> list[Growth]:
    return [growth for _, outcome in evidence.trials.outcomes() for growth in outcome.all(Growth)]


def _is_certain(growth: Growth) -> bool:
    is_much = growth.total.memory >= LARGE_BYTES or growth.total.files >= growth.file_limit / 2
    return is_much or growth.samples >= _ENOUGH_SAMPLES


def _judge_growth(growth: Growth, evidence: Evidence) -> Iterator[Finding]:
    samples, length, total, rate, file_limit, path = growth
    workers = getattr(evidence.loader, "num_workers", 0) or evidence.plan.num_workers
    files_in_epoch = rate.files * (length or math.inf) / workers
    if rate.files > 0 and files_in_epoch >= file_limit:
        count = f"{files_in_epoch:.0f} in an epoch" if length else "ever more"
        message = (
            f"A worker opened {total.files:.0f} files in {samples} samples and kept them. At that "
            f"rate each has {count}, and fails at a limit of {file_limit}."
        )
        yield finding("worker-error", path, message, _BOUND_GROWTH)
        return
    message = (
        f"A worker's memory grew by {format_size(total.memory)} in {samples} samples, and "
        f"still by {format_size(rate.memory)} with each."
    )
    if length is None:
        is_large = total.memory >= LARGE_BYTES
    else:
        in_epoch = rate.memory * length
        is_large = total.memory >= _LEAST_GROWTH and in_epoch >= LARGE_BYTES
        size = format_size(in_epoch)
        message += f" At that rate the workers take {size} in an epoch of {length} samples."
    if is_large:
        yield finding("large-object", path, message, _BOUND_GROWTH)
