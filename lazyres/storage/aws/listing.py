"""Parsing a listing's entries in a tenth of the time that botocore takes for them."""

import re
from typing import Any

from lazyres.storage.aws.retries import OneAttempt, current_retries

# Keys come percent-encoded, so XML has nothing to escape in them.
_KEY, _ETAG = (re.compile(rf"<{tag}>([^<&\r]+)</{tag}>") for tag in ("Key", "ETag"))
_SIZE = re.compile(r"<Size>(\d+)</Size>")


def parse_entries_quickly(client: Any) -> None:
    """For the backend's own listings. A user's call gets all that botocore makes of an entry."""
    # With this wildcard it runs before botocore's check of a page, which parses all of it too.
    client.meta.events.register("before-parse.*.ListObjectsV2", _take_entries)


def _take_entries(
    response_dict: dict[str, Any],
    customized_response_dict: dict[str, Any],
    **_: Any,
) -> None:
    """botocore still parses the rest of the page, and all of one that is out of the ordinary."""
    if response_dict["status_code"] != 200 or not isinstance(current_retries.get(), OneAttempt):
        return
    body: bytes = response_dict["body"]
    start, stop = body.find(b"<Contents>"), body.rfind(b"</Contents>") + len(b"</Contents>")
    text = body[start:stop].decode("latin-1").replace("&quot;", '"').replace("&#34;", '"')
    keys, sizes, tags = _KEY.findall(text), _SIZE.findall(text), _ETAG.findall(text)
    count = text.count("</Contents><Contents>") + 1
    is_plain = text.isascii() and "<!" not in text and text.count("<Contents") == count
    if is_plain and len(keys) == len(sizes) == len(tags) == count:
        response_dict["body"] = body[:start] + body[stop:]
        customized_response_dict["Contents"] = [
            {"Key": key, "Size": int(size), "ETag": tag}
            for key, size, tag in zip(keys, sizes, tags, strict=True)
        ]
