"""What the clients of Google Cloud Storage, Azure and the Hub need beyond any fsspec filesystem."""

import asyncio
import os
import re
from typing import Any

import fsspec
from fsspec.asyn import sync

from lazyres.system.extras import require
from lazyres.system.private.fsspec import keep_clients_off_global_random

# For each protocol, its package and the extra that installs it.
_CLIENTS = {
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "az")),
    "hf": ("huggingface_hub", "hf"),
}
_GRPC_SWITCH = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"
_AZURE_FOLDER_MARKS = ("hdi_isfolder", "Hdi_isfolder", "is_directory")


def prepare_clients(url: str) -> None:
    """Import the clients that a protocol or a URL names, or say which extra to install."""
    for protocol in _CLIENTS.keys() & {re.sub("://.*", "", link) for link in url.split("::")}:
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except ImportError:
            require(*_CLIENTS[protocol])
            raise
        keep_clients_off_global_random()
        # gcsfs's default class asks for a bucket's type by gRPC. Once a process has done that, the
        # same call hangs in its forked workers. Users of zonal buckets need it, and set the switch.
        if kind.__module__.startswith("gcsfs.") and _GRPC_SWITCH not in os.environ:
            plain = require("gcsfs.core", "gs").GCSFileSystem
            fsspec.register_implementation(protocol, plain, clobber=True)


def azure_client(fs: Any) -> Any:
    """The Azure SDK's client below an adlfs filesystem, and None for any other filesystem."""
    return fs.service_client if type(fs).__module__.startswith("adlfs.") else None


def list_azure(fs: Any, folder: str) -> list[str]:
    """The paths of all blobs below "container/folder/".

    adlfs's `find` gives nothing where a blob has the folder's name or the container is missing,
    and gives the folder marker "a/" as the file "a".
    """
    container, _, prefix = folder.partition("/")

    async def paths() -> list[str]:
        client = fs.service_client.get_container_client(container)
        return [
            f"{container}/{blob.name}"
            async for blob in client.list_blobs(name_starts_with=prefix, include=["metadata"])
            if not any((blob.metadata or {}).get(mark) == "true" for mark in _AZURE_FOLDER_MARKS)
        ]

    return [path for path in sync(fs.loop, paths) if not path.endswith("/")]


def close_azure(fs: Any) -> None:
    """adlfs keeps its connections until the process ends."""
    asyncio.run_coroutine_threadsafe(fs.service_client.close(), fs.loop)
