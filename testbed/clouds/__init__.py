"""Stand-ins for Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub.

Each has one bucket, and answers read requests as its service is documented to: with its page size,
headers, errors and checks of credentials. The service's own Python client can read each of them.
"""

import os

from testbed.clouds.azure import Azure
from testbed.clouds.google import Google
from testbed.clouds.hub import Hub

__all__ = ["Azure", "Google", "Hub", "isolate_clouds"]


def isolate_clouds() -> None:
    """Keep the clients, in this process and its children, from asking any other host.

    On Google's machines gcsfs's telemetry asks the metadata server, even with `token="anon"`. The
    Hub's fetches a list from huggingface.co, whatever the endpoint. Call this before their import.
    """
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GCSFS_", "HF_"))]:
        del os.environ[name]
    os.environ.update(
        GCSFS_NO_TELEMETRY="1",
        NO_GCE_CHECK="true",
        HF_HUB_DISABLE_TELEMETRY="1",
        NO_PROXY="127.0.0.1,localhost",
    )
