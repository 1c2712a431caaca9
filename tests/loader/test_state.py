"""Counters, caches and files of a dataset whose samples overlap."""

import collections
import copy
import functools
import io
import random
import tarfile
import threading
import time
import warnings
import weakref

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

import lazyres
from tests.support import epoch, loader, needs_fork, not_under_wine
from tests.support.samples import wait

pytestmark = [pytest.mark.versions, pytest.mark.quick]

SIZE = 96


def load(dataset, concurrency=8, workers=0, **options):
    options = {"kind": lazyres.DataLoader, "sampler": range(SIZE), **options}
    return epoch(loader(dataset, workers=workers, concurrency=concurrency, **options))


def meeting():
    """A wait that ends only once eight samples are in it."""
    barrier = threading.Barrier(8, timeout=5)

    def meet():
        with lazyres.waiting():
            barrier.wait()

    return meet


def test_a_sample_that_sets_attributes_still_overlaps():
    meet = meeting()

    class Labelled:
        def __init__(self):
            self.params, self.used_up, self.by_index = {}, [0], [None] * SIZE

        def __getitem__(self, i):
            self.used_up[0] = i % 2
            self.by_index[i] = i
            row = {"label": self.used_up[0]}
            self.label = row["label"]
            self.params["index"] = i
            meet()
            return self.label, self.by_index[self.params["index"]]

    dataset = Labelled()
    assert load(dataset) == [(i % 2, i) for i in range(SIZE)]
    assert (dataset.label, dataset.params) == (1, {"index": SIZE - 1})


def test_counters_count_every_sample():
    meet = meeting()

    class Counting:
        before = 0

        def __init__(self):
            self.after = self.both = self.active = self.peak = self.largest = self.cursor = 0
            self.stats, self.labels = {"bytes": 0}, collections.Counter()

        def reset(self):
            self.after = 0

        def __getitem__(self, i):
            self.before += 1
            self.both = self.both + 1
            self.active += 1
            self.peak = max(self.peak, self.active)
            cursor = self.cursor
            self.cursor += 1
            if self.cursor == 5:
                self.cursor = 0
            meet()
            self.active -= 1
            self.both += 1
            self.after += 1
            self.largest = max(self.largest, i * 37 % SIZE)
            self.stats["bytes"] += 10
            self.labels[i % 2] += 1
            return self.before, cursor, self.after

    dataset = Counting()
    before, cursors, after = zip(*load(dataset), strict=True)
    assert list(before) == sorted(after) == list(range(1, SIZE + 1))
    assert list(cursors) == [i % 5 for i in range(SIZE)]
    assert (dataset.both, dataset.active, dataset.peak) == (2 * SIZE, 0, 8)
    assert (dataset.largest, dataset.stats) == (SIZE - 1, {"bytes": 10 * SIZE})
    assert dataset.labels == {0: SIZE // 2, 1: SIZE // 2}


def test_what_is_filled_lazily_is_built_once_and_kept():
    built = []

    class Lazy:
        def __init__(self):
            self.early = self.late = self.session = None
            self.length, self.rows, self.fetched = 0, {}, {}

        def __getitem__(self, i):
            self.index = i
            if self.early is None:
                self.early = built.append("early") or "e"
            with lazyres.waiting():
                self.session = self.session or built.append("session") or "s"
                time.sleep(0.001)
                self.fetched[i % 40] = i % 40
            if self.late is None:
                self.late, self.length = built.append("late") or "l", 3
            if i % 7 not in self.rows:
                self.rows[i % 7] = built.append(i % 7)
            return (
                self.index,
                self.early + self.session + self.late,
                self.length,
                self.fetched[i % 40],
            )

    dataset = Lazy()
    assert load(dataset) == load(dataset) == [(i, "esl", 3, i % 40) for i in range(SIZE)]
    assert sorted(map(str, built)) == [*"0123456", "early", "late", "session"]


@pytest.mark.parametrize("is_checked_first", [True, False])
def test_a_cached_file_that_another_sample_closes_is_no_error(tmp_path, is_checked_first):
    for shard in range(SIZE // 12):
        (tmp_path / str(shard)).write_bytes(bytes([shard]))

    class Shards:
        def __init__(self):
            self.shard, self.file = None, io.BytesIO()

        def __getitem__(self, i):
            if not is_checked_first:
                wait()
            if self.shard != i // 12:
                self.file.close()
                self.shard, self.file = i // 12, open(tmp_path / str(i // 12), "rb")  # noqa: SIM115
            wait()
            self.file.seek(0)
            return self.file.read()[0]

    dataset = Shards()
    assert load(dataset) == [i // 12 for i in range(SIZE)]
    dataset.file.close()


def test_a_value_that_only_some_samples_set_reaches_the_next_ones():
    class MultiScale:
        def __getitem__(self, i):
            if i % 16 == 0:
                self.shape = i
            wait()
            return self.shape

    assert load(MultiScale()) == [i // 16 * 16 for i in range(SIZE)]


def test_lazy_attributes_of_any_kind_are_built_once_after_a_wait():
    built = []

    class Helper:
        table = None

        def look_up(self):
            if self.table is None:
                self.table = built.append("helper") or [1]
            return self.table[0]

    class Lazy:
        def __init__(self):
            self.helper = Helper()

        @functools.cached_property
        def cached(self):
            return built.append("cached") or 1

        def __getitem__(self, _):
            wait()
            if not hasattr(self, "absent"):
                self.absent = built.append("absent") or 1
            return self.cached + self.absent + self.helper.look_up()

    assert load(Lazy()) == [3] * SIZE
    assert sorted(built) == ["absent", "cached", "helper"]


def test_a_cache_that_evicts_keeps_no_more_than_its_samples_use():
    alive, peaks = weakref.WeakSet(), []

    class Shard:
        pass

    class Evicting:
        def __init__(self):
            self.cache, self.lengths = collections.OrderedDict(), dict.fromkeys("abc", -1)

        def __getitem__(self, i):
            name = "abc"[i % 3]
            if self.lengths[name] < 0:
                wait()
                self.lengths[name] = 100
            wait()
            if i not in self.cache:
                self.cache[i] = Shard()
                alive.add(self.cache[i])
                while len(self.cache) > 2:
                    self.cache.popitem(last=False)
            peaks.append(len(alive))
            return len(self.cache), self.lengths[name]

    assert load(Evicting())[8:] == [(2, 100)] * (SIZE - 8)
    assert max(peaks) <= 2 + 8


def test_what_the_training_loop_sets_holds():
    class Scaled:
        def __init__(self):
            self.scale = 1

        def __getitem__(self, i):
            self.index = i
            wait()
            return self.index * self.scale

    dataset = Scaled()
    batches = iter(lazyres.DataLoader(dataset, 4, sampler=range(SIZE), concurrency=8))
    next(batches)
    dataset.scale = 10
    assert list(batches)[-1].tolist() == [10 * i for i in range(SIZE - 4, SIZE)]
    assert dataset.scale == 10


class InsideAWait:
    def __getitem__(self, i):
        self.url = f"/{i}"
        with lazyres.waiting():
            time.sleep(0.001)
            return self.get()

    def get(self):
        return int(self.url[1:])


class SetInsideAWait:
    def __getitem__(self, i):
        with lazyres.waiting():
            self.data = i
            time.sleep(0.001)
        return self.data


class TarInsideAWait:
    def __init__(self):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
            for i in range(SIZE):
                (member := tarfile.TarInfo(str(i))).size = 1
                tar.addfile(member, io.BytesIO(bytes([i])))
        buffer.seek(0)
        self.tar = tarfile.open(fileobj=buffer)  # noqa: SIM115
        self.offsets = [member.offset_data for member in self.tar]

    def __getitem__(self, i):
        with lazyres.waiting():
            self.tar.fileobj.seek(self.offsets[i])
            time.sleep(0.001)
            return self.tar.fileobj.read(1)[0]


class Preallocated:
    def __init__(self):
        self.data = np.zeros(4, int)

    def __getitem__(self, i):
        self.data[:] = i
        wait()
        return self.data[0]


class LastKey:
    key = None

    def __getitem__(self, i):
        if self.key != i:
            self.key = i
            wait()
            self.value = i
        return self.value


@pytest.mark.parametrize(
    "kind", [InsideAWait, SetInsideAWait, TarInsideAWait, Preallocated, LastKey]
)
def test_a_sample_that_cannot_overlap_safely_keeps_its_turn_and_the_cause_is_named(kind):
    with pytest.warns(UserWarning, match=r"one at a time.*\.(url|data|tar|key)\b") as seen:
        assert load(kind()) == list(range(SIZE))
    assert len(seen) == 1


def test_a_file_that_is_read_in_order_gives_each_line_once():
    class Lines:
        def __init__(self):
            self.file = io.StringIO("".join(f"{i}\n" for i in range(SIZE)))

        def __getitem__(self, _):
            wait()
            line = self.file.readline()
            if not line:
                self.file.seek(0)
            return int(line)

    assert sorted(load(Lines())) == list(range(SIZE))


class OnAMount:
    def __init__(self, folder):
        self.folder, self.labels = folder, open(f"{folder}/labels", "rb")  # noqa: SIM115

    def __getitem__(self, i):
        self.labels.seek(i)
        with open(f"{self.folder}/image", "rb") as image:
            return image.read(), self.labels.read(1)[0]


@pytest.mark.parametrize("how", ["mounted", "adopted"])
def test_a_kept_files_position_is_the_samples_own(tmp_path, quick_start_method, how):
    (tmp_path / "image").write_bytes(b"x")
    (tmp_path / "labels").write_bytes(bytes(range(SIZE)))
    dataset = OnAMount(lazyres.mount(str(tmp_path)))
    expected = [(b"x", i) for i in range(SIZE)]
    if how == "adopted":
        dataset.labels = open(tmp_path / "labels", "rb")  # noqa: SIM115
        assert load(lazyres.adopt(dataset), workers=2, method=quick_start_method) == expected
    assert load(dataset) == expected


def test_the_parts_of_a_concat_dataset_are_searched_only_when_they_are_read():
    seeded = []

    class Noting(random.Random):
        def seed(self, *args):
            seeded.append(self)
            super().seed(*args)

    class Part:
        def __init__(self, number):
            self.rng = Noting(number)

        def __len__(self):
            return 2

        def __getitem__(self, i):
            self.index = i
            wait()
            return self.index, self.rng.random()

    class Wrapper:
        def __init__(self):
            self.whole = ConcatDataset([Part(number) for number in range(200)])

        def __getitem__(self, i):
            return self.whole[i]

    dataset = Wrapper()
    seeded.clear()
    indices, draws = zip(*load(dataset), strict=True)
    assert list(indices) == [0, 1] * (SIZE // 2)
    assert len(set(draws)) == SIZE == len(seeded)
    assert type(copy.deepcopy(dataset).whole.datasets) is list


@not_under_wine("pydantic does not load")
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=needs_fork)])
def test_albumentations_keeps_image_and_mask_aligned(workers):
    import albumentations as a

    def compose(**options):
        return a.Compose([a.RandomCrop(4, 4), a.HorizontalFlip()], **options)

    class Pairs:
        def __init__(self):
            self.reseeded, self.for_image, self.for_mask = (
                compose(),
                compose(seed=7),
                compose(seed=7),
            )
            self.meet = meeting()

        def read(self):
            self.meet()
            return np.arange(200 * 200, dtype="f4").reshape(200, 200)

        def __getitem__(self, i):
            self.reseeded.set_random_seed(seed := random.getrandbits(31))
            image = self.reseeded(image=self.read())["image"]
            self.reseeded.set_random_seed(seed)
            mask = self.reseeded(image=self.read())["image"]
            other_image = self.for_image(image=self.read())["image"]
            other_mask = self.for_mask(image=self.read())["image"]
            return [each.tobytes() for each in (image, mask, other_image, other_mask)]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Samples wait one at a time")
        samples = load(Pairs(), workers=workers, batch_size=8)
    images, masks, other_images, other_masks = zip(*samples, strict=True)
    assert (images, other_images) == (masks, other_masks)
    assert min(len(set(images)), len(set(other_images))) > SIZE - 4
