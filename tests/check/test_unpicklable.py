"""`unpicklable`: the attribute at fault is named, and its fix clears the finding."""

import collections
import dataclasses
import functools
import importlib.util
import multiprocessing
import pickle
import sys
import threading

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import lazyres
from tests.support import epoch, loader
from tests.support.check import (
    Holder,
    found,
    inspect_only,
    paste,
    says_none_is_known,
)

pytestmark = pytest.mark.usefixtures("either_way")

CONFIG = """
    class Config:
        def __init__(self):
            self.values = {{"size": 3}}

        def __getattr__(self, key):
            return {}
"""


@pytest.mark.parametrize(
    ("lookup", "behaviour"),
    [
        ("vars(self).get('values', {}).get(key)", "returns None"),
        ("vars(self).get('values', {})[key]", "raises KeyError"),
        ("self.values[key]", "calls itself without end"),
    ],
)
def test_config_is_named_and_its_fix_clears_it(module, lookup, behaviour):
    source = CONFIG.format(lookup)
    config = module(source).Config()
    report = inspect_only(ConcatDataset([Holder(), Holder(cfg=config)]))
    assert found(report) == [("unpicklable", "dataset.datasets[1].cfg")]
    (finding,) = report.findings
    assert f"Config.__getattr__ {behaviour}" in finding.message
    assert "raise AttributeError" in finding.fix

    paste(finding.fix)
    assert inspect_only(Holder(cfg=config)).ok
    assert pickle.loads(pickle.dumps(config)).size == 3


def test_config_with_sections_is_one_finding(module):
    user = module(CONFIG.format("vars(self).get('values', {}).get(key)"))
    config = user.Config()
    config.values.update({name: user.Config() for name in "abcdef"})
    assert found(inspect_only(Holder(cfg=config))) == [("unpicklable", "dataset.cfg")]


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


class DropsItsLock(Holder):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


class FailsToLoad:
    def __init__(self):
        self.size = 1

    def __setstate__(self, state):
        raise ValueError("no such version")


def in_a_cycle(bad):
    dataset = Holder()
    dataset.helper = Holder(owner=dataset, others=[dataset], bad=bad)
    return dataset


@pytest.mark.parametrize(
    ("build", "path"),
    [
        (lambda bad: Holder(a={"b": [1, (2, bad)]}), "dataset.a['b'][1][1]"),
        (lambda bad: Subset(Holder(a=Slotted(bad)), [0]), "dataset.dataset.a.inner"),
        (lambda bad: Holder(a=functools.partial(print, x=bad)), "dataset.a.keywords['x']"),
        (lambda bad: Holder(a=collections.defaultdict(bad)), "dataset.a.default_factory"),
        (lambda bad: Holder(a=np.array([1, bad], dtype=object)), "dataset.a[1]"),
        (lambda bad: Holder(a=[*[(1, "a")] * 5000, (1, bad)]), "dataset.a[5000][1]"),
        (lambda bad: Holder(a={**dict.fromkeys(range(5000)), "z": bad}), "dataset.a['z']"),
        (lambda bad: DropsItsLock(lock=threading.Lock(), a=bad), "dataset.a"),
        (lambda bad: Holder(a=bad, b=Holder(again=bad)), "dataset.a"),
        (lambda bad: Holder(a=threading.Event()), "dataset.a"),
        (in_a_cycle, "dataset.helper.bad"),
    ],
)
def test_only_the_deepest_attribute_is_named(build, path):
    assert found(inspect_only(build(lambda: 0))) == [("unpicklable", path)]


def test_a_buffer_in_a_long_list_is_tested():
    dataset = Holder(a=[*[b"row"] * 5000, memoryview(b"row")])
    assert found(inspect_only(dataset)) == [("unpicklable", "dataset.a[5000]")]


def test_object_that_fails_to_load_is_named_unless_that_would_be_in_the_caller(either_way):
    report = inspect_only(Holder(a=[FailsToLoad()]))
    assert found(report) == ([("unpicklable", "dataset.a[0]")] if either_way else [])
    assert ("not unpickled" in str(report)) != either_way


@pytest.mark.parametrize(
    "make",
    [
        threading.Lock,
        threading.Event,
        lambda: np,
        threading.RLock,
        threading.Condition,
    ],
)
def test_pasting_the_fix_clears_the_finding(make):
    dataset = Holder(part=Holder(bad=make()))
    report = inspect_only(dataset)
    assert found(report) == [("unpicklable", "dataset.part.bad")]
    paste(report.findings[0].fix, dataset=dataset)
    assert inspect_only(dataset).ok


def test_generator_is_not_turned_into_a_list_behind_the_back_of_code_that_calls_next():
    (finding,) = inspect_only(Holder(items=(i for i in range(3)))).findings
    assert says_none_is_known(finding.fix)


def test_local_class_is_reported_beside_its_attributes():
    class Local(Holder):
        pass

    report = inspect_only(Local(lock=threading.Lock()))
    assert found(report) == [("unpicklable", "dataset.lock"), ("unpicklable", "dataset")]
    assert "Local is defined inside a function" in report.findings[1].message


def test_class_from_a_module_off_the_path_is_reported(tmp_path, monkeypatch):
    (tmp_path / "stray.py").write_text("class Stray: pass")
    spec = importlib.util.spec_from_file_location("stray", tmp_path / "stray.py")
    monkeypatch.setitem(sys.modules, "stray", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["stray"])
    dataset = Holder(part=sys.modules["stray"].Stray())
    (finding,) = inspect_only(dataset).findings
    assert (finding.code, finding.path) == ("unpicklable", "dataset.part")
    assert says_none_is_known(finding.fix)  # no loader can send it
    monkeypatch.syspath_prepend(tmp_path)
    assert inspect_only(dataset).ok


def test_class_that_only_a_real_worker_misses_is_one_finding(module, either_way):
    user = module("def define():\n    global Late\n    class Late: pass")
    user.define()
    method = "forkserver" if either_way else "spawn"
    report = lazyres.check(Holder(part=user.Late()), start_methods=["fork", method], timeout=300)
    assert found(report) == [("unpicklable", "dataset")]
    assert f"Under {method}" in report.findings[0].message
    assert "Late" in report.findings[0].message


def test_no_worker_is_started_to_repeat_a_pickling_failure(either_way):
    report = lazyres.check(Holder(lock=threading.Lock()))
    assert found(report) == [("unpicklable", "dataset.lock")]
    assert report.start_methods == (["fork"] if either_way else [])
    assert ("spawn and forkserver:" if either_way else "spawn:") in report.notes[0]


def test_objects_of_multiprocessing_may_travel_to_a_starting_worker():
    context = multiprocessing.get_context("spawn")
    dataset = Holder(count=context.Value("i", 0), queue=context.Queue(), lock=context.Lock())
    assert inspect_only(dataset).ok
    assert epoch(loader(dataset, "forkserver")) == list(range(20))


def test_a_thousand_parts_with_one_fault_give_a_short_report():
    report = inspect_only(ConcatDataset([Holder(lock=threading.Lock()) for _ in range(1000)]))
    assert [path for _, path in found(report)] == [f"dataset.datasets[{i}].lock" for i in range(3)]
    assert "more like it" in report.findings[-1].message


def test_chain_too_long_to_pickle_is_named_at_its_start():
    chain = None
    for _ in range(50_000):  # from Python 3.14, the size of the stack is the limit
        chain = Slotted(chain)
    assert found(inspect_only(Holder(chain=chain))) == [("unpicklable", "dataset.chain")]


def test_worker_init_fn_must_pickle_too():
    report = lazyres.check(Holder(), start_methods=["fork"], worker_init_fn=lambda worker_id: None)
    assert found(report) == [("unpicklable", "worker_init_fn")]


def test_deepest_attribute_of_an_adopted_dataset_is_named(module, data_file):
    config = module(CONFIG.format("vars(self).get('values', {}).get(key)")).Config()
    with data_file.open("rb") as file:
        parts = [Holder(file=file, cfg=config), Holder(things=[file, threading.Lock()])]
        assert sorted(found(inspect_only(lazyres.adopt(ConcatDataset(parts))))) == [
            ("unpicklable", "dataset.datasets[0].cfg"),
            ("unpicklable", "dataset.datasets[1].things[1]"),
        ]
