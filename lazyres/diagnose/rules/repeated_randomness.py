"""`repeated-randomness`: a held generator that gives every worker the same numbers."""

from __future__ import annotations

from collections.abc import Iterator

from lazyres.diagnose.inspection import code
from lazyres.diagnose.inspection.graph import Node
from lazyres.diagnose.reading import generators
from lazyres.diagnose.reading.outcome import Trials
from lazyres.diagnose.reading.reader import Reading
from lazyres.diagnose.report import Finding

_MESSAGE = (
    "Every worker draws the same numbers from this generator, and again in each epoch. The loader "
    "seeds only the global generators of random, NumPy and torch."
)
_ENTRIES = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward"}
_RESEEDING = {"seed", "manual_seed", "initial_seed", "get_worker_info", "shard", "set_state"}


def find(trials: Trials) -> Iterator[Finding]:
    """From the states that real workers went through."""
    for readings in trials.readings().values():
        for path, fix in readings[0].fixes.items() if len(readings) > 1 else ():
            common = set.intersection(*(set(r.states.get(path, ())) for r in readings))
            if _is_repeated(common, path, readings[0]):
                yield Finding("repeated-randomness", path, _MESSAGE, fix)


def _is_repeated(common: set[str], path: str, reading: Reading) -> bool:
    if reading.streams:
        # One draw at the start is the shuffle that all workers must agree on before they split.
        return len(common) > 1
    # One that is unused, or seeded from the index, ends every pass in the same state.
    return bool(common) and len(set(reading.final_states.get(path, ()))) > 1


def suspect(nodes: list[Node]) -> Iterator[Finding]:
    """From the code alone, for when no workers run: it is used for samples and never reseeded."""
    held = [node for node in nodes if generators.seeded_by_worker(node.value)]
    names = code.names_reached({type(node.value) for node in nodes} if held else set(), _ENTRIES)
    if _RESEEDING.isdisjoint(names.loaded | names.globals):
        for node in held:
            name = str(node.anchor().key).rpartition(".")[2]
            if name in (names.loaded | names.globals) - names.stored:
                yield Finding("repeated-randomness", node.path, _MESSAGE, generators.fix(node))
