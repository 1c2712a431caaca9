"""`pickle_dict`: a big pickled dict, converted once into a file that every worker maps."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lazyres._fields.builtin import Argument, builtin_field
from lazyres._fields.resource import LazyResource
from lazyres._stored import stored

if TYPE_CHECKING:
    from lazyres._formats.dicts.lookups import PickleDict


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
    return builtin_field(open_pickle_dict, path_or_url, cache_dir, storage_options, trusted, hedge)


@stored
def open_pickle_dict(*arguments: Any) -> PickleDict:
    # Imported here, so that declaring the field does not import NumPy.
    from lazyres._formats.dicts.lookups import PickleDict

    return PickleDict(*arguments)
