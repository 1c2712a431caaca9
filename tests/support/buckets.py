"""Objects with known bytes, and a dataset that reads them through each S3 field."""

import random

import lazyres

ODD_KEYS = ["a b", "a+b", "a%20b", "100%", "q?x=1", "#1", "é/ü", "雪", "a&b=c", "~*'()", "x//y"]


def content(key, size=3000):
    return random.Random(key).randbytes(size)


def fill(root, count, size=3000):
    """Write `count` objects under `root/bucket/data/`, for `slow_s3`. Returns their keys."""
    (root / "bucket/data").mkdir(parents=True, exist_ok=True)
    keys = [f"{number:04}" for number in range(count)]
    for key in keys:
        (root / "bucket/data" / key).write_bytes(content(key, size))
    return keys


class Objects(lazyres.LazyDataset):
    def __init__(self, url, keys=(), bucket="bucket"):
        self.url = url
        self.keys = keys
        self.bucket = bucket

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        return self.read(self.keys[index])


class ByStore(Objects):
    s3 = lazyres.object_store(lambda self: f"s3://{self.bucket}/data", endpoint_url=lambda s: s.url)

    def read(self, key):
        return self.s3[key]


class ByClient(Objects):
    s3 = lazyres.s3_client(endpoint_url=lambda self: self.url)

    def read(self, key):
        return self.s3.get_object(Bucket=self.bucket, Key=f"data/{key}")["Body"].read()


class ByFilesystem(Objects):
    s3 = lazyres.filesystem("s3", endpoint_url=lambda self: self.url)

    def read(self, key):
        return self.s3.cat_file(f"{self.bucket}/data/{key}")
