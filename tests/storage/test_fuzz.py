"""Damaged responses, listings and index pages give the right value, or an error with the URL."""

import contextlib
import gzip
import html
import zlib
from urllib.parse import quote
from xml.sax.saxutils import escape

import pytest
from botocore.exceptions import BotoCoreError, ClientError
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lazyres
from tests.support.servers import encode_head, owner_of, s3_listing
from tests.support.storage import reader_at, set_retry_policy

pytestmark = [pytest.mark.usefixtures("no_backoff"), pytest.mark.timeout(60)]

EXAMPLES = settings(max_examples=120)
DATA = b"0123456789"
ODD_NUMBERS = ["", "0", "5", "10", "-1", "+10", "1e12", "²", "10, 10", str(10**15), "9" * 5000]
ODD_DATES = ["Mon, 01 Jan 99999999999 00:00:00 GMT", "1 Jan 2024 0:0 +" + "9" * 400, "nan", ", ,"]
HEADER_VALUES = {
    "Content-Length": ODD_NUMBERS,
    "Content-Range": ["bytes */10", *(f"bytes {n}-9/10" for n in ODD_NUMBERS)]
    + [f"bytes 0-9/{n}" for n in ODD_NUMBERS],
    "Content-Encoding": ["gzip", "deflate", "br", "identity"],
    "Transfer-Encoding": ["chunked", "gzip"],
    "Content-MD5": ["=", "é=", "AA=="],
    "ETag": ["", '"1"', "W/", "é\0"],
    "Last-Modified": ODD_DATES,
    "Retry-After": ODD_DATES + ODD_NUMBERS,
    "RateLimit": [f"r=0;t={n}" for n in ODD_NUMBERS],
}
headers = st.fixed_dictionaries(
    {}, optional={name: st.sampled_from(values) for name, values in HEADER_VALUES.items()}
)


def damaged(originals, insertions):
    """One of the originals, with up to three short spans replaced."""

    def apply(original, edits):
        for place, length, inserted in edits:
            start = place % (len(original) + 1)
            original = original[:start] + inserted + original[start + length :]
        return original

    inserted = st.sampled_from(insertions) | st.binary(max_size=2)
    edits = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 4), inserted), max_size=3)
    return st.builds(apply, originals, edits)


@contextlib.contextmanager
def errors_name(url):
    try:
        yield
    except (OSError, BotoCoreError, ClientError) as error:
        message = str(error)
    else:
        return
    assert url in message


@pytest.fixture
def server(serve, monkeypatch):
    """It sends its `reply` whatever it is asked, and hangs up."""

    def answer(request):
        request.wfile.write(request.server.reply)
        request.hang_up()

    set_retry_policy(monkeypatch, attempts=1)
    return serve(answer)


def store_on(server, scheme):
    if scheme == "s3":
        return owner_of(lazyres.object_store("s3://bucket", endpoint_url=server.url))
    return owner_of(lazyres.object_store(f"{server.url}/bucket"))


def whole(body):
    return encode_head(200, {"Content-Length": len(body)}) + body


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_responses(server, scheme):
    chunked = b"4\r\n0123\r\n6;a=b\r\n456789\r\n0\r\nA: b\r\n\r\n"
    bodies = st.sampled_from([DATA, chunked, gzip.compress(DATA, mtime=0), zlib.compress(DATA)])
    statuses = st.sampled_from([200, 200, 206, 206, 103, 204, 304, 403, 416, 429, 500])
    replies = st.builds(
        lambda *parts: encode_head(*parts[:2]) + parts[2], statuses, headers, bodies
    )
    owner = store_on(server, scheme)

    @EXAMPLES
    @given(damaged(replies, [b"\r\n", b"\n", b":", b" ", b"-", b"f" * 20]))
    @example(encode_head(200, {"Transfer-Encoding": "chunked"}) + b"-1\r\n" + DATA * 9)
    @example(encode_head(500, {"Retry-After": ODD_DATES[0]}))
    @example(encode_head(500, {"Retry-After": ODD_DATES[1]}))
    @example(encode_head(200, {"Content-Length": "9" * 5000}))
    @example(encode_head(500, {}) + b"<Error><Code><a>1</a></Code></Error>")
    def check(reply):
        server.reply = reply
        with errors_name("bucket/a"):
            owner.value.get("a")
        with errors_name("bucket/a"), contextlib.suppress(KeyError):
            assert len(owner.value.read("a", 0, 4)) <= 4
        with errors_name("bucket/a"), contextlib.suppress(KeyError):
            assert owner.value.size("a") >= 0

    check()


def test_response_that_is_cut_anywhere_is_never_a_shorter_object(server):
    owner = store_on(server, "http")
    chunked = encode_head(200, {"Transfer-Encoding": "chunked"}) + b"00a\r\n%s\r\n0\r\n\r\n" % DATA
    for reply in (whole(DATA), chunked):
        for end in range(len(reply)):
            server.reply = reply[:end]
            with errors_name("bucket/a"):
                assert owner.value["a"] == DATA


names = st.text("ab1 .%&<>\"'#?;:=+é雪", min_size=1, max_size=6).filter(
    lambda name: name.strip(".")
)
listed = st.dictionaries(names, st.tuples(st.integers(0, 10**12), names), max_size=4)


def listing_of(objects):
    return s3_listing((escape(key), size, escape(tag)) for key, (size, tag) in objects.items())


def test_listings(server):
    tags = [b"<Key>", b"</Key>", b"<Size>", b"</Contents>", b"<Contents/>", b"<!--", b"9" * 5000]
    owner = store_on(server, "s3")

    @settings(max_examples=60)
    @given(listed)
    def check_whole(objects):
        server.reply = whole(listing_of(objects))
        assert {key: version[:2] for key, version in reader.list("")} == objects

    @EXAMPLES
    @given(damaged(listed.map(listing_of), tags))
    @example(s3_listing([("a", "large", "e")]))
    @example(s3_listing([("a", "9" * 5000, "e")]))
    @example(s3_listing([("a", -1, "e")]))
    @example(b"<ListBucketResult><Contents><Size>1</Size></Contents></ListBucketResult>")
    @example(b"<ListBucketResult><Contents><Key>a</Key><Key>b</Key></Contents></ListBucketResult>")
    @example(b'<?xml version="1.0" encoding="unknown"?><ListBucketResult/>')
    def check_damaged(page):
        server.reply = whole(page)
        with errors_name("s3://bucket"):
            owner.value.list()

    with reader_at("s3://bucket", {"endpoint_url": server.url}) as reader:
        check_whole()
    check_damaged()


def test_index_pages(server):
    anchors = ['<a href="{}">x</a>', "<A class='b' HREF='./{}'>", "<a\nhref={}>", '<a href="{}#t"']
    owner = store_on(server, "http")

    def page_of(keys, anchor):
        return "\n".join(anchor.format(html.escape(quote(key))) for key in keys).encode()

    keys = st.sets(names, min_size=1, max_size=4).map(sorted)

    @settings(max_examples=60)
    @given(keys, st.sampled_from(anchors))
    def check_whole(keys, anchor):
        server.reply = whole(page_of(keys, anchor))
        assert owner.value.list() == keys

    pages = st.builds(page_of, keys, st.sampled_from(anchors))
    insertions = [b"<a ", b'"', b"http://[", b"//[", b"//a:b", b"../", b"&#x110000;", b"%00", b"\\"]

    @EXAMPLES
    @given(damaged(pages, insertions))
    def check_damaged(page):
        server.reply = whole(page)
        with errors_name("/bucket"):
            assert not any(".." in key.split("/") for key in owner.value.list())

    check_whole()
    check_damaged()
