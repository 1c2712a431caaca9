"""Tars as other tools write them."""

import os
import tarfile
from pathlib import Path

import pytest

from tests.support.archives import (
    END_OF_TAR,
    Link,
    by_tarfile,
    edited_header,
    members,
    on,
    padded,
    tar_blocks,
    tar_of,
    zip_of,
)

pytestmark = pytest.mark.versions

FILES = members(3)
LONG_NAME = f"{'folder' * 20}/{'é' * 45}"
PAX = tarfile.PAX_FORMAT
# Where the fields of a header start.
SIZE, TYPE, MAGIC, AFTER_DEVICE = 124, 156, 257, 345


def each_edited(edits):
    blocks = [edited_header(tar_blocks(name, data), edits) for name, data in FILES.items()]
    return b"".join([*blocks, END_OF_TAR])


def each_with(tar_format, **attributes):
    blocks = [tar_blocks(name, data, tar_format, **attributes) for name, data in FILES.items()]
    return b"".join([*blocks, END_OF_TAR])


LAYOUTS = {
    "ustar": tar_of(FILES, tarfile.USTAR_FORMAT),
    "version 7": each_edited({MAGIC: bytes(8), TYPE: b"\0"}),
    "contiguous files": each_edited({TYPE: b"7"}),
    "spaces around the size": each_edited({SIZE: b"      1750  "}),
    "size in base 256": each_edited({SIZE: b"\x80" + (1000).to_bytes(11, "big")}),
    "size in a pax header": each_with(PAX, size=0, pax_headers={"size": "1000"}),
    "times in pax headers": each_with(PAX, mtime=1.5),
    "line break in a pax header": each_with(PAX, pax_headers={"comment": "\n10 path=x\n"}),
    "large user id": each_with(tarfile.GNU_FORMAT, uid=1 << 31),
    "global pax header": tarfile.TarInfo.create_pax_global_header({"comment": "a"}) + tar_of(FILES),
    "padded to a megabyte": tar_of(FILES).ljust(1 << 20, b"\0"),
}


@on("disk", "http")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_makes_no_difference(place, layout):
    assert by_tarfile(LAYOUTS[layout]) == FILES
    place.write("data.tar", LAYOUTS[layout])
    assert place.shown("data.tar") == FILES


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, PAX])
def test_long_name_belongs_to_one_member(place, tar_format):
    files = {LONG_NAME: b"long", "x" * 100: b"fills the field", "short": b"short"}
    place.write("data.tar", tar_of(files, tar_format))
    assert place.shown("data.tar") == files


def test_times_of_an_incremental_gnu_tar_are_no_prefix_of_the_name(place):
    place.write("data.tar", each_edited({AFTER_DEVICE: b"14371573624\0" * 2}))
    assert place.stored("data.tar") == FILES


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("./a/b", "a/b"),
        ("/a/b", "a/b"),
        ("../../a/b", "a/b"),
        ("a//b", "a/b"),
        ("a/./b", "a/b"),
        ("..a/.b", "..a/.b"),
    ],
)
def test_name_stays_inside(place, written, name):
    place.write("data.tar", tar_of({"./": b"", written: b"content"}))
    assert place.shown("data.tar") == {name: b"content"}


def test_no_name_has_a_step_upwards(place):
    place.write("data.tar", tar_of({"a/../../b": b"content"}))
    ((name, data),) = place.shown("data.tar").items()
    assert ".." not in name
    assert data == b"content"


def test_names_that_are_not_utf_8_are_kept_apart(place):
    files = {chr(0xDC00 + byte): b"%d" % byte for byte in "éè".encode("latin-1")}
    place.write("data.tar", tar_of(files))
    assert place.shown("data.tar") == files


def test_only_files_are_shown(place):
    blocks = [
        tar_blocks("empty/"),
        tar_blocks("a/"),
        tar_blocks("a/"),
        tar_blocks("sized/", size=4096),  # no data follows a folder, whatever its size
        tar_blocks("old/", type=tarfile.AREGTYPE),
        tar_blocks("pipe", type=tarfile.FIFOTYPE),
        tar_blocks("device", type=tarfile.CHRTYPE),
        tar_blocks("label", type=b"V"),
        tar_blocks("a/b", b"content"),
    ]
    place.write("data.tar", b"".join(blocks) + END_OF_TAR)
    assert place.shown("data.tar") == {"a/b": b"content"}
    root = place.mount("data.tar")
    assert os.listdir(root) == ["a"]


def test_resource_forks_of_macos_are_left_out_but_not_data_with_such_a_name(place):
    fork = b"\0\5\x16\7\0\2\0\0Mac OS X        ".ljust(163, b"\0")
    files = {"cats/1.jpg": b"cat", "cats/._notes": b"my own file"}
    place.write("data.tar", tar_of({"._cats": fork, "cats/._1.jpg": fork, **files}))
    assert place.shown("data.tar") == files


def test_name_that_occurs_twice_gives_the_last(place):
    place.write("data.tar", tar_of([("a", b"first"), ("b", b"b"), ("./a", b"last")]))
    assert place.shown("data.tar") == {"a": b"last", "b": b"b"}


@pytest.mark.parametrize("inner", [tar_of({"inner": b"no"}), zip_of({"inner": b"no"})])
def test_last_member_that_is_an_archive_is_only_data(place, inner):
    files = {"PK": bytes(3000), "last": inner}
    place.write("data.tar", tar_of(files))
    assert place.shown("data.tar") == files


@pytest.mark.parametrize("name", ["BZh91AY&SY", "PK\3\4"])
def test_first_name_may_look_like_the_start_of_another_format(place, name):
    place.write("data.tar", tar_of({name: b"content"}))
    assert place.stored("data.tar") == {name: b"content"}


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, PAX])
def test_links_lead_to_files_and_folders_inside(place, tar_format):
    files = {"./a/x": b"content", LONG_NAME: b"long"}
    links = {
        "b/hard": Link("./a/x", tarfile.LNKTYPE),
        "b/soft": Link("../a/x"),
        "chain": Link("b/soft"),
        "folder": Link("a/"),
        "through": Link("folder/x"),
        "b/folder": Link("../folder"),
    }
    place.write("data.tar", tar_of({"early": Link(LONG_NAME), **files, **links}, tar_format))
    same = ["a/x", "b/hard", "b/soft", "chain", "folder/x", "through", "b/folder/x"]
    expected = dict.fromkeys(same, b"content") | dict.fromkeys(["early", LONG_NAME], b"long")
    assert place.shown("data.tar") == expected


def test_step_upwards_after_a_link_starts_from_its_target(place):
    files = {"x": b"top", "a/x": b"middle", "a/b/x": b"bottom"}
    place.write("data.tar", tar_of({**files, "deep": Link("a/b"), "link": Link("deep/../x")}))
    assert place.stored("data.tar")["link"] == b"middle"


def test_hard_link_keeps_the_content_that_its_target_had_then(place):
    written = [("a", b"first"), ("link", Link("a", tarfile.LNKTYPE)), ("a", b"last")]
    place.write("data.tar", tar_of(written))
    assert place.stored("data.tar") == {"a": b"last", "link": b"first"}


def test_file_that_was_named_twice_to_tar_is_a_hard_link_to_itself(place):
    place.write("data.tar", tar_of([("a", b"content"), ("a", Link("a", tarfile.LNKTYPE))]))
    assert place.stored("data.tar") == {"a": b"content"}


@pytest.mark.parametrize(
    "link",
    [
        Link("nothing"),
        Link("nothing", tarfile.LNKTYPE),
        Link("link"),
        Link("../outside"),
        Link("/outside"),
        Link("{folder}/outside"),
    ],
    ids=repr,
)
def test_link_to_outside_or_to_nothing_is_listed_but_cannot_be_read(place, link):
    place.write("outside", b"secret")
    link = Link(link.target.format(folder=place.folder), link.kind)
    place.write("data.tar", tar_of({"outside": b"inside", "link": link}))
    with place.store("data.tar") as store:
        assert list(store) == ["link", "outside"]
        assert store["outside"] == b"inside"
        with pytest.raises(OSError, match=r"data\.tar"):
            store["link"]
    root = place.mount("data.tar")
    assert sorted(os.listdir(root)) == ["link", "outside"]
    with pytest.raises(OSError, match=r"data\.tar"):
        Path(root, "link").read_bytes()


def test_link_to_a_folder_above_it_does_not_make_the_listing_endless(place):
    place.write("data.tar", tar_of({"a/x": b"content", "a/up": Link(".."), "a/here": Link(".")}))
    with place.store("data.tar") as store:
        assert store["a/x"] == b"content"
        assert len(store) < 10


#: The offset and the bytes of each part that is no hole. An old GNU header has room for four.
PARTS = {offset * 1024: bytes([offset]) * 512 for offset in (1, 2, 5, 9, 10, 20)}
SPARSE_SIZE = 30_000
STORED_PARTS = b"".join(PARTS.values())
SPANS = [*((offset, len(part)) for offset, part in PARTS.items()), (SPARSE_SIZE, 0)]
NUMBERS = [number for span in SPANS for number in span]


def old_gnu_sparse():
    spans = [b"%011o\0%011o\0" % span for span in SPANS]
    edits = {386: b"".join(spans[:4]), 482: b"\1", 483: b"%011o\0" % SPARSE_SIZE}
    header = tar_blocks("sparse", type=tarfile.GNUTYPE_SPARSE, size=len(STORED_PARTS))
    return edited_header(header, edits) + padded(b"".join(spans[4:])) + STORED_PARTS


def pax_sparse_0_0():
    values = [("size", SPARSE_SIZE), ("numblocks", len(SPANS))]
    for offset, size in SPANS:
        values += [("offset", offset), ("numbytes", size)]
    lines = [f" GNU.sparse.{key}={value}\n" for key, value in values]
    records = "".join(f"{len(line) + 2}{line}" for line in lines).encode()
    return tar_blocks("pax", records, type=tarfile.XHDTYPE) + tar_blocks("sparse", STORED_PARTS)


def pax_sparse(data, **values):
    headers = {f"GNU.sparse.{key}": str(value) for key, value in values.items()}
    headers["GNU.sparse.name"] = "sparse"
    return tar_blocks("GNUSparseFile.0/sparse", data, PAX, pax_headers=headers)


def pax_sparse_0_1():
    return pax_sparse(STORED_PARTS, size=SPARSE_SIZE, map=",".join(map(str, NUMBERS)))


def pax_sparse_1_0():
    table = "".join(f"{number}\n" for number in [len(SPANS), *NUMBERS]).encode()
    return pax_sparse(padded(table) + STORED_PARTS, major=1, minor=0, realsize=SPARSE_SIZE)


@on("disk", "http")
@pytest.mark.parametrize("sparse", [old_gnu_sparse, pax_sparse_0_0, pax_sparse_0_1, pax_sparse_1_0])
def test_holes_of_a_sparse_member_are_zeros(place, sparse):
    content = bytearray(SPARSE_SIZE)
    for offset, part in PARTS.items():
        content[offset : offset + len(part)] = part
    archive = sparse() + tar_of(FILES)
    assert by_tarfile(archive) == {"sparse": content, **FILES}

    place.write("data.tar", archive)
    assert place.shown("data.tar") == {"sparse": content, **FILES}
    with place.store("data.tar") as store:
        for start in range(0, SPARSE_SIZE, 2300):
            assert store.read("sparse", start, start + 3000) == content[start : start + 3000]


@pytest.mark.parametrize("target", ["c", "c/x", "/outside"])
def test_link_that_is_named_like_a_folder_is_an_error_as_such_a_file_is(place, target):
    place.write("data.tar", tar_of({"a": Link(target), "a/x": b"in a", "c/x": b"in c"}))
    with pytest.raises(OSError, match=r"data\.tar.*both a .* and a folder"):
        place.stored("data.tar")


def test_file_that_is_named_like_a_folder_is_an_error_unless_it_is_empty(place):
    place.write("data.tar", tar_of({"a": b"", "a/b/x": b"content"}))
    assert place.shown("data.tar") == {"a/b/x": b"content"}
    place.write("data.tar", tar_of({"a": b"data", "a/b/x": b"content"}))
    with pytest.raises(OSError, match=r"data\.tar.*both a file and a folder"):
        place.stored("data.tar")
