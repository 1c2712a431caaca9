"""The contenders: one dataset over the same objects for each way of reading S3.

Each builds its client in the worker, since obstore and awscrt hang after use in the parent.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import boto3
import numpy as np
import obstore
import s3fs
from botocore.config import Config
from PIL import Image
from s3torchconnector import S3ClientConfig, S3MapDataset
from torch.utils.data import Dataset

import lazyres
from testbed.slow_s3 import Endpoint

BUCKET = "bucket"
IN_FLIGHT = 32


@dataclass
class Reader(Dataset[Any]):
    server: Endpoint
    objects: list[bytes]
    decode: bool

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: int) -> Any:
        return self.sample(index, self.read(str(index)))

    def read(self, key: str) -> bytes:
        raise NotImplementedError

    def sample(self, index: int, data: bytes) -> Any:
        if data != self.objects[index]:
            raise AssertionError(f"{type(self).__name__} read the wrong bytes for {index}")
        return np.array(Image.open(io.BytesIO(data)).resize((32, 32), 0)) if self.decode else index


class Store(Reader):
    store = lazyres.object_store(f"s3://{BUCKET}", endpoint_url=lambda s: s.server.url)

    def read(self, key: str) -> bytes:
        return self.store[key]


class Boto3(Reader):
    @functools.cached_property
    def s3(self) -> Any:
        config = Config(max_pool_connections=IN_FLIGHT)
        return boto3.Session().client("s3", endpoint_url=self.server.url, config=config)

    def read(self, key: str) -> bytes:
        return self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()


class Client(Boto3):
    s3 = lazyres.s3_client(endpoint_url=lambda s: s.server.url)


class OnThreads(Reader):
    @functools.cached_property
    def threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(IN_FLIGHT)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return list(self.threads.map(self.__getitem__, indices))


class Boto3Threads(OnThreads, Boto3):
    pass


class ObstoreThreads(OnThreads):
    @functools.cached_property
    def store(self) -> Any:
        return obstore.store.S3Store(BUCKET, endpoint=self.server.url)

    def read(self, key: str) -> bytes:
        return bytes(obstore.get(self.store, key).bytes())


class S3fsBatches(Reader):
    """s3fs at its best: a whole batch in one asynchronous call, with no HEAD requests."""

    @functools.cached_property
    def fs(self) -> Any:
        return s3fs.S3FileSystem(
            endpoint_url=self.server.url,
            config_kwargs={"max_pool_connections": IN_FLIGHT},
            max_concurrency=1,
            skip_instance_cache=True,
        )

    def __getitems__(self, indices: list[int]) -> list[Any]:
        paths, whole = [f"{BUCKET}/{index}" for index in indices], [None] * len(indices)
        return list(map(self.sample, indices, self.fs.cat_ranges(paths, whole, whole)))


def connector(server: Endpoint, objects: list[bytes], decode: bool) -> Any:
    check = Reader(server, objects, decode).sample
    return S3MapDataset.from_objects(
        [f"s3://{BUCKET}/{index}" for index in range(len(objects))],
        region="us-east-1",
        endpoint=server.url,
        transform=lambda item: check(int(item.key), item.read()),
        s3client_config=S3ClientConfig(force_path_style=True),
    )


def concurrent(kind: type[Reader]) -> Callable[..., Any]:
    return lambda *args: lazyres.Concurrent(kind(*args), IN_FLIGHT)
