"""What a zip or a tar says about each member, and the errors for an archive that is unusable."""

import errno
from typing import NamedTuple, TypeAlias

from lazyres._storage.backend import Version
from lazyres._storage.file import File

#: ImageNet-21k has 14 million pictures. Indexing takes about 300 bytes of memory for each member.
MAX_MEMBERS = 20_000_000

#: The methods of members. Any other is the number of a zip's compression.
STORED = 0
IN_TAR = -1
SPARSE = -2
BROKEN_LINK = -3


class Entry(NamedTuple):
    """Where a member lies, and how to check it."""

    size: int
    method: int
    #: Where its header starts. In a tar that is the last block before the data.
    offset: int
    #: The bytes that it takes besides its data, as far as the archive's list tells.
    overhead: int
    packed_size: int
    #: The CRC of its name in a zip, and of its header in a tar.
    header_crc: int
    #: A zip member's CRC.
    crc: int = 0
    #: A sparse member's pieces as "START+LENGTH,...". All other bytes are zeros.
    pieces: str = ""

    def listed(self, archive_tag: str) -> str:
        """The entry as an index has it: "SIZE TAG", which is the member's version too."""
        size, method, offset, overhead, packed_size, header_crc, crc, pieces = self
        return (
            f"{size} {archive_tag} {method} {offset} {overhead} {packed_size} "
            f"{header_crc} {crc} {pieces}"
        )

    @classmethod
    def of(cls, version: Version) -> "Entry":
        _, *numbers, pieces = version.tag.split(" ")
        return cls._make([version.size, *map(int, numbers), pieces])


class Link(NamedTuple):
    target: str
    #: A hard link names an earlier member from the archive's root, and a symbolic one any path.
    is_hard: bool


#: A member's name as the archive spells it, and what it is.
Member: TypeAlias = tuple[str, Entry | Link]


def unusable(archive: File, problem: str) -> OSError:
    """EIO tells `max_failures` that this is no single bad sample."""
    return OSError(errno.EIO, f"Cannot open the archive {archive.name}: {problem}.")


def damaged(archive: File, problem: str) -> OSError:
    return unusable(archive, f"{problem}. It is cut off or damaged: copy or download it again")


def too_many_members(archive: File) -> OSError:
    return unusable(archive, f"it has more than {MAX_MEMBERS:,} members. Split it")
