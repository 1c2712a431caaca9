"""Noticing which part of a `ConcatDataset` a sample reads.

It may have thousands, each with transforms and generators of its own. A sample can change only
those of the parts that it reads, so no others need to be seeded or watched.
"""

from typing import Any

from torch.utils.data import ConcatDataset

from lazyres.scheduling.waits import notice_part

_FEW_PARTS = 8


class Parts(list[Any]):
    """Stands in for `ConcatDataset.datasets`. Its pickle and its copies are plain lists."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if not isinstance(index, slice):
            notice_part(part)
        return part

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def has_many_parts(dataset: Any) -> bool:
    if ConcatDataset not in type(dataset).__mro__:
        return False
    parts = vars(dataset).get("datasets")
    return type(parts) in (list, Parts) and len(parts) > _FEW_PARTS


def follow_parts(dataset: ConcatDataset[Any]) -> None:
    if type(dataset.datasets) is not Parts:
        dataset.datasets = Parts(dataset.datasets)
