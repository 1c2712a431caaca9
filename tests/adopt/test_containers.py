"""A container of handles behaves as the plain one did, and opens only what is taken out."""

import collections
import copy
import pickle
import random

import numpy as np
import pytest

import lazyres
from tests.support.adopt import Holds, builds, travelled
from tests.support.shapes import COUNT, ROWS

pytestmark = pytest.mark.quick


def open_files(data):
    return [(data / f"{index}.bin").open("rb") for index in range(COUNT)]


def after(change):
    """Return an operation that gives the result of `change`, and the changed container."""
    return lambda value: (change(value), value)


SEQUENCE = [
    *(list, tuple, set, len, copy.copy),
    lambda s: [s[0], s[-1], *s[2:9:3]],
    lambda s: list(reversed(s)),
    lambda s: [*(s + s), *(s * 2), *(2 * s)],
    lambda s: list((type(s).__mro__[-2])([1]) + s),
    lambda s: (s[3] in s, s.index(s[3]), s.count(s[3]), s == s[:], s != s[1:]),
]
LIST = [
    after(lambda s: s.pop(2).name),
    after(lambda s: s.remove(s[1])),
    after(lambda s: s.sort(key=lambda file: file.name)),
    after(lambda s: random.Random(0).shuffle(s)),
    after(lambda s: s.extend(s.copy())),
]
MAPPING = [
    *(dict, list, copy.copy),
    lambda m: {**m},
    lambda m: (list(m.values()), list(m.items()), m.get(1), m.get(-1, 0), m.setdefault(2)),
    lambda m: (dict(m | {0: 1}), dict({-1: 1} | m), dict(m.copy()), m == dict(m)),
    after(lambda m: m.pop(3)),
    after(lambda m: m.popitem()),
]
KINDS = {
    "list": (list, SEQUENCE + LIST),
    "tuple": (tuple, SEQUENCE),
    "dict": (lambda files: dict(enumerate(files)), MAPPING),
    "OrderedDict": (
        lambda files: collections.OrderedDict(enumerate(files)),
        [*MAPPING, after(lambda m: (m.move_to_end(0), m.popitem(last=False)))],
    ),
    "defaultdict": (
        lambda files: collections.defaultdict(int, enumerate(files)),
        [*MAPPING, after(lambda m: m[-1])],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_operation_gives_what_the_plain_container_gives(kind, data):
    make, operations = KINDS[kind]
    files = open_files(data)
    for number, operation in enumerate(operations):
        adopted = lazyres.adopt(Holds(files=make(files))).files
        assert isinstance(adopted, type(make(files)))
        assert operation(adopted) == operation(make(files)), number


@pytest.mark.parametrize("kind", KINDS)
def test_a_worker_opens_only_the_handles_that_it_takes_out(kind, data):
    twin = travelled(lazyres.adopt(Holds(files=KINDS[kind][0](open_files(data)))))
    pickle.dumps(copy.deepcopy(twin))
    assert len(twin.files) == COUNT
    assert twin.files[5].read() == ROWS[5]
    assert builds(twin)["files"] == 1


def test_numpy_sees_the_real_arrays(data):
    rows = list(np.load(data / "rows.npy", mmap_mode="r"))
    twin = travelled(lazyres.adopt(Holds(rows=rows)))
    for join in (np.concatenate, np.stack, np.array):
        assert join(twin.rows).tobytes() == b"".join(ROWS)
