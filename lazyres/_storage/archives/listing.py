"""From an archive's members to the files that unpacking it would leave, with nothing outside it."""

import bisect
import functools
import itertools
import posixpath
from collections.abc import Iterable, Iterator

from lazyres._runtime.waits import gather
from lazyres._storage.archives.entries import (
    BROKEN_LINK,
    MAX_MEMBERS,
    STORED,
    Entry,
    Link,
    Member,
    too_many_members,
    unusable,
)
from lazyres._storage.archives.member import MemberFile
from lazyres._storage.file import File
from lazyres._storage.progress import Progress
from lazyres._storage.tree import listed_version

# As on Linux.
_MAX_LINKS_IN_A_ROW = 40
# Forty folders, each with two links to the next, would show a trillion files.
_MOST_GROWTH = 100
_MEMBERS_PER_REPORT = 64


def list_files(
    archive: File, tag: str, members: Iterable[Member], progress: Progress
) -> dict[str, str]:
    """For each file's path, such as "/train/7.jpg", its `Entry.listed` with the archive's `tag`."""
    files: dict[str, str] = {}
    links: dict[str, str] = {}
    replaced = []
    for count, (name, member) in enumerate(members, 1):
        if count % _MEMBERS_PER_REPORT == 0:
            progress.add(_MEMBERS_PER_REPORT)
            if count > MAX_MEMBERS:
                raise too_many_members(archive)
        path = _path_of(name)
        if isinstance(member, Entry):
            listed = member.listed(tag)
        elif member.is_hard:
            target = _path_of(member.target)
            listed = files.get(target) or _broken_link(tag)
            if target in links:
                member = Link(links[target], is_hard=False)
        if path in files:  # the last of a name wins, as in unpacking
            replaced.append((path, files.pop(path)))
        if isinstance(member, Link) and not member.is_hard:
            links[path] = member.target
        else:
            files[path] = listed
            links.pop(path, None)

    # Damage to a name in a zip's directory must not pass for a later version of another member.
    gather([functools.partial(_check_header, archive, *member) for member in replaced])
    _remove_folder_markers(archive, files, links)
    if links:
        files |= _Links(archive, tag, files, links).follow_all()
    return files


def _path_of(name: str) -> str:
    """A leading "/" or ".." is dropped, as `tar` and `unzip` drop it."""
    path = f"/{name}"
    if "/." in path or "//" in path or "\0" in path or path[-1] == "/":
        path = posixpath.normpath("/" + name.partition("\0")[0].lstrip("/"))
        return path.rstrip("/")
    return path


def _check_header(archive: File, path: str, listed: str) -> None:
    version = listed_version(listed)
    assert version is not None
    entry = Entry.of(version)
    if entry.method >= STORED:  # a tar's headers have checksums, which the scan has verified
        MemberFile(archive, path[1:], entry, version).check_header()


def _remove_folder_markers(archive: File, files: dict[str, str], links: dict[str, str]) -> None:
    """Some tools store the folder "a" as an empty file "a". One with data is an error."""
    folders = {path.rpartition("/")[0] for path in itertools.chain(files, links)} | {""}
    unchecked = list(folders)
    while unchecked:
        folder = unchecked.pop()
        if folder in links or not files.pop(folder, "0 ").startswith("0 "):
            problem = f"{folder[1:]!r} is both a file and a folder. Pack it again without one"
            raise unusable(archive, problem)
        parent = folder.rpartition("/")[0]
        if parent not in folders:
            folders.add(parent)
            unchecked.append(parent)


def _broken_link(tag: str) -> str:
    """It is listed, so that no data is missed in silence. It has a size, so that it gets read."""
    return Entry(1, BROKEN_LINK, 0, 0, 0, 0).listed(tag)


class _Links:
    """Symbolic links. One to a file becomes that file, and one to a folder all the files in it."""

    def __init__(
        self, archive: File, tag: str, files: dict[str, str], targets: dict[str, str]
    ) -> None:
        self._archive = archive
        self._tag = tag
        self._files = files
        self._targets = targets
        self._paths = sorted([*files, *targets])
        self._steps_left = min(_MOST_GROWTH * len(self._paths), MAX_MEMBERS - len(files))

    def follow_all(self) -> dict[str, str]:
        found: dict[str, str] = {}
        # A path to show, the member that it stands for, and the links to folders that led there.
        work: list[tuple[str, str, tuple[str, ...]]] = [(link, link, ()) for link in self._targets]
        while work:
            shown, member, way = work.pop()
            target = self._resolve(member)
            if target is not None and target in self._files:
                found[shown] = self._files[target]
                continue
            inside = [] if target is None else list(self._below(target))
            way = (*way, member)
            if target is None or not inside:
                found[shown] = _broken_link(self._tag)
            elif not any(link.startswith(f"{target}/") for link in way):  # or it would never end
                work += [(shown + path.removeprefix(target), path, way) for path in inside]
            self._steps_left -= len(inside)
            if self._steps_left < 0:
                problem = f"its links make it over {_MOST_GROWTH} times as large. Unpack it"
                raise unusable(self._archive, problem)
        return found

    def _resolve(self, path: str) -> str | None:
        """The path without links. None if it leaves the archive, or runs in a circle."""
        real = ""
        steps = path.split("/")[::-1]
        followed = 0
        while steps:
            step = steps.pop()
            target = self._targets.get(f"{real}/{step}")
            if target is not None:
                followed += 1
                if target.startswith("/") or followed > _MAX_LINKS_IN_A_ROW:
                    return None
                steps += target.split("/")[::-1]
            elif step == "..":
                if not real:
                    return None
                real = real.rpartition("/")[0]
            elif step not in ("", "."):
                real = f"{real}/{step}"
        return real

    def _below(self, folder: str) -> Iterator[str]:
        position = bisect.bisect_left(self._paths, f"{folder}/")
        while position < len(self._paths) and self._paths[position].startswith(f"{folder}/"):
            yield self._paths[position]
            position += 1
