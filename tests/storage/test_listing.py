"""Large listings. Pages are short here, so that a few hundred keys make many."""

import bisect
import io
import random
import sys
import threading
from urllib.parse import parse_qsl, quote_plus, urlsplit
from xml.etree import ElementTree

import boto3
import pytest
from botocore.exceptions import ClientError
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyres
from lazyres._storage import progress, reader
from lazyres._storage.backend import Version
from testbed import s3_store
from tests.support import run_script
from tests.support.servers import owner_of, scripted_server
from tests.support.storage import reader_at

pytestmark = [pytest.mark.usefixtures("no_backoff"), pytest.mark.quick]

FLAT = s3_store.generated_keys("flat", 600)


class Bucket:
    """Lists `keys` in the order in which it has them. A token is a position."""

    def __init__(self, keys=(), page=10):
        self.keys, self.page, self.queries = keys, page, []

    def __call__(self, request):
        query = dict(parse_qsl(urlsplit(request.path).query))
        self.queries.append(query)
        if "session" in request.path:  # a directory bucket's login
            return request.send(200, SESSION)
        keys = [key for key in self.keys if key.startswith(query.get("prefix", ""))]
        if "start-after" not in query:
            start = int(query.get("continuation-token", 0))
        elif (start := self.start_after(request, keys, query)) is None:
            return None
        stop, token = self.end_page(start, len(keys), query)
        rows = "".join(
            f"<Contents><Key>{quote_plus(key, '/')}</Key><ETag>&quot;{len(key)}&quot;</ETag>"
            f"<Size>{len(key.encode())}</Size></Contents>"
            for key in keys[start:stop]
        )
        body = (
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<IsTruncated>{str(token < len(keys)).lower()}</IsTruncated>"
            f"<NextContinuationToken>{token}</NextContinuationToken>"
            f"<EncodingType>url</EncodingType>{rows}</ListBucketResult>"
        )
        return request.send(200, body.encode(), chunked=True)

    def start_after(self, request, keys, query):
        return bisect.bisect_right(keys, query["start-after"])

    def end_page(self, start, count, query):
        """Where this page stops, and where its token says that the next starts."""
        return start + self.page, start + self.page

    @property
    def cuts(self):
        return [query["start-after"] for query in self.queries if "start-after" in query]


SESSION = (
    b"<CreateSessionResult><Credentials><SessionToken>t</SessionToken><AccessKeyId>a</AccessKeyId>"
    b"<SecretAccessKey>s</SecretAccessKey><Expiration>2999-01-01T00:00:00Z</Expiration>"
    b"</Credentials></CreateSessionResult>"
)


def store_on(server, url="s3://bucket"):
    return owner_of(lazyres.object_store(url, endpoint_url=server.url))


def test_any_keys_are_listed_once_each_with_their_versions():
    bucket, cuts = Bucket(), []
    letters = st.sampled_from([*"019azAZ/ +%&<.-~\t\x01\x7féü雪\uffff😀\U0010ffff", "00", "a/"])
    words = st.lists(letters, max_size=3).map("".join)

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(st.lists(words, min_size=1, max_size=6), st.integers(0, 99), words)
    def check(parts, seed, prefix):
        draws, bucket.page, bucket.queries = random.Random(seed), 3 + seed % 4, []
        parts += [*parts, str(seed), "b", "é"]
        names = {prefix * (n % 9 > 0) + "".join(draws.choices(parts, k=4)) for n in range(110)}
        bucket.keys = sorted(["q", *(f"r/{name}" for name in names), "s"], key=str.encode)
        assert sorted(reader.list(prefix)) == [
            (key[2:], Version(len(key.encode()), f'"{len(key)}"'))
            for key in bucket.keys
            if key.startswith(f"r/{prefix}") and not key.endswith("/")
        ]
        assert all(cut.startswith(f"r/{prefix}") for cut in bucket.cuts)
        assert sum(len(query) == 3 for query in bucket.queries) == 1, "it had to start over"
        cuts.extend(bucket.cuts)

    with scripted_server(bucket) as server:
        options = {"endpoint_url": server.url}
        with reader_at("s3://bucket/r", options) as reader:
            check()
    assert len(cuts) > 50


@pytest.mark.parametrize("shape", ["flat", "hashes", "folders"])
def test_large_listing_takes_few_rounds_and_few_further_requests(serve, monkeypatch, counts, shape):
    bucket, rounds, gather = Bucket(s3_store.generated_keys(shape, 5000), 50), [], reader.gather
    monkeypatch.setattr(reader, "gather", lambda *args: rounds.append(1) or gather(*args))
    owner = store_on(serve(bucket))
    assert owner.value.list() == bucket.keys
    assert len(rounds) <= 100 / 3
    assert counts.requests == len(bucket.queries) <= 100 * 1.6


@pytest.mark.parametrize(("count", "requests"), [(1, 1), (10, 1), (11, 2), (20, 2)])
def test_small_bucket_costs_no_further_request(serve, count, requests):
    owner = store_on(serve(bucket := Bucket(FLAT[:count])))
    assert (owner.value.list(), len(bucket.queries)) == (FLAT[:count], requests)


@pytest.mark.parametrize("way", ["ignored", "empty", "refused", "unsorted", "unsorted late"])
def test_server_that_cannot_list_ranges_is_listed_page_by_page(serve, way):
    bucket = Bucket(FLAT[:200])
    if way == "ignored":
        bucket.start_after = lambda *_: 0
    elif way == "empty":  # it starts only after a name that is a key
        bucket.start_after = lambda *_: 200
    elif way == "refused":
        bucket.start_after = lambda request, *_: request.send_s3_error(501, "NotImplemented")
    elif way == "unsorted":
        random.Random(0).shuffle(bucket.keys)
    else:
        bucket.keys.insert(150, bucket.keys.pop(45))
    owner = store_on(serve(bucket))
    assert owner.value.list() == FLAT[:200]
    assert len(bucket.queries) == 20 if way == "unsorted" else len(bucket.queries) < 50


@pytest.mark.parametrize("way", ["skips a key", "ends early"])
def test_page_that_starts_at_no_key_is_not_trusted_to_say_what_follows(serve, way):
    bucket = Bucket(FLAT[:200])

    def end_page(start, count, query):
        if query.get("start-after", FLAT[0]) in FLAT:
            return start + 10, start + 10
        return (start + 10, start + 11) if way == "skips a key" else (start + 10, count)

    bucket.end_page = end_page
    owner = store_on(serve(bucket))
    assert (owner.value.list(), bool(bucket.cuts)) == (bucket.keys, True)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("<Key>a</Key><Size>1</Size><ETag>&#34;x&#34;</ETag>", {"a": (1, '"x"')}),
        ("<Key>a&amp;é</Key><Size>1</Size><ETag>x</ETag>", {"a&é": (1, "x")}),
        ("<Key>é</Key><Size>1</Size><ETag>x</ETag>", {"é": (1, "x")}),
        (
            "<Key><![CDATA[<Key>a</Key>]]></Key><Size>1</Size><ETag>x</ETag>",
            {"<Key>a</Key>": (1, "x")},
        ),
        (
            "<Key>a</Key><Size>1</Size></Contents><Contents><Key>b</Key><Size>2</Size><ETag>x</ETag>",
            {"a": (1, ""), "b": (2, "x")},
        ),
    ],
)
def test_entries_are_understood_however_they_are_written(serve, entries, expected):
    page = f"<ListBucketResult><Contents>{entries}</Contents></ListBucketResult>".encode()
    options = {"endpoint_url": serve(lambda request: request.send(200, page)).url}
    with reader_at("s3://bucket", options) as reader:
        assert {key: version[:2] for key, version in reader.list("")} == expected


def test_directory_bucket_is_asked_only_for_whole_folders(serve):
    bucket = Bucket([f"a/{key}" for key in FLAT[:120]])
    owner = store_on(serve(bucket), "s3://data--use1-az4--x-s3")
    assert owner.value.list("a/0000005") == bucket.keys[50:60]
    assert ({query["prefix"] for query in bucket.queries if query}, bucket.cuts) == ({"a/"}, [])


@pytest.mark.parametrize("lasts", [False, True])
def test_range_that_fails_is_asked_again_and_never_left_out(serve, lasts):
    bucket, failed = Bucket(FLAT[:200]), set()

    def start_after(request, keys, query):
        if lasts or query["start-after"] not in failed:
            failed.add(query["start-after"])
            return request.send_s3_error(503, "SlowDown")
        return Bucket.start_after(bucket, request, keys, query)

    bucket.start_after = start_after
    owner = store_on(serve(bucket))
    if lasts:
        with pytest.raises(ClientError, match=r"s3://bucket/.*SlowDown"):
            owner.value.list()
    else:
        assert (owner.value.list(), bool(failed)) == (bucket.keys, True)


def test_botocore_never_parses_ordinary_entries(serve, monkeypatch):
    parsed = []

    class Parser(ElementTree.XMLParser):
        def feed(self, text):
            parsed.append(text)
            super().feed(text)

    monkeypatch.setattr(ElementTree, "XMLParser", Parser)
    monkeypatch.setattr("botocore.handlers.ETree", ElementTree)
    owner = store_on(serve(Bucket(FLAT[:5])))
    assert owner.value.list() == FLAT[:5]
    assert {b"Contents" in text for text in parsed} == {False}


def test_users_own_listing_keeps_every_field(tmp_path, serve_s3):
    url, bucket = serve_s3(tmp_path).url, f"{s3_store.GENERATED}flat-3"
    owner = owner_of(lazyres.s3_client(endpoint_url=url))
    ours, theirs = (
        client.list_objects_v2(Bucket=bucket)["Contents"]
        for client in (owner.value, boto3.client("s3", endpoint_url=url))
    )
    assert ours == theirs


def test_folders_of_a_web_server_are_listed_side_by_side(serve):
    together = threading.Barrier(3)

    def answer(request):
        if request.path == "/":
            return request.send(200, b"".join(b'<a href="%d/">' % n for n in range(6)))
        if len(server.requests) > 4:  # the first rounds have one, one and two pages
            together.wait(30)
        return request.send(200, b'<a href="1">')

    owner = owner_of(lazyres.object_store((server := serve(answer)).url))
    assert owner.value.list() == [f"{n}/1" for n in range(6)]


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, 0), (False, 0), (True, 1000)])
def test_long_listing_shows_progress_on_a_terminal(serve, monkeypatch, is_terminal, quiet):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    owner = store_on(serve(Bucket(FLAT[:25])))
    owner.value.list()
    if is_terminal and not quiet:
        assert screen.getvalue().startswith("\rListing s3://bucket/: 10 keys\r")
        assert screen.getvalue().endswith("\rListing s3://bucket/: 25 keys\n")
    else:
        assert not screen.getvalue()


def test_progress_leaves_no_thread_and_no_lock_for_a_fork_to_inherit(tmp_path):
    script = """
        import multiprocessing, sys, threading
        import lazyres
        from lazyres._storage import progress

        class Data:
            store = lazyres.object_store(".")

        sys.stderr.isatty = lambda: True
        data = Data()
        data.store.list()
        assert "tqdm" not in sys.modules
        progress._QUIET_SECONDS = 0
        data.store.list()
        assert "tqdm" in sys.modules
        assert threading.active_count() == 1
        assert multiprocessing.get_start_method(allow_none=True) is None  # a lock would fix it
    """
    run_script(tmp_path, script)
