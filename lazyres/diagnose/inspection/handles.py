"""`retrofit`'s knowledge of handles, as a check's child needs it."""

from __future__ import annotations

from lazyres.diagnose.sandbox.isolation import callers_streams
from lazyres.retrofit.handles import Handle, recognise

__all__ = ["Handle", "handle_of"]


def handle_of(value: object) -> Handle | None:
    if any(value is stream for stream in callers_streams):
        return None
    try:
        return recognise(value)
    except Exception:  # half built, or a mock that has only the class
        return None
