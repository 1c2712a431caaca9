"""Known objects, datasets that read them through a cache, and other jobs."""

import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cloudpickle

import lazyres
from lazyres._os.files import disk_space
from lazyres._os.private.multiprocessing import _passed_values
from tests.support.servers import owner_of

_CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_times = itertools.count(1)


def content(key, size, version=0):
    return random.Random(f"{key} {version}").randbytes(size)


class Objects(lazyres.LazyMixin):
    """Sample `i` is the object of the key `str(i)`."""

    store = lazyres.object_store(
        lambda self: self.url,
        cache=lambda self: self.cache,
        cache_dir=lambda self: self.cache_dir,
        endpoint_url=lambda self: self.endpoint,
        hedge=False,
    )

    def __init__(self, url, endpoint, cache, cache_dir, count):
        self.url, self.endpoint, self.count = url, endpoint, count
        self.cache, self.cache_dir = cache, cache_dir

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return i, self.store[str(i)]

    def shuffled(self, seed=0):
        """The objects by their numbers, read in a random order in this process."""
        return dict(self[i] for i in random.Random(seed).sample(range(len(self)), len(self)))


@dataclasses.dataclass
class Bucket:
    server: object
    folder: Path
    cache_dir: Path
    #: What `fill` last wrote, by number.
    objects: dict = dataclasses.field(default_factory=dict)

    @property
    def url(self):
        return f"s3://{self.folder.name}"

    def write(self, key, data):
        (self.folder / key).write_bytes(data)
        os.utime(self.folder / key, (seconds := next(_times), seconds))
        return data

    def fill(self, count, size, version=0):
        for i in range(count):
            self.objects[i] = self.write(str(i), content(f"{self.url} {i}", size, version))
        return self

    def dataset(self, cache="100MB"):
        return Objects(self.url, self.server.url, cache, self.cache_dir, len(self.objects))

    @contextlib.contextmanager
    def traffic(self):
        """Gives a dict that holds the server's counts for the block, once that has ended."""
        before, counts = self.server.stats(), {}
        yield counts
        after = self.server.stats()
        counts.update({name: after[name] - before[name] for name in ("requests", "bytes", "list")})

    def epoch_cost(self, dataset, seed=0):
        """The requests of one epoch in this process, whose objects must be right."""
        with self.traffic() as counts:
            assert dataset.shuffled(seed) == self.objects
        return counts["requests"]


def once(field, use):
    """`use(value)` for a new owner of the field."""
    owner = owner_of(field)
    return use(owner.value)


def disk_use(folder):
    """As `du` counts it."""
    total = 0
    for path in [folder, *folder.rglob("*")]:
        with contextlib.suppress(FileNotFoundError):
            total += disk_space(path.lstat())
    return total


def files_of(cache_dir, suffix=""):
    return sorted((cache_dir / "reads-1").glob(f"*{suffix}"))


def _as_job(function):
    _passed_values().clear()
    return function() if callable(function) else cloudpickle.loads(function)()


def in_another_job(function):
    """The result of `function()` in a job that then ends."""
    if _CONTEXT.get_start_method() == "fork":
        from tests.support import in_forked_child  # a spawned job starts quicker without torch

        return in_forked_child(lambda: _as_job(function))
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_as_job, cloudpickle.dumps(function)).result()


def start_job(function, *args):
    job = functools.partial(function, *args)
    job = job if _CONTEXT.get_start_method() == "fork" else cloudpickle.dumps(job)
    process = _CONTEXT.Process(target=_as_job, args=[job], daemon=True)
    process.start()
    return process


def folder_field(bucket, cache):
    return owner_of(lazyres.object_store(bucket.folder, cache=cache, cache_dir=bucket.cache_dir))


def read_for_ever(bucket, cache, seed, progress):
    """Exits at a wrong byte. A folder is the source, as it is quick enough for real races."""
    draws, owner = random.Random(seed), folder_field(bucket, cache)
    while True:
        number = draws.randrange(len(bucket.objects))
        start, stop = draws.choice([(0, None), sorted(draws.sample(range(9000), 2))])
        if owner.value.read(str(number), start, stop) != bucket.objects[number][start:stop]:
            os._exit(1)
        with contextlib.suppress(PermissionError):  # on Windows, while the test removes it
            (progress / str(os.getpid())).touch()
