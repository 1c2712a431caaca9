"""The disk cache. docs/cache.md describes its files.

`reader.py` decides whether a read is a hit, and equal misses share a download (`downloads.py`).
`source.py` holds one source's entries: they lie in a hash table (`table.py`), within the field's
size (`budget.py`), and the log of the jobs that use them says which are still valid (`jobs.py`).
`identity.py` tells sources and accounts apart, and `usage.py` measures and removes their files.
`copies.py` keeps whole files, for libraries that need a real one.

No read waits for another process, and nothing is counted that the files do not show. So any
process may be killed, and any file damaged or deleted, at any moment. Entries are fetched again.
"""
