import abc
import copy
import dataclasses
import os
import pickle
import sqlite3
import sys
import threading
import types

import numpy as np
import pytest
import torch

import lazyres
from tests.support import epoch, in_forked_child, loader, run_script


class Calls:
    """Sample i is `function(i)`."""

    def __init__(self, function, size=8):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return self.function(i)


def counted(make):
    built = []
    return lazyres.per_worker(lambda: built.append(make()) or built[-1]), built


def test_it_stands_in_for_a_container_a_function_and_an_iterator():
    table = lazyres.per_worker(lambda: {"b": 2, "c": 3})
    assert (table["b"], table.get("c"), len(table)) == (2, 3, 2)
    assert (list(table), list(reversed(table)), {**table}) == (["b", "c"], ["c", "b"], table)
    assert "b" in table
    assert "a" not in table
    assert lazyres.per_worker(lambda: dict)(self=1) == {"self": 1}
    numbers = lazyres.per_worker(lambda: iter([4, 5]))
    assert (next(numbers), next(numbers)) == (4, 5)
    assert np.asarray(lazyres.per_worker(lambda: np.eye(2, dtype="u1"))).dtype == "u1"
    assert f"{lazyres.per_worker(lambda: '/data')}/x" == "/data/x"


def test_its_truth_is_the_values():
    assert lazyres.per_worker(object)  # which has no `len`
    assert not lazyres.per_worker(list)


def test_declaring_showing_copying_and_pickling_build_nothing():
    client, built = counted(object)

    @dataclasses.dataclass
    class Base(abc.ABC):  # noqa: B024
        s3: object = client

    assert Base.s3 is Base().s3 is copy.deepcopy(Base()).s3 is copy.copy(client) is client
    assert pickle.loads(pickle.dumps(client)) is client
    assert "per_worker" in repr(client)
    assert {client: 1}[client] == 1
    assert not isinstance(client, int)
    assert built == []
    assert lazyres.stats(client)["value"].builds == 0


def test_with_leaves_the_value_that_it_entered():
    lock, built = counted(threading.Lock)
    with lock:
        assert built[0].locked()
        lazyres.close(lock)
        with lock:
            assert built[1].locked()
    assert [each.locked() for each in built] == [False, False]
    with pytest.raises(TypeError, match="a list, has no `with`"), lazyres.per_worker(list):
        pass


def test_a_change_that_workers_would_lack_is_refused():
    options, table = lazyres.per_worker(types.SimpleNamespace), lazyres.per_worker(dict)
    with pytest.raises(lazyres.ResourceError, match="in the function that builds"):
        options.row_factory = 5
    with pytest.raises(lazyres.ResourceError, match="would not reach workers"):
        table["key"] = 5
    assert (hasattr(options, "row_factory"), len(table)) == (False, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_may_change_their_workers_value(workers):
    cache = lazyres.per_worker(dict)

    def count(i):
        cache[i] = i
        return len(cache)

    assert epoch(loader(Calls(count, 3), workers=workers, batch_size=1)) == [1, 2, 3]


def test_close_reaches_it_directly_and_through_a_class_an_instance_or_a_module():
    events = []

    def connect():
        yield len(events)
        events.append("closed")

    class Holder:
        db = lazyres.per_worker(connect)

    module, instance = types.ModuleType("m"), Calls(Holder.db)
    module.db = Holder.db
    owners = [(Holder.db,), (Holder, "db"), (Holder(),), (module, "db"), (instance, "function")]
    for number, arguments in enumerate(owners):
        assert Holder.db.real == number
        lazyres.close(*arguments)
    assert events == ["closed"] * 5
    assert lazyres.stats(Holder)["db"].builds == 5


def test_a_forked_child_builds_its_own_and_the_parent_keeps_its():
    pid = lazyres.per_worker(os.getpid)
    assert pid.real == os.getpid()
    assert in_forked_child(lambda: pid.real == os.getpid())
    assert lazyres.stats(pid)["value"].builds == 1


class Captions:
    def __init__(self, path):
        self.path = path
        self.db = lazyres.per_worker(lambda: sqlite3.connect(self.path), per="thread")
        self.me = lazyres.per_worker(lambda: [self, os.getpid()])

    def __len__(self):
        return 16

    def __getitem__(self, i):
        assert self.me[0] is self
        assert self.me[1] == os.getpid()
        with lazyres.waiting(), self.db:
            return self.db.execute("select text from t where id = ?", (i,)).fetchone()[0]


@pytest.fixture
def captions(tmp_path):
    db = sqlite3.connect(tmp_path / "db")
    with db:
        db.execute("create table t (id, text)")
        db.executemany("insert into t values (?, ?)", [(i, f"text {i}") for i in range(16)])
    db.close()
    return Captions(tmp_path / "db")


@pytest.mark.parametrize("wrap", [lazyres.Concurrent, lazyres.adopt])
def test_lambdas_that_capture_the_dataset_reach_workers_and_their_threads(
    captions, quick_start_method, wrap
):
    assert captions[3] == "text 3"
    assert epoch(loader(wrap(captions), quick_start_method)) == [f"text {i}" for i in range(16)]


def test_a_field_keeps_its_per_and_can_be_given_one():
    for each in (
        lazyres.per_worker(lazyres.LazyResource(lambda self: threading.get_ident(), per="thread")),
        lazyres.per_worker(lazyres.LazyResource(lambda self: threading.get_ident()), per="thread"),
    ):
        seen = [each.real]
        thread = threading.Thread(target=lambda: seen.append(each.real))  # noqa: B023
        thread.start()
        thread.join()
        assert seen == [threading.get_ident(), thread.ident]


def test_a_pool_and_a_field_of_a_class_can_be_given():
    class Data:
        name = lazyres.LazyResource(lambda self: "abc")

    assert lazyres.per_worker(Data.name).upper() == "ABC"
    assert Data().name == "abc"
    with lazyres.per_worker(lazyres.pool(lambda self, key: key * 2))(4) as value:
        assert value == 8


def test_adopt_takes_one_as_a_field():
    dataset = lazyres.adopt(Calls(None), function=lazyres.per_worker(lambda: str))
    assert dataset.function is str


def test_a_worker_reads_the_version_that_its_parent_opened(tmp_path, quick_start_method):
    path = tmp_path / "labels.pkl"
    path.write_bytes(pickle.dumps({0: "old"}))
    dataset = Labels(lazyres.per_worker(lazyres.pickle_dict(path)), 1)
    assert dataset[0] == "old"
    path.write_bytes(pickle.dumps({0: "newer"}))
    assert epoch(loader(dataset, quick_start_method, workers=1)) == ["old"]


class Labels(lazyres.LazyMixin, Calls):
    def __getitem__(self, i):
        return self.function[i]


def test_its_function_may_name_the_module_that_holds_it(monkeypatch):
    module = sys.modules[__name__]
    stand_in = lazyres.per_worker(lambda: module.BOTO)
    monkeypatch.setattr(module, "held", stand_in, raising=False)
    assert pickle.loads(pickle.dumps(stand_in)) == BOTO


def test_an_ordinary_pickle_builds_in_another_program(tmp_path):
    weights, numbers = torch.arange(3), range(3)
    pickle.dumps(lazyres.per_worker(lambda: weights))
    assert not weights.is_shared()
    (tmp_path / "saved").write_bytes(pickle.dumps(lazyres.per_worker(lambda: list(numbers))))
    source = "import pickle; print(pickle.load(open('saved', 'rb')))"
    assert run_script(tmp_path, source) == "[0, 1, 2]\n"


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="must be callable, not a dict"):
        lazyres.per_worker({})
    with pytest.raises(TypeError, match=r"is called with \(\)"):
        lazyres.per_worker(lambda self: 1)
    with pytest.raises(ValueError, match="per must be"):
        lazyres.per_worker(list, per="sample")
    with pytest.raises(lazyres.ResourceError, match="has no instance, so its `self` has no 'url'"):
        len(lazyres.per_worker(lazyres.object_store(lambda self: self.url)))
    lock = threading.Lock()
    with pytest.raises(lazyres.ResourceError, match="not capture it"):
        pickle.dumps(lazyres.per_worker(lambda: lock))


BOTO = """
import sys
import lazyres
from torch.utils.data import DataLoader

class Boto:
    s3_client = lazyres.per_worker(lazyres.s3_client(endpoint_url=sys.argv[1]))

class Sample:
    def __init__(self, body):
        self.body = body

class Pairs:
    def __init__(self):
        self.wrap = lazyres.per_worker(lambda: Sample)
        self.folders = lazyres.share([f"{i:02}/" for i in range(16)])
        assert Boto.s3_client.list_objects(Bucket="bkt")["Contents"]

    def __len__(self):
        return 16

    def __getitem__(self, i):
        (found,) = Boto.s3_client.list_objects(Bucket="bkt", Prefix=self.folders[i])["Contents"]
        return self.wrap(Boto.s3_client.get_object(Bucket="bkt", Key=found["Key"])["Body"].read())

if __name__ == "__main__":
    dataset = lazyres.Concurrent(Pairs())
    options = dict(num_workers=1, collate_fn=list, multiprocessing_context="spawn", timeout=90)
    (batch,) = DataLoader(dataset, 16, **options)
    print(*(sample.body.decode() for sample in batch))
"""


def test_a_client_in_a_class_attribute_is_right_and_overlaps(tmp_path, serve_s3):
    for i in range(16):
        folder = tmp_path / "bkt" / f"{i:02}"
        folder.mkdir(parents=True)
        (folder / "image").write_text(f"image{i}")
    server = serve_s3(tmp_path, delay_ms=200)
    assert run_script(tmp_path, BOTO, server.url).split() == [f"image{i}" for i in range(16)]
    assert server.stats()["peak_in_flight"] >= 4


def test_spawned_workers_keep_to_one_version_of_a_globals_file(tmp_path):
    script = """
        import multiprocessing, os, pickle, lazyres

        used = lazyres.per_worker(lazyres.pickle_dict("labels.pkl"))
        unused = lazyres.per_worker(lazyres.pickle_dict("other.pkl"))

        def show():
            print(used[0], unused[0], flush=True)

        def write(name, version):
            with open("new", "wb") as file:
                pickle.dump({0: version}, file)
            os.replace("new", name)

        if __name__ == "__main__":
            write("labels.pkl", "first")
            assert used[0] == "first"
            for version in ("second", "third"):
                write("labels.pkl", version), write("other.pkl", version)
                worker = multiprocessing.get_context("spawn").Process(target=show)
                worker.start(), worker.join(60)
    """
    assert run_script(tmp_path, script).splitlines() == ["first second"] * 2
