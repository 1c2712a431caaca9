"""Zips as other tools write them."""

import os
import stat
import struct
import zipfile
import zlib

import pytest

from tests.support.archives import (
    ZipEntry,
    by_zipfile,
    deflated,
    extra_field,
    members,
    on,
    raw_zip,
    zip_of,
)

pytestmark = pytest.mark.versions

FILES = members(3)
STUB = b"#!/bin/sh\nexec unzip $0\n" * 10
UTF_8 = 0x800
ENCRYPTED = 1
DEFLATE64 = 9


def entries(**fields):
    return [ZipEntry(name.encode(), data, **fields) for name, data in FILES.items()]


def deflated_entries(**fields):
    return [
        ZipEntry(name.encode(), data, zipfile.ZIP_DEFLATED, deflated(data), **fields)
        for name, data in FILES.items()
    ]


def directory_reversed():
    archive = raw_zip(entries())
    body, *records = archive[:-22].split(b"PK\1\2")
    return b"PK\1\2".join([body, *reversed(records)]) + archive[-22:]


LAYOUTS = {
    "zip64": raw_zip(entries(is_zip64=True), is_zip64=True),
    "zip64 members only": raw_zip(deflated_entries(is_zip64=True)),
    "zip64 directory only": raw_zip(entries(), is_zip64=True),
    "zip64 after another extra field": raw_zip(entries(is_zip64=True, extra=extra_field(9, b"x"))),
    "longer local extra field": raw_zip(entries(local_extra=extra_field(9, bytes(24)))),
    "longest local extra field": raw_zip(entries(local_extra=extra_field(9, bytes(65_531)))),
    "longer central extra field": raw_zip(entries(extra=extra_field(9, bytes(300)))),
    "data descriptor": raw_zip(deflated_entries(descriptor=b"PK\7\x08")),
    "data descriptor with no signature": raw_zip(entries(descriptor=b"")),
    "comments": raw_zip(entries(comment=b"PK\1\2 a member"), comment=b"an archive"),
    "longest comment": raw_zip(entries(), comment=b"c" * 65_535),
    "zip64 with the longest comment": raw_zip(entries(), b"c" * 65_535, is_zip64=True),
    "stub that the offsets count": raw_zip(entries(), stub=STUB),
    "stub that the offsets do not count": STUB + raw_zip(entries()),
    "stub before zip64": STUB + raw_zip(entries(is_zip64=True), is_zip64=True),
    "zeros after the end": raw_zip(entries()) + bytes(700),
    "directory in another order": directory_reversed(),
    "no modes": raw_zip(entries(mode=0)),
    "read from a pipe": raw_zip(entries(mode=stat.S_IFIFO | 0o600)),
}


@on("disk", "http")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_makes_no_difference(place, layout):
    assert by_zipfile(LAYOUTS[layout]) == FILES
    place.write("data.zip", LAYOUTS[layout])
    assert place.shown("data.zip") == FILES


def test_comment_may_hold_the_signature_of_the_end(place):
    place.write("data.zip", raw_zip(entries(), comment=b"PK\5\6" + b" marks the end of a zip" * 2))
    assert place.stored("data.zip") == FILES


def test_last_member_that_is_a_zip_is_not_taken_for_the_archive(place):
    files = {**FILES, "inner.zip": zip_of({"inner": b"no"})}
    place.write("data.zip", zip_of(files))
    assert place.shown("data.zip") == files


def test_count_of_members_may_wrap_around_without_zip64(place):
    """Java 6 and macOS's Archive Utility write such files."""
    count = (1 << 16) + 2
    archive = raw_zip([ZipEntry(b"%d" % i, b"%d" % -i) for i in range(count)], count=2)
    place.write("data.zip", archive)
    with place.store("data.zip") as store:
        assert len(store) == count
        assert store["65537"] == b"-65537"


@pytest.mark.parametrize(
    ("written", "flags", "name"),
    [
        ("é/雪".encode(), UTF_8, "é/雪"),
        ("é/雪".encode(), 0, "é/雪"),
        ("é/ü".encode("cp437"), 0, "é/ü"),
        (b"a\\b\\c", 0, "a/b/c"),
        (b"./a/b", 0, "a/b"),
        (b"/a/b", 0, "a/b"),
        (b"../../a/b", 0, "a/b"),
        (b"..\\a\\b", 0, "a/b"),
        (b"a//b", 0, "a/b"),
        (b"a/./b", 0, "a/b"),
        (b"..a/.b", 0, "..a/.b"),
    ],
)
def test_name_is_decoded_and_stays_inside(place, written, flags, name):
    place.write("data.zip", raw_zip([ZipEntry(written, b"content", flags=flags)]))
    assert place.shown("data.zip") == {name: b"content"}


def test_name_in_a_local_code_page_gives_way_to_its_unicode_extra_field(place):
    written = "雪.txt".encode("gbk")
    extra = extra_field(0x7075, struct.pack("<BI", 1, zlib.crc32(written)) + "雪.txt".encode())
    place.write("data.zip", raw_zip([ZipEntry(written, b"snow", extra=extra)]))
    assert place.stored("data.zip") == {"雪.txt": b"snow"}


def test_folders_are_no_members_and_empty_ones_are_not_shown(place):
    folder = stat.S_IFDIR | 0o755
    written = [
        ZipEntry(b"a/", mode=folder),
        ZipEntry(b"a/b", b"content"),
        ZipEntry(b"empty/", mode=0),
        ZipEntry(b"deflated/", b"", zipfile.ZIP_DEFLATED, deflated(b""), mode=folder),
        ZipEntry(b"windows\\", mode=0),
    ]
    place.write("data.zip", raw_zip(written))
    assert place.shown("data.zip") == {"a/b": b"content"}
    root = place.mount("data.zip")
    assert os.listdir(root) == ["a"]


def test_resource_forks_of_macos_are_left_out(place):
    fork = b"\0\5\x16\7\0\2\0\0Mac OS X        "
    files = {"cats/1.jpg": b"cat", "cats/.hidden": b"hidden"}
    forks = {"__MACOSX/": b"", "__MACOSX/._cats": fork, "__MACOSX/cats/._1.jpg": fork}
    place.write("data.zip", zip_of(files | forks))
    assert place.shown("data.zip") == files


def test_name_that_occurs_twice_gives_the_last(place):
    place.write("data.zip", zip_of([("a", b"first"), ("b", b"b"), ("a", b"2nd"), ("./a", b"last")]))
    assert place.shown("data.zip") == {"a": b"last", "b": b"b"}


def link(name, target):
    return ZipEntry(name, target, mode=stat.S_IFLNK | 0o777)


def test_links_lead_to_files_and_folders_inside(place):
    written = [link(b"b/file", b"../a/x"), ZipEntry(b"a/x", b"content"), link(b"folder", b"a")]
    place.write("data.zip", raw_zip(written))
    assert place.shown("data.zip") == dict.fromkeys(["a/x", "b/file", "folder/x"], b"content")


@pytest.mark.parametrize("target", ["nothing", "../outside", "{folder}/outside", "link"])
def test_link_to_outside_or_to_nothing_is_listed_but_cannot_be_read(place, target):
    place.write("outside", b"secret")
    target = target.format(folder=place.folder).encode()
    place.write("data.zip", raw_zip([ZipEntry(b"outside", b"inside"), link(b"link", target)]))
    with place.store("data.zip") as store:
        assert list(store) == ["link", "outside"]
        with pytest.raises(OSError, match=r"data\.zip"):
            store["link"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"method": 99, "extra": extra_field(0x9901, b"\2\0AE\3\0\0")}],
    ids=["ZipCrypto", "AES"],
)
def test_encrypted_zip_fails_as_it_is_opened(place, fields):
    secret = ZipEntry(b"secret", b"content", packed=bytes(19), flags=ENCRYPTED, **fields)
    place.write("data.zip", raw_zip([*entries(), secret]))
    with pytest.raises(OSError, match=r"data\.zip.*encrypted"):
        place.mount("data.zip")
    with pytest.raises(OSError, match=r"data\.zip.*encrypted"), place.store("data.zip") as store:
        store.list()


@pytest.mark.parametrize(("method", "named"), [(DEFLATE64, "(?i)deflate64"), (77, "77")])
def test_unknown_compression_fails_as_that_member_is_read(place, method, named):
    odd = ZipEntry(b"odd", b"content", method, deflated(b"content"))
    place.write("data.zip", raw_zip([odd, *entries()]))
    with place.store("data.zip") as store:
        assert list(store) == [*FILES, "odd"]
        assert store.read_many(FILES) == list(FILES.values())
        with pytest.raises(OSError, match=named) as caught:
            store["odd"]
    assert "data.zip" in str(caught.value)


def test_one_part_of_a_split_zip_is_an_error(place):
    archive = bytearray(raw_zip(entries()))
    archive[-18:-14] = struct.pack("<2H", 1, 1)  # this is the second disk, and has the directory
    place.write("data.zip", archive)
    with pytest.raises(OSError, match=r"data\.zip"):
        place.stored("data.zip")


def test_file_replaces_an_earlier_link_of_its_name(place):
    written = [ZipEntry(b"old", b"old"), link(b"name", b"old"), ZipEntry(b"name", b"new")]
    place.write("data.zip", raw_zip(written))
    assert place.shown("data.zip") == {"old": b"old", "name": b"new"}
