import collections
import os
import pickle
from collections.abc import Mapping

import numpy as np
import pytest
import torch

import lazyres
from tests.support import in_forked_child, linux_only, run_script
from tests.support.dicts import Labels, saved, through_cache

pytestmark = pytest.mark.quick

DATA = {"b": [1], "a": None, 3: {"x": 2.5}, "": b""}


def test_reads_like_the_dict_in_its_order(tmp_path):
    labels = through_cache(tmp_path, DATA)
    assert isinstance(labels, Mapping)
    assert (labels, dict(labels), len(labels)) == (DATA, DATA, 4)
    assert list(labels.items()) == list(DATA.items())
    assert list(labels.values()) == list(DATA.values())
    assert list(reversed(labels)) == list(reversed(DATA))
    assert labels.keys() & {"a", "z"} == {"a"}
    assert (labels.get("a", 1), labels.get("z", 1)) == (None, 1)
    assert ("a" in labels, "z" in labels) == (True, False)
    assert "labels.pkl: 4 entries" in repr(labels)
    with pytest.raises(KeyError) as caught:
        labels[1, 2]
    assert caught.value.args == ((1, 2),)


def test_key_at_takes_what_a_list_takes(tmp_path):
    labels = through_cache(tmp_path, DATA)
    assert [labels.key_at(i) for i in (0, np.int64(1), torch.tensor(2), -1, -4)] == [*DATA, "b"]
    for index in (4, -5):
        with pytest.raises(IndexError, match=r"labels\.pkl has 4 keys"):
            labels.key_at(index)
    with pytest.raises(TypeError):
        labels.key_at(1.0)


def test_empty_dict_is_a_dict(tmp_path):
    labels = through_cache(tmp_path, {})
    assert (len(labels), list(labels), "a" in labels, object() in labels) == (0, [], False, False)


def test_is_read_only_and_each_value_is_fresh(tmp_path):
    labels = through_cache(tmp_path, DATA)
    value = labels["b"]
    value.append(2)
    assert (value, labels["b"]) == ([1, 2], [1])
    with pytest.raises(TypeError):
        labels["b"] = 1


def test_defaultdict_invents_nothing(tmp_path):
    with pytest.raises(KeyError):
        through_cache(tmp_path, collections.defaultdict(list, a=[1]))["b"]


def test_pickles_as_its_path_not_its_contents(tmp_path):
    labels = through_cache(tmp_path, {"a": bytes(100_000)})
    travelling = pickle.dumps(labels.keys())
    assert len(travelling) < 1000
    assert b"lazyres._formats" not in travelling  # a stored pickle must survive a move of the code
    assert list(pickle.loads(travelling)) == ["a"]


def test_a_copy_reads_the_same_file_after_the_working_directory_changes(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    saved(tmp_path, {"mine": 1})
    saved(tmp_path / "run", {"another": 2})
    monkeypatch.chdir(tmp_path)
    labels = Labels("labels.pkl", "cache").labels
    monkeypatch.chdir("run")
    assert pickle.loads(pickle.dumps(labels)) == {"mine": 1}
    assert not (tmp_path / "run" / "cache").exists()


def test_thousands_of_dicts_stay_under_the_descriptor_limit(tmp_path):
    path = saved(tmp_path, DATA)

    def read_all():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50,) * 2)
        datasets = [Labels(path) for _ in range(2000)]
        return sum(dataset.labels["b"][0] for dataset in datasets)

    assert in_forked_child(read_all) == 2000


@linux_only("/proc")
def test_close_unmaps_the_file(tmp_path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    dataset = Labels(saved(tmp_path, {"a": np.zeros(100_000)}))
    value = dataset.labels["a"]
    assert is_mapped()
    lazyres.close(dataset)
    assert (is_mapped(), value.sum()) == (False, 0)


class Touchy:
    failure = None

    def __reduce__(self):
        return Touchy, (), "state"

    def __setstate__(self, state):
        if self.failure:
            raise self.failure


@pytest.mark.parametrize("failure", [KeyError, IndexError, StopIteration])
def test_value_that_fails_to_load_is_not_taken_for_a_missing_one(tmp_path, monkeypatch, failure):
    labels = through_cache(tmp_path, {"a": Touchy()})
    monkeypatch.setattr(Touchy, "failure", failure)
    with pytest.raises(lazyres.ResourceError, match=r"'a' in .*labels\.pkl"):
        labels.get("a")
    with pytest.raises(lazyres.ResourceError, match=r"labels\.pkl"):
        list(labels.values())


def test_plain_dict_needs_no_backend(tmp_path):
    source = """
        import sys, lazyres

        class Holder:
            labels = lazyres.pickle_dict(sys.argv[1])

        assert "numpy" not in sys.modules
        heavy = {"torch", "boto3", "fsspec", "joblib", "tqdm"}
        print(Holder().labels["b"], set(sys.modules) & heavy)
    """
    assert run_script(tmp_path, source, saved(tmp_path, DATA)) == "[1] set()\n"


def test_huge_value_that_is_looked_up_again_and_again_gets_one_warning(tmp_path, caplog):
    samples = through_cache(tmp_path, {i: bytes(1 << 20) for i in range(25)})
    labels = through_cache(tmp_path, {"meta": 1, "infos": bytes(2_000_000)})
    assert labels["infos"]
    assert all(samples[0] and labels["meta"] for _ in range(5))
    assert not caplog.text
    assert all(labels["infos"] for _ in range(5))
    (warning,) = caplog.messages
    assert "'infos'" in warning
    assert "all its 2 MB again. Save its parts" in warning
