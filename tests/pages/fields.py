import contextlib
import sqlite3
from pathlib import Path

for name, count in [("captions.db", 4), ("other.db", 1)]:
    with contextlib.closing(sqlite3.connect(name)) as db, db:
        db.execute("create table captions (id, text)")
        db.executemany("insert into captions values (?, 'text')", [(i,) for i in range(count)])
Path("shard-1.bin").write_bytes(bytes(range(100)))
