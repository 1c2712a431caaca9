"""One epoch over a bucket under some engine: job.py ENGINE FOLDER.

FOLDER holds the bucket. Each process writes there what it received, as lines of `name key sha256`.
"""

import fcntl
import hashlib
import os
import socket
import struct
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import lazyres
from testbed import slow_s3

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Objects(lazyres.LazyDataset):
    store = lazyres.object_store("s3://bucket/data", endpoint_url=lambda self: self.endpoint)

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.keys = list(self.store)

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        data = bytearray(self.store[self.keys[index]])
        return int(self.keys[index]), torch.frombuffer(data, dtype=torch.uint8)


class Stream(lazyres.LazyMixin, IterableDataset):
    def __init__(self, objects, rank, world_size):
        self.objects, self.rank, self.world_size = objects, rank, world_size

    def __iter__(self):
        mine = lazyres.shard(range(len(self.objects)), rank=self.rank, world_size=self.world_size)
        return map(self.objects.__getitem__, mine)


def record(folder, name, batches):
    with open(Path(folder, f"{os.getpid()}.txt"), "a") as file:
        for keys, rows in batches:
            for key, row in zip(keys.tolist(), rows, strict=True):
                print(name, key, hashlib.sha256(row.numpy()).hexdigest(), file=file)


def torchrun(objects, folder):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3000, 1))
    sampler, concurrent = DistributedSampler(objects), lazyres.Concurrent(objects)
    loaders = {
        "stock": DataLoader(concurrent, 4, sampler=sampler, num_workers=2),
        "lazyres": lazyres.DataLoader(concurrent, 1, sampler=sampler, num_workers=2),
        "stream": DataLoader(Stream(objects, dist.get_rank(), 2), 4, num_workers=2),
    }
    for name, loader in loaders.items():
        for batch in loader:
            model(batch[1].float()).sum().backward()
            record(folder, name, [batch])
    dist.destroy_process_group()


def lightning(objects, folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.name, self.layer = name, torch.nn.Linear(3000, 1)

        def training_step(self, batch, _):
            record(folder, self.name, [batch])
            return self.layer(batch[1].float()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    lightning.seed_everything(0, workers=True)
    for name, kind in {"stock": DataLoader, "lazyres": lazyres.DataLoader}.items():
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
        )
        trainer.fit(Model(name), kind(lazyres.Concurrent(objects), 4, shuffle=True, num_workers=2))


def accelerate(objects, folder):
    from accelerate import Accelerator

    accelerator, concurrent = Accelerator(cpu=True), lazyres.Concurrent(objects)
    assert accelerator.num_processes == 2
    loaders = {
        "stock": DataLoader(concurrent, 4, shuffle=True, num_workers=2),
        "lazyres": lazyres.DataLoader(concurrent, 4, shuffle=True, num_workers=2),
        "stream": DataLoader(Stream(objects, 0, 1), 4, num_workers=2),
    }
    for name, loader in loaders.items():
        record(folder, name, accelerator.prepare(loader))
    accelerator.end_training()


def ray(objects, folder):
    import ray

    @ray.remote
    def task(dataset, part):
        indices = range(part, len(dataset), 2)
        for name, kind in {"stock": DataLoader, "lazyres": lazyres.DataLoader}.items():
            record(folder, name, kind(dataset, 4, sampler=indices, num_workers=2))

    ray.init(
        num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8
    )
    try:
        ray.get([task.remote(lazyres.Concurrent(objects), part) for part in range(2)])
    finally:
        ray.shutdown()


def torchdata(objects, folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    for name, dataset, shuffle in [
        ("stock", lazyres.Concurrent(objects), True),
        ("stream", Stream(objects, 0, 1), False),
    ]:
        first, second = (StatefulDataLoader(dataset, 4, shuffle, num_workers=2) for _ in range(2))
        batches = iter(first)
        record(folder, name, [next(batches) for _ in range(5)])
        second.load_state_dict(first.state_dict())  # as after a restart in mid-epoch
        record(folder, name, second)


if __name__ == "__main__":
    engine, folder = sys.argv[1:]
    if engine == "ray":  # in a new network namespace, whose loopback starts out down
        with socket.socket() as sock:
            fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with slow_s3.running(folder, delay_ms=2, faults={"503": 0.05, "truncate": 0.05}) as server:
        globals()[engine](Objects(server.url), folder)
