"""An edit of a row that can only be lost raises, and every other edit works."""

import json
import pickle
import textwrap
import types

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import lazyres
from tests.support import epoch, loader
from tests.support.dicts import saved

pytestmark = pytest.mark.quick


def table():
    return [
        {
            "label": 0,
            "tags": ["b", "a"],
            "boxes": [{"x": 1}, {"x": 2}],
            "array": np.zeros(2),
            "object": types.SimpleNamespace(x=0),
        }
        for _ in range(3)
    ]


@pytest.fixture(scope="module", params=["list", "dict", "pickle_dict", "per_worker"])
def scope(request, tmp_path_factory):
    """`rows`, and `each()` for a loop over them."""
    if request.param == "list":
        rows = lazyres.share(table())
        return {"rows": rows, "each": lambda: rows}
    if request.param == "dict":
        rows = lazyres.share(dict(enumerate(table())))
    else:
        path = saved(tmp_path_factory.mktemp("rows"), dict(enumerate(table())))
        rows = lazyres.PickleDict(path)
        if request.param == "per_worker":
            rows = lazyres.per_worker(lazyres.pickle_dict(path))
    return {"rows": rows, "each": rows.values}


def function(body, scope):
    namespace = {"np": np, "json": json, "out": [], **scope}
    exec(f"def run():\n{textwrap.indent(body, '    ')}", namespace)
    return namespace["run"]


LOST = [
    'rows[0]["label"] = 1',
    'rows[0]["label"] += 1',
    'rows[0]["label"] = 1 if out else len(out)',
    'del rows[0]["label"]',
    'rows[0]["boxes"][1]["x"] = 0',
    'rows[0]["tags"].append("c")',
    'rows[0]["tags"].extend(tag for tag in "cd")',
    'rows[0]["tags"].sort(key=len)',
    'rows[0]["tags"][:1] = []',
    "rows[0].update(label=1)",
    'rows[0].update(**{"label": 1})',
    'rows[0].pop("label")',
    'rows[0].setdefault("more", []).append(1)',
    'rows[0]["array"][:] = 1',
    'rows[0]["array"][0] *= 2',
    'rows[0]["array"].fill(1)',
    'rows[0]["object"].x = 1',
    '(lambda: rows[0]["tags"].clear())()',
    'for i in range(3):\n    row = rows[i]\n    row["label"] = 1',
    'for row in each():\n    row["label"] = 1',
    'for row in each():\n    row["label"] = {0: 1}[row["label"]]',
    'for row in each():\n    old = row["label"]\n    out.append(old)\n    row["label"] = old + 1',
    'for row in each():\n    if "label" in row and row.get("tags"):\n        del row["label"]',
    'for row in each():\n    for box in row["boxes"]:\n        box["x"] = box["x"] * 2',
    'for row in each():\n    array = row["array"]\n    array /= 2',
    'for i, row in enumerate(each()):\n    row["label"] = i\n    out.append(i)',
    'for row, label in zip(each(), "abc"):\n    row["label"] = label',
    'for row in each():\n    row["label"] = 1\nfor row in each():\n    out.append(row)',
    'for row in each():\n    try:\n        row["label"] = 1\n    except KeyError:\n        pass',
]


@pytest.mark.parametrize("body", LOST)
def test_edit_that_can_only_be_lost_raises(scope, body):
    run = function(body, scope)
    for _ in range(20):  # Python rewrites code that it runs often
        with pytest.raises(TypeError, match=r"line \d, takes a row .* would be lost"):
            run()


KEPT = [
    'row = rows[0]\nrow["label"] = 1\nreturn row["label"]',
    'row = rows[0]; row["label"] = 1; return dict(row)["label"]',
    'row = rows[0]\nout.append(row)\nrow["label"] = 1\nreturn out[0]["label"]',
    'row = rows[0]\nout.append(row["tags"])\nrow["tags"].pop()\nreturn len(out[0])',
    'row = rows[0]\nrow["tags"].pop()\nn = 0\nfor _ in row["tags"]:\n    n += 1\nreturn n',
    'row = rows[0]\nrow["label"] = 1\nif row["label"]:\n    return 1',
    'row = rows[0]\nget = lambda: row["label"]\nrow["label"] = 1\nreturn get()',
    'row = rows[0]\nrow["label"] = 1\nreturn locals()["row"]["label"]',
    'row = rows[0]\ntry:\n    row["label"] = 1\n    1 / 0\nexcept:\n    return row["label"]',
    'tags = rows[0]["tags"]\ntags.pop()\nreturn len(tags)',
    'return rows[0]["boxes"].pop(0)["x"]',
    'counts = {}\ncounts[rows[0]["label"]] = 1\nreturn counts[0]',
    'lists = [out]\nlists[rows[0]["label"]].append(1)\nreturn out[0]',
    'n = 0\nfor row in each():\n    row["label"] = 1\n    n += row["label"]\nreturn n / 3',
    'for row in each():\n    row["label"] = 1\n    out.append(row)\nreturn out[1]["label"]',
    'for row in each():\n    row["label"] = 1\n    _ = out.append(row)\nreturn out[1]["label"]',
    'edited = list(each())\nfor row in edited:\n    row["label"] = 1\nreturn edited[1]["label"]',
    'return [row.update(label=1) or row for row in each()][1]["label"]',
    'return [{**row, "label": 1} for row in each()][1]["label"]',
    'mine = [{}, {}]\nfor row, own in zip(each(), mine):\n    own["x"] = 1\nreturn mine[1]["x"]',
    'def stream():\n    for row in each():\n        row["label"] = 1\n        yield row\n'
    'return min(row["label"] for row in stream())',
]


@pytest.mark.parametrize("body", KEPT)
def test_edit_that_is_read_works(scope, body):
    assert function(body, scope)() == 1


def test_other_ways_to_a_row_raise_too():
    by_key = lazyres.share({"a": [0], "b": [0]})
    rows = lazyres.share([torch.zeros(2), torch.zeros(2)])
    nested = lazyres.share({"annotations": [{"id": i} for i in range(20_000)]})
    for body in (
        'by_key.get("a").append(1)',
        "for key, row in by_key.items():\n    row.append(key)",
        "for row in reversed(rows):\n    row += 1",
        "for row in rows[:2]:\n    row.add_(1)",
        'nested["annotations"][7]["id"] = 0',
        'for row in nested["annotations"]:\n    row["id"] = 0',
    ):
        with pytest.raises(TypeError, match="would be lost"):
            function(body, {"by_key": by_key, "rows": rows, "nested": nested})()


def test_script_may_keep_a_row_in_a_global_but_not_lose_a_loops(scope):
    namespace = dict(scope)
    exec('row = rows[0]\nrow["label"] = 1', namespace)
    assert namespace["row"]["label"] == 1
    for body in ('rows[0]["label"] = 1', 'for row in each():\n    row["label"] = 1'):
        with pytest.raises(TypeError, match="would be lost"):
            exec(body, namespace)


class Doubled:
    def __init__(self):
        self.rows = lazyres.share([{"x": i} for i in range(6)])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        row["x"] *= 2
        return row


@pytest.mark.parametrize("workers", [0, 1])
def test_sample_may_be_an_edited_row_which_is_a_plain_dict(workers):
    samples = epoch(loader(Doubled(), workers=workers))
    assert samples == json.loads(json.dumps(samples)) == [{"x": 2 * i} for i in range(6)]
    assert b"lazyres" not in pickle.dumps(samples)
    assert default_collate(samples)["x"].tolist() == [0, 2, 4, 6, 8, 10]
