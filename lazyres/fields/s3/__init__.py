"""S3: `s3_client`, and the tuned path that `object_store` and remote files read through."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

from lazyres.core.resource import LazyResource
from lazyres.core.shared import shared
from lazyres.fields.builtin import Argument, builtin_field, require
from lazyres.fields.s3.options import sharing_key

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

    from lazyres.fields.s3.bucket import Bucket


def s3_client(
    *,
    profile: Argument[str | None] = None,
    anonymous: Argument[bool] = False,
    **client_kwargs: Any,
) -> LazyResource[S3Client]:
    """A field whose value is a boto3 S3 client. `client_kwargs` go to `Session.client`.

    Its waits overlap under `Concurrent`, and a `get_object` body that breaks off is resumed.
    """
    return builtin_field(_open_client, profile=profile, anonymous=anonymous, **client_kwargs)


def _open_client(**options: Any) -> Generator[S3Client, None, None]:
    require("boto3", "s3")
    from lazyres.fields.s3.client import make_client

    with shared(("s3 client", sharing_key(options)), lambda: make_client(**options)) as client:
        yield client


@contextlib.contextmanager
def open_bucket(name: str, *, requester_pays: bool = False, **options: Any) -> Iterator[Bucket]:
    """This worker's reader for a bucket. `options` are those of `s3_client`."""
    options = {"profile": None, "anonymous": False, **options}
    with contextlib.contextmanager(_open_client)(**options) as client:
        from lazyres.fields.s3.bucket import Bucket

        key = ("s3 bucket", id(client), name, requester_pays)
        with shared(key, lambda: Bucket(client, name, requester_pays)) as bucket:
            yield bucket
