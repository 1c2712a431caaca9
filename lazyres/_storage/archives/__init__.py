"""A zip or a tar as a folder, on top of any other reader.

`zip` and `tar` find an archive's members, and `index` keeps where they lie. `member` reads one.
`folders` has the readers that show members as keys, and `names` says which names stand for
archives. Retries, versions and the cache stay the job of the reader below.
"""
