"""Servers on loopback for the tests and the benchmarks."""

import os


def isolate_aws() -> None:
    """Give this process and its children dummy credentials, and none of the user's settings."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy-key-id",
        AWS_SECRET_ACCESS_KEY="dummy-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_ETAG_TIMEOUT="60",  # a shell may set one that is too long for Windows's sockets
        NO_PROXY="127.0.0.1,localhost",
    )
