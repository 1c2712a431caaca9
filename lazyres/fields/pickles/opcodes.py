"""What can be told about a pickle without loading it."""

import contextlib
import os
import pickle
import pickletools
import re
from typing import Any

# A protocol number. Before protocol 2: a dict, or else a list or a class with its memo entry.
_START = re.compile(rb"\x80[\x02-\x05](?!\0)|\}\S|(\([dl]|\]|c[\w.]+\n\w+\n)[pq]")
_ARGUMENTS = {opcode.code.encode("latin1"): opcode.arg for opcode in pickletools.opcodes}
_LENGTH_BYTES = {pickletools.TAKEN_FROM_ARGUMENT4U: 4, pickletools.TAKEN_FROM_ARGUMENT8U: 8}
_MAX_STEPS = 200_000  # a fifth of a second. From protocol 4 on, a step covers a frame of 64 KiB.


def starts_like_pickle(data: bytes) -> bool:
    """Stricter than parsing: nearly every letter is an opcode, so much text parses for a while."""
    return bool(_START.match(data))


def skip_pickle(file: Any) -> bool:
    """Move to the end of the file's first pickle. False if it has none that is quickly found."""
    file.seek(0)
    with contextlib.suppress(KeyError, ValueError, OverflowError, OSError, EOFError):
        for _ in range(_MAX_STEPS):
            code = file.read(1)
            if code == pickle.STOP:
                return True
            if code == pickle.FRAME:
                file.seek(int.from_bytes(file.read(8), "little") - 1, os.SEEK_CUR)
                last, following = file.read(1), file.read(1)
                file.seek(-len(following), os.SEEK_CUR)
                if last == pickle.STOP and following in (b"", pickle.PROTO):
                    return True
            elif (argument := _ARGUMENTS[code]) and argument.n in _LENGTH_BYTES:
                length = file.read(_LENGTH_BYTES[argument.n])
                file.seek(int.from_bytes(length, "little"), os.SEEK_CUR)
            elif argument:
                argument.reader(file)
    return False
