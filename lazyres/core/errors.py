"""The library's own error, and notes on other people's."""

import contextlib


class ResourceError(RuntimeError):
    """A field could not be built, or a handle cannot be made safe for workers.

    Example:
        try:
            lazyres.adopt(dataset)
        except lazyres.ResourceError as error:
            print(error)  # it shows the field to declare
    """

    __module__ = "lazyres"


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, also on Python 3.10, and never the same note twice."""
    with contextlib.suppress(AttributeError, TypeError):
        notes = vars(error).setdefault("__notes__", [])
        if note not in notes:
            notes.append(note)
