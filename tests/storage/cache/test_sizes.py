"""What fields with equal and with different `cache` sizes keep, and the disk that they take."""

import functools
import os
import re

import pytest

import lazyres
from lazyres._cli import main
from tests.support import WINDOWS, epoch, loader, needs_fork
from tests.support.cache import content, disk_use, files_of, in_another_job
from tests.support.servers import owner_of

OBJECT = 20_000
LARGE = 600_000
SMALL = 150_000


def fetched_objects(bucket, size):
    """How many objects a new job has to download."""
    with bucket.traffic() as counts:
        assert in_another_job(bucket.dataset(size).shuffled) == bucket.objects
    return counts["bytes"] // OBJECT


@pytest.fixture
def train(new_bucket):
    """More than fits into `LARGE`, which keeps 29 or 30 objects."""
    return new_bucket().fill(40, OBJECT)


@pytest.fixture
def validation(new_bucket):
    return new_bucket().fill(5, OBJECT)


@pytest.mark.parametrize("is_validation_first", [False, True])
def test_a_small_cache_lives_beside_a_full_large_one(train, validation, is_validation_first):
    datasets = [(train, train.dataset(LARGE)), (validation, validation.dataset(SMALL))]
    for bucket, dataset in datasets[:: -1 if is_validation_first else 1]:
        bucket.epoch_cost(dataset)
    assert [bucket.epoch_cost(dataset) for bucket, dataset in datasets] in ([10, 0], [11, 0])
    assert disk_use(train.cache_dir) <= 1.05 * (LARGE + SMALL)


def test_jobs_with_a_small_and_a_large_cache_do_not_evict_each_other(train, validation):
    assert (fetched_objects(train, LARGE), fetched_objects(validation, SMALL)) == (40, 5)
    assert fetched_objects(train, LARGE) in (10, 11)
    assert fetched_objects(validation, SMALL) == 0


def test_a_job_of_the_same_size_takes_only_about_the_room_that_it_needs(train, validation):
    fetched_objects(train, LARGE)
    assert [fetched_objects(validation, LARGE) for _ in range(2)] == [5, 0]
    assert disk_use(train.cache_dir) <= 1.05 * LARGE
    assert fetched_objects(train, LARGE) in range(15, 19)


@pytest.mark.parametrize("is_validation_first", [False, True])
def test_a_small_cache_lives_beside_a_full_large_one_on_its_url(train, is_validation_first):
    def validate():
        """Read the last five objects in a new job, and return how many were downloaded."""
        with train.traffic() as counts:
            read = in_another_job(lambda: [train.dataset(SMALL)[i][1] for i in range(35, 40)])
        assert read == [train.objects[i] for i in range(35, 40)]
        return counts["bytes"] // OBJECT

    if is_validation_first:
        validate()
    in_another_job(lambda: [train.dataset(LARGE)[number] for number in range(35)])
    assert [validate() for _ in range(2)] == [5, 0]
    assert fetched_objects(train, LARGE) in (10, 11)
    assert disk_use(train.cache_dir) <= 1.05 * (LARGE + SMALL)


def test_a_small_cache_that_opens_the_url_first_keeps_its_entries(train):
    small = train.dataset(SMALL)
    assert small[39] == (39, train.objects[39])
    in_another_job(lambda: [train.dataset(LARGE)[number] for number in range(35)])
    for downloads in (4, 0):
        with train.traffic() as counts:
            assert all(small[i] == (i, train.objects[i]) for i in range(35, 40))
        assert counts["bytes"] // OBJECT == downloads
    assert fetched_objects(train, LARGE) in (10, 11)


def test_a_raised_size_keeps_the_entries(validation):
    assert [fetched_objects(validation, size) for size in (SMALL, LARGE)] == [5, 0]


def test_a_job_fills_the_larger_of_two_similar_sizes(new_bucket, validation):
    train = new_bucket().fill(22, OBJECT)
    datasets = [(train, train.dataset(LARGE)), (validation, validation.dataset(LARGE * 6 // 10))]
    assert [bucket.epoch_cost(dataset) for bucket, dataset in datasets * 2] == [22, 5, 0, 0]


def test_a_field_keeps_to_its_size_beside_a_larger_one_that_is_unused(train, validation):
    larger = validation.dataset(LARGE)
    assert larger[0] == (0, validation.objects[0])
    train.epoch_cost(train.dataset(LARGE * 6 // 10))
    assert disk_use(train.cache_dir) <= 1.05 * LARGE * 0.6 + 2 * OBJECT


def test_a_small_cache_does_not_take_over_entries_with_no_size(train, validation):
    fetched_objects(train, LARGE)
    (log,) = files_of(train.cache_dir, ".jobs")
    log.write_text(log.read_text().replace(f'/{LARGE}"', '"'))
    in_another_job(lambda: train.dataset(SMALL)[0])
    fetched_objects(validation, SMALL)
    assert fetched_objects(train, LARGE) in (10, 11)


def test_a_lowered_size_is_kept_to_and_exposes_nothing_to_eviction(train, validation):
    in_another_job(lambda: [train.dataset(LARGE)[number] for number in range(20)])
    assert [fetched_objects(train, LARGE * 6 // 10) for _ in range(2)] == [20, 20]
    assert [fetched_objects(validation, 2 * SMALL) for _ in range(2)] == [5, 0]
    assert fetched_objects(train, LARGE) == 20


def test_a_source_keeps_its_size_when_its_log_is_rewritten(train, validation):
    def look_many_times():
        for _ in range(40):
            train.dataset(LARGE * 6 // 10)[0]

    fetched_objects(train, LARGE)
    in_another_job(look_many_times)
    fetched_objects(validation, 2 * SMALL)
    assert fetched_objects(train, LARGE) in (10, 11)


def test_entries_with_no_size_give_way_only_to_a_cache_about_as_large(
    new_bucket, train, validation
):
    fetched_objects(train, LARGE)
    (log,) = files_of(train.cache_dir, ".jobs")
    log.write_text(log.read_text().replace(f'/{LARGE}"', '"'))
    (data,) = files_of(train.cache_dir, ".data")
    before = data.read_bytes()
    assert [fetched_objects(validation, SMALL) for _ in range(2)] == [5, 0]
    assert data.read_bytes() == before
    other = new_bucket().fill(20, OBJECT)
    assert [fetched_objects(other, LARGE) for _ in range(2)] == [20, 0]
    assert disk_use(train.cache_dir) <= 1.05 * (LARGE + SMALL)


def test_jobs_with_ever_other_sizes_do_not_pile_up(new_bucket):
    for size in (500_000, 400_000, 240_000, 130_000, 310_000, 170_000):
        bucket = new_bucket().fill(size // OBJECT + 2, OBJECT)
        fetched_objects(bucket, size)
        assert disk_use(bucket.cache_dir) < 2 * 500_000


def read_sources(folders, sizes, cache_dir, is_closed=False):
    """Read each folder through a field of its own."""
    owners = []
    for folder, size in zip(folders, sizes, strict=True):
        owners.append(owner_of(lazyres.object_store(folder, cache=size, cache_dir=cache_dir)))
        assert owners[-1].value["a"] == content(folder.name, 4000)
        if is_closed:
            lazyres.close(owners[-1])


def make_sources(top, count):
    """Each takes 12 KiB in the cache."""
    folders = [top / str(number) for number in range(count)]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "a").write_bytes(content(folder.name, 4000))
    return folders


@pytest.mark.parametrize("step", [0, 1000], ids=["equal", "a little different"])
def test_many_fields_share_one_size(tmp_path, step):
    sizes = [1_000_000 + number * step for number in range(200)]  # on both sides of 2**20
    folders = make_sources(tmp_path / "data", 200)
    in_another_job(lambda: read_sources(folders, sizes, tmp_path / "cache"))
    least = 450_000 if WINDOWS else 900_000  # which tells the files' lengths, and not their blocks
    assert least < disk_use(tmp_path / "cache") <= 1.05 * max(sizes)


@needs_fork
def test_workers_give_back_their_claims_as_they_end(bucket):
    assert dict(epoch(loader(bucket.fill(8, 100).dataset()))) == bucket.objects
    assert files_of(bucket.cache_dir, ".claim") == []


def listings_during(function):
    """How often `function` lists the folder of cached reads, in a job of its own."""

    def count():
        listed = []
        listdir = os.listdir
        os.listdir = lambda path: listed.append(path) or listdir(path)
        function()
        return sum(bool(re.search(r"reads-1$", str(path))) for path in listed)

    return in_another_job(count)


@pytest.mark.parametrize("is_closed", [False, True], ids=["kept open", "closed after each sample"])
def test_the_folder_is_listed_a_few_times_and_not_for_each_source(tmp_path, is_closed):
    count = 400
    sizes = [count * 12_000 + number for number in range(count)]
    for job in ("fills the cache", "evicts it"):
        folders = make_sources(tmp_path / job, count)
        read = functools.partial(read_sources, folders, sizes, tmp_path / "cache", is_closed)
        assert listings_during(read) < 0.75 * count
    assert listings_during(lambda: main(["cache", str(tmp_path / "cache"), "--clear"])) == 1
