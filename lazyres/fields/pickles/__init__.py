"""`pickle_dict`: a big pickled dict, converted once into a file that every worker maps."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lazyres.core.resource import LazyResource
from lazyres.fields.builtin import Argument, builtin_field, with_hedge

if TYPE_CHECKING:
    from lazyres.fields.pickles.mapping import PickleDict

__all__ = ["pickle_dict"]


def pickle_dict(
    path_or_url: Argument[str | os.PathLike[str]],
    *,
    cache_dir: Argument[str | os.PathLike[str] | None] = None,
    storage_options: Argument[Mapping[str, Any] | None] = None,
    hedge: Argument[bool] = True,
) -> LazyResource[PickleDict]:
    """A field whose value is the dict in a pickle, joblib or `torch.save` file, read-only.

        labels = lazyres.pickle_dict("labels.pkl")

    The first use converts the file into `cache_dir`, and all workers and ranks share that copy.
    Loading a pickle runs code, so the file must be trusted. `hedge` is as for `object_store`.
    `path_or_url` is the file, and `storage_options` are the options of `object_store` for a URL.
    """
    return builtin_field(_open, path_or_url, cache_dir, with_hedge(storage_options, hedge))


def _open(*arguments: Any) -> PickleDict:
    from lazyres.fields.pickles.mapping import PickleDict  # imports NumPy

    return PickleDict(*arguments)
