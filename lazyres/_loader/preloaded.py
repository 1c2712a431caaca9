"""The last module that the loader's forkserver imports. Nothing else may import it."""

import gc
import os
import sys

import numpy as np
import torch


def _reseed() -> None:
    """A script may draw as a worker imports it, before torch's loop seeds these generators."""
    np.random.seed()
    torch.default_generator.seed()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reseed)
gc.freeze()  # or a worker's first collection would copy the pages of all that is imported
gc.enable()
