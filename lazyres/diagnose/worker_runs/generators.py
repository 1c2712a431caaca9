"""The random generators that a dataset holds, and their states."""

import random
import sys
from typing import Any

from lazyres.diagnose.worker_runs.fingerprint import Fingerprinter
from lazyres.system.private.python import global_random


def is_own_generator(value: Any) -> bool:
    """Whether `value` is a random generator, other than the three that the loader seeds."""
    from lazyres.system.private.numpy import global_random_state  # it imports NumPy

    numpy, torch, kind = sys.modules["numpy"], sys.modules["torch"], type(value)
    seeded = (global_random(), global_random_state(), torch.default_generator)
    if issubclass(kind, random.SystemRandom) or any(value is other for other in seeded):
        return False
    kinds = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
    return any(base in kinds for base in kind.__mro__)


def state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return str(hash(generator.getstate()[1]))  # numbers hash alike in every process
    if hasattr(generator, "bit_generator"):
        return Fingerprinter().digest(generator.bit_generator.state)
    return Fingerprinter().digest(generator.get_state())


def seed_globals(seed: int) -> None:
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def global_states() -> list[str]:
    import torch

    from lazyres.system.private.numpy import global_random_state

    return list(map(state, (global_random(), global_random_state(), torch.default_generator)))
