"""xarray's private names."""

from typing import Any


def has_open_file(manager: Any) -> bool:
    """Of a `CachingFileManager`, whose cache holds the open files of the whole process."""
    return manager._key in manager._cache
