"""The backend of a local folder whose archives are shown as folders."""

from lazyres._storage.archives.names import is_archive_name
from lazyres._storage.backend import Version
from lazyres._storage.file import LocalFile
from lazyres._storage.folder import FolderBackend


class FolderOfArchives(FolderBackend):
    """An index outlasts the job, so an archive has the more careful version of a `LocalFile`."""

    def stat(self, key: str, timeout: float | None) -> Version:
        version = super().stat(key, timeout)
        if not is_archive_name(key):
            return version
        with LocalFile.at(self._root + key) as file:
            return file.version

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        return (old.size, old.tag) == (new.size, new.tag)
