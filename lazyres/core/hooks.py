"""Where the layers above tell the core what it must not know itself. Each hook is set once."""

import contextlib
from collections.abc import Callable, Iterable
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

# The others are set by `lazyres.libraries`, which importing any part of the package runs.

#: Describes this process if it is a loader's worker, with `id` and `num_workers`. Else gives None.
worker_info: Callable[[], Any]
#: Types that a process can open only once, so that its threads must share a field's value.
process_wide_types: Callable[[], tuple[type, ...]]
#: Whether samples can use this value at the same time, as it has no position and cannot change.
is_stateless: Callable[[Any], bool]
#: Each is called once in a forked child, with the objects found in its parent's field values.
release_inherited: list[Callable[[Iterable[Any]], None]]
