"""`LazyDataset`. It has a module to itself because `LazyMixin` must not import torch."""

from __future__ import annotations

from typing import TypeVar

from torch.utils.data import Dataset

from lazyres.loading.mixin import LazyMixin

T_co = TypeVar("T_co", covariant=True)


class LazyDataset(LazyMixin, Dataset[T_co]):
    """A map-style `Dataset` with faithful errors. For a stream, mix in `LazyMixin`."""
