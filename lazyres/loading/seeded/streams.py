"""A stream's draws in a process group."""

import dis
import itertools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch.utils.data import IterableDataset

from lazyres.loading.isolation.search import search
from lazyres.loading.rng import GlobalRngState, Seed
from lazyres.loading.seeded import ranks

_SHUFFLES = "shuffle", "permutation", "randperm", "sample"
_LOOKUPS = "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"


def needs_common_seed(dataset: Any) -> bool:
    """Whether the stream shuffles with a global generator, and takes a share by rank.

    If it shuffles first, the shares fit together only when all ranks have the same seed.
    """
    found = search(dataset)
    streams = [held.value for held in found.holders if isinstance(held.value, IterableDataset)]
    functions = found.functions
    names = [name for function in functions for name in function.co_names]
    takes_a_share = ranks.names_a_rank(names) or any(map(ranks.knows_its_rank, streams))
    return takes_a_share and any(map(_shuffles_globally, functions))


def _shuffles_globally(function: CodeType) -> bool:
    """`np.random.shuffle(keys)` does. `rng.shuffle(keys)` and `randperm(n, generator=g)` do not."""
    has_generator = ("generator",) in function.co_consts
    for before, step in itertools.pairwise(dis.get_instructions(function)):
        if step.opname not in _LOOKUPS or step.argval not in _SHUFFLES:
            continue
        if step.argval == "randperm" and has_generator:
            continue
        if "LOAD_GLOBAL" in (before.opname, step.opname) or before.argval in ("random", "torch"):
            return True
    inner = [constant for constant in function.co_consts if isinstance(constant, CodeType)]
    return any(map(_shuffles_globally, inner))


def with_own_draws(start: Callable[[], Iterator[Any]], seed: Seed) -> Iterator[Any]:
    """The batches of a stream without workers, which would draw from the loop's generators."""
    rng = GlobalRngState()
    inside = None
    while True:
        outside = rng.save()
        try:
            if inside is None:
                rng.start(seed)
                batches = start()
            else:
                rng.restore(inside)
            batch = next(batches)
            inside = rng.save()
        except StopIteration:
            return
        finally:
            rng.restore(outside)
        yield batch
