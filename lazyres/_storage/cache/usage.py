"""The files that each source has in the folder of cached reads: measuring and removing them."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable

from lazyres._os.files import disk_space, open_descriptor, remove

BLOCK = 4096
#: How the stem of a whole file's copy ends.
COPY = "-copy"


@dataclasses.dataclass(slots=True)
class SourceFiles:
    """One source's files, as a scan of the folder found them."""

    #: Of its files, without their suffixes.
    path: str
    suffixes: list[str] = dataclasses.field(default_factory=list)
    disk_bytes: int = 0
    data_length: int = 0
    #: Of the `.jobs` file. It is equal in two scans unless the source was used between them.
    log_time_and_length: tuple[int, int] = (0, 0)

    def free(self, count: int) -> int:
        """Drop the newest entries, or else the whole source, for `count` bytes. Return those freed.

        The slots of the entries that are cut off stay, and are freed as reads meet them.
        """
        blocks = _whole_blocks(self.data_length)
        kept_blocks = blocks - _whole_blocks(count)
        if kept_blocks <= 0:
            self.remove()
            return self.disk_bytes
        with (
            contextlib.suppress(FileNotFoundError),
            open(f"{self.path}.data", "rb+", opener=open_descriptor) as file,
        ):
            length = file.seek(0, os.SEEK_END)  # another process may have cut it meanwhile
            file.truncate(min(length, kept_blocks * BLOCK))
        return (blocks - kept_blocks) * BLOCK

    def remove(self) -> None:
        # The data sorts first, so a job that finds the index gone never reopens the old data.
        for suffix in sorted(self.suffixes):
            with (
                contextlib.suppress(FileNotFoundError),
                open(self.path + suffix, "rb+", opener=open_descriptor) as file,
            ):
                remove(file.name)
                # Its space would stay taken while any process has it open. But a job that has
                # mapped a copy would crash, so that stays whole.
                if not self.path.endswith(COPY):
                    file.truncate(0)


def measure_sources(folder: str) -> Iterable[SourceFiles]:
    sources: dict[str, SourceFiles] = {}
    prefix = os.path.join(folder, "")
    for name in os.listdir(folder):
        # On Windows, `remove` gives the second suffix to a file that another process has open.
        if name.endswith((".claim", ".removed")):
            continue
        try:
            status = os.lstat(prefix + name)
        except FileNotFoundError:
            continue
        stem, dot, extension = name.partition(".")
        source = sources.get(stem)
        if source is None:
            source = SourceFiles(prefix + stem)
            sources[stem] = source
        source.suffixes.append(dot + extension)
        source.disk_bytes += size_on_disk(status)
        if extension == "data":
            source.data_length = status.st_size
        elif extension == "jobs":
            source.log_time_and_length = (status.st_mtime_ns, status.st_size)
    return sources.values()


def size_on_disk(status: os.stat_result) -> int:
    # Some file systems report blocks late, and an index's holes get filled. So the length counts.
    return max(_whole_blocks(status.st_size) * BLOCK, disk_space(status))


def _whole_blocks(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK
