"""What the subcommands share: exit statuses, options and errors."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

CLEAN, FINDINGS, COULD_NOT_RUN = 0, 1, 2


class UsageError(Exception):
    """A mistake that its message explains, so no traceback is shown."""


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in names}


@contextlib.contextmanager
def explained(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UsageError(error) from None
