"""What gevent has patched in this process. gevent itself is never imported."""

import importlib
import sys
from typing import Any


def is_patched(*modules: str) -> bool:
    """Whether gevent has patched any of these modules."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and any(map(monkey.is_module_patched, modules))


def unpatched(module: str, name: str) -> Any:
    """The original of a function whose patched version would let other greenlets run."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None:
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


def mend_ssl_imports() -> None:
    """Mend libraries that were imported before gevent patched `ssl`, as with gunicorn's --preload.

    They hold on to the unpatched `SSLContext`, which recurses for ever when an option is set.
    """
    if not is_patched("ssl"):
        return
    for name in ("botocore.httpsession", "urllib3.util.ssl_"):
        if name in sys.modules:
            vars(sys.modules[name])["SSLContext"] = sys.modules["ssl"].SSLContext
