"""Which conversion each machine uses for a source.

Nodes often share a cache folder, yet have different files at one path, even with equal inodes. So a
file's version means something only on its own machine, and each machine keeps a small record of the
version that it last saw. Machines whose records state the same content share a conversion.
"""

import contextlib
import hashlib
import json
import os
import socket
import time
from pathlib import Path
from typing import NamedTuple

from lazyres.storage.cache_folder import atomic_write
from lazyres.system import files

# Containers get a new host name for each run, so a record that nobody has used must not last.
_EXPIRY_SECONDS = 30 * 86400


class MachineRecord(NamedTuple):
    version: str
    #: Equal only for equal bytes, on whichever machine. Empty if it is not known.
    content: str
    #: The conversion's file name, and the text whose digest is in its header.
    file_name: str
    made_from: str
    #: Whether the source goes on after the pickle that was converted. Only old records say so.
    has_more: bool = False
    #: The classes and functions in the source that need trust. None in a record from before trust.
    code: list[str] | None = None


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()


class MachineRecords:
    """The records of one source. The names of all its files start with `stem`."""

    def __init__(self, folder: Path, identity: str) -> None:
        self.folder, self.stem = folder, digest(identity).hex()[:32]
        self.machine = digest(socket.gethostname()).hex()[:16]
        self._own = folder / f"{self.stem}.{self.machine}.json"

    def own(self) -> MachineRecord | None:
        with contextlib.suppress(OSError):
            os.utime(self._own)
        return _read(self._own)

    def all(self) -> dict[Path, MachineRecord]:
        paths = self.folder.glob(f"{self.stem}.*.json")
        return {path: record for path in paths if (record := _read(path))}

    def keep(self, record: MachineRecord) -> None:
        """Make this the machine's record, and delete the conversions that none names any longer."""
        with contextlib.suppress(OSError):  # a read-only folder's conversions can still be used
            before = self.all()
            with atomic_write(self._own) as temporary:
                temporary.write_text(json.dumps(record))
            for path in before:
                if time.time() - path.stat().st_mtime > _EXPIRY_SECONDS:
                    path.unlink()
            in_use = {kept.file_name for kept in (record, *self.all().values())}
            unrecorded = f"{self.stem}.lazydict"  # as lazyres 0.1.0 named it
            for file_name in {unrecorded, *(old.file_name for old in before.values())} - in_use:
                with contextlib.suppress(FileNotFoundError):
                    files.remove(self.folder / file_name)


def _read(path: Path) -> MachineRecord | None:
    try:
        with open(path, "rb", opener=files.open_descriptor) as file:
            return MachineRecord(*json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return None
