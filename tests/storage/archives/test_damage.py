"""A damaged or cut archive gives the right bytes, or an error that names it."""

import random
import re
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.support import LINUX, in_forked_child
from tests.support.archives import (
    BLOCK,
    COMPRESSORS,
    END_OF_TAR,
    Link,
    ZipEntry,
    archive_of,
    deflated,
    edited_header,
    everywhere,
    members,
    on,
    raw_zip,
    tar_blocks,
    tar_of,
    zip_of,
)

FILES = members(3, 40)
ZIPS = {
    "stored": zip_of(FILES),
    "deflated": zip_of(FILES, zipfile.ZIP_DEFLATED),
    "bzip2": zip_of(FILES, zipfile.ZIP_BZIP2),
    "lzma": zip_of(FILES, zipfile.ZIP_LZMA),
    "zip64": raw_zip(
        [ZipEntry(name.encode(), data, is_zip64=True) for name, data in FILES.items()],
        is_zip64=True,
    ),
}
TAR = tar_of(FILES)
HEADERS = range(0, len(TAR) - len(END_OF_TAR), 2 * BLOCK)
#: How many kinds of damage each test draws.
DRAWS = 60


def capped(function):
    """The result of `function()`, which on Linux may take 512 MB and 10 s of CPU time."""
    if not LINUX:
        return function()

    def limited():
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (512 << 20),) * 2)
        process.rlimit(psutil.RLIMIT_CPU, (10, 10))
        return function()

    return in_forked_child(limited)


def outcome(place, name, files=FILES, **options):
    """Read all members. Return "right", "error", or else what went wrong."""
    try:
        with place.store(name, **options) as store:
            keys = list(store)
            for key in keys:
                if store[key] != files.get(key):
                    return f"wrong bytes for {key!r}"
    except OSError as error:
        return "error" if name in str(error) else f"{error!r} names no file"
    except Exception as error:
        return repr(error)
    return "right" if keys == sorted(files) else f"lists {keys}"


def assert_outcomes(place, name, archives, allowed, **options):
    """`archives` has the damaged files, by what was done to each."""

    def unexpected():
        found = {}
        for damage, archive in archives.items():
            place.write(name, archive)
            found[damage] = outcome(place, name, **options)
            if allowed == {"error"}:  # what the failure has left behind must not make it pass
                found[f"{damage}, opened again"] = outcome(place, name, **options)
        return {damage: result for damage, result in found.items() if result not in allowed}

    assert capped(unexpected) == {}


def overwritten(archive, offset, data):
    return (archive[:offset] + data + archive[offset + len(data) :])[: len(archive)]


def flipped(archive, offset, bit=0):
    return overwritten(archive, offset, bytes([archive[offset] ^ 1 << bit]))


def damaged(archive, offsets):
    """Flip a bit, or write the least or the largest number, at some of the offsets."""
    draws = random.Random(0)
    archives = {}
    for offset in draws.choices(offsets, k=DRAWS):
        bit = draws.randrange(8)
        number = draws.choice([b"\0", b"\xff"]) * draws.choice([2, 4, 8])
        if draws.random() < 0.6:
            archives[f"bit {bit} at {offset}"] = flipped(archive, offset, bit)
        else:
            archives[f"{number} at {offset}"] = overwritten(archive, offset, number)
    return archives


def cut(archive, lengths):
    return {f"cut to {length}": archive[:length] for length in lengths}


@pytest.mark.parametrize("kind", ZIPS)
def test_damaged_zip_is_right_or_an_error(place, kind):
    archives = damaged(ZIPS[kind], range(len(ZIPS[kind])))
    assert_outcomes(place, "data.zip", archives, {"right", "error"})


def test_damage_to_the_end_of_a_zip_never_shortens_the_listing(place):
    archive = ZIPS["stored"]
    record_size = 46 + len("000.bin")
    archives = {f"flip at {offset}": flipped(archive, offset) for offset in range(-22, -1)}
    archives["shorter directory"] = overwritten(archive, len(archive) - 10, bytes([record_size]))
    archives["no directory"] = overwritten(archive, len(archive) - 14, bytes(8))
    second = archive.rindex(b"001.bin") - 46
    archives["comment hides a record"] = overwritten(archive, second + 32, bytes([record_size]))
    assert_outcomes(place, "data.zip", archives, {"right", "error"})


@pytest.mark.parametrize(
    ("name", "damaged_name"),
    [("001.bin", "000.bin"), ("000.bin", "001.bin"), ("001.bin", "001.bi/"), ("001.bin", "x")],
)
def test_damaged_name_in_the_directory_hides_no_member(place, name, damaged_name):
    archive = ZIPS["stored"]
    archive = overwritten(archive, archive.rindex(name.encode()), damaged_name.encode())
    place.write("data.zip", archive)
    assert outcome(place, "data.zip") == "error"


@on("disk", "http")
def test_cut_zip_is_an_error(place):
    archive = ZIPS["zip64"]
    records = [found.start() for found in re.finditer(b"PK", archive)]
    lengths = [*records, *(start + 5 for start in records), len(archive) - 1]
    assert_outcomes(place, "data.zip", cut(archive, lengths), {"error"})


def test_zip_that_is_cut_after_a_zip_inside_it_is_not_taken_for_that(place):
    archive = zip_of({"inner.zip": zip_of({"inner": b"no"}), **FILES})
    end_of_inner = archive.index(b"PK\5\6") + 22
    lengths = [end_of_inner, end_of_inner + 50, len(archive) - 30]
    assert_outcomes(place, "data.zip", cut(archive, lengths), {"error"})


def test_zip_that_has_lost_its_start_or_its_middle_is_an_error(place):
    archive = ZIPS["stored"]
    member_size = archive.index(b"PK\3\4", 1)
    archives = {
        "start": archive[member_size:],
        "middle": archive[:member_size] + archive[2 * member_size :],
    }
    assert_outcomes(place, "data.zip", archives, {"error"})


@everywhere
@pytest.mark.parametrize("cache", [None, "50MB"])
@pytest.mark.parametrize("size", [1000, 600_000])
def test_crc_is_verified_however_a_whole_member_is_read(place, size, cache):
    files = members(2, size)
    archive = zip_of(files)
    place.write("data.zip", flipped(archive, archive.index(files["001.bin"]) + size // 2))
    root = place.mount("data.zip", cache=cache)

    def in_pieces(file):
        with file:
            while file.read(50_000):
                pass

    with place.store("data.zip", cache=cache) as store:
        reads = [
            lambda: store["001.bin"],
            lambda: store.read("001.bin", 0, size),
            lambda: store.read_many(files),
            lambda: store.path("001.bin").__enter__(),
            lambda: in_pieces(store.open("001.bin")),
            lambda: Path(root, "001.bin").read_bytes(),
            lambda: in_pieces(Path(root, "001.bin").open("rb")),  # noqa: SIM115
        ]
        for read in reads:
            with pytest.raises(OSError, match=r"data\.zip.*(CRC|checksum)"):
                read()
        assert store["000.bin"] == files["000.bin"]


@on("s3")
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_member_that_was_damaged_on_its_way_is_not_kept_in_the_cache(place, server, method):
    files = members(3, 200_000)
    place.write("data.zip", zip_of(files, method))
    with place.store("data.zip", cache="50MB") as store:
        store.list()
        server.fail_next("corrupt")
        try:
            data = store["001.bin"]
        except OSError:
            data = store["001.bin"]
        assert data == files["001.bin"]


def test_damaged_tar_header_is_right_or_an_error(place):
    """A tar has no checksum of its data, so damage there cannot be seen."""
    offsets = [header + offset for header in HEADERS for offset in range(270)]
    assert_outcomes(place, "data.tar", damaged(TAR, offsets), {"right", "error"})


@on("disk", "http")
def test_cut_tar_is_an_error(place):
    archive = tar_of({"long" * 40: b"a", **FILES}, tarfile.PAX_FORMAT)[: -len(END_OF_TAR)]
    starts = range(0, len(archive), BLOCK)
    lengths = [*starts, *(start + 20 for start in starts), len(archive)]
    assert_outcomes(place, "data.tar", cut(archive, lengths), {"error"})


@on("disk", "http")
def test_tar_that_is_cut_inside_a_member_of_zeros_is_an_error(place):
    archive = tar_of({**FILES, "zeros": bytes(8 * BLOCK)})
    lengths = [len(archive) - blocks * BLOCK for blocks in (2, 4)]
    assert_outcomes(place, "data.tar", cut(archive, lengths), {"error"})


@on("disk", "http")
def test_data_after_the_end_of_a_tar_is_an_error(place):
    archives = {
        "two tars": TAR + TAR,
        "two padded tars": TAR.ljust(10_240, b"\0") + TAR,
        "a header of zeros": overwritten(TAR, HEADERS[1], bytes(BLOCK)),
        "a member of zeros": overwritten(TAR, HEADERS[1], bytes(2 * BLOCK)),
        "a hole, as a parallel download leaves": TAR[: HEADERS[1]] + bytes(9 << 20) + TAR,
        "a long name and no member": TAR[: HEADERS[2]]
        + tar_blocks("x" * 200)[:-BLOCK]
        + END_OF_TAR,
    }
    assert_outcomes(place, "data.tar", archives, {"error"})


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_damaged_compressed_tar_is_right_or_an_error(place, kind):
    archive = archive_of(kind, FILES)
    archives = damaged(archive, range(len(archive)))
    assert_outcomes(place, f"data.{kind}", archives, {"right", "error"}, cache="50MB")


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_cut_compressed_tar_is_an_error(place, kind):
    archive = archive_of(kind, FILES)
    archives = cut(archive, [3, 12, len(archive) // 2, len(archive) - 4, len(archive) - 1])
    archives["cut, and then compressed"] = COMPRESSORS[kind](TAR[: HEADERS[2]])
    assert_outcomes(place, f"data.{kind}", archives, {"error"}, cache="50MB")


@everywhere
@pytest.mark.parametrize("name", ["data.zip", "data.tar"])
def test_file_that_is_no_archive_is_an_error(place, name):
    archives = {"empty": b"", "a web page": b"<html>Please sign in</html>" * 100}
    assert_outcomes(place, name, archives, {"error"})


def base_256(number):
    return (b"\xff" if number < 0 else b"\x80") + (number % 256**11).to_bytes(11, "big")


def test_tar_with_absurd_numbers_is_an_error(place):
    def sized(size, kind=tarfile.REGTYPE):
        return edited_header(tar_blocks("a", type=kind), {124: base_256(size)})

    def with_pax(records):
        return tar_blocks("pax", records, type=tarfile.XHDTYPE)

    firsts = {
        "huge member": sized(1 << 80),
        "negative size": sized(-BLOCK),
        "huge long name": sized(1 << 33, tarfile.GNUTYPE_LONGNAME),
        "huge pax header": sized(1 << 33, tarfile.XHDTYPE),
        "negative size in a pax header": with_pax(b"14 size=-1536\n"),
        "no number in a pax header": with_pax(b"13 size=many\n"),
        "pax record of no length": with_pax(b"0 path=a\n"),
        "no sparse map": with_pax(b"22 GNU.sparse.map=a,b\n"),
    }
    archives = {damage: first + TAR for damage, first in firsts.items()}
    assert_outcomes(place, "data.tar", archives, {"error"})


def test_sparse_member_whose_map_outgrows_its_data_gives_no_bytes_of_the_next(place):
    headers = {"GNU.sparse.size": "2048", "GNU.sparse.map": "0,2048"}
    sparse = tar_blocks("sparse", bytes(BLOCK), tarfile.PAX_FORMAT, pax_headers=headers)
    assert_outcomes(place, "data.tar", {"map": sparse + TAR}, {"error"})


def test_endless_chain_of_extended_headers_is_right_or_an_error(place):
    header = tar_blocks("pax", b"13 comment=a\n", type=tarfile.XHDTYPE)
    assert_outcomes(place, "data.tar", {"chain": header * 3000 + TAR}, {"right", "error"})


def test_links_that_double_the_listing_forty_times_are_an_error(place):
    links = {f"{i}/{name}": Link(f"../{i + 1}") for i in range(40) for name in "ab"}
    assert_outcomes(place, "data.tar", {"links": tar_of({**links, "40/x": b"x"})}, {"error"})


def test_zip_with_absurd_numbers_is_an_error(place):
    def sized(size, **fields):
        return raw_zip([ZipEntry(b"000.bin", FILES["000.bin"], size=size, is_zip64=True, **fields)])

    packed = {"method": zipfile.ZIP_DEFLATED, "packed": deflated(FILES["000.bin"])}
    archives = {
        "many members": raw_zip([ZipEntry(b"a")], is_zip64=True, count=1 << 40),
        "huge stored member": sized(1 << 40),
        "huge deflated member": sized(1 << 40, **packed),
        "largest deflated member": sized((1 << 64) - 1, **packed),
        "longer than its data": sized(41, **packed),
    }
    assert_outcomes(place, "data.zip", archives, {"error"})


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_member_is_not_unpacked_beyond_its_stated_size(place, method):
    honest = zip_of({"bomb": bytes(32 << 20)}, method)
    packed = honest[30 + len("bomb") : honest.rindex(b"PK\1\2")]
    place.write("data.zip", raw_zip([ZipEntry(b"bomb", b"small", method, packed)]))
    with place.store("data.zip") as store:
        tracemalloc.start()
        try:
            with pytest.raises(OSError, match=r"data\.zip"):
                store["bomb"]
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 24 << 20  # LZMA's dictionary alone has 8 MB


def test_zeros_over_the_sizes_in_a_zips_directory_make_no_empty_member(place):
    archive = ZIPS["stored"]
    crc_and_sizes = archive.rindex(b"001.bin") - 30
    archives = {"zeros": overwritten(archive, crc_and_sizes, bytes(12))}
    assert_outcomes(place, "data.zip", archives, {"error"})
