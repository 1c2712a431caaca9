"""The versions that a parent's build records reach its workers, and nobody else."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import lazyres
from lazyres._fields.factory import current_build
from tests.support import epoch, loader

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def version_on_disk(dataset):
    return vars(dataset).get("version", "old")  # so that no field takes it for one of its inputs


def first_version(self):
    """The version that was recorded first. Tests change `version` as if the file were replaced."""
    version = current_build().versions.setdefault("file", version_on_disk(self))
    if version == "broken":
        raise OSError("half written")
    return version


class Plain:
    opened = lazyres.LazyResource(first_version)
    local = lazyres.LazyResource(first_version, per="thread")
    unused = lazyres.LazyResource(first_version)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.opened, self.local, self.unused


class Mixed(lazyres.LazyMixin, Plain):
    pass


class SetsAttributes(Plain):
    def __setstate__(self, state):
        for name, value in state.items():
            setattr(self, name, value)


class ClosesFirst(Plain):
    def __getitem__(self, index):
        lazyres.close(self, "opened")
        return super().__getitem__(index)


def replaced_after_opening(dataset):
    assert (dataset.opened, dataset.local) == ("old", "old")
    dataset.version = "new"
    return dataset


def in_threads(dataset):
    return epoch(lazyres.DataLoader(dataset, num_workers=2, worker_type="thread", collate_fn=list))


class Every:
    """Each kind of owner, so that one worker serves for all."""

    def __init__(self):
        owners = Plain(), Mixed(), SetsAttributes(), lazyres.adopt(Plain())
        self.owners = [replaced_after_opening(owner) for owner in owners]

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [owner[index] for owner in self.owners]


def test_workers_of_the_stock_loader_see_the_parents_versions(start_method):
    assert epoch(loader(Every(), start_method, workers=1)) == [[("old", "old", "new")] * 4]


def test_workers_of_our_loader_see_the_parents_versions(quick_start_method):
    batches = loader(Every(), quick_start_method, workers=1, kind=lazyres.DataLoader)
    assert epoch(batches) == in_threads(Every()) == [[("old", "old", "new")] * 4]


def test_another_threads_build_sees_them():
    dataset = replaced_after_opening(Plain())
    with ThreadPoolExecutor() as threads:
        assert threads.submit(lambda: dataset.local).result() == "old"


@pytest.mark.parametrize("kind", [Plain, Mixed, SetsAttributes])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))]
)
def test_a_copy_or_a_stored_pickle_starts_afresh(kind, clone):
    assert clone(replaced_after_opening(kind()))[0] == ("new", "new", "new")


def test_a_thread_workers_versions_end_with_it():
    dataset = Plain()
    assert in_threads(dataset) == [("old", "old", "old")] * 2
    dataset.version = "new"
    assert in_threads(dataset) == [dataset[0]] * 2 == [("new", "new", "new")] * 2


def test_a_failed_build_records_nothing():
    dataset = Plain()
    dataset.version = "broken"
    with pytest.raises(OSError, match="half written"):
        dataset[0]
    dataset.version = "new"
    assert dataset.opened == "new"


def test_close_forgets_them_also_in_a_worker_that_has_built_nothing(quick_start_method):
    dataset = replaced_after_opening(ClosesFirst())
    assert epoch(loader(dataset, quick_start_method, workers=1)) == [("new", "old", "new")] * 2
    assert dataset[0] == ("new", "old", "new")


def test_outside_a_factory_nothing_is_kept():
    assert Plain().opened == "old"
    current_build().versions["file"] = "stray"
    assert current_build().versions == {}
