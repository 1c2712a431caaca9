"""What `check` takes from a DataLoader, and fixes that make the same loader with one change."""

import inspect
import multiprocessing
from typing import Any

from lazyres.diagnose.advice import Advice, Fix, no_fix
from lazyres.retrofit.objects import ATOMS
from lazyres.system import gevent

# They are passed on in another form, or follow from the others.
_DERIVED = ("dataset", "batch_size", "sampler", "batch_sampler", "multiprocessing_context")


def is_loader(value: object) -> bool:
    return any(base.__name__ == "DataLoader" for base in type(value).__mro__)


def is_ours(loader: Any) -> bool:
    return hasattr(loader, "worker_type")


def seed_of(loader: Any) -> int | None:
    return getattr(loader, "_lazyres_seed", None)


def start_method(loader: Any) -> str:
    if loader.multiprocessing_context is not None:
        return str(loader.multiprocessing_context.get_start_method())
    # Without `allow_none`, asking would fix the default, and `set_start_method` would then raise.
    default = multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_start_method(allow_none=True) or default


def uses_threads(loader: Any) -> bool:
    worker_type = getattr(loader, "worker_type", None)
    processes_fail = gevent.is_patched("socket") or multiprocessing.current_process().daemon
    return worker_type == "thread" or (worker_type == "auto" and processes_fail)


def arguments(loader: Any, **changes: object) -> str:
    """The source of the arguments that make `loader` again. A change to None leaves one out."""
    given = {} if loader is None else _settings(loader)
    given.setdefault("num_workers", "2")
    given.update({name: repr(value) for name, value in changes.items()})
    kept = [f"{name}={text}" for name, text in given.items() if changes.get(name, text) is not None]
    return ", ".join(["dataset", *kept])


def _settings(loader: Any) -> dict[str, str]:
    import torch.utils.data as data

    from lazyres.loading.loader import DataLoader

    if loader.batch_size is None and loader.batch_sampler is not None:
        given = {"batch_sampler": "loader.batch_sampler"}
    else:
        given = {"batch_size": repr(loader.batch_size)}
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        if not is_stream and type(loader.sampler) is not data.SequentialSampler:
            given["sampler"] = "loader.sampler"
    if loader.multiprocessing_context is not None:
        given["multiprocessing_context"] = repr(start_method(loader))
    if seed_of(loader) is not None:
        given["seed"] = repr(seed_of(loader))
    implied = {"collate_fn": (data.default_collate, data.default_convert), "prefetch_factor": (2,)}
    for kind in (data.DataLoader, DataLoader):
        for name, parameter in inspect.signature(kind.__init__).parameters.items():
            value = vars(loader).get(name, parameter.default)
            if name not in _DERIVED and value not in (parameter.default, *implied.get(name, ())):
                given[name] = repr(value) if type(value) in ATOMS else f"loader.{name}"
    return given


def is_plain(loader: Any) -> bool:
    """Whether `lazyres.DataLoader` can take its place without losing what a subclass adds."""
    return loader is None or type(loader).__module__.startswith(("torch.", "lazyres."))


def changed(fix: Fix, loader: Any, **changes: object) -> Advice:
    advice = fix(arguments=arguments(loader, **changes))
    if is_plain(loader):
        return advice
    return no_fix(f"This would do, but it drops what {type(loader).__name__} adds:", advice)


def with_threads(loader: Any) -> Advice:
    return changed(Fix.THREADS, loader, worker_type="thread", multiprocessing_context=None)


def with_spawn(loader: Any) -> Advice:
    return changed(Fix.SPAWN, loader, multiprocessing_context="spawn")
