"""joblib's private names."""

import inspect
from collections.abc import Callable
from typing import Any


def is_array_wrapper(module: str) -> bool:
    """Whether a pickle that names this module has raw arrays between its opcodes."""
    return module.endswith("joblib.numpy_pickle")  # scikit-learn once had a copy of its own


def array_wrapper(name: str, load_pickle: Callable[[Any], Any]) -> type | None:
    """For that name of the module: a wrapper that reads arrays of objects with `load_pickle`.

    Before release 1.6, joblib's own gives them to `pickle.load`, past any `find_class`.
    """
    from joblib.numpy_pickle import NumpyArrayWrapper

    class Wrapper(NumpyArrayWrapper):  # type: ignore[misc]
        def __setstate__(self, state: dict[str, Any]) -> None:
            # A file that replaced a method would be handed the unpickler.
            for key, value in state.items():
                if not hasattr(Wrapper, key):
                    setattr(self, key, value)

        def read_array(self, unpickler: Any, *options: Any) -> Any:
            if self.dtype.hasobject:
                return load_pickle(unpickler.file_handle)
            return super().read_array(unpickler, *options)

    return Wrapper if name == NumpyArrayWrapper.__name__ else None


def unpickler_for(file: Any) -> Any:
    """What `joblib.load` uses, which itself has no way to choose a device or an encoding."""
    from joblib.numpy_pickle import NumpyUnpickler

    option = "ensure_native_byte_order"  # since joblib 1.5
    options = {option: True} if option in inspect.signature(NumpyUnpickler).parameters else {}
    return NumpyUnpickler("", file, **options)
