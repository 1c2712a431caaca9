"""The modules of Lightning that iterate over a training loader. This does not import it."""

import traceback
from typing import Any


def calling_trainer() -> Any:
    """The `Trainer` that is asking for its training loader's iterator. None for other callers."""
    is_its_loader = False
    for frame, _ in traceback.walk_stack(None):
        module = str(frame.f_globals.get("__name__"))
        is_its_loader |= module.endswith(".utilities.combined_loader")
        if is_its_loader and module.endswith(".loops.fit_loop"):
            trainer = frame.f_locals["self"].trainer
            return trainer if trainer.training else None  # and not validating
    return None
