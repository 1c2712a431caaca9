import json
import sqlite3

import h5py
import lmdb
import numpy as np

with h5py.File("features.h5", "w") as file:
    file["rows"] = np.arange(32 * 4, dtype=np.float32).reshape(32, 4)

with sqlite3.connect("captions.db") as db:
    db.execute("create table captions (id integer primary key, text)")
    db.executemany("insert into captions values (?, ?)", [(i, f"caption {i}") for i in range(32)])
db.close()

with lmdb.open("records") as env, env.begin(write=True) as txn:
    txn.put(b"0", b"a")
    txn.put(b"1", b"b")

with open("instances.json", "w") as file:
    json.dump({"annotations": [{"id": i, "bbox": [i, i, 10, 10]} for i in range(5000)]}, file)
