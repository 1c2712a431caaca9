"""`declare` changes the class itself, and adopts each of its instances."""

import copy
import dataclasses
import os
import sqlite3

import lmdb
import pytest
from torch.utils.data import ConcatDataset

import lazyres
from lazyres import LazyResource, ResourceError
from tests.support import epoch, in_forked_child, loader, shapes, shown
from tests.support.adopt import error_in_a_worker, travelled
from tests.support.shapes import COUNT, ROWS, read_all

pytestmark = pytest.mark.quick

ENV = LazyResource(lambda self: lmdb.open(self.path, readonly=True))


@lazyres.declare(env=ENV)
class Declared(shapes.Closes):
    def __init__(self, folder):
        super().__init__(folder)
        self.txn = self.env.begin()
        self.pid = os.getpid()

    def __getitem__(self, index):
        assert self.txn.get(b"%d" % index) == super().__getitem__(index)
        return self.txn.get(b"%d" % index)


@lazyres.declare
class Bare(shapes.H5Family):
    pass


class Derived(Bare):
    def __init__(self, folder):
        super().__init__(folder)
        self.more = shapes.Zip(folder)

    def __getitem__(self, index):
        assert super().__getitem__(index) == self.more[index]
        return self.more[index]


@lazyres.declare(file=lazyres.h5_file(lambda self: self.path))
class Slots:
    __slots__ = ("archive", "file", "path")

    def __init__(self, folder):
        shapes.H5File.__init__(self, folder)
        self.archive = shapes.Zip(folder).archive

    def __getitem__(self, index):
        assert self.archive.read(str(index)) == shapes.H5File.__getitem__(self, index)
        return self.archive.read(str(index))

    __len__ = shapes.Rows.__len__


@lazyres.declare(file=lazyres.h5_file(lambda self: self.folder / "rows.h5"))
@dataclasses.dataclass
class Record:
    folder: os.PathLike
    file: object = None

    __len__, __getitem__ = shapes.Rows.__len__, shapes.H5File.__getitem__


KINDS = [Declared, Bare, Derived, Slots, Record]


def test_declared_classes_give_their_samples_in_workers(data, quick_start_method):
    dataset = ConcatDataset([kind(data) for kind in KINDS])
    assert read_all(dataset) == ROWS * len(KINDS)
    assert epoch(loader(dataset, quick_start_method)) == ROWS * len(KINDS)
    assert read_all(dataset) == ROWS * len(KINDS)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_instances_and_their_copies_have_the_very_class(kind, data):
    dataset = kind(data)
    for each in (dataset, copy.copy(dataset), travelled(dataset)):
        assert type(each) is kind
        assert read_all(each) == ROWS


def test_what_init_assigns_serves_this_process_and_a_child_builds_its_own(data):
    dataset = Declared(data)

    def read():
        return read_all(dataset), lazyres.stats(dataset)["env"].builds, dataset.pid

    assert in_forked_child(read) == (ROWS, 1, os.getpid())
    assert read() == (ROWS, 0, os.getpid())


def test_the_classs_own_close_builds_nothing_in_a_child(data):
    dataset = Declared(data)

    def builds_after_close():
        dataset.close()
        return lazyres.stats(dataset)["env"].builds

    assert in_forked_child(builds_after_close) == 0
    assert read_all(dataset) == ROWS


def test_an_instance_can_be_given_further_fields(data):
    dataset = lazyres.adopt(Bare(data), pid=LazyResource(lambda self: os.getpid()))
    twin = travelled(dataset)
    assert (read_all(twin), twin.pid) == (ROWS, os.getpid())
    assert not hasattr(Bare(data), "pid")


def test_errors_are_faithful(data):
    error = error_in_a_worker(Bare(data), COUNT)
    assert type(error) is IndexError
    assert f"sample {COUNT} of Bare" in shown(error)


def test_a_refusal_comes_from_the_constructor_and_shows_the_decorator(data):
    @lazyres.declare
    class Connected:
        def __init__(self):
            self.db = sqlite3.connect(data / "rows.db")

    with pytest.raises(ResourceError, match=r"@lazyres\.declare\(db=lazyres\.LazyResource"):
        Connected()


def test_mistakes_say_what_to_write(data):
    @dataclasses.dataclass
    @lazyres.declare
    class Upside:
        folder: str

    with pytest.raises(TypeError, match="above @dataclass"):
        Upside("data")
    with pytest.raises(TypeError, match=r"lazyres\.adopt"):
        lazyres.declare(shapes.H5File(data))
