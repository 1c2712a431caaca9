"""Every fix that `check` can print is pasted as printed, and must cure without doing harm."""

import ast
import collections
import dataclasses
import gzip
import json
import multiprocessing
import pickle
import sqlite3
import textwrap
import time
import warnings
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

import h5py
import lmdb
import numpy as np
import pytest
import torch

import lazyres
from lazyres._check.advice import Fix
from tests.support import QUICKEST, ROOT, epoch, in_forked_child, loader, run_script
from tests.support.check import (
    example_in,
    example_with_threads,
    needs_forking_check,
    pasted_into,
    says_none_is_known,
    under_fork,
)
from tests.support.pickling import pickled_for_a_worker

# It imports no module under its own name, so a fix must bring whatever it needs.
HEADER = """
import lazyres
from torch.utils.data import DataLoader, Dataset, IterableDataset

class Six(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 6

def blobs(megabytes):
    return [i.to_bytes(4, "little") * 25_000 for i in range(megabytes * 10)]

def as_list(batch):
    return batch
"""
ROWS = [f"row {i}" for i in range(6)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's files, in the current folder."""
    folder = tmp_path / "files"
    folder.mkdir()
    monkeypatch.chdir(folder)
    text = "".join(f"{row}\n" for row in ROWS)
    (folder / "rows.txt").write_text(text)
    (folder / "rows.gz").write_bytes(gzip.compress(text.encode()))
    (folder / "rows.pkl").write_bytes(b"the user's")
    np.save("rows.npy", np.arange(6))
    with h5py.File("rows.h5", "w") as file:
        file["x"] = np.arange(6)
    with lmdb.open("rows.lmdb", lock=False) as env, env.begin(write=True) as txn:
        for number, row in enumerate(ROWS):
            txn.put(b"%d" % number, row.encode())
    with sqlite3.connect("rows.db") as db:
        db.execute("create table rows (text)")
        db.executemany("insert into rows values (?)", zip(ROWS))
    db.close()
    return folder


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def in_one_process(dataset):
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    return list(dataset) if is_stream else [dataset[i] for i in range(len(dataset))]


def cannot_be_sent(user):
    try:
        pickle.loads(pickled_for_a_worker(user.dataset))
    except Exception:
        return True
    return False


def is_shared(read):
    """The symptom that a forked child gets the very object that this process has."""

    def symptom(user):
        own = read(user)
        return id(own) == in_forked_child(lambda: id(read(user)))

    return symptom


def is_copied(user):
    """Whether what goes to a spawned worker has the data in it."""
    return len(pickled_for_a_worker(user.dataset)) > 10**7


@dataclasses.dataclass
class Proof:
    """`source` makes a `dataset`. If it also makes a `loader`, that is what is checked."""

    fix: Fix
    source: str
    symptom: Callable = cannot_be_sent
    method: str = "forkserver"
    #: Its prose says that it must run at import.
    at_import: bool = False
    options: dict = dataclasses.field(default_factory=dict)


def of_handle(opening, read, fix=Fix.FIELD, **more):
    source = f"""
        {opening}

        class Rows(Six):
            def __getitem__(self, i):
                {read}

        dataset = Rows(it=it)
        del it
    """
    return Proof(fix, source, **more)


SELECT = 'execute("select text from rows").fetchall()[i]'
CONNECT = 'from sqlite3 import connect; it = connect("rows.db")'

PROOFS = {
    "binary file": of_handle(
        'it = open("rows.txt", "rb")', "self.it.seek(6 * i); return self.it.read(5)", Fix.ADOPT
    ),
    "text file": of_handle('it = open("rows.txt")', "self.it.seek(6 * i); return self.it.read(5)"),
    "compressed file": of_handle(
        'from gzip import GzipFile; it = GzipFile("rows.gz")',
        "self.it.seek(6 * i); return self.it.read(5)",
    ),
    "sqlite connection": of_handle(CONNECT, f"return self.it.{SELECT}"),
    "sqlite cursor": of_handle(f"{CONNECT}.cursor()", f"return self.it.{SELECT}"),
    "writable lmdb": of_handle(
        'from lmdb import Environment; it = Environment("rows.lmdb", lock=False)',
        'return self.it.begin().get(b"%d" % i)',
        method="fork",  # a worker that imported the module would have it open already
    ),
    "writable HDF5": of_handle(
        'from h5py import File; it = File("rows.h5", "r+", locking=False)', 'return self.it["x"][i]'
    ),
    "lock": of_handle("from threading import Lock; it = Lock()", "with self.it: return i"),
    "module": of_handle("import math as it", "return self.it.factorial(i)"),
    "connection in a dict": of_handle(
        f'{CONNECT}; it = {{"a": it}}', f'return self.it["a"].{SELECT}', Fix.STAND_IN
    ),
    "connection in a namespace": of_handle(
        f"{CONNECT}; from types import SimpleNamespace; it = SimpleNamespace(db=it)",
        f"return self.it.db.{SELECT}",
        Fix.STAND_IN,
    ),
    "lambda": of_handle(
        "it = [(lambda scale: lambda x, shift=1: x * scale + shift)(3)]",
        "return self.it[0](i)",
        Fix.SEND_LAMBDAS,
    ),
    "keys": of_handle('it = {1: "a", 4: "b"}.keys()', "return i in self.it", Fix.KEEP_ITEMS),
    "autograd": of_handle(
        "from torch import arange; it = arange(6.0, requires_grad=True) * 2",
        "return self.it[i].item()",
        Fix.DETACH,
        symptom=lambda user: user.dataset.it.requires_grad,
    ),
    "global": Proof(
        Fix.GLOBAL,
        f"""
        from sqlite3 import connect
        DB = connect("rows.db")

        class Rows(Six):
            def __getitem__(self, i):
                return DB.{SELECT}

        dataset = Rows()
        """,
        is_shared(lambda user: user.DB.cursor().connection),
        at_import=True,
    ),
    "class attribute": Proof(
        Fix.GLOBAL,
        """
        class Files:
            rows = open("rows.txt", "rb")

        class Rows(Files, Six):
            def __getitem__(self, i):
                Files.rows.seek(6 * i)
                return self.rows.read(5)

        dataset = Rows()
        """,
        is_shared(lambda user: user.Files.rows.raw),
        at_import=True,
    ),
    "config": Proof(
        Fix.GETATTR,
        """
        class Config(dict):
            __getattr__ = dict.get

            def __init__(self, **values):
                super().__init__(values)
                self.name = "run"

        class Rows(Six):
            def __getitem__(self, i):
                return i * self.cfg.size, self.cfg.unknown

        dataset = Rows(cfg=Config(size=3))
        """,
        at_import=True,
    ),
    "list with two names in a document": Proof(
        Fix.SHARE,
        """
        class Rows(Six):
            def __getitem__(self, i):
                return self.rows[i * 7][:4], self.data["rows"][-i][:4], self.data["name"]

        dataset = Rows(data={"name": "a", "rows": blobs(110)})
        dataset.rows = dataset.data["rows"]
        """,
        is_copied,
    ),
    "several containers": Proof(
        Fix.SHARE,
        """
        class Rows(Six):
            def __getitem__(self, i):
                return self.rows[i][:4], self.index[i][:4]

        dataset = Rows(rows=tuple(blobs(55)), index=dict(enumerate(blobs(55))))
        """,
        is_copied,
    ),
    "many tensors": Proof(
        Fix.SHARE,
        """
        from torch import full

        class Rows(Six):
            def __getitem__(self, i):
                return self.questions[i].tolist()

        dataset = Rows(questions=[full((8,), i) for i in range(300)])
        """,
        lambda user: type(user.dataset.questions) is list,
        options={"start_methods": ["forkserver"], "num_workers": 1},
    ),
    "unsplit stream": Proof(
        Fix.SHARD,
        """
        class Lines(IterableDataset):
            def __iter__(self):
                yield from range(10)

        dataset = Lines()
        """,
        lambda user: len(epoch(loader(user.dataset))) > 10,
        at_import=True,
    ),
    "local class and collate_fn": Proof(
        Fix.SEND_DEFINITIONS,
        """
        def make(scale):
            class Local(Six):
                def __getitem__(self, i):
                    return i * scale

            return Local()

        dataset = make(3)
        loader = DataLoader(
            dataset, 4, sampler=[5, 4, 3, 2, 1, 0], num_workers=1, collate_fn=lambda b: b,
            multiprocessing_context="forkserver",
        )
        """,
        lambda user: not loads(user.loader),
        options={"num_workers": 1},
    ),
    "set_epoch": Proof(
        Fix.NEW_WORKERS,
        """
        class Mixture(Six):
            epoch = 0

            def set_epoch(self, epoch):
                self.epoch = epoch

            def __getitem__(self, i):
                return i + 10 * self.epoch

        dataset = Mixture()
        loader = DataLoader(
            dataset, 4, num_workers=1, collate_fn=as_list, persistent_workers=True,
            multiprocessing_context="fork",
        )
        """,
        lambda user: epoch_number(user, 1) == epoch_number(user, 0),
    ),
}
# These have tests of their own below, since equal samples are not what they promise or need.
PROVED_BELOW = {Fix.RESEED, Fix.SPAWN, Fix.NO_WORKERS}
# Its proof needs a small /dev/shm, and is in test_shm.py.
PROVED_BELOW.add(Fix.NO_SHM)


def loads(batches):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return epoch(batches)
        except (pickle.PicklingError, AttributeError):
            return None


def epoch_number(user, number):
    user.dataset.set_epoch(number)
    return epoch(user.loader)


def test_every_fix_has_a_proof():
    assert {proof.fix for proof in PROOFS.values()} | PROVED_BELOW == set(Fix)


def test_no_rule_can_print_a_fix_that_is_not_in_the_list():
    """`finding` takes an `Advice`, which mypy enforces, and only `Fix` and `no_fix` make one."""
    made = {
        (file.name, node.func.id)
        for file in ROOT.glob("lazyres/_check/**/*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Finding", "Advice")
    }
    assert made == {("report.py", "Finding"), ("advice.py", "Advice")}


def checked(user, **options):
    if hasattr(user, "loader"):
        return lazyres.check(user.loader, **options)
    return under_fork(user.dataset, **options)


@pytest.mark.parametrize("name", PROOFS)
@needs_forking_check
def test_fix_clears_its_finding_and_symptom_writes_no_file_and_changes_no_sample(
    name, module, folder, monkeypatch
):
    # Once another test has imported multiprocessing.managers, a dict's keys pickle as a list.
    monkeypatch.delitem(ForkingPickler._extra_reducers, type({}.keys()), raising=False)
    proof = PROOFS[name]
    user = module(proof.source, HEADER)
    files = files_in(folder)
    original = in_one_process(user.dataset)
    report = checked(user, **proof.options)
    (fix,) = {finding.fix for finding in report.findings}
    assert Fix.of(fix) is proof.fix, report
    assert proof.symptom(user)
    assert ("at import" in fix.replace("\n# ", " ")) == proof.at_import

    exec(fix, vars(user))
    assert checked(user, **{**proof.options, "timeout": 60}).findings == []
    assert not proof.symptom(user)
    assert in_one_process(user.dataset) == original
    if hasattr(user, "loader"):
        assert epoch(user.loader) == [original[i] for i in user.loader.sampler]
    else:
        assert sorted(epoch(loader(user.dataset, "fork"))) == sorted(original)
        if proof.at_import:
            user = module(f"{textwrap.dedent(proof.source)}\n{fix}", HEADER)
        if name == "writable HDF5":  # the worker's own import of the module touches the file
            lazyres.close(user.dataset)
        assert sorted(epoch(loader(user.dataset, proof.method, 1))) == sorted(original)
    assert files_in(folder) == files


@needs_forking_check
def test_the_fixes_of_several_handles_can_be_pasted_in_their_order(module, folder):
    source = """
        from sqlite3 import connect

        outside = connect("rows.db")

        class Rows(Six):
            def __getitem__(self, i):
                connections = self.a, self.b, self.helper.db, outside
                return [db.execute("select text from rows").fetchall()[i][0] for db in connections]

        helper = Six(db=connect("rows.db"))
        dataset = Rows(a=connect("rows.db"), b=connect("rows.db"), helper=helper)
    """
    user = module(source, HEADER)
    for finding in checked(user).findings:
        exec(finding.fix, vars(user))
    assert checked(user).findings == []
    assert epoch(loader(user.dataset, "fork")) == [[row] * 4 for row in ROWS]


# A worker that imported the module of a writable handle would itself open that for writing.
WRITABLE = ("writable lmdb", "writable HDF5")


def test_fixes_that_are_found_without_fork_let_a_spawned_worker_read(
    module, folder, monkeypatch, without_fork
):
    monkeypatch.delitem(ForkingPickler._extra_reducers, type({}.keys()), raising=False)
    cures = (Fix.ADOPT, Fix.FIELD, Fix.STAND_IN, Fix.SEND_LAMBDAS, Fix.KEEP_ITEMS, Fix.DETACH)
    proofs = [p for name, p in PROOFS.items() if p.fix in cures and name not in WRITABLE]
    users = [module(proof.source, HEADER) for proof in proofs]
    dataset = torch.utils.data.ConcatDataset(user.dataset for user in users)
    files = files_in(folder)
    original = in_one_process(dataset)
    for proof, user in zip(proofs, users, strict=True):
        (fix,) = {finding.fix for finding in lazyres.check(user.dataset).findings}
        assert Fix.of(fix) is proof.fix
        exec(fix, vars(user))
    assert epoch(loader(dataset, "forkserver", 1)) == original
    assert files_in(folder) == files


REOPENED = [name for name, proof in PROOFS.items() if proof.fix is Fix.FIELD]


@pytest.mark.parametrize("name", [name for name in REOPENED if name not in ("lock", "module")])
def test_lines_in_a_refusal_of_adopt_run_as_printed_and_change_no_sample(name, module, folder):
    user = module(PROOFS[name].source, HEADER)
    files = files_in(folder)
    original = in_one_process(user.dataset)
    with pytest.raises(lazyres.ResourceError) as refusal:
        lazyres.adopt(user.dataset)
    exec(textwrap.dedent(str(refusal.value).partition("Declare it:\n")[2]), vars(user))
    assert not cannot_be_sent(user)
    assert epoch(loader(user.dataset, "fork" if name in WRITABLE else QUICKEST)) == original
    assert files_in(folder) == files


def test_fixes_for_several_handles_run_in_the_order_in_which_they_are_printed(module, folder):
    source = f"""
        {CONNECT}
        dataset = Six(file=open("rows.txt", "rb"), db=it)
        Six.__getitem__ = lambda self, i: i
    """
    user = module(source, HEADER)
    for finding in lazyres.check(user.dataset, start_methods=[]).findings:
        exec(finding.fix, vars(user))
    assert lazyres.check(user.dataset, start_methods=[]).ok


HARMFUL = {
    "row_factory": (
        of_handle(f"{CONNECT}; it.row_factory = lambda _, row: row[0]", f"return self.it.{SELECT}"),
        "dataset[0] differs",
    ),
    "position after a header": (
        Proof(
            Fix.FIELD,
            """
            class Lines(IterableDataset):
                def __iter__(self):
                    return lazyres.shard(self.file)

            dataset = Lines()
            dataset.file = open("rows.txt")
            dataset.file.readline()
            """,
        ),
        "item 0 differs",
    ),
    "list that must be a list": (
        of_handle("it = blobs(110)", "return len(self.it + [i])"),
        "TypeError",
    ),
}


@pytest.mark.parametrize("name", HARMFUL)
def test_fix_that_would_change_this_datasets_samples_is_withheld(name, module, folder):
    proof, words = HARMFUL[name]
    user = module(proof.source, HEADER)
    files = files_in(folder)
    (fix,) = {finding.fix for finding in under_fork(user.dataset).findings}
    assert says_none_is_known(fix)
    assert words in fix.replace("\n# ", " ")
    assert "lazyres." in example_in(fix)
    assert files_in(folder) == files


BOTO = """
    from boto3 import client

    class Boto:
        s3_client = client("s3", endpoint_url={url!r})

    class Pairs(Six):
        def __getitem__(self, i):
            listing = Boto.s3_client.list_objects(Bucket={bucket!r}, Prefix=f"{{i}}/")
            return [entry["Key"] for entry in listing["Contents"]]

    dataset = Pairs()
"""


@needs_forking_check
def test_client_that_is_read_through_its_class_is_right_after_one_line(
    module, moto_url, moto_bucket
):
    client, bucket = moto_bucket
    keys = [[f"{i}/a.png"] for i in range(6)]
    for (key,) in keys:
        client.put_object(Bucket=bucket, Key=key, Body=b"")
    user = module(BOTO.format(url=moto_url, bucket=bucket), HEADER)
    assert in_one_process(user.dataset) == keys
    (finding,) = under_fork(user.dataset, samples=2).findings
    (line,) = [line for line in finding.fix.splitlines() if not line.startswith("#")]
    assert line.startswith("Boto.s3_client = lazyres.per_worker(lazyres.s3_client(")
    exec(line, vars(user))
    assert under_fork(user.dataset, samples=2).ok
    assert epoch(loader(lazyres.Concurrent(user.dataset))) == in_one_process(user.dataset) == keys


FLIPS = """
    import albumentations as A
    import numpy as np
    from random import Random

    class Flips(Dataset):
        def __init__(self):
            self.transform = A.Compose([A.HorizontalFlip(), A.VerticalFlip()])
            self.left, self.right = Random(), Random()

        def __len__(self):
            return 128

        def __getitem__(self, i):
            image = self.transform(image=np.arange(4, dtype="u1").reshape(2, 2))["image"]
            return i, int(image[0, 0]), self.left.random(), self.right.random()

    dataset = {}
"""


@pytest.mark.parametrize(
    "made",
    [
        "Flips()",
        "Flips(); loader = DataLoader(dataset, 4, num_workers=2, collate_fn=as_list, "
        "multiprocessing_context='fork')",
    ],
    ids=["dataset", "loader"],
)
@needs_forking_check
def test_reseed_is_one_fix_for_all_generators_and_leaves_them_independent(made, module, folder):
    user = module(FLIPS.format(made), HEADER)
    files = files_in(folder)

    def samples():
        return epoch(getattr(user, "loader", None) or loader(user.dataset))

    assert len({left for _, _, left, _ in samples()}) == 64
    (finding,) = checked(user).findings
    assert (finding.code, Fix.of(finding.fix)) == ("repeated-randomness", Fix.RESEED)
    exec(finding.fix, vars(user))
    user.loader.collate_fn = user.as_list
    assert checked(user).findings == []
    indices, corners, left, right = zip(*samples(), *samples(), strict=True)
    assert indices == (*range(128), *range(128))
    assert len({*left, *right}) == 512
    assert min(collections.Counter(corners)[corner] for corner in range(4)) > 20
    assert user.loader.dataset is user.dataset
    assert files_in(folder) == files


@needs_forking_check
def test_threads_are_shown_only_with_their_condition_where_no_process_can_load(module):
    source = """
        from concurrent.futures import ThreadPoolExecutor

        class Rows(Six):
            def __getitem__(self, i):
                return self.pool.submit(abs, -i).result()

        dataset = Rows(pool=ThreadPoolExecutor(1))
        loader = DataLoader(
            dataset, 4, num_workers=1, collate_fn=as_list, multiprocessing_context="fork"
        )
    """
    user = module(source, HEADER)
    original = in_one_process(user.dataset)
    (finding,) = checked(user, timeout=5).findings
    exec(example_with_threads(finding.fix), vars(user))
    assert epoch(user.loader) == original
    report = checked(user)
    assert report.ok
    assert any("only if the dataset is thread-safe" in note for note in report.notes)


class Seeks(torch.utils.data.Dataset):
    """Parallel threads would read each other's bytes."""

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 6

    def __getitem__(self, i):
        self.file.seek(6 * i)
        time.sleep(0.01)
        return self.file.read(5)


def fix_unsafe_host():
    with open("rows.txt") as file:
        dataset = Seeks(file)
        scope = {"lazyres": lazyres, "dataset": dataset, "loader": loader(dataset, batch_size=1)}
        report = lazyres.check(scope["loader"], ignore=["shared-handle"])
        (finding,) = [finding for finding in report.findings if finding.code == "unsafe-host"]
        exec(finding.fix, scope)
        return finding.fix, lazyres.check(scope["loader"]).findings, epoch(scope["loader"])


@needs_forking_check
def test_fix_for_a_daemonic_process_is_right_for_a_dataset_that_is_not_thread_safe(folder):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        fix, findings, samples = pool.apply(fix_unsafe_host)
    assert Fix.of(fix) is Fix.NO_WORKERS
    assert findings == []
    assert samples == ROWS


POOLS = """
    import json, os
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    import polars as pl, tokenizers

    MODEL = {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "?": 2}, "unk_token": "?"}
    SPEC = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}

    class Tokens(Six):
        def __getitem__(self, i):
            return self.tokenizer.encode_batch(["a " * i + "b"] * 500)[-1].ids[-2:]

    class Table(Six):
        def __getitem__(self, i):
            return self.table.filter(pl.col("id") == i)["id"][0]

    def main(name):
        if name == "polars":
            dataset = Table(table=pl.DataFrame({"id": range(6)}))
        else:
            made = tokenizers.Tokenizer.from_str(json.dumps({**SPEC, "model": MODEL}))
            dataset = Tokens(tokenizer=made.compile() if hasattr(made, "compile") else made)
        original = [dataset[i] for i in range(6)]  # which starts the library's threads
        scope = {"dataset": dataset, "lazyres": lazyres}
        scope["loader"] = DataLoader(
            dataset, 2, num_workers=1, collate_fn=as_list, multiprocessing_context="fork"
        )
        report = lazyres.check(scope["loader"], num_workers=1, samples=2, timeout=6)
        for finding in report.findings:
            exec(finding.fix, scope)
            assert lazyres.check(scope["loader"], num_workers=1, samples=2, timeout=150).ok
        assert [sample for batch in scope["loader"] for sample in batch] == original
        return [(finding.code, finding.fix) for finding in report.findings]

    if __name__ == "__main__":
        print(json.dumps([main("tokenizers"), main("polars")]))
"""


@pytest.mark.programs
@pytest.mark.timeout(400)  # three interpreters import torch, one after another
@needs_forking_check
def test_hang_in_a_librarys_process_wide_pool_gets_spawned_workers(tmp_path):
    # In a process of its own, which this one's later forks do not inherit the pools from.
    printed = run_script(tmp_path, HEADER + textwrap.dedent(POOLS), timeout=380)
    tokens, table = json.loads(printed)
    assert [(code, Fix.of(fix)) for code, fix in table] == [("worker-hang", Fix.SPAWN)]
    assert tokens in ([], table)  # from 1.0, tokenizers survives a fork
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@needs_forking_check
def test_lines_for_a_library_that_does_not_see_a_mount_give_the_folders_samples(
    module, folder, serve_s3
):
    source = """
        import subprocess

        def read(path):
            return subprocess.check_output(["cat", path], text=True).splitlines()

        class Rows(Six):
            def __getitem__(self, i):
                path = f"{self.root}/rows.txt"
                #FIX
                return sample[i]
    """
    files = files_in(folder)
    server = serve_s3(folder.parent)
    root = lazyres.mount("s3://files", endpoint_url=server.url, cache="1MB")
    broken = module(pasted_into(source, "sample = read(path)", indent=8), HEADER)
    (finding,) = under_fork(broken.Rows(root=root)).findings
    user = module(pasted_into(source, example_in(finding.fix), indent=8), HEADER)
    assert under_fork(user.Rows(root=root)) == lazyres.Report([], [], ["fork"])
    assert epoch(loader(user.Rows(root=root), "forkserver", 1)) == ROWS
    assert files_in(folder) == files
