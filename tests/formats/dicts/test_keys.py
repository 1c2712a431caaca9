import dataclasses
import datetime
import enum
import uuid
import zlib
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyres._formats.dicts import keys
from lazyres._formats.dicts.dict_file import DictFile
from tests.support import run_script
from tests.support.dicts import Labels, saved, through_cache


class Colour(enum.Enum):
    RED = 1


class Level(enum.IntEnum):
    LOW = 1


class Split(str, enum.Enum):
    A = "a"


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True)
class Frame:
    video: object
    note: str = dataclasses.field(default="", compare=False)


class Caseless(str):
    def __hash__(self):
        return hash(self.lower())

    def __eq__(self, other):
        return isinstance(other, str) and self.lower() == other.lower()


NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.timezone.utc)
ATOMS = [
    *(1, 1.0, True, np.int64(1), np.uint8(1), np.float32(1), np.True_, 1 + 0j, Level.LOW),
    *(0, -0.0, False, -1, -2, 10, 16, 2**53, 2**53 + 1, float(2**53), np.uint64(2**64 - 1)),
    *(0.5, Fraction(1, 2), np.float16(0.5), 0.1, np.float32(0.1), 1j, np.complex64(1j)),
    *(float("inf"), float("-inf"), 10**500),
    *("a", np.str_("a"), Split.A, Caseless("A"), "A", "", "1", "none", "é", "\udcff", "a,s1:a"),
    *(b"a", np.bytes_(b"a"), b"", b"\xff", None, Colour.RED, int, range(3), range(0, 3, 1)),
    *(Frame("v"), Frame("v", "other"), Frame(1), Frame(1.0), uuid.UUID(int=1), PurePosixPath("a")),
    *(NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=2))), NOON.date()),
]
# Apart from NumPy's numbers, with which a dict itself cannot compare them.
DECIMALS = [Decimal("1.00"), Decimal("0.5"), Decimal("0.1"), Decimal("1e500"), Decimal("-inf")]
PYTHON_NUMBERS = [1, 0.5, 0.1, Fraction(1, 10), 10**500, float("-inf")]


def assert_like_the_dict(folder, stored, asked):
    data = {key: number for number, key in enumerate(stored)}
    labels = through_cache(folder, data)
    assert [(type(key), key) for key in labels] == [(type(key), key) for key in data]
    for key in [*stored, *asked]:
        assert (labels.get(key), key in labels) == (data.get(key), key in data), key


@pytest.mark.parametrize("pool", [ATOMS, DECIMALS + PYTHON_NUMBERS], ids=["atoms", "decimals"])
def test_every_key_finds_exactly_what_it_finds_in_a_dict(tmp_path_factory, pool):
    for stored in (pool, pool[::-1], pool[::2], pool[1::3], [k for k in pool if keys.canonical(k)]):
        assert_like_the_dict(tmp_path_factory.mktemp("keys"), stored, [*pool, memoryview(b"a")])


KEYS = st.recursive(
    st.sampled_from(ATOMS) | st.integers(-2, 2) | st.text("a,(s1:", max_size=3),
    lambda parts: (
        st.lists(parts, max_size=3).map(tuple)
        | st.frozensets(parts, max_size=3)
        | st.builds(Pair, parts, parts)
    ),
    max_leaves=4,
)


def twin(key):
    """A key of other types that is often equal."""
    if isinstance(key, tuple | frozenset):
        return (tuple if isinstance(key, tuple) else frozenset)(map(twin, list(key)))
    return {int: Fraction, bool: float, str: np.str_}.get(type(key), lambda same: same)(key)


@settings(max_examples=30)
@given(st.lists(KEYS, min_size=10, max_size=30), st.lists(KEYS, max_size=20))
def test_nested_keys_compare_as_in_a_dict(tmp_path_factory, stored, asked):
    assert_like_the_dict(tmp_path_factory.mktemp("keys"), stored, [*asked, *map(twin, stored)])


def test_huge_exponent_is_not_written_out(tmp_path):
    assert through_cache(tmp_path, {Decimal("1e999999999"): 1})[Decimal("10e999999998")] == 1


@pytest.mark.parametrize("key", [[1], (1, [2]), {1}, {}, bytearray(b"a"), np.array(1)], ids=repr)
def test_unhashable_key_is_a_type_error(tmp_path, key):
    labels = through_cache(tmp_path, {1: 1, b"a": 2, frozenset([1]): 3})
    for ask in (labels.__getitem__, labels.__contains__, labels.get):
        with pytest.raises(TypeError, match="unhashable"):
            ask(key)


def test_key_that_equals_only_itself_is_found_when_it_came_from_the_dict(tmp_path):
    labels = through_cache(tmp_path, {object(): 0, object(): 1, float("nan"): 2, (object(),): 3})
    assert [labels[key] for key in labels] == [0, 1, 2, 3]
    assert (object() in labels, float("nan") in labels) == (False, False)


def test_keys_whose_names_share_a_crc_are_told_apart(tmp_path):
    assert zlib.crc32(keys.canonical("plumless")) == zlib.crc32(keys.canonical("buckeroo"))
    assert "buckeroo" not in Labels(saved(tmp_path, {"plumless": 1}, "one.pkl")).labels
    both = {"plumless": 1, "buckeroo": bytes(100_000)}
    assert dict(through_cache(tmp_path, both)) == both


KINDS = {
    "str": lambda i: f"image_{i:06}.jpg",
    "int": lambda i: i << 32,
    "float": lambda i: i / 7,
    "bytes": lambda i: i.to_bytes(8, "big"),
    "tuple": lambda i: (i // 50, str(i % 50)),
    "frozenset": lambda i: frozenset([i, "a"]),
    "dataclass": lambda i: Frame(str(i)),
    "uuid": lambda i: uuid.UUID(int=i),
    "date": lambda i: NOON + datetime.timedelta(i),
}


def spy(monkeypatch, method):
    calls, real = [], getattr(DictFile, method)
    monkeypatch.setattr(DictFile, method, lambda *args: calls.append(1) or real(*args))
    return calls


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_lookup_looks_at_few_keys_of_many(tmp_path, monkeypatch, make):
    labels = through_cache(tmp_path, {make(i): i for i in range(3000)})
    keys_read, index_reads = spy(monkeypatch, "key"), spy(monkeypatch, "_bucket")
    assert [labels[make(i)] for i in range(100)] == list(range(100))
    assert len(keys_read) <= 100
    assert make(9999) not in labels  # the first miss may hash all keys, once
    del keys_read[:], index_reads[:]
    assert not any(make(i) in labels for i in range(3000, 3100))
    assert len(keys_read) + len(index_reads) < 500


def test_keys_are_found_under_another_hash_seed(tmp_path):
    source = """
        import dataclasses, pickle, sys, lazyres

        @dataclasses.dataclass(frozen=True)
        class Clip:
            tags: frozenset

        class Holder:
            labels = lazyres.pickle_dict("labels.pkl")

        tags = frozenset("abcdefgh")
        data = {"text": 0, tags: 1, Clip(tags): 2, (Clip(tags), b"x"): 3}
        if sys.argv[1] == "1":
            with open("labels.pkl", "wb") as file:
                pickle.dump(data, file)
        print([Holder().labels[key] for key in data])
    """
    for seed in "12":
        assert run_script(tmp_path, source, seed, env={"PYTHONHASHSEED": seed}) == "[0, 1, 2, 3]\n"
