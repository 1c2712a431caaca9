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
    trusted: Argument[bool] = False,
) -> LazyResource[PickleDict]:
    """A field whose value is the dict in a pickle, joblib or `torch.save` file, read-only.

        labels = lazyres.pickle_dict("labels.pkl")

    The first use converts the file into `cache_dir`, and all workers and ranks share that copy.
    `path_or_url` is the file. `storage_options` and `hedge` are as for `object_store`.

    A remote file, and any `torch.save` file, may hold only plain data, NumPy's and torch's types,
    and what `torch.serialization.add_safe_globals` allows. `trusted=True` lifts that, and lets the
    file run code. A local pickle loads as with `pickle.load`.
    """
    return builtin_field(_open, path_or_url, cache_dir, with_hedge(storage_options, hedge), trusted)


def _open(*arguments: Any) -> PickleDict:
    from lazyres.fields.pickles.mapping import PickleDict  # imports NumPy

    return PickleDict(*arguments)
