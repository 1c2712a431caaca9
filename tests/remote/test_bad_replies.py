"""What a client does about a server that has the key, and sends what it should not."""

import contextlib
import itertools
import os
import struct
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lazyres
from lazyres._remote import codec
from lazyres._remote.protocol import CALL_ID
from lazyres._remote.server import ReadOnlyObject
from tests.support import LINUX, run_script
from tests.support.remote import KEY, Rows, dumps, fake_server, framed, greet, head

pytestmark = pytest.mark.quick


@contextlib.contextmanager
def store_at(url):
    store = lazyres.per_worker(lazyres.object_store(url, authkey=KEY))
    try:
        yield store
    finally:
        lazyres.close(store)


def answering(start, endless=b""):
    """A server whose every reply is `start`, and then `endless` for as long as it is read."""

    def answer(sock):
        channel = greet(sock)
        channel.reader.read(CALL_ID.size)
        codec.decode(channel.reader, 1000)
        channel.send([start])
        while endless:
            channel.send([endless])

    return fake_server(answer)


@pytest.mark.skipif(not LINUX, reason="needs a limit on memory")
def test_huge_reply_is_refused_under_a_cap_on_memory(tmp_path):
    source = """
        import lazyres, psutil, resource, sys

        store = lazyres.per_worker(lazyres.object_store(sys.argv[1], authkey=sys.argv[2]))
        read, list_keys = store.read, store.list
        cap = psutil.Process().memory_info().vms + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for ask in (lambda: read("key", 0, 9), list_keys):
            try:
                ask()
            except ConnectionError as error:
                print(error)
    """
    size = 2**30
    start = struct.pack("<Q", size) + head(b"b", size - 9)
    with answering(start, endless=bytes(1 << 16)) as address:
        url = f"lazyres://{address}/folder/"
        of_read, of_listing = run_script(tmp_path, source, url, KEY, timeout=30).splitlines()
    assert f"{url}key" in of_read
    assert "the limit is 8,388,608" in of_read
    assert url in of_listing
    assert "the limit is 67,108,864" in of_listing


def test_dict_whose_keys_collide_is_refused():
    modulus = sys.hash_info.modulus
    pairs = b"".join(dumps(number * modulus)[8:] + head(b"N", 0) for number in range(257))
    reply = framed(head(b"(", 2) + head(b"T", 0) + head(b"{", 2 * 257) + pairs)
    with answering(reply) as address, pytest.raises(ConnectionError, match="keys of one hash"):
        Rows(address)[0]


def test_dict_whose_keys_collide_by_chance_arrives():
    grid = dict.fromkeys(itertools.product([-2, -1], repeat=8)) | {"hash(-1)": "is hash(-2)"}
    with lazyres.serve({"grid": grid}, authkey=KEY) as server:
        assert Rows(server.address).ref["grid"] == grid


class Replying(ReadOnlyObject):
    reply = None

    def get_file_range(self, path, start, stop):
        return self.reply

    def list_file_page(self, prefix, after, listing):
        return ({}, "") if after else self.reply


@pytest.fixture(scope="module")
def replying():
    """A served object, the URL of a folder on it, and a store of that."""
    served = Replying()
    with lazyres.serve(served, authkey=KEY) as server:
        url = f"lazyres://{server.address}/a/"
        with store_at(url) as store:
            yield served, url, store


JUNK = st.sampled_from([None, True, 1.5, b"b", "s", (), [1], {}, (1, 2, 3)])
SIZES = st.integers(-1, 3) | st.sampled_from([2**63, 10**5000]) | JUNK
TAGS = st.sampled_from(["", "tag", "a b", "\0/other\0", "\1other", "t" * 257]) | JUNK
PATHS = st.sampled_from(["a/b", "a/c/d", "a/\udcff", "b", "", 1, b"a/b", None])
FILES = st.dictionaries(PATHS, st.tuples(SIZES, TAGS) | JUNK, max_size=2)


@settings(max_examples=200)
@given(st.tuples(FILES | JUNK, st.sampled_from(["", "a/b"]) | JUNK) | JUNK)
@example(({"a/b": (1, "\0/other\0")}, ""))
@example(({"b": (1, "tag")}, ""))
def test_any_page_gives_its_own_files_or_an_error_with_the_url(replying, page):
    served, url, store = replying
    served.reply = page
    try:
        keys = store.list()
        root = lazyres.mount(url, authkey=KEY)
    except OSError as error:
        assert url[:-1] in str(error)  # noqa: PT017
    else:
        assert [f"a/{key}" for key in keys] == sorted(page[0])
        assert sum(len(names) for _, _, names in os.walk(root)) == len(keys)
        for key in keys:
            assert os.path.getsize(f"{root}/{key}") == page[0][f"a/{key}"][0] >= 0


@settings(max_examples=200)
@given(st.tuples(st.binary(max_size=3) | JUNK, SIZES, TAGS) | JUNK.filter(bool))
@example((b"", -1, "tag"))
def test_any_piece_gives_bytes_of_its_stated_size_or_an_error_with_the_url(replying, piece):
    served, url, store = replying
    served.reply = piece
    try:
        data = store.read("key", 0, 9)
    except OSError as error:
        assert url in str(error)  # noqa: PT017
    else:
        assert len(data) == piece[1]


def test_file_that_no_memory_could_hold_is_refused_at_its_first_piece(replying):
    served, url, store = replying
    served.reply = (b"", 10**15, "tag")
    with pytest.raises(OSError, match=f"{url}key does not fit in memory"):
        store["key"]


def test_listing_whose_pages_go_round_is_an_error():
    class Circling(Replying):
        def list_file_page(self, prefix, after, listing):
            return {"a": (1, "tag")}, "a"

    with lazyres.serve(Circling(), authkey=KEY) as server:
        url = f"lazyres://{server.address}/"
        with pytest.raises(OSError, match=f"{url} seems to have no end"):
            lazyres.mount(url, authkey=KEY)
