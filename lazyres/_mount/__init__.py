"""`mount`: a bucket that Python's own file functions take for a folder.

A mounted folder exists on no disk. `install.py` patches the file functions (`patching.py`), so that
a call which names a path in it goes to `calls.py` or `libraries.py`. Those answer from a `Mount`
(`folder.py`) and its listing (`tree.py`), which `listing.py` makes. A library gets a file object
or a copy (`handover.py`), and `local.py` makes the copies.
"""
