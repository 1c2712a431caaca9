"""Archives under real workers: all read one version, and an epoch resumes exactly."""

import itertools
import random
from pathlib import Path

import pytest

import lazyres
from tests.support import QUICKEST, epoch, loader
from tests.support.archives import archive_of, below, members, on, traffic

FILES = members(24, 3000)
#: The same names and sizes in another order, so that an old index gives another member's bytes.
REPLACEMENT = dict(reversed(members(24, 3000, seed=1).items()))


class ByStore(lazyres.LazyDataset):
    store = lazyres.object_store(
        lambda self: self.url,
        storage_options=lambda self: self.endpoint,
        archives=lambda self: self.archives,
        cache=lambda self: self.cache,
        hedge=False,
    )

    def __init__(self, place, name, archives=False, cache=None):
        self.url = place.url_of(name)
        self.endpoint = {key: value for key, value in place.options.items() if key != "hedge"}
        self.archives = archives
        self.cache = cache
        self.keys = self.store.list()

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        return self.store[self.keys[index]]


class ByMount:
    def __init__(self, place, name, **options):
        root = Path(place.mount(name, **options))
        self.paths = sorted(root.rglob("*.bin"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.paths[index].read_bytes()


both_ways = pytest.mark.parametrize("way", [ByStore, ByMount])


@pytest.mark.versions
@on("s3")
@both_ways
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_workers_fetch_only_the_members(place, server, quick_start_method, kind, way):
    files = members(24, 50_000)
    place.write(f"data.{kind}", archive_of(kind, files))
    dataset = way(place, f"data.{kind}")
    batches = loader(dataset, quick_start_method, kind=lazyres.DataLoader, concurrency="auto")
    with traffic(server) as counts:
        assert epoch(batches) == list(files.values())
    assert counts["requests"] <= 24 + 2 * 2  # each worker may ask for the version
    assert counts["bytes"] < 1.05 * 24 * 50_000


@on("s3")
@both_ways
def test_later_workers_read_cached_shards_with_no_request(place, server, way):
    for kind in ("tar", "tar.gz", "zip"):
        place.write(f"shard.{kind}", archive_of(kind, FILES))
    dataset = way(place, "", archives=True, cache="50MB")
    batches = loader(dataset, kind=lazyres.DataLoader, concurrency="auto")
    assert epoch(batches) == list(FILES.values()) * 3
    with traffic(server) as counts:
        assert epoch(batches) == list(FILES.values()) * 3
    assert counts["requests"] == 0


class Outcomes:
    """Sample `i` says what came of reading one member of each dataset."""

    def __init__(self, datasets):
        self.datasets = datasets

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {case: outcome(dataset, index) for case, dataset in self.datasets.items()}


def outcome(dataset, index):
    try:
        data = dataset[index]
    except lazyres.ChangedError as error:
        return "changed" if "data." in str(error) else f"{error!r} names no file"
    except Exception as error:
        # A mount that cannot be listed raises no OSError, which `os.path.exists` would swallow.
        return "changed" if isinstance(error.__cause__, lazyres.ChangedError) else repr(error)
    return "old bytes" if data == FILES[f"{index:03}.bin"] else "other bytes"


@pytest.mark.versions
def test_workers_never_read_an_archive_that_was_replaced_after_the_listing(new_place, start_method):
    datasets = {}
    allowed = {}
    ways = [ByStore, ByMount]
    for case in itertools.product(["disk", "s3", "http"], ["zip", "tar"], ways, [False, True]):
        where, kind, way, as_shard = case
        place = new_place(where)
        place.write(f"data.{kind}", archive_of(kind, FILES))
        place.write(f"kept/data.{kind}", archive_of(kind, FILES))
        datasets[case] = way(place, "" if as_shard else f"data.{kind}", archives=as_shard)
        place.write(f"data.{kind}", archive_of(kind, REPLACEMENT))
        # A file on the disk may still be open.
        allowed[case] = {"changed", "old bytes"} if where == "disk" else {"changed"}

        datasets[case, "kept"] = way(place, f"kept/data.{kind}")
        allowed[case, "kept"] = {"old bytes"}

    outcomes = Outcomes(datasets)
    for sample in [*epoch(loader(outcomes, start_method, workers=1)), outcomes[0]]:
        assert {case: found for case, found in sample.items() if found not in allowed[case]} == {}


@pytest.mark.parametrize("kind", ["zip", "tar"])
@both_ways
def test_archive_that_is_overwritten_in_place_is_an_error(place, kind, way):
    place.write(f"data.{kind}", archive_of(kind, FILES))
    dataset = way(place, f"data.{kind}")
    assert outcome(dataset, 0) == "old bytes"
    (place.folder / f"data.{kind}").write_bytes(archive_of(kind, REPLACEMENT))
    assert outcome(dataset, 1) == "changed"


@on("s3")
@both_ways
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_cache_never_mixes_two_versions_of_an_archive(place, kind, way):
    """A newer dataset puts the replacement into the cache, beside the older one's entries."""
    place.write(f"data.{kind}", archive_of(kind, FILES))
    older = way(place, f"data.{kind}", cache="50MB")
    assert outcome(older, 0) == "old bytes"
    place.write(f"data.{kind}", archive_of(kind, REPLACEMENT))
    assert place.stored(f"data.{kind}", cache="50MB") == REPLACEMENT
    for index in range(len(older)):
        assert outcome(older, index) in ("old bytes", "changed")


@on("s3")
def test_replaced_archive_is_no_bad_sample_to_skip(place):
    place.write("data.zip", archive_of("zip", FILES))
    dataset = ByStore(place, "data.zip")
    place.write("data.zip", archive_of("zip", REPLACEMENT))
    with pytest.raises(Exception, match=r"(?s)data\.zip.*changed"):
        epoch(loader(dataset, workers=0, kind=lazyres.DataLoader, max_failures=3))


class Augmented:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index], random.random()


def shuffled(dataset, method):
    options = {"shuffle": True, "seed": 0, "concurrency": "auto"}
    return loader(Augmented(dataset), method, kind=lazyres.DataLoader, **options)


@on("s3")
@both_ways
def test_epoch_over_shards_is_that_of_the_folder_and_resumes_exactly(
    place, way, quick_start_method
):
    for kind in ("tar", "zip"):
        files = members(12, seed=kind)
        place.write(f"packed/shard.{kind}", archive_of(kind, files))
        for name, data in below(f"loose/shard-{kind}", files).items():
            place.write(name, data)
    expected = epoch(shuffled(way(place, "loose"), QUICKEST))

    stopped = shuffled(way(place, "packed", archives=True), QUICKEST)
    batches = iter(stopped)
    before = next(batches) + next(batches)
    state = stopped.state_dict()
    del batches

    resumed = shuffled(way(place, "packed", archives=True), quick_start_method)
    resumed.load_state_dict(state)
    assert before + epoch(resumed) == expected


@on("s3")
@both_ways
def test_one_damaged_member_is_a_bad_sample(place, way):
    archive = archive_of("zip", FILES)
    place.write("data.zip", archive.replace(FILES["007.bin"], bytes(3000)))
    options = {"kind": lazyres.DataLoader, "concurrency": "auto", "max_failures": 1}
    samples = epoch(loader(way(place, "data.zip"), **options))
    assert len(samples) == len(FILES)
    assert set(samples) == set(FILES.values()) - {FILES["007.bin"]}


@on("s3")
@both_ways
def test_workers_never_unpack_a_replaced_compressed_tar(place, way, quick_start_method):
    place.write("data.tgz", archive_of("tar.gz", FILES))
    dataset = way(place, "data.tgz", cache="50MB")
    place.write("data.tgz", archive_of("tar.gz", REPLACEMENT))
    assert place.stored("data.tgz", cache="50MB") == REPLACEMENT
    for sample in epoch(loader(Outcomes({"tgz": dataset}), quick_start_method, workers=1)):
        assert sample["tgz"] in ("old bytes", "changed")
