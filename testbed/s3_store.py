"""What S3 answers to reads, over a folder of buckets. Signatures are ignored."""

from __future__ import annotations

import base64
import bisect
import functools
import hashlib
import itertools
import os
import random
import re
from email.utils import formatdate, parsedate_to_datetime
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import anycrc

CRCS = {"crc32": ("CRC32", 4), "crc32c": ("CRC32C", 4), "crc64nvme": ("CRC64-NVME", 8)}
CHECKSUMS = (*CRCS, "sha1", "sha256")
# A bucket called `generated-SHAPE-N` lists N keys of that shape, with no files behind them.
GENERATED = "generated-"

Reply = tuple[int, dict[str, str], bytes | memoryview]


def error(status: int, code: str) -> Reply:
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return (
        status,
        {"Content-Type": "application/xml", "Transfer-Encoding": "chunked"},
        body.encode(),
    )


def generated_keys(shape: str, count: int) -> list[str]:
    """Sorted. "folders" are named as ImageNet's are, with 1,300 files each. "classes" has 1,000.

    In "markers", each folder has one file, and an empty object with the folder's own name.
    """
    draws = random.Random(0)
    if shape == "flat":
        return [f"{number:08}.jpg" for number in range(count)]
    if shape == "markers":
        return [f"{number:08}{end}" for number in range(count // 2) for end in ("", "/0.jpg")]
    if shape == "hashes":
        return sorted(f"{draws.getrandbits(128):032x}.jpg" for _ in range(count))
    each = count // 1000 if shape == "classes" else 1300
    folders = draws.sample(range(1_400_000, 15_000_000), count // each + 1)
    files = ((f, number) for f in folders for number in draws.sample(range(60_000), each))
    return sorted(f"train/n{f:08}/n{f:08}_{n}.JPEG" for f, n in itertools.islice(files, count))


def etag(stat: os.stat_result) -> str:
    return f'"{stat.st_mtime_ns:016x}{stat.st_size:016x}"'


http_date = functools.lru_cache(functools.partial(formatdate, usegmt=True))


@functools.lru_cache(maxsize=4)
def content(path: str, version: str) -> bytes:
    """Of a large object. Reading it for each range would hold up every other answer."""
    return Path(path).read_bytes()


@functools.lru_cache(maxsize=1 << 16)
def checksum(algorithm: str, path: str, version: str) -> str:
    """Computed once for each version, as S3 does at the upload."""
    data = Path(path).read_bytes()
    if algorithm in CRCS:
        model, size = CRCS[algorithm]
        digest = anycrc.Model(model).calc(data).to_bytes(size, "big")
    else:
        digest = hashlib.new(algorithm, data).digest()
    return base64.b64encode(digest).decode()


def unmet_condition(headers: dict[str, str], tag: str, modified: int) -> int | None:
    """412 or 304. A condition on the ETag overrides its counterpart on the time."""

    def names_it(header: str) -> bool:
        return any(t.strip(' "') in ("*", tag.strip('"')) for t in headers[header].split(","))

    def is_newer(header: str) -> bool:
        return modified > parsedate_to_datetime(headers[header]).timestamp()

    if "if-match" in headers:
        if not names_it("if-match"):
            return 412
    elif "if-unmodified-since" in headers and is_newer("if-unmodified-since"):
        return 412
    if "if-none-match" in headers:
        return 304 if names_it("if-none-match") else None
    return 304 if "if-modified-since" in headers and not is_newer("if-modified-since") else None


def index_page(folder: Path) -> Reply:
    """As Apache shows a folder, with links to its parent and to another order."""
    names = [quote(entry.name) + "/" * entry.is_dir() for entry in os.scandir(folder)]
    links = "".join(f'<a href="{name}">{name}</a>' for name in ["../", "?C=N;O=D", *names])
    return 200, {"Content-Type": "text/html"}, links.encode()


class Store:
    """S3's read operations over a folder. A bucket's keys are listed once."""

    def __init__(self, root: Path, region: str | None, algorithm: str, indexes: bool) -> None:
        self.root, self.region = root.resolve(), region
        self.algorithm, self.indexes = algorithm, indexes
        self.keys: dict[str, list[str]] = {}

    def answer(self, target: str, headers: dict[str, str], head: bool) -> Reply:
        if self.region and f"/{self.region}/s3/" not in headers.get("authorization", ""):
            status, out, body = error(301, "PermanentRedirect")
            return status, {**out, "x-amz-bucket-region": self.region}, body
        url = urlsplit(target)
        bucket, _, key = unquote(url.path).lstrip("/").partition("/")
        # Strings, not pathlib: the server shares the cores with the clients that it measures.
        folder = f"{self.root}/{bucket}"
        if bucket.startswith(GENERATED) and bucket not in self.keys:
            _, shape, count = bucket.split("-")
            self.keys[bucket] = generated_keys(shape, int(count))
        if bucket in ("", ".", "..") or not (bucket in self.keys or os.path.isdir(folder)):
            return error(404, "NoSuchBucket")
        asks_for_index = self.indexes and url.path.endswith("/") and not url.query
        if asks_for_index and os.path.isdir(f"{folder}/{key}"):
            return index_page(Path(folder, key))
        if not key:
            return self.listing(bucket, dict(parse_qsl(url.query)))
        return self.read(f"{folder}/{key}", headers, head)

    def read(self, path: str, headers: dict[str, str], head: bool) -> Reply:
        if ".." in path.split("/") or not os.path.isfile(path):
            return error(404, "NoSuchKey")
        stat = os.stat(path)
        tag, size = etag(stat), stat.st_size
        out = {
            "ETag": tag,
            "Accept-Ranges": "bytes",
            "Last-Modified": http_date(int(stat.st_mtime)),
        }
        if unmet := unmet_condition(headers, tag, int(stat.st_mtime)):
            return (304, out, b"") if unmet == 304 else error(412, "PreconditionFailed")
        status, start, stop = 200, 0, size
        if span := re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("range", "")):
            first, last = span.groups()
            start = int(first) if first else max(size - int(last), 0)
            stop = min(int(last) + 1, size) if first and last else size
            if start >= size:
                return error(416, "InvalidRange")
            status = 206
            out["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        elif headers.get("x-amz-checksum-mode") == "ENABLED":
            out[f"x-amz-checksum-{self.algorithm}"] = checksum(self.algorithm, path, tag)
            out["x-amz-checksum-type"] = "FULL_OBJECT"
        out["Content-Length"] = str(stop - start)
        if head:
            return status, out, b""
        if stop - start > 4 << 20 and size <= 512 << 20:
            return status, out, memoryview(content(path, tag))[start:stop]
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            return status, out, file.read(stop - start)

    def listing(self, bucket: str, query: dict[str, str]) -> Reply:
        base = self.root / bucket
        if bucket not in self.keys:
            files = (p for p in base.rglob("*") if p.is_file())
            self.keys[bucket] = sorted(p.relative_to(base).as_posix() for p in files)
        keys = self.keys[bucket]
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        after = (
            unquote(query.get("continuation-token", ""))
            or query.get("start-after")
            or query.get("marker", "")
        )
        limit = min(int(query.get("max-keys", 1000)), 1000)
        encoded = query.get("encoding-type") == "url"
        show = quote if encoded else escape

        stand_in = os.stat(__file__) if bucket.startswith(GENERATED) else None
        rows: list[str] = []
        last, truncated = "", False
        for index in range(bisect.bisect_left(keys, max(prefix, after)), len(keys)):
            key = keys[index]
            if not key.startswith(prefix):
                break
            cut = key.find(delimiter, len(prefix)) if delimiter else -1
            name = key[: cut + len(delimiter)] if cut >= 0 else key
            if name <= after or name == last:
                continue
            if len(rows) == limit:
                truncated = True
                break
            last = name
            if cut >= 0:
                rows.append(f"<CommonPrefixes><Prefix>{show(name)}</Prefix></CommonPrefixes>")
            else:
                stat = stand_in or os.stat(base / key)
                is_marker = stand_in is not None and "." not in key
                size = 0 if is_marker else stat.st_size
                rows.append(
                    f"<Contents><Key>{show(key)}</Key><ETag>{etag(stat)}</ETag>"
                    f"<Size>{size}</Size>"
                    "<LastModified>2020-01-01T00:00:00.000Z</LastModified>"
                    "<StorageClass>STANDARD</StorageClass></Contents>"
                )
        more = (
            f"<NextContinuationToken>{quote(last)}</NextContinuationToken>"
            f"<NextMarker>{show(last)}</NextMarker>"
        )
        body = (
            f"<ListBucketResult><Name>{escape(bucket)}</Name><Prefix>{show(prefix)}</Prefix>"
            f"<KeyCount>{len(rows)}</KeyCount><MaxKeys>{limit}</MaxKeys>"
            + ("<EncodingType>url</EncodingType>" if encoded else "")
            + f"<IsTruncated>{str(truncated).lower()}</IsTruncated>"
            + (more if truncated else "")
            + "".join(rows)
            + "</ListBucketResult>"
        )
        return 200, {"Content-Type": "application/xml"}, body.encode()
