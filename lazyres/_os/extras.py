"""Optional libraries, imported at first use."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a backend, or say what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or package).partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed. Install lazyres with its extra, "
            f"lazyres[{extra}], or run: pip install {package}",
            name=package,
        ) from None
