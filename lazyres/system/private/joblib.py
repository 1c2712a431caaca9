"""joblib's private names."""

import inspect
from typing import Any


def is_array_wrapper(module: str) -> bool:
    """Whether a pickle that names this module has raw arrays between its opcodes."""
    return module.endswith("joblib.numpy_pickle")  # scikit-learn once had a copy of its own


def unpickler_for(file: Any) -> Any:
    """What `joblib.load` uses, which itself has no way to choose a device or an encoding."""
    from joblib.numpy_pickle import NumpyUnpickler

    option = "ensure_native_byte_order"  # since joblib 1.5
    options = {option: True} if option in inspect.signature(NumpyUnpickler).parameters else {}
    return NumpyUnpickler("", file, **options)
