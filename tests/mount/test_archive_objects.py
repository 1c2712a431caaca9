"""Unchanged code that keeps a `ZipFile` or a `TarFile` on a mounted file."""

import contextlib
import functools
import io
import pickle
import random
import tarfile
import threading
import tracemalloc
import zipfile

import pytest

import lazyres
from tests.support import PICKLING, QUICKEST, epoch, loader
from tests.support.mount import mount

# ruff: noqa: SIM115
COUNT, SIZE = 48, 50_000
# More than a file that is fetched whole as it is opened.
LARGE = 17 << 20
FORMATS = ["zip", "tar"]


@functools.cache
def content(number, size=SIZE):
    return random.Random(number).randbytes(size)


def write(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for number, member in enumerate(members):
                method = zipfile.ZIP_DEFLATED if number % 2 else zipfile.ZIP_STORED
                archive.writestr(str(number), member, method, compresslevel=1)
    else:
        with tarfile.open(path, "w") as archive:
            for number, member in enumerate(members):
                info = tarfile.TarInfo(str(number))
                info.size = len(member)
                archive.addfile(info, io.BytesIO(member))


def fill(data, suffix, last=b""):
    members = [content(number) for number in range(COUNT)]
    write(data / f"a.{suffix}", [*members, last])
    return members


def open_archive(path):
    if path.endswith(".zip"):
        return zipfile.ZipFile(path)
    archive = tarfile.open(path)
    archive.getmembers()
    return archive


def open_member(archive, name):
    if isinstance(archive, zipfile.ZipFile):
        return archive.open(name)
    return archive.extractfile(name)


class InInit:
    def __init__(self, path):
        self.archive = open_archive(path)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return open_member(self.archive, str(index)).read()


class InField(InInit):
    archive = lazyres.LazyResource(lambda self: open_archive(self.path))

    def __init__(self, path):
        self.path = path


class Lazily(InInit):
    def __init__(self, path):
        self.path = path
        self.archive = None

    def __getitem__(self, index):
        if self.archive is None:
            self.archive = open_archive(self.path)
        return super().__getitem__(index)


def adopted(path):
    return lazyres.adopt(InInit(path))


def shuffled_epoch(dataset, method=QUICKEST, workers=1, concurrency="auto"):
    """In the dataset's order. One worker's requests are in flight together only if they overlap."""
    order = random.Random(0).sample(range(len(dataset)), len(dataset))
    options = {"kind": lazyres.DataLoader, "sampler": order, "concurrency": concurrency}
    samples = epoch(loader(dataset, method, workers, batch_size=16, **options))
    return [sample for _, sample in sorted(zip(order, samples, strict=True))]


@pytest.mark.versions
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("make", "method"),
    [(InInit, "fork"), (Lazily, QUICKEST), (InField, QUICKEST), (adopted, PICKLING)],
)
def test_members_overlap_and_take_a_request_each(data, server, suffix, make, method):
    members = fill(data, suffix, last=content(-1, LARGE))
    path = f"{mount(server)}/a.{suffix}"
    open_archive(path).close()
    opening = server.stats()
    dataset = make(path)
    before = server.stats()
    server.hold(8, after=opening["get"] + 1)  # a sample that has filled a cache keeps its turn
    assert shuffled_epoch(dataset, method) == members
    counts = server.stats() - before
    assert server.stats()["peak_in_flight"] >= 8
    assert counts["requests"] <= COUNT + opening["requests"]
    assert counts["bytes"] < 1.05 * COUNT * SIZE + opening["bytes"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_samples_in_flight_do_not_each_open_an_archive_whose_size_is_not_listed(
    data, server, suffix
):
    members = fill(data, suffix, last=content(-1, LARGE))
    path = f"{mount(server, 'http')}/a.{suffix}"
    opened = []

    class Counting(Lazily):
        def __getitem__(self, index):
            if self.archive is None:
                opened.append(index)
            return super().__getitem__(index)

    assert shuffled_epoch(Counting(path), workers=0, concurrency=16) == members
    assert len(opened) <= 2


@pytest.mark.versions
@pytest.mark.parametrize("suffix", FORMATS)
def test_members_that_are_open_together_keep_their_own_positions(data, server, suffix):
    members = fill(data, suffix)

    class Interleaved(InInit):
        def __getitem__(self, index):
            with open_member(self.archive, str(index)) as first:
                head = first.read(10)
                second = open_member(self.archive, str(COUNT - 1 - index))
                second.seek(30_000)
                return head + first.read(), second.read()

    samples = shuffled_epoch(Interleaved(f"{mount(server)}/a.{suffix}"), workers=0)
    assert samples == [(a, b[30_000:]) for a, b in zip(members, reversed(members), strict=True)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_large_member_is_read_by_range_and_may_be_shared(data, server, suffix):
    large = content(-1, LARGE)
    write(data / f"a.{suffix}", [large])

    class Ends(InInit):
        kept = None

        def __getitem__(self, index):
            with open_member(self.archive, "0") as member:
                head = member.read(5)
            if self.kept is None:
                self.kept = open_member(self.archive, "0")
            self.kept.seek(index % 4 * 100_000)
            return head, self.kept.read(5)

        def __len__(self):
            return 8

    dataset = Ends(f"{mount(server)}/a.{suffix}")
    starts = [index % 4 * 100_000 for index in range(8)]
    assert shuffled_epoch(dataset, workers=0) == [(large[:5], large[i : i + 5]) for i in starts]
    assert server.stats()["bytes"] < LARGE / 2


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("per", ["worker", "thread"])
def test_large_members_overlap_in_a_with_block_or_a_field_per_thread(data, server, suffix, per):
    large = content(-1, LARGE)
    write(data / f"a.{suffix}", [b"", b"", large])
    path = f"{mount(server)}/a.{suffix}"

    class Middles:
        archive = lazyres.LazyResource(lambda self: open_archive(path), per=per)

        def __getitem__(self, index):
            archive = self.archive
            if per == "thread":
                return self.read_middle(open_member(archive, "2"))
            with open_member(archive, "2") as member:
                return self.read_middle(member)

        def read_middle(self, member):
            return member.read(300_000)[-5:]

    before = server.stats()
    open_archive(path).close()
    opening = server.stats() - before
    server.hold(2, after=opening["get"])
    assert lazyres.Concurrent(Middles()).__getitems__([0, 1, 2]) == [large[299_995:300_000]] * 3
    assert server.stats()["peak_in_flight"] >= 2


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(("in_a_row", "most_requests", "most_bytes"), [(3, 3, 1.3), (96, 9, 2)])
def test_only_a_sample_that_reads_many_members_in_a_row_fetches_ahead(
    data, server, suffix, in_a_row, most_requests, most_bytes
):
    members = [content(number, 5_000) for number in range(800)]
    write(data / f"a.{suffix}", members)

    class Clips(InInit):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return [InInit.__getitem__(self, 200 * index + step) for step in range(in_a_row)]

    dataset = Clips(f"{mount(server)}/a.{suffix}")
    before = server.stats()
    clips = shuffled_epoch(dataset, workers=0)
    assert clips == [members[start : start + in_a_row] for start in range(0, 800, 200)]
    counts = server.stats() - before
    assert counts["requests"] <= 4 * most_requests
    assert counts["bytes"] <= 4 * in_a_row * 5_000 * most_bytes


@pytest.mark.filterwarnings("ignore:Nothing overlaps")
def test_lock_around_a_tar_is_no_deadlock(data, server, caplog):
    members = fill(data, "tar")

    class Locked(InInit):
        lock = threading.Lock()

        def __getitem__(self, index):
            with self.lock:
                return self.archive.extractfile(str(index)).read()

    assert shuffled_epoch(Locked(f"{mount(server)}/a.tar"), workers=0) == members
    assert "holds a lock while it reads a remote file" in caplog.text


@pytest.mark.versions
def test_zip_keeps_its_own_errors_and_is_not_closed_by_its_members(data, server):
    fill(data, "zip")
    whole = (data / "a.zip").read_bytes()
    (data / "a.zip").write_bytes(whole.replace(content(2)[:20], bytes(20)))
    closed = []

    class Watched(zipfile.ZipFile):
        def close(self):
            closed.append(self)
            super().close()

    class Checks:
        archive = Watched(f"{mount(server)}/a.zip")

        def __getitem__(self, index):
            with pytest.raises(zipfile.BadZipFile, match="Bad CRC-32 for file '2'"):
                self.archive.read("2")
            with pytest.raises(KeyError, match="no item named 'missing'"):
                self.archive.read("missing")
            return self.archive.read(self.archive.infolist()[index])

    assert lazyres.Concurrent(Checks()).__getitems__([4, 9]) == [content(4), content(9)]
    assert closed == []


@pytest.mark.versions
def test_walk_over_small_members_reads_ahead_and_keeps_no_buffer(data, server):
    write(data / "a.tar", [content(0, 40_000)] * 400)
    path = f"{mount(server)}/a.tar"
    tarfile.open(path).close()  # for its imports
    before = server.stats()
    tracemalloc.start()
    try:
        archive = tarfile.open(path)
        assert archive.getnames() == [str(number) for number in range(400)]
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (server.stats() - before)["requests"] < 12
    assert kept_bytes < 1 << 20


def test_walk_skips_large_members_and_notices_a_cut(data, server):
    write(data / "a.tar", [bytes(3 << 20)] * 4 + [bytes(1 << 20)])
    (data / "cut.tar").write_bytes((data / "a.tar").read_bytes()[:-500_000])
    root = mount(server)
    assert len(tarfile.open(f"{root}/a.tar").getmembers()) == 5
    assert server.stats()["bytes"] < 3 << 20
    with pytest.raises(tarfile.ReadError, match="unexpected end of data"):
        tarfile.open(f"{root}/cut.tar").getmembers()


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("size", [10, SIZE], ids=["fetched whole", "read by range"])
def test_adopted_archive_is_reopened_only_in_the_same_version(data, server, suffix, size):
    write(data / f"a.{suffix}", [content(number, size) for number in range(8)])
    pickled = pickle.dumps(adopted(f"{mount(server)}/a.{suffix}"))
    mount(server)
    assert pickle.loads(pickled)[3] == content(3, size)
    write(data / f"a.{suffix}", [content(number + 1, size) for number in range(8)])
    mount(server)
    with pytest.raises(lazyres.ResourceError, match=f"a.{suffix} was changed or replaced"):
        pickle.loads(pickled)[3]


class LockForEachFile(InInit):
    def __init__(self, path):
        super().__init__(path)
        self.locks = {"a.tar": threading.Lock()}

    def __getitem__(self, index):
        with self.locks["a.tar"]:
            return self.archive.extractfile(str(index)).read()


class LockInHelper(InInit):
    lock = threading.Lock()

    @contextlib.contextmanager
    def locked(self):
        with self.lock:
            yield self.archive

    def __getitem__(self, index):
        with self.locked() as archive:
            return archive.extractfile(str(index)).read()


@pytest.mark.timeout(30)
@pytest.mark.filterwarnings("ignore:Nothing overlaps")
@pytest.mark.parametrize("kind", [LockForEachFile, LockInHelper])
def test_lock_that_the_sample_does_not_name_is_no_deadlock(data, server, kind):
    members = fill(data, "tar")
    assert shuffled_epoch(kind(f"{mount(server)}/a.tar"), workers=0) == members


def test_crop_of_a_member_in_a_with_block_fetches_little(data, server):
    class Crops(InInit):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            with self.archive.extractfile(str(index)) as member:
                member.seek(1 << 20)
                return member.read(100)

    members = [content(number, 4 << 20) for number in range(4)]
    write(data / "a.tar", members)
    dataset = Crops(f"{mount(server)}/a.tar")
    before = server.stats()
    assert shuffled_epoch(dataset, workers=0) == [member[1 << 20 :][:100] for member in members]
    assert (server.stats() - before)["bytes"] < 1 << 20


def test_many_kept_archives_do_not_each_keep_a_member(data, server):
    class Shards:
        def __init__(self, root):
            self.archives = [open_archive(f"{root}/{number}.tar") for number in range(40)]

        def __len__(self):
            return len(self.archives)

        def __getitem__(self, index):
            return len(self.archives[index].extractfile("0").read())

    for number in range(40):
        write(data / f"{number}.tar", [content(0, 500_000)])
    dataset = Shards(mount(server))
    tracemalloc.start()
    try:
        assert shuffled_epoch(dataset, workers=0, concurrency=2) == [500_000] * 40
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 20 * 500_000
