"""The random generators that a dataset holds, and their states."""

from __future__ import annotations

import random
import sys
from typing import Any

from lazyres.core.cell import Cell
from lazyres.diagnose import fixes
from lazyres.diagnose.inspection import graph
from lazyres.diagnose.inspection.graph import Node
from lazyres.diagnose.reading.fingerprint import Fingerprinter

_OBJECTS, _WIDTH = 2000, 32  # the search runs after each sample


def seeded_by_worker(value: Any) -> str | None:
    """Source for a generator like `value` with each worker's own seed. None for other objects."""
    numpy, torch, kind = sys.modules["numpy"], sys.modules["torch"], type(value)
    if issubclass(kind, numpy.random.Generator):
        return "np.random.default_rng(torch.initial_seed())"
    # The loader seeds the three global generators itself.
    if issubclass(kind, numpy.random.RandomState) and value is not numpy.random.mtrand._rand:
        return "np.random.RandomState(torch.initial_seed() % 2**32)"
    if torch.Generator in kind.__mro__ and value is not torch.default_generator:
        return "torch.Generator().manual_seed(torch.initial_seed())"
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return None if value is vars(random)["_inst"] else "random.Random(torch.initial_seed())"
    return None


def held(dataset: object) -> list[Node]:
    """The generators near the top of a dataset, those that its fields have built included."""
    found = []
    for node in graph.walk(dataset, _OBJECTS, seeded_by_worker, _WIDTH):
        found.append(node)
        for name, cell in graph.attributes(node.value):
            if type(cell) is Cell:
                current = [slot.current for _, slot in cell.all_slots() if slot.current]
                found += [Node(built.value, name, "attribute", node) for built in current[:1]]
    return [node for node in found if seeded_by_worker(node.value)]


def fix(node: Node) -> str:
    field = fixes.lazily(str(seeded_by_worker(node.value)))
    return fixes.declare(
        node, field, "Build it in each worker, from the seed that the loader gives it:"
    )


def state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return Fingerprinter().digest(repr(generator.getstate()))
    if hasattr(generator, "bit_generator"):
        return Fingerprinter().digest(generator.bit_generator.state)
    return Fingerprinter().digest(generator.get_state())
