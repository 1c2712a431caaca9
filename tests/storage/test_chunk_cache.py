"""The pieces of remote files that a process keeps in memory."""

import threading

import pytest

from lazyres._storage.blocks import ChunkCache
from tests.support import eventually


def test_a_cancelled_load_leaves_the_others_to_load_for_themselves():
    cache, results = ChunkCache(1 << 20), []
    other = threading.Thread(
        target=lambda: results.extend(
            cache.get("a", [1, 2], lambda keys: [b"%d" % k for k in keys])
        )
    )

    def cancelled(keys):
        other.start()
        eventually(lambda: cache.peek("a", 2))  # it has loaded its own part, and needs this one
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get("a", [1], cancelled)
    other.join()
    assert results == [b"1", b"2"]


def test_the_memory_for_pieces_is_bounded():
    cache = ChunkCache(100_000)
    for number in range(100):
        cache.put("a", {number: bytes(10_000), "large": bytes(200_000)})
        assert cache.peek("a", 0)
    assert [n for n in [*range(100), "large"] if cache.peek("a", n)] == [0, *range(92, 100)]
