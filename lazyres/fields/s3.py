"""`s3_client`: a boto3 client of this worker's own."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from lazyres.core.resource import LazyResource
from lazyres.fields.builtin import Argument, builtin_field
from lazyres.system.extras import require

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


def s3_client(
    *,
    profile: Argument[str | None] = None,
    anonymous: Argument[bool] = False,
    **client_kwargs: Any,
) -> LazyResource[S3Client]:
    """A field whose value is a boto3 S3 client. `client_kwargs` go to `Session.client`.

        s3 = lazyres.s3_client(region_name="eu-west-1")

    Its waits overlap under `Concurrent`, and a `get_object` body that breaks off is resumed.
    `profile` names an AWS profile. With `anonymous`, requests are not signed, as for a public
    bucket.
    """
    return builtin_field(_open_client, profile=profile, anonymous=anonymous, **client_kwargs)


def _open_client(**options: Any) -> Generator[S3Client, None, None]:
    require("boto3", "s3")
    from lazyres.storage.aws.session import open_session

    with open_session(options) as session:
        yield session.client
