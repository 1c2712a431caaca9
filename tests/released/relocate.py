"""Moving a stored dataset together with its files. An adopted one knows their paths and inodes."""

import os
import pickletools
import struct
import zlib

STORED_FOLDER = "/stored"


def set_times(folder):
    for path in folder.rglob("*"):
        os.utime(path, (1_700_000_000,) * 2)


def stored_inodes(folder):
    """For each file's inode, the number that stands for it in the stored pickles."""
    paths = [path for path in folder.iterdir() if path.is_file()]
    return {path.stat().st_ino: 10**15 + zlib.crc32(path.name.encode()) for path in paths}


def relocated(data, old_folder, new_folder, inodes):
    """A protocol 2 pickle with another folder and other inodes, and all else as it is."""
    operations = list(pickletools.genops(data))
    ends = [start for _, _, start in operations[1:]] + [len(data)]
    parts = []
    for (opcode, argument, start), end in zip(operations, ends, strict=True):
        if opcode.name == "BINUNICODE" and argument.startswith(old_folder):
            text = argument.replace(old_folder, new_folder, 1).encode()
            parts.append(b"X" + struct.pack("<I", len(text)) + text)
        elif opcode.name in ("BININT", "BININT2", "LONG1") and argument in inodes:
            parts.append(b"\x8a\x08" + struct.pack("<q", inodes[argument]))
        else:
            parts.append(data[start:end])
    return b"".join(parts)
