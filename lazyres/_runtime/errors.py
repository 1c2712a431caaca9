"""Warnings that would otherwise come with every sample.

The library's own error, and notes on other people's.
"""

import contextlib
import functools

from lazyres._runtime.scopes import logger
from lazyres._stored import public


@public
class ResourceError(RuntimeError):
    """A field could not be built, or a handle cannot be made safe for workers.

    Example:
        try:
            lazyres.adopt(dataset)
        except lazyres.ResourceError as error:
            print(error)  # it shows the field to declare
    """


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, also on Python 3.10, and never the same note twice."""
    with contextlib.suppress(AttributeError, TypeError):
        notes = vars(error).setdefault("__notes__", [])
        if note not in notes:
            notes.append(note)


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process or the parent that forked it has logged the same."""
    logger.warning(message)
