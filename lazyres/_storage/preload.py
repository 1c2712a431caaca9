"""Loads boto3 in the training process once a forked worker has needed it.

A program that lists its bucket has done that already. In one whose keys come from a file, each
worker of each epoch would import boto3 and parse its models: 180 ms in the place of 40.
"""

import contextlib
import functools
import importlib
import mmap

from lazyres._os.private.botocore import load_s3_models

# Forked workers share this byte with their parent.
_has_opened_s3 = mmap.mmap(-1, 1)


def note_s3_opened() -> None:
    _has_opened_s3[0] = 1


def preload_for_workers() -> None:
    """Call this before workers are forked. It looks for no credentials, and sends nothing."""
    if _has_opened_s3[0]:
        _load_s3()


@functools.cache
def _load_s3() -> None:
    # The workers report whatever is wrong, such as a profile that does not exist.
    with contextlib.suppress(Exception):
        importlib.import_module("boto3.s3.inject")  # with boto3 and s3transfer
        load_s3_models()
