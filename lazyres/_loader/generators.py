"""Finding the random generators that a dataset holds or names, and giving each its own seed.

A generator's seed is a hash of the path by which it is first found. Users rely on a seed to repeat
a run, so neither the spelling of paths nor the order of the search may change.
"""

import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from lazyres._objects.code import cached_per_class, is_dataset, package_of_class
from lazyres._objects.walk import Node, children, is_skipped, length, values, walk
from lazyres._os.private.data_libraries import global_random_state
from lazyres._os.private.python import global_random
from lazyres._os.private.torch import has_inherited_cuda

#: A NumPy `Generator` keeps all its state in its `BitGenerator`.
RandomGenerator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator
#: `()` for the dataset. Otherwise a pair: the path of the object's holder, and a name or position.
ObjectPath = tuple[Any, ...]

# Subclasses of these hold no generator, and a `SystemRandom` has no state.
_LEAF_CLASSES = (str, bytes, int, float, np.ndarray, torch.Tensor, random.SystemRandom)
# Their generators make temporary names and delays, and have no part in a sample.
_LEAF_PACKAGES = {"threading", "asyncio", "botocore", "tempfile"}
# How a path spells the two parts of a bound method.
_METHOD_STEPS = {"__self__": "", "__func__": "()"}

# A container with `_TABLE_ROWS` items or more is a table. If its first rows hold no generator, its
# search ends after `_MOST_ROWS` rows, or after `_MOST_ROW_OBJECTS` objects in those rows.
_TABLE_ROWS = 32
_MOST_ROWS = 1024
_MOST_ROW_OBJECTS = 2048
# A search of so few objects costs little beside a batch of the usual size.
_FEW_OBJECTS = 100


class HeldGenerator(NamedTuple):
    generator: RandomGenerator
    path: ObjectPath
    #: What its seed is derived from.
    key: bytes

    def seed(self, seed: int) -> None:
        """Seed it in place, so a generator that several transforms share stays shared."""
        _seed(self.generator, xxhash.xxh3_64_intdigest(self.key, seed))


class HeldGenerators:
    """The generators that an object holds or names, each with its key.

    A generator's key is its path. So two are independent, and finding a further one changes nothing
    for the others. But the user may have put two in one state, to augment an image and its mask
    alike. The second then takes the key of the first.
    """

    def __init__(self, root: object, skipped: Iterable[object] = ()) -> None:
        self.all: list[HeldGenerator] = []
        self._root = root
        self._skipped = list(skipped)
        self._key_by_path: dict[ObjectPath, bytes] = {}
        #: By the path of a part of a `ConcatDataset`, or `()` for all parts, and a state's digest.
        self._key_by_state: dict[tuple[ObjectPath, int], bytes] = {}
        self._refreshes = 0
        self._next_search = 0
        self._is_small = False
        #: Those in the values that fields have built since the last search.
        self._built: set[RandomGenerator] = set()

    def refresh(self, batches_are_small: bool = False) -> bool:
        """Search again if that is due, since code may replace generators. Return whether it was.

        The search is repeated ever less often, unless it is short and the calls are not frequent.
        """
        self._refreshes += 1
        is_cheap = self._is_small and not batches_are_small
        is_due = self._refreshes >= self._next_search or is_cheap or bool(self._built)
        if is_due:
            self._search()
        return is_due

    def notice(self, built: object) -> None:
        """Note a field's new value. A search can find it only once the field has stored it."""
        self._built.update(find_generators(built))

    def add_built(self) -> bool:
        """Add the generators that were noticed, and return whether there were any.

        Other new generators are left out, since the running sample may have made them for itself.
        """
        if not self._built:
            return False
        wanted = self._built | {held.generator for held in self.all}
        self._search()
        self.all = [held for held in self.all if held.generator in wanted]
        return True

    def _search(self) -> None:
        search = _GeneratorSearch(self._root, self._skipped)
        self.all = [
            HeldGenerator(generator, path, self._key(generator, path))
            for generator, path in search.paths.items()
        ]
        self._is_small = search.objects < _FEW_OBJECTS
        self._next_search = 4 * self._refreshes - 2  # at refresh 1, 2, 6, 22, 86 and so on
        self._built = set()

    def _key(self, generator: RandomGenerator, path: ObjectPath) -> bytes:
        """Return the key of an earlier generator in the same state, or else the generator's path.

        Generators of the first search are filed under the part `()`, which counts for all parts.
        """
        if path in self._key_by_path:
            return self._key_by_path[path]
        digest = _state_digest(generator)
        key = self._key_by_state.get(((), digest))
        if key is None:
            # Later searches find what fields have built, in an order that differs between workers.
            # So such a generator must not take its key from another part of a `ConcatDataset`.
            is_first_search = self._next_search == 0
            part = () if is_first_search else _path_of_part(path)
            key = self._key_by_state.setdefault((part, digest), repr(path).encode())
        self._key_by_path[path] = key
        return key


def find_generators(root: object, skipped: Iterable[object] = ()) -> list[RandomGenerator]:
    """Return the generators that `root` holds or names, other than through `skipped`."""
    return list(_GeneratorSearch(root, skipped).paths)


@cached_per_class
def is_leaf(kind: type) -> bool:
    """Whether objects of this class hold neither a generator nor a transform."""
    if is_skipped(kind) or issubclass(kind, _LEAF_CLASSES):
        return True
    return package_of_class(kind) in _LEAF_PACKAGES


class _GeneratorSearch:
    """One search, which is made as this is constructed. It runs none of the dataset's code."""

    def __init__(self, root: object, skipped: Iterable[object]) -> None:
        self.paths: dict[RandomGenerator, ObjectPath] = {}
        # Every sample has its own state of the global generators anyway.
        left_out = [
            global_random(),
            global_random_state(),
            vars(np.random)["get_bit_generator"](),
            torch.default_generator,
            *skipped,
        ]
        self._visited = {id(value): value for value in left_out}
        self._rows = 0
        if not is_leaf(type(root)):
            self._search(Node(root))

    @property
    def objects(self) -> int:
        """How many objects it has looked at. A table's row counts also if it is a mere number."""
        return len(self._visited) + self._rows

    def _search(self, root: Node) -> None:
        for node in walk(root, _expand, visited=self._visited):
            if _is_generator(type(node.value)):
                if not _is_on_inherited_gpu(node.value):
                    self.paths[node.value] = _path_to(node)
            elif length(node.value) >= _TABLE_ROWS:
                self._search_table(node)

    def _search_table(self, table: Node) -> None:
        found_before = len(self.paths)
        objects_before = self.objects
        for count, (step, row) in enumerate(_items_by_step(table.value), 1):
            self._rows += 1
            if not is_leaf(type(row)):
                self._search(Node(row, step, "item", table))
            if count < _TABLE_ROWS or len(self.paths) > found_before:
                continue
            is_enough = count >= _MOST_ROWS or self.objects - objects_before > _MOST_ROW_OBJECTS
            if is_enough and not is_dataset(type(row)):
                return


def _expand(node: Node) -> list[Node]:
    kind = type(node.value)
    if _is_generator(kind):
        return []
    if issubclass(kind, np.random.Generator):
        return [Node(node.value.bit_generator, "", "capture", node)]
    return [
        child for child in children(node, _items_unless_table) if not is_leaf(type(child.value))
    ]


def _items_unless_table(container: object) -> Iterable[tuple[str | int, object]]:
    return _items_by_step(container) if length(container) < _TABLE_ROWS else ()


def _items_by_step(container: Any) -> Iterator[tuple[str | int, object]]:
    """Yield each item with its step in a path: a dict's key if that is text, or else its position.

    The `repr` of another key might differ between processes.
    """
    if issubclass(type(container), dict):
        for position, (key, item) in enumerate(dict.items(container)):
            yield (key if type(key) is str else position), item
    else:
        yield from enumerate(values(container))


def _path_to(node: Node) -> ObjectPath:
    steps = []
    while node.parent is not None:
        if node.edge == "variable":  # without the module's name, which differs in a spawned worker
            steps.append(node.name)
        elif node.edge == "attribute":
            steps.append(_METHOD_STEPS.get(node.key, node.key))
        else:
            steps.append(node.key)
        node = node.parent
    path: ObjectPath = ()
    for step in reversed(steps):
        path = (path, step)
    return path


def _path_of_part(path: ObjectPath) -> ObjectPath:
    """Return the start of the path up to its last `datasets[i]`, or `()` if it has none."""
    while path:
        holder_path, _ = path
        if holder_path and holder_path[1] == "datasets":
            return path
        path = holder_path
    return ()


@cached_per_class
def _is_generator(kind: type) -> bool:
    return issubclass(kind, RandomGenerator)


def _is_on_inherited_gpu(generator: RandomGenerator) -> bool:
    """A forked worker cannot draw from a GPU's generator, and seeding it would raise."""
    is_on_gpu = isinstance(generator, torch.Generator) and generator.device.type == "cuda"
    return is_on_gpu and has_inherited_cuda()


def get_state(generator: RandomGenerator) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return generator.state


def set_state(generator: RandomGenerator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def _state_digest(generator: RandomGenerator) -> int:
    state = get_state(generator)
    if isinstance(state, torch.Tensor):
        state = state.numpy()
    return xxhash.xxh3_128_intdigest(pickle.dumps((type(generator).__name__, state)))


def _seed(generator: RandomGenerator, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        try:
            generator.seed([seed >> 32, seed & 0xFFFFFFFF])
        except TypeError:  # a RandomState can reseed only its default bit generator
            bit_generator_class = getattr(np.random, get_state(generator)["bit_generator"])
            seeded = np.random.RandomState(bit_generator_class(seed))
            generator.set_state(get_state(seeded))
