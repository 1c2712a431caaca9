"""What depends on the operating system, on the interpreter, and on what is installed."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import an optional library. If it is missing, the error names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        missing_package = (error.name or package).partition(".")[0]
        if missing_package != package:
            raise  # the library is there, and one of its own imports is not
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed. Install lazyres with its extra, "
            f"lazyres[{extra}], or run: pip install {package}",
            name=package,
        ) from None
