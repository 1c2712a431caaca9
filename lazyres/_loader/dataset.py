"""`LazyDataset`. It has a module to itself because `LazyMixin` must not import torch."""

from typing import TypeVar

from torch.utils.data import Dataset

from lazyres._loader.mixin import LazyMixin
from lazyres._stored import public

T_co = TypeVar("T_co", covariant=True)


@public
class LazyDataset(LazyMixin, Dataset[T_co]):
    """A map-style `Dataset` with `LazyMixin`. For a stream, mix that into an `IterableDataset`.

    Example:
        class Features(lazyres.LazyDataset):
            rows = lazyres.h5_array("features.h5", "x")

            def __getitem__(self, i):
                return self.rows[i]
    """
