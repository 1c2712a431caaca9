"""What `adopt` promises about the object, its class and its errors."""

import abc
import contextlib
import copy
import gc
import logging
import multiprocessing
import os
import pickle
import shutil
import sqlite3
import sys
import textwrap
import threading
import types
import weakref
import zipfile

import boto3
import h5py
import lmdb
import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import lazyres
from lazyres import LazyResource, ResourceError
from tests.support import epoch, in_forked_child, loader, needs_fork, run_script, shapes, shown
from tests.support.adopt import Holds, advised_line, builds, error_in_a_worker, travelled
from tests.support.shapes import COUNT, ROWS, H5File, Lmdb, Rows, Zip, read_all, write_files


def test_without_adoption_the_dataset_cannot_travel(data):
    with pytest.raises(TypeError, match="h5py objects cannot be pickled"):
        pickle.dumps(H5File(data))


def test_the_object_keeps_its_identity_its_name_and_its_handle(data):
    dataset = H5File(data)
    file = dataset.file
    assert lazyres.adopt(dataset) is dataset
    assert isinstance(dataset, H5File)
    assert repr(type(dataset)) == repr(H5File)
    assert dataset.file is file
    assert travelled(type(dataset)) is type(dataset)


def test_other_instances_and_shared_containers_are_untouched(data):
    files = [h5py.File(data / "rows.h5")]
    adopted, other = Holds(files=files), Holds(files=files)
    before = dict(vars(Holds))
    lazyres.adopt(adopted, extra=LazyResource(lambda self: 1))
    assert type(other) is Holds
    assert dict(vars(Holds)) == before
    assert other.files is files
    assert type(files[0]) is h5py.File
    assert not hasattr(lazyres.adopt(other), "extra")


def test_a_registry_of_subclasses_does_not_hear_of_the_adoption(data):
    registry = []

    class Registered(H5File, abc.ABC):
        def __init_subclass__(cls, *, name):
            registry.append(name)

    class Mine(Registered, name="mine"):
        pass

    assert read_all(lazyres.adopt(Mine(data))) == ROWS
    assert registry == ["mine"]


def test_getitem_keeps_its_signature(data):
    class Retries(Zip):
        def __getitem__(self, idx):
            return super().__getitem__(idx) if idx else self.__getitem__(idx=1)

    class Counts(Zip):
        def __getitem__(self, idx, attempt=0):
            return super().__getitem__(idx) if attempt else self.__getitem__(1, attempt + 1)

    assert lazyres.adopt(Retries(data))[0] == lazyres.adopt(Counts(data))[0] == ROWS[1]


def test_a_worker_opens_only_what_it_reads(data):
    dataset = lazyres.adopt(Holds(a=h5py.File(data / "rows.h5"), b=np.load(data / "rows.npz")))

    def read():
        return type(dataset.a), dataset.a is dataset.a, builds(dataset)

    assert in_forked_child(read) == (h5py.File, True, {**dict.fromkeys(builds(dataset), 0), "a": 1})


def test_a_copy_has_its_own_handle(data):
    dataset = lazyres.adopt(Zip(data))
    for twin in (copy.copy(dataset), copy.deepcopy(dataset)):
        twin.archive.close()
    assert read_all(dataset) == ROWS


def test_two_datasets_that_were_adopted_apart_still_share_their_handle(data):
    archive = zipfile.ZipFile(data / "rows.zip")
    first, second = travelled([lazyres.adopt(Holds(archive=archive)) for _ in range(2)])
    assert first.archive is second.archive is not archive


def test_close_releases_a_file_with_what_rests_on_it_and_the_next_use_reopens(data):
    dataset = lazyres.adopt(shapes.H5Family(data))
    file, rows = dataset.file, dataset.rows
    lazyres.close(dataset, "file")
    assert not file
    assert not rows
    assert not lazyres.stats(dataset)["rows"].is_open
    assert read_all(dataset) == ROWS


@pytest.mark.parametrize("shape", [shapes.OnlyTheH5Dataset, Lmdb, shapes.OnlyTheTransaction])
def test_after_close_a_writer_can_open_the_file(shape, data):
    dataset = lazyres.adopt(shape(data))
    lazyres.close(dataset)
    with h5py.File(data / "rows.h5", "r+") as file, lmdb.open(str(data / "db")) as env:
        assert (file.mode, env.flags()["readonly"]) == ("r+", False)


def test_a_dropped_dataset_is_collected_at_once_with_its_handle_and_its_class(data):
    dataset = lazyres.adopt(Zip(data), extra=LazyResource(lambda self: 1))
    twin = travelled(dataset)
    read_all(twin)
    references = [weakref.ref(each) for each in (dataset, twin, dataset.archive, twin.archive)]
    kind = weakref.ref(type(dataset))
    del dataset, twin
    assert [reference() for reference in references] == [None] * 4
    gc.collect()
    assert kind() is None


def test_workers_see_a_handle_that_was_assigned_after_the_adoption(data, quick_start_method):
    dataset = lazyres.adopt(shapes.Forwards(data))
    dataset.rows = dataset.rows[::-1]
    assert epoch(loader(dataset, quick_start_method)) == ROWS[::-1]


def test_workers_see_a_list_of_handles_as_the_parent_has_left_it(data):
    dataset = lazyres.adopt(Holds(files=[(data / f"{i}.bin").open("rb") for i in range(3)]))
    dataset.files.reverse()
    dataset.files.append((data / "7.bin").open("rb"))

    def read(dataset):
        return [file.read() for file in dataset.files]

    expected = [ROWS[2], ROWS[1], ROWS[0], ROWS[7]]
    assert in_forked_child(lambda: read(dataset)) == expected
    assert read(travelled(dataset)) == read(dataset) == expected


def test_a_handle_that_is_opened_by_hand_after_the_adoption_is_not_shared(data):
    dataset = lazyres.adopt(shapes.OpensByHand(data))
    len(dataset)
    parents = dataset.archive
    assert not in_forked_child(lambda: dataset.archive is parents)


each_format = pytest.mark.parametrize(
    "shape", [H5File, Zip, shapes.Npz, shapes.Binary, shapes.SlicedMemmap, Lmdb]
)


@each_format
def test_a_file_that_was_moved_or_replaced_while_closed_is_an_error(shape, tmp_path):
    folder = tmp_path / "rows"
    folder.mkdir()
    write_files(folder)
    twin = travelled(lazyres.adopt(shape(folder)))
    gc.collect()
    folder.rename(tmp_path / "old")
    with pytest.raises(FileNotFoundError, match="deleted or moved"):
        twin[0]
    folder.mkdir()
    write_files(folder, salt=1)
    with pytest.raises(ResourceError, match="changed or replaced"):
        twin[0]


@needs_fork
@each_format
def test_a_deleted_or_replaced_file_is_an_error_that_names_it(shape, data):
    dataset = lazyres.adopt(shape(data))

    def failure():
        with pytest.raises((ResourceError, FileNotFoundError)) as caught:
            dataset[0]
        return caught.type, str(data) in str(caught.value), shape.__name__ in shown(caught.value)

    shutil.rmtree(data)
    assert in_forked_child(failure) == (FileNotFoundError, True, True)
    data.mkdir()
    write_files(data, salt=1)
    assert in_forked_child(failure) == (ResourceError, True, True)
    with pytest.raises(ResourceError, match="deleted or replaced"):
        lazyres.adopt(_on_replaced_files(shape, data))


def _on_replaced_files(shape, folder):
    dataset = shape(folder)
    shutil.rmtree(folder)
    folder.mkdir()
    write_files(folder, salt=2)
    return dataset


def test_a_file_that_was_overwritten_in_place_is_an_error(data):
    os.utime(data / "rows.bin", (0, 0))
    twin = travelled(lazyres.adopt(shapes.Binary(data)))
    (data / "rows.bin").write_bytes(b"".join(ROWS[::-1]))
    with pytest.raises(ResourceError, match="changed or replaced"):
        twin[0]


class FromS3(Rows):
    def __init__(self, folder, endpoint):
        self.endpoint = endpoint
        self.file = h5py.File(folder / "rows.h5")
        self.client = self.alias = boto3.Session().client("s3", endpoint_url=endpoint)

    def __getitem__(self, index):
        assert self.client is self.alias
        key = f"{index % self.file.attrs['count']}.bin" if index < COUNT else "missing"
        return self.client.get_object(Bucket="rows", Key=key)["Body"].read()


@pytest.fixture
def from_s3(data, moto_bucket, moto_url):
    client, _ = moto_bucket
    client.create_bucket(Bucket="rows")
    for index, body in enumerate(ROWS):
        client.put_object(Bucket="rows", Key=f"{index}.bin", Body=body)
    return FromS3(data, moto_url)


def test_a_refusal_changes_nothing_and_its_line_can_be_pasted(from_s3, quick_start_method):
    before = dict(vars(from_s3))
    with pytest.raises(ResourceError, match=r"FromS3\.client holds a boto3 client") as caught:
        lazyres.adopt(from_s3)
    assert type(from_s3) is FromS3
    assert all(vars(from_s3)[name] is value for name, value in before.items())
    exec(advised_line(caught.value), {"lazyres": lazyres, "dataset": from_s3})
    assert from_s3.client is before["client"]
    assert epoch(loader(from_s3, quick_start_method)) == ROWS


def test_a_workers_error_keeps_its_class_and_attributes(from_s3):
    lazyres.adopt(from_s3, client=lazyres.s3_client(endpoint_url=lambda self: self.endpoint))
    error = error_in_a_worker(from_s3, COUNT)
    assert error.response["Error"]["Code"] == "NoSuchKey"
    assert f"sample {COUNT} of FromS3" in shown(error)


def test_a_refusal_names_a_nested_attribute_and_the_object_to_adopt(data):
    inner = Holds(db=sqlite3.connect(data / "rows.db"), file=h5py.File(data / "rows.h5"))
    dataset = Holds(parts={"train": [None, inner]})
    with pytest.raises(ResourceError, match=r"Holds\.parts\['train'\]\[1\]\.db holds") as caught:
        lazyres.adopt(dataset)
    assert type(inner) is Holds
    exec(advised_line(caught.value), {**globals(), "dataset": dataset})
    twin = travelled(lazyres.adopt(dataset))
    assert twin.parts["train"][1].db.execute("select 1").fetchall() == [(1,)]


def test_a_transaction_follows_the_environment_that_is_declared_for_it(data):
    env = lmdb.open(str(data / "db"))
    dataset = Holds(txn=env.begin(), env=env)
    with pytest.raises(ResourceError, match="readonly=True") as caught:
        lazyres.adopt(dataset)
    assert "txn" not in str(caught.value)
    exec(advised_line(caught.value), {**globals(), "dataset": dataset})
    assert in_forked_child(lambda: (dataset.txn.get(b"1"), dataset.env.flags()["readonly"])) == (
        ROWS[1],
        True,
    )


def test_a_declared_transaction_can_open_its_environment_in_a_forked_child(data):
    field = LazyResource(lambda self: shapes.open_db(data).begin(buffers=True))
    dataset = lazyres.adopt(shapes.OnlyTheTransaction(data), txn=field)
    assert in_forked_child(lambda: read_all(dataset)) == ROWS


@pytest.mark.parametrize(
    ("hide", "reason"),
    [
        (lambda file: {file}, "a set cannot be rebuilt"),
        (lambda file: lambda: file.read(), "a function has captured it"),
        (lambda file: np.array([file, None], object), "an array of objects"),
    ],
)
def test_a_handle_that_cannot_be_replaced_where_it_is_is_refused(hide, reason, data):
    with pytest.raises(ResourceError, match=rf"Holds\.hidden holds .* because {reason}"):
        lazyres.adopt(Holds(hidden=hide(zipfile.ZipFile(data / "rows.zip"))))


def test_with_fields_given_another_handle_is_still_refused(data):
    with (data / "log.txt").open("w") as log, pytest.raises(ResourceError, match="beside extra"):
        lazyres.adopt(Holds(log=log), extra=LazyResource(lambda self: 1))


def test_the_lines_of_a_refusal_work_in_their_order(data):
    connections = {f"db{i}": sqlite3.connect(data / "rows.db") for i in range(7)}
    helper = Holds(db=sqlite3.connect(data / "rows.db"))
    dataset = Holds(**connections, helper=helper)
    with pytest.raises(ResourceError) as refused:
        lazyres.adopt(dataset)
    exec(textwrap.dedent(str(refused.value).partition("them:\n")[2]), globals() | locals())
    assert (len(lazyres.stats(dataset)), list(lazyres.stats(helper))) == (7, ["db"])
    lazyres.close(dataset)
    lazyres.close(helper)


class Late(Holds):
    db = None

    def __getitem__(self, i):
        return self.db.execute("select ?", (i,)).fetchone()[0]


class LateByHand(Late):
    pid = None

    def __getitem__(self, i):
        if self.db is None or self.pid != os.getpid():
            self.db, self.pid = sqlite3.connect(":memory:"), os.getpid()
        return super().__getitem__(i)


@needs_fork
def test_a_client_that_is_opened_after_the_adoption_raises_in_a_worker_that_uses_it(data):
    dataset, by_hand = lazyres.adopt(Late()), lazyres.adopt(LateByHand())
    with contextlib.closing(sqlite3.connect(data / "late.db")) as dataset.db:
        with pytest.raises(ResourceError, match=r"Late\.db holds an sqlite connection") as refused:
            epoch(loader(dataset))
        assert dataset[3] == by_hand[3] == 3
        assert epoch(loader(by_hand)) == list(range(COUNT))
        cure = [line for line in str(refused.value).splitlines() if "lazyres.adopt(" in line]
        exec(cure[0].strip(), globals() | locals())
        assert epoch(loader(dataset)) == list(range(COUNT))
    by_hand.db.close()


def test_a_handle_that_a_thread_local_gains_after_the_adoption_is_not_shared(data):
    dataset = lazyres.adopt(Holds(local=threading.local()))
    file = dataset.local.file = (data / "rows.bin").open("rb", buffering=0)
    assert in_forked_child(lambda: dataset.local.file.read(shapes.WIDTH)) == ROWS[0]
    assert dataset.local.file is file
    assert file.tell() == 0


@pytest.mark.parametrize("kind", [threading.local, types.SimpleNamespace])
def test_the_line_for_a_client_in_a_holder_that_takes_no_fields_replaces_the_holder(kind, data):
    dataset = Holds(holder=kind())
    dataset.holder.db = sqlite3.connect(data / "a.db")
    with pytest.raises(ResourceError, match="an sqlite connection") as caught:
        lazyres.adopt(dataset)
    line = advised_line(caught.value).replace("...", "kind()")
    exec(line, {**globals(), "dataset": dataset, "kind": kind})
    assert in_forked_child(lambda: vars(dataset.holder)) == {}
    dataset.holder.db.close()


def test_harmless_things_are_left_as_they_are(data):
    logger = logging.Logger("rows")
    logger.addHandler(logging.FileHandler(data / "log.txt"))
    closed = (data / "rows.bin").open("rb")
    closed.close()
    closed_h5 = h5py.File(data / "rows.h5")
    closed_h5.close()
    cycle = []
    cycle.append(cycle)
    things = {
        "logs": (logger, logger.info, logger.handlers, logging.LoggerAdapter(logger)),
        "streams": [sys.stdout, sys.__stderr__, sys.stdout.write, closed, closed_h5],
        "code": [np, H5File, print, lambda x: x, torch.nn.Sequential(torch.nn.ReLU())],
        "arrays": [torch.ones(2), np.load(data / "rows.npy", mmap_mode="r").copy()],
        "shared": [multiprocessing.Queue(), multiprocessing.Value("i", 0)],
        "others": [cycle, types.SimpleNamespace(a=1), np.random.default_rng(0), {1, 2}],
    }
    dataset = lazyres.adopt(Holds(**things))
    assert all(vars(dataset)[name] is value for name, value in things.items())


class Box:
    def __init__(self, item):
        self.item = item


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda item: item, lambda item: item),
        (lambda item: ("a", {"b": item}), lambda record: record[1]["b"]),
        (Box, lambda box: box.item),
    ],
)
def test_one_handle_is_found_deep_in_a_long_list(wrap, unwrap, data):
    items = [wrap(np.zeros(1)) for _ in range(9_000)]
    items[8_500] = wrap(np.asarray(np.load(data / "rows.npy", mmap_mode="r"))[3])
    twin = travelled(lazyres.adopt(Holds(items=items)))
    del items  # Windows removes no file that is mapped
    os.remove(data / "rows.npy")
    with pytest.raises(FileNotFoundError):  # so it was not pickled by value
        unwrap(twin.items[8_500])


def test_a_long_list_of_records_is_not_walked_item_by_item(data):
    shared = list(range(100_000))
    dataset = H5File(data)
    dataset.records = [(str(i), {"label": i, "all": shared}, dataset) for i in range(200_000)]
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event == "call"))
    try:
        lazyres.adopt(dataset)
    finally:
        sys.setprofile(None)
    assert sum(calls) < len(dataset.records)


def test_fields_add_up_over_calls_and_one_field_serves_two_names(data):
    field = LazyResource(lambda self: os.getpid())
    dataset = lazyres.adopt(H5File(data), first=field)
    lazyres.adopt(dataset, second=field, file=lazyres.h5_file(lambda self: self.path))
    twin = travelled(travelled(dataset))
    pid, *values = in_forked_child(lambda: (os.getpid(), twin.first, twin.second, read_all(twin)))
    assert values == [pid, pid, ROWS]


def test_a_factory_that_captures_the_dataset_is_an_error_that_says_so():
    dataset = Holds()
    lazyres.adopt(dataset, size=LazyResource(lambda self: len(dataset)))
    with pytest.raises(ResourceError, match="through `self`"):
        pickle.dumps(dataset)


def test_mistaken_arguments_say_what_to_write(data):
    with pytest.raises(TypeError, match=r"lazyres\.declare\(H5File\)"):
        lazyres.adopt(H5File)
    with pytest.raises(TypeError, match=r"file=lazyres\.LazyResource"):
        lazyres.adopt(H5File(data), file=lambda self: None)
    with pytest.raises(TypeError, match="the dataset that holds it"):
        lazyres.adopt(h5py.File(data / "rows.h5"))


class CleansUp(Zip):
    def __init__(self, folder):
        super().__init__(folder)
        self.folder = folder
        self.more = [h5py.File(folder / "rows.h5")["hex"]]
        self.log = None

    def close(self):
        self.archive.close()
        for rows in filter(None, self.more):
            rows.file.close()
        if self.log:
            self.log.close()

    def __del__(self):
        self.close()
        os.remove(self.folder / "rows.zip")


def test_a_classs_own_close_opens_nothing_in_a_child_and_spares_the_parent(data):
    dataset = lazyres.adopt(CleansUp(data), log=LazyResource(lambda self: open(os.devnull)))  # noqa: SIM115

    def builds_after_close():
        dataset.close()
        return set(builds(dataset).values())

    assert in_forked_child(builds_after_close) == {0}
    assert read_all(dataset) == ROWS
    dataset.close()
    assert dataset.archive.fp is None
    assert not dataset.more[0]


def test_a_classs_own_del_runs_for_the_original_alone(data):
    holder = [lazyres.adopt(CleansUp(data))]
    in_forked_child(holder.clear)
    assert read_all(travelled(holder[0])) == read_all(copy.copy(holder[0])) == ROWS
    gc.collect()
    assert (data / "rows.zip").exists()
    holder.clear()
    assert not (data / "rows.zip").exists()


class Stream(IterableDataset):
    def __init__(self, folder):
        self.file = (folder / "rows.bin").open("rb")

    def __iter__(self):
        return iter(lambda: self.file.read(shapes.WIDTH), b"")


def test_a_stream_goes_on_from_where_the_parent_has_got_to(data, quick_start_method):
    dataset = lazyres.adopt(Stream(data))
    next(iter(dataset))
    assert epoch(loader(dataset, quick_start_method, workers=1)) == ROWS[1:]
    assert list(dataset) == ROWS[1:]


def test_spawn_works_although_only_the_parent_made_the_calls(tmp_path):
    script = """
        import os, h5py, lazyres
        from torch.utils.data import ConcatDataset, DataLoader

        class Theirs:
            def __init__(self):
                self.rows, self.pid = h5py.File("rows.h5")["rows"], os.getpid()
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return int(self.rows[999]), self.pid == os.getpid()

        class Declared(Theirs):
            pass

        if __name__ == "__main__":
            import hdf5plugin
            with h5py.File("rows.h5", "w") as file:
                file.create_dataset("rows", data=range(1000), **hdf5plugin.Zstd())
            pid = lazyres.LazyResource(lambda self: os.getpid())
            lazyres.declare(pid=pid)(Declared)
            both = ConcatDataset([lazyres.adopt(Theirs(), pid=pid), Declared()])
            print(list(DataLoader(both, None, num_workers=1, multiprocessing_context="spawn")))
    """
    assert run_script(tmp_path, script).strip() == "[[999, True], [999, True]]"


def test_the_loader_ships_an_adopted_class_that_was_defined_in_a_function(data):
    class Local(H5File):
        pass

    @lazyres.declare(file=lazyres.h5_file(lambda self: self.path))
    class Declared(shapes.StateIsReadFromAttributes):
        def close(self):
            self.file.close()

    @lazyres.declare
    class Bare(Zip):
        pass

    dataset = torch.utils.data.ConcatDataset(
        [lazyres.adopt(Local(data)), Declared(data), Bare(data)]
    )
    assert epoch(loader(dataset, "forkserver", kind=lazyres.DataLoader)) == ROWS * 3
