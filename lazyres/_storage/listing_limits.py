"""Telling a listing that has no end from one that is only long."""

from lazyres._os.memory import memory_limit
from lazyres._storage.backend import Backend, Page, TreeBackend

_MAX_REPEATED_PAGES = 100
# A bucket answers with an empty page after it has passed over a thousand deleted keys or more.
_MAX_EMPTY_PAGES_IN_A_ROW = 10_000
# What a string in a list takes besides its characters.
_BYTES_PER_NAME = 64


class ListingLimits:
    """Sees each page of one listing, and keeps one number of it."""

    def __init__(self, backend: Backend, prefix: str) -> None:
        self._name = backend.name + prefix
        # Two index pages may link to the same folder. A tree's circles end at its greatest depth.
        self._may_repeat = isinstance(backend, TreeBackend)
        self._may_stay_empty = backend.is_on_disk
        self._seen: set[int] = set()
        self._repeated_pages = 0
        self._empty_pages = 0
        self._bytes_left = memory_limit() // 2

    def check(self, page: Page) -> None:
        """Raise `OSError` if this page shows that the listing will not end."""
        names = [*page.objects, *page.cursors]
        if not names:
            return

        # A page is known by its first key, or else by where it leads.
        mark = hash(names[0])
        if mark in self._seen:
            self._repeated_pages += 1
        if not self._may_repeat:
            self._seen.add(mark)
        if self._repeated_pages > _MAX_REPEATED_PAGES:
            raise self._error(f"its server has repeated {_MAX_REPEATED_PAGES} pages")

        self._empty_pages = 0 if page.objects else self._empty_pages + 1
        if self._empty_pages > _MAX_EMPTY_PAGES_IN_A_ROW and not self._may_stay_empty:
            raise self._error(f"{_MAX_EMPTY_PAGES_IN_A_ROW:,} pages in a row have no key")

        self._bytes_left -= sum(map(len, names)) + _BYTES_PER_NAME * len(names)
        if self._bytes_left < 0:
            raise self._error("its keys would fill half of the memory")

    def _error(self, problem: str) -> OSError:
        return OSError(f"The listing of {self._name} seems to have no end: {problem}.")
