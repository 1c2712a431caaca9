"""A stream without workers, which would draw from the training loop's generators."""

from collections.abc import Callable, Iterator
from typing import Any

from lazyres.loading.rng import GlobalRngState, Seed


def with_own_draws(start: Callable[[], Iterator[Any]], seed: Seed) -> Iterator[Any]:
    """The batches, with the global generators in a state of their own while each is made."""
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
