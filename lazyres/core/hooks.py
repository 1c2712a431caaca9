"""Where the layers above tell the core what it must not know itself. Each hook is set once."""

import contextlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

#: Entered before a lock that is held during a build. Set by the layer that makes samples take
#: turns: one that gave up its turn with the lock would block the next for good.
no_yield: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
#: Lets the other samples run during its block, unless this one holds a lock. Set by the same layer.
waiting_if_safe: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
#: Is told each value that a field builds. Set by the same layer, for `reseed`.
built: Callable[[Any], None] = lambda value: None  # noqa: E731
#: The sample of a concurrent batch that this thread runs, if any. Set by the same layer.
current_sample: Callable[[], Any] = lambda: None  # noqa: E731
#: Where that layer keeps the sample. It is made here, since a field that is built before that layer
#: is imported must still notice when a sample reads it.
context_sample: ContextVar[Any] = ContextVar("lazyres_sample", default=None)
#: Has a function run before the concurrent batch is handed over. Set by the same layer.
after_batch: Callable[[Callable[[], None]], bool] = lambda chore: False  # noqa: E731

# The others are set by `lazyres.libraries`, which importing any part of the package runs.

#: Describes this process if it is a loader's worker, with `id` and `num_workers`. Else gives None.
worker_info: Callable[[], Any]
#: Whether a loader's running worker processes have a copy of this dataset.
is_in_workers: Callable[[object], bool]
#: Types that a process can open only once, so that its threads must share a field's value.
process_wide_types: Callable[[], tuple[type, ...]]
#: Whether samples can use this value at the same time, as it has no position and cannot change.
is_stateless: Callable[[Any], bool]
#: Whether this value has rows and a `shape`.
is_array: Callable[[Any], bool]
#: Whether this is an array or a table that holds no handle.
is_bulk_data: Callable[[Any], bool]
#: Whether this is an array that maps a file.
is_mapped: Callable[[Any], bool]
#: Whether this is a client that pickles and has no `close`, but that a fork must not share.
is_client: Callable[[Any], bool]
#: Whether two samples must not use this value at the same time. It also takes the owner's id.
holds_connection: Callable[[Any, int], bool]
#: Whether `holds_connection` could ever be true of this value.
may_hold_connection: Callable[[Any], bool]
#: Each is called once in a forked child, with the objects found in its parent's field values.
release_inherited: list[Callable[[Iterable[Any]], None]]
