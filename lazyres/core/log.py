"""Warnings that would otherwise come with every sample."""

import functools

from lazyres.core.worker import logger


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process or the parent that forked it has logged the same."""
    logger.warning(message)
