"""The disk cache. docs/cache.md describes its files.

`reader` decides what is a hit. `source` joins the three things that it needs of the folder: a
`table` of entries, the `marks` of the jobs that use them, and the `budget` of disk space.

No process waits for another, and nothing is counted that the files do not show. So any process
may be killed, and any file damaged or deleted, at any moment. Entries are then fetched again.
"""
