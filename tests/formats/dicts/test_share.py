import collections
import contextlib
import copy
import gc
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
import weakref
from collections.abc import Mapping, Sequence
from fractions import Fraction
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyres
from lazyres._os.private.multiprocessing import as_if_spawning
from tests.support import ROOT, WINDOWS, epoch, in_forked_child, loader, needs_fork, run_script
from tests.support.files import pwrite

KEYS = st.text(max_size=2) | st.integers(-2, 2) | st.booleans() | st.sampled_from([1.0, (1, "a")])
VALUES = st.recursive(
    st.none() | st.binary(max_size=3) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def rows(count):
    return [{"id": i, "name": f"image-{i}.jpg", "box": [i + 0.5] * 4} for i in range(count)]


@settings(max_examples=40)
@given(st.lists(VALUES, max_size=6), st.sampled_from([list, tuple]), st.slices(8))
def test_a_sequence_behaves_as_the_original(items, kind, part):
    plain = kind(items)
    shared = lazyres.share(plain)
    assert isinstance(shared, Sequence)
    assert shared == plain == shared == lazyres.share(plain)
    assert shared != kind([*items, 0])
    assert shared != (tuple(items) if kind is list else items)
    # By `repr`, which tells 1 from True and 1.0.
    assert repr([shared[i] for i in range(-len(items), len(items))]) == repr(items * 2)
    assert repr(shared[part]) == repr(plain[part])
    assert list(reversed(shared)) == items[::-1]
    assert [shared.index(item) for item in items] == [plain.index(item) for item in items]
    for index in (len(items), -len(items) - 1):
        with pytest.raises(IndexError):
            shared[index]


@settings(max_examples=40)
@given(st.dictionaries(KEYS, VALUES, max_size=6), st.sampled_from([0, 70]), KEYS)
def test_a_mapping_behaves_as_the_original(items, more, key):
    plain = {**items, **{f"key {i}": i for i in range(more)}}
    shared = lazyres.share(plain)
    assert isinstance(shared, Mapping)
    assert shared == plain == shared == dict(reversed(plain.items()))
    assert shared != {**plain, "another": 0}
    assert shared != {**plain, key: "another"}
    assert repr(list(shared.items())) == repr(list(plain.items()))
    assert list(reversed(shared)) == list(reversed(plain))
    assert (key in shared, shared.get(key, "no")) == (key in plain, plain.get(key, "no"))
    assert [shared[each] for each in plain] == list(shared.values()) == list(plain.values())


class Folded(str):
    __eq__, __hash__ = (lambda a, b: a.lower() == str(b).lower()), (lambda a: hash(a.lower()))


def test_keys_are_found_as_a_dict_finds_them():
    many = {i: i for i in range(100)} | {"plumless": "a", "buckeroo": "b"}  # these have one CRC
    shared = lazyres.share(many)
    keys = [np.int64(7), 7.0, Fraction(7), "plumless", "buckeroo", Folded("BUCKEROO")]
    assert [shared[key] for key in keys] == [7, 7, 7, "a", "b", "b"]
    with pytest.raises(KeyError):
        shared["7"]
    with pytest.raises(TypeError, match="unhashable"):
        shared[[7]]
    only_itself = object()
    assert lazyres.share(many | {only_itself: "it"})[only_itself] == "it"


def test_a_defaultdict_gives_its_default_and_stays_as_it_is():
    shared = lazyres.share(collections.defaultdict(list, a=[1]))
    for each in (shared, pickle.loads(pickle.dumps(shared)), lazyres.share([shared])[0]):
        assert (each.get("b"), "b" in each, len(each), each["b"]) == (None, False, 1, [])


def test_rows_of_many_shapes_keep_their_keys_and_order():
    plain = [{f"key {i}": i, "b": 0, "a": 1} for i in range(300)] + [{}, {"a": 1, "b": 0}]
    assert repr(list(lazyres.share(plain))) == repr(plain)


def test_it_is_read_only_and_each_lookup_is_a_new_copy():
    plain = rows(3)
    shared = lazyres.share(plain)
    plain[0]["id"] = "changed"
    row = shared[1]
    row["box"].clear()
    assert (row["box"], shared) == ([], rows(3))
    for container, key in [(shared, 0), (lazyres.share({"a": 1}), "a")]:
        with pytest.raises(TypeError):
            container[key] = 2


def test_a_lookup_in_nested_containers_and_slices_costs_one_row():
    plain = {"info": {"year": 2017}, "splits": [{"annotations": rows(5000)}]}
    shared = lazyres.share(plain)
    for _ in range(2):  # the first lookup from a place also reads the code there
        tracemalloc.start()
        row = shared["splits"][0]["annotations"][100:][::-1][0]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert row == plain["splits"][0]["annotations"][-1]
    assert peak < 10_000
    assert type(shared["info"]) is type(row) is dict
    assert shared == plain


def test_a_large_row_is_a_dict_and_its_deep_copy_can_be_edited_at_every_depth():
    plain = [{"image": bytes(100_000), "boxes": rows(2000)}]
    shared = lazyres.share(plain)
    assert type(shared[0]) is dict
    assert shared[0]["boxes"] is shared[0]["boxes"]
    row = copy.deepcopy(shared[0])
    row["boxes"][5]["id"] = "edited"
    assert row["boxes"][5]["id"] == "edited"
    for whole in (shared, lazyres.share(shared[0]["boxes"][5:])):
        assert copy.deepcopy(whole) is whole
    assert whole == plain[0]["boxes"][5:]
    assert shared == plain


def test_the_stock_collate_takes_shared_parts():
    shared = lazyres.share([["a" * 70_000, 1], {i: f"{i:999}" for i in range(99)} | {7: 7}])
    assert torch.utils.data.default_collate([shared[0]] * 2)[-1].tolist() == [1, 1]
    assert torch.utils.data.default_collate([shared[1]] * 2)[7].tolist() == [7, 7]


def test_a_slice_of_large_containers_has_them():
    plain = [rows(2000), [1], rows(2001)]
    assert lazyres.share(plain)[::2] == plain[::2]


def test_a_large_container_that_many_rows_hold_is_stored_once():
    table = rows(2000)
    already = lazyres.share(table)
    shared = lazyres.share([{"table": table, "already": already} for _ in range(3)])
    assert shared[0]["table"] is shared[2]["table"]
    assert lazyres.share([[lazyres.share((1, 2))]])[0] == [(1, 2)]
    assert shared[1]["already"] is already is lazyres.share(already)


def test_the_original_is_not_kept():
    class Row:
        pass

    row = Row()
    plain = [[row], rows(2000)]
    gone = weakref.ref(row)
    gc.disable()
    try:
        shared = lazyres.share(plain)
        del plain, row
        assert gone() is None
    finally:
        gc.enable()
    assert type(shared[0][0]) is Row


def test_arrays_and_tensors_come_back_writable_and_the_originals_stay_views():
    base = torch.arange(100_000.0).bfloat16()
    plain = [np.arange(6).reshape(2, 3).T, torch.arange(4)[1:], base[2:4], np.ones(70_000, "u1")]
    shared = lazyres.share(plain)
    for got, wanted in zip(shared, plain, strict=True):
        assert (got.dtype, got.tolist()) == (wanted.dtype, wanted.tolist())
        got += 1
        assert got.tolist() != wanted.tolist()
    assert shared[1].tolist() == [1, 2, 3]
    assert shared[2].untyped_storage().nbytes() == 4
    assert plain[2].data_ptr() == base[2:].data_ptr()


def test_looking_up_a_huge_array_again_and_again_is_a_warning(caplog):
    shared = lazyres.share({"names": ["a"], "features": np.zeros(3_000_000, "u1")})
    assert [shared["features"][i] for i in range(3)] == [0, 0, 0]
    assert "copies all its 3 MB" in caplog.text


def test_an_ordinary_pickle_has_the_values_and_a_workers_has_not(tmp_path):
    shared = lazyres.share({"rows": rows(5000)})
    with as_if_spawning():
        assert len(ForkingPickler.dumps(shared)) < 1000
    assert copy.deepcopy(shared) == copy.copy(shared) == {"rows": rows(5000)}
    (tmp_path / "saved").write_bytes(pickle.dumps(shared))
    source = "import pickle; r = pickle.load(open('saved', 'rb'))['rows']; print(r, r[-1]['id'])"
    assert run_script(tmp_path, source) == "<shared list of 5000 items> 4999\n"


def descriptors():
    def is_open(number):
        with contextlib.suppress(OSError):
            return bool(os.fstat(number))
        return False

    return sum(map(is_open, range(2048)))


class Parts:
    def __init__(self):
        self.small = [lazyres.share({f"key {i}": i}) for i in range(2000)]
        self.large = lazyres.share({"blobs": [bytes([i]) * 30_000 for i in range(200)]})
        self.by_name = lazyres.share({f"name {i}": i for i in range(200)})
        self.again = lazyres.per_worker(lambda large=self.large: large)

    def __len__(self):
        return 200

    def __getitem__(self, i):
        blob = self.large["blobs"][i]
        assert self.again["blobs"][i] == blob
        own = lazyres.share([i, "made in the worker"])
        return self.small[i * 10][f"key {i * 10}"], blob[-1], self.by_name[f"name {i}"], own[0]


def test_thousands_of_containers_reach_workers_on_a_few_descriptors(quick_start_method):
    before = descriptors()
    dataset = Parts()
    assert descriptors() - before <= 6
    samples = epoch(loader(dataset, quick_start_method, workers=1, batch_size=100))
    assert samples == [(i * 10, i, i, i) for i in range(200)]


def test_workers_map_the_very_memory_of_their_parent(quick_start_method):
    shared = lazyres.share([b"before"])
    batches = loader(shared, quick_start_method, workers=1, persistent_workers=True)
    assert epoch(batches) == [b"before"]
    segment, start = shared._rows._segment, shared._rows._start
    later = lazyres.share([b"later"])  # in the same file, whose offset the worker may have moved
    pwrite(segment.file.fileno(), b"BEFORE", segment.memory.find(b"before", start))
    assert (epoch(batches), list(later)) == ([b"BEFORE"], [b"later"])


@needs_fork
def test_a_forked_child_and_its_parent_do_not_overwrite_each_other():
    kept = lazyres.share(["before"])
    read, write = os.pipe()

    def child():
        mine = lazyres.share(["the child's"])
        os.write(write, b"x")
        os.read(back, 1)
        return list(kept), list(mine)

    def parent():
        os.read(read, 1)
        theirs.append(lazyres.share(["the parent's"]))
        os.write(go_on, b"x")

    back, go_on = os.pipe()
    theirs = []
    thread = threading.Thread(target=parent)
    thread.start()
    assert in_forked_child(child) == (["before"], ["the child's"])
    thread.join()
    assert theirs == [["the parent's"]]
    for descriptor in (read, write, back, go_on):
        os.close(descriptor)


def test_its_memory_goes_back_with_its_last_reference():
    gc.collect()
    before = descriptors()
    shared = lazyres.share([bytes(50_000)] * 400)
    assert descriptors() > before
    del shared
    assert descriptors() == before


def test_kill_9_leaves_no_file(tmp_path):
    source = """
import os, lazyres, psutil
kept = lazyres.share([1]), lazyres.share([bytes(50_000)] * 100)
assert kept[1][99] == bytes(50_000)
assert not psutil.LINUX or not [m for m in psutil.Process().memory_maps() if "/dev/shm" in m.path]
os.kill(os.getpid(), 9)
"""
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    env |= dict.fromkeys(["TMPDIR", "HOME", "LAZYRES_CACHE_DIR"], str(tmp_path))
    done = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, env=env)
    assert done.returncode == (9 if WINDOWS else -9)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.programs
def test_classes_of_the_main_script_reach_spawned_workers(tmp_path):
    source = """
        import collections, lazyres

        Box = collections.namedtuple("Box", "x y")

        if __name__ == "__main__":
            class Label:  # the worker's import does not define it
                def __init__(self, text):
                    self.text = text

            rows = lazyres.share([(Box(i, 0), Label(f"l{i}"), lambda: 1) for i in range(2)])
            keep = lambda row: (row[0], row[1], row[2]())
            options = dict(num_workers=1, multiprocessing_context="spawn", timeout=90)
            for box, label, one in lazyres.DataLoader(rows, None, collate_fn=keep, **options):
                print(type(box) is Box, box.x, type(label) is Label, label.text, one)
    """
    assert run_script(tmp_path, source) == "True 0 True l0 1\nTrue 1 True l1 1\n"


class Unloadable:
    def __reduce__(self):
        return [].__getitem__, (0,)


def test_mistakes_are_explained():
    for wrong in ("text", {1}, np.zeros(2), iter([])):
        with pytest.raises(TypeError, match="share takes a list, tuple or dict"):
            lazyres.share(wrong)
    with pytest.raises(TypeError, match="cannot pickle") as caught:
        lazyres.share([0, {"lock": threading.Lock()}])
    assert "while sharing item 1, a dict" in caught.value.__notes__
    loop = rows(2000)
    loop[5]["all"] = loop
    with pytest.raises(ValueError, match="contains itself"):
        lazyres.share(loop)
    with pytest.raises(lazyres.ResourceError, match=r"Cannot unpickle item 1 .* IndexError"):
        list(lazyres.share([0, Unloadable()]))
    with pytest.raises(TypeError, match="takes an integer or a slice, not 'id'"):
        lazyres.share([0])["id"]


def test_a_counter_keeps_its_default_and_another_missing_is_refused():
    class Doubling(dict):
        def __missing__(self, key):
            return 2 * key

    assert lazyres.share(collections.Counter("aab"))["z"] == 0
    with pytest.raises(TypeError, match="__missing__"):
        lazyres.share(Doubling(a=1))


def test_an_edit_in_a_rows_large_list_raises_though_the_row_is_kept():
    def shift(row):
        for point in row["points"]:
            if point[0] > 5:
                point[0] -= 5
        return row

    with pytest.raises(TypeError, match=r"copy\.deepcopy"):
        shift(lazyres.share([{"points": [[i, i] for i in range(20_000)]}])[0])
