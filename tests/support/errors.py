import dataclasses
import errno
import json
import os
import subprocess
import sys
import threading

from botocore.exceptions import ClientError
from torch.utils.data import Dataset

import lazyres


class Rich(Exception):
    def __init__(self, row, *, reason):
        super().__init__(f"row {row}: {reason}")
        self.row, self.lock, self.inner = row, threading.Lock(), KeyError("inner")


@dataclasses.dataclass(slots=True)
class InSlots(Exception):
    row: int


def made_at_run_time():
    kind = type("NoSuchKey", (ClientError,), {"__module__": f"only_in_{os.getpid()}"})
    return kind({"Error": {"Code": "NoSuchKey"}}, "GetObject")


def caught(function):
    try:
        function()
    except Exception as error:
        return error


ERRORS = [
    (lambda: KeyError(("a", 1)), KeyError, {"args": (("a", 1),)}),
    (lambda: caught(lambda: os.stat("/no/such")), FileNotFoundError, {"errno": errno.ENOENT}),
    (lambda: Rich(3, reason="bad"), Rich, {"row": 3}),
    (lambda: InSlots(4), InSlots, {"row": 4}),
    (made_at_run_time, ClientError, {"response": {"Error": {"Code": "NoSuchKey"}}}),
    (lambda: caught(b"\xff".decode), UnicodeDecodeError, {"object": b"\xff", "end": 1}),
    (lambda: caught(lambda: json.loads("[1,")), json.JSONDecodeError, {"pos": 3}),
    (lambda: subprocess.CalledProcessError(2, "x"), subprocess.CalledProcessError, {"cmd": "x"}),
]
if sys.version_info >= (3, 11):
    from builtins import ExceptionGroup

    ERRORS.append((lambda: ExceptionGroup("all", [Rich(1, reason="r")]), ExceptionGroup, {}))


class Plain(Dataset):
    def __len__(self):
        return len(ERRORS)

    def __getitem__(self, index):
        raise ERRORS[index][0]()


class Failing(lazyres.LazyMixin, Plain):
    pass


class Stopping(lazyres.LazyDataset):
    def __getitem__(self, index):
        return next(iter(()))
