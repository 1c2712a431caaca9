"""How the worker processes of `lazyres.DataLoader` start and end."""

import multiprocessing
from typing import Any

from torch.utils import data

from lazyres._objects.pickling import pickled_by_value


def prepare_workers(proxy: Any) -> None:
    """Change what torch's iterator starts its workers with. `proxy` stands for the loader."""
    context = proxy.multiprocessing_context or multiprocessing
    # torch's iterator inspects a DataPipe, so it must get the real one.
    is_datapipe = isinstance(proxy.dataset, data.IterDataPipe | data.MapDataPipe)
    if context.get_start_method() != "fork" and not is_datapipe:
        proxy.dataset, proxy.collate_fn, proxy.worker_init_fn = pickled_by_value(
            proxy.dataset, proxy.collate_fn, proxy.worker_init_fn
        )
