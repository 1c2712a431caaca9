"""The five failures that lazyres exists for: first the plain code, then the fix."""

import os
import pickle
import tracemalloc
import urllib.error

import boto3
import numpy as np
import psutil
import pytest
import torch
from botocore.exceptions import ClientError

import lazyres
from testbed import gunicorn
from testbed.minio import free_port
from tests.support import (
    LINUX,
    WINDOWS,
    epoch,
    linux_only,
    loader,
    needs_fork,
    posix_only,
    run_script,
)
from tests.support.buckets import ByClient, content, fill

pytestmark = pytest.mark.programs


class SharedClient(torch.utils.data.Dataset):
    def __init__(self, url):
        self.s3 = boto3.Session().client("s3", endpoint_url=url)

    def __getitem__(self, key):
        if key == "refused":
            self.s3.delete_object(Bucket="bucket", Key=key)
        return self.s3.get_object(Bucket="bucket", Key=f"data/{key}")["Body"].read()


@needs_fork
def test_1_boto3_client_shared_through_fork(tmp_path, serve_s3):
    keys, server = fill(tmp_path, 64), serve_s3(tmp_path, delay_ms=1)

    # Which worker gets which answer is a race. That they all use the parent's socket is not.
    plain = SharedClient(server.url)
    plain[keys[0]]
    before = server.stats()["connections"]
    for _ in range(3):
        epoch(loader(plain, workers=1, sampler=keys[:1]))
    assert server.stats()["connections"] == before + 1, "only this question opened a connection"
    with pytest.raises(RuntimeError) as mangled:  # not a ClientError, and no `.response`
        epoch(loader(plain, workers=1, sampler=["refused"]))
    assert not hasattr(mangled.value, "response")

    fixed = ByClient(server.url, keys)
    fixed[0]
    before = server.stats()["connections"]
    assert epoch(loader(fixed, workers=3)) == list(map(content, keys))
    assert server.stats()["connections"] == before + 3 + 1
    with pytest.raises(ClientError) as faithful:
        epoch(loader(ByClient(server.url, ["gone"])))
    assert faithful.value.response["Error"]["Code"] == "NoSuchKey"


def private_bytes():
    """Only Linux tells mapped files from a process's own memory. Python and NumPy count theirs."""
    if not LINUX:
        return tracemalloc.get_traced_memory()[0]
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Table(lazyres.LazyDataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 1

    def __getitem__(self, index):
        tracemalloc.start()
        before = private_bytes()
        total = sum(self.table[key][0] for key in range(5000))
        return total, private_bytes() - before


class CopiedTable(Table):
    table = lazyres.LazyResource(lambda self: pickle.loads(self.path.read_bytes()))


class MappedTable(Table):
    table = lazyres.pickle_dict(lambda self: self.path)


def test_2_pickled_dict_copied_by_every_worker(tmp_path):
    path = tmp_path / "table.pkl"
    path.write_bytes(pickle.dumps({key: np.full(1000, key) for key in range(5000)}))
    # Not forked from this process, whose freed memory the copy could reuse unseen.
    (copied,) = epoch(loader(CopiedTable(path), "forkserver", workers=1))
    (mapped,) = epoch(loader(MappedTable(path), "forkserver", workers=1))
    assert copied[0] == mapped[0] == sum(range(5000))
    assert mapped[1] < path.stat().st_size / 2 < copied[1]


RPC = """
import os, sys, torch, lazyres
import torch.distributed.rpc as rpc

class Features:
    def row(self, index):
        return torch.full((4,), index)

class Plain:
    def __init__(self, ref):
        self.ref = ref
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return self.ref.rpc_sync().row(index)

class Fixed(Plain):
    ref = lazyres.torch_rref()
    def __getitem__(self, index):
        return self.ref.row(index)

def rows(dataset, timeout):
    loader = torch.utils.data.DataLoader(
        dataset, 4, num_workers=2, timeout=timeout, multiprocessing_context="fork")
    return torch.cat(list(loader))[:, 0].tolist()

def main(rank):
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2)
    if rank == 0:
        ref = rpc.remote("rank1", Features)
        print(rows(Fixed(ref), 60) == list(range(16)))
        try:
            rows(Plain(ref), 2)
        except RuntimeError as error:
            print("failed:", str(error).splitlines()[0])
    rpc.shutdown()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


@linux_only("torch RPC on the interface lo")
def test_3_rref_in_a_forked_worker(tmp_path):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    loopback = {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    fixed, plain = run_script(tmp_path, RPC, env={**group, **loopback}).splitlines()
    assert (fixed, plain.startswith("failed:")) == ("True", True)


class Config:
    def __init__(self, **values):
        self.__dict__.update(values)

    def __getattr__(self, name):
        return None


class FixedConfig(Config):
    def __getattr__(self, name):
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)


class Scaled(torch.utils.data.Dataset):
    def __init__(self, cfg):
        self.cfg = cfg

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index * self.cfg.scale])


def ddp_job(rank, folder):
    if not WINDOWS:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if LINUX else "lo0"
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    outcomes = []
    for config in (Config, FixedConfig):
        dataset, seen = Scaled(config(scale=2.0)), []
        sampler = torch.utils.data.DistributedSampler(dataset)
        try:
            pickle.loads(
                pickle.dumps(dataset)
            )  # as a spawned worker would, which then dies unheard
            # Under mp.spawn, workers are spawned too.
            for batch in torch.utils.data.DataLoader(dataset, 2, sampler=sampler, num_workers=1):
                model(batch).sum().backward()
                seen += batch.flatten().tolist()
            outcomes.append(seen)
        except TypeError as error:
            outcomes.append(str(error))
    (folder / str(rank)).write_bytes(pickle.dumps(outcomes))
    torch.distributed.destroy_process_group()


def test_4_config_whose_getattr_returns_none(tmp_path):
    torch.multiprocessing.spawn(ddp_job, (tmp_path,), nprocs=2)
    plain, fixed = zip(*(pickle.loads((tmp_path / r).read_bytes()) for r in "01"), strict=True)
    assert plain == ("'NoneType' object is not callable",) * 2
    assert sorted(fixed[0] + fixed[1]) == [2.0 * index for index in range(8)]

    (finding,) = lazyres.check(Scaled(Config(scale=2.0)), start_methods=[]).findings
    assert (finding.code, finding.path) == ("unpicklable", "dataset.cfg")
    assert "AttributeError" in finding.fix
    assert lazyres.check(Scaled(FixedConfig(scale=2.0)), start_methods=[]).ok


@posix_only("gunicorn")
def test_5_dataloader_inside_gunicorn_with_gevent():
    with gunicorn.running("gevent") as post:
        assert [post("lazyres") for _ in range(20)] == [gunicorn.SCORES] * 20
        with pytest.raises(urllib.error.HTTPError) as failed:  # noqa: PT012
            for _ in range(20):  # a race, which the plain code loses about every other time
                post("stock")
        assert b"BlockingIOError" in failed.value.read()
