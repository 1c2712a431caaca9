"""A mount against a real folder, call by call, over a seeded random tree with odd names.

It needs only lazyres's own requirements and no torch, so that any Python can run it:

    python -m tests.mount.comparison
"""

# ruff: noqa: SIM115
import bz2
import filecmp
import glob
import gzip
import mmap
import os
import random
import shutil
import stat
import sys
import tarfile
import tempfile
import tokenize
import zipfile
from os import listdir  # bound before any mount
from pathlib import Path

import numpy as np

import lazyres

NAMES = [
    *("a", "a.txt", "a-b", "a0", "a b", "A", "b", "é", "雪.txt", ".hidden", "...", "..a", "a."),
    *("[x]", "*", "?", "100%", "a%20b", "a+b", "#1", "a&b=c", "~", "back\\slash", " ", "'\""),
]
WINDOWS = sys.platform == "win32"
if sys.platform != "linux":  # the real folder would take "A" for "a"
    NAMES.remove("A")
if WINDOWS:
    NAMES = [name for name in NAMES if name[-1] not in '. *?"' and "\\" not in name]
ACCESS = (os.F_OK, os.R_OK) if WINDOWS else (os.F_OK, os.R_OK, os.X_OK)
PATTERNS = ["*", "*/*", "**", "**/*.txt", "a*/**/", "[ab]*", ".*", "*/", "a", "*/a", "a/../*"]


def write_tree(folder, seed):
    """Enough files for several pages of the listing, and no empty folder, which no bucket has."""
    draws = random.Random(seed)
    for number in range(400):
        path = folder.joinpath(*draws.choices(NAMES, k=draws.choice([1, 2, 2, 3, 3, 4])))
        is_free = not path.exists() and not any(parent.is_file() for parent in path.parents)
        if is_free and (path.parent != folder or draws.random() < 0.1):
            path.parent.mkdir(parents=True, exist_ok=True)
            rows = 60_000 if number % 50 == 0 else draws.choice([0, 1, 50])
            path.write_bytes(f"{number} 7\r\n".encode() * rows)
    (folder / "packed.gz").write_bytes(gzip.compress(b"1 2\n"))
    (folder / "packed.bz2").write_bytes(bz2.compress(b"1 2\n"))
    np.save(folder / "array.npy", np.arange(50_000))
    np.savez(folder / "arrays.npz", x=np.arange(9))
    with tarfile.open(folder / "archive.tar", "w") as archive:
        archive.add(folder / "array.npy", "member")


def _read(file):
    with file:
        return file.name, file.mode, file.readline(), file.read(3), file.read()[-50:]


def _status(status):
    is_file = stat.S_ISREG(status.st_mode)
    return stat.S_IFMT(status.st_mode), is_file and (status.st_size, status[stat.ST_SIZE])


def _entries(path):
    with os.scandir(path) as entries:
        return sorted(
            (e.name, e.path, e.is_dir(), e.is_file(), e.is_symlink(), _status(e.stat()))
            for e in entries
            if e.inode() == os.stat(e).st_ino
        )


def _walked(steps):
    return sorted((str(top), sorted(folders), sorted(files)) for top, folders, files in steps)


def _copied(copy, path):
    with tempfile.TemporaryDirectory() as out:
        copy(path, Path(out, "copy"))
        files = (p for p in Path(out).rglob("*") if p.is_file())
        return sorted((str(p.relative_to(out)), hash(p.read_bytes())) for p in files)


def _descriptor(path):
    if os.path.isdir(path):
        return None  # a mounted folder has none
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        return file.read(20)


def _mapped(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
        return memory[-20:]


def _relative(path):
    drive = os.path.splitdrive(path)[0]  # no relative path leads to another drive
    return os.path.relpath(path) if os.getcwd().startswith(drive) else path


def _respelled(path):
    return path[0].lower() + path[1:].replace("\\", "/") if WINDOWS else f"/{path}"


def _member(path):
    with tarfile.open(path) as archive:
        return hash(archive.extractfile("member").read())


#: Each is given a path that may name a file, a folder or nothing.
CALLS = {
    "open rb": lambda p: _read(open(p, "rb")),
    "open": lambda p: _read(open(file=p, encoding="latin-1")),
    "open bytes": lambda p: _read(open(os.fsencode(p), "rb", buffering=0)),
    "open newline": lambda p: _read(Path(p).open(encoding="latin-1", newline="")),
    "os.open": _descriptor,
    "stat": lambda p: (_status(os.stat(p)), _status(os.lstat(p)), _status(Path(p).stat())),
    "listdir": lambda p: (sorted(listdir(p)), sorted(os.listdir(path=os.fsencode(p)))),
    "scandir": lambda p: (_entries(p), _entries(Path(p)), _entries(os.fsencode(p))),
    "access": lambda p: [os.access(p, mode) for mode in ACCESS],
    "readlink": lambda p: os.readlink(p),
    "os.path": lambda p: [
        test(p) for test in (os.path.exists, os.path.lexists, os.path.isfile, os.path.isdir)
    ],
    "islink": lambda p: (os.path.islink(p), Path(p).is_symlink()),
    "getsize": lambda p: os.path.isdir(p) or os.path.getsize(p),
    "realpath": lambda p: (os.path.realpath(p), str(Path(p).resolve())),
    "resolve": lambda p: str(Path(p).resolve(strict=True)),
    "relative": lambda p: os.path.isfile(_relative(p)),
    "samefile": lambda p: (os.path.samefile(p, _respelled(p)), Path(p).samefile(Path(p).parent)),
    "Path": lambda p: (Path(p).exists(), Path(p).is_file(), Path(p).is_dir()),
    "read_bytes": lambda p: hash(Path(p).read_bytes()),
    "read_text": lambda p: hash(Path(p).read_text("latin-1")),
    "iterdir": lambda p: sorted(map(str, Path(p).iterdir())),
    "mmap": _mapped,
    "fromfile": lambda p: hash(np.fromfile(p, "u1", offset=0).tobytes()),
    "copyfile": lambda p: _copied(shutil.copyfile, p),
    "copy2": lambda p: _copied(shutil.copy2, p),
}
#: These go through a whole subtree, and so get fewer paths.
DEEP_CALLS = {
    "walk": lambda p: (_walked(os.walk(p)), _walked(os.walk(Path(p), topdown=False))),
    "glob": lambda p: [
        sorted(glob.glob(f"{glob.escape(p)}/{x}", recursive=True)) for x in PATTERNS
    ],
    "root_dir": lambda p: sorted(glob.glob("**", root_dir=p, recursive=True)),
    "Path.glob": lambda p: [sorted(map(str, Path(p).glob(x))) for x in PATTERNS],
    "rglob": lambda p: [sorted(map(str, Path(p).rglob(x))) for x in ("*", "a", "*.txt")],
    "copytree": lambda p: _copied(shutil.copytree, p),
}
if sys.version_info >= (3, 12):
    DEEP_CALLS["Path.walk"] = lambda p: _walked(Path(p).walk())
if sys.version_info >= (3, 14):
    DEEP_CALLS["Path.copy"] = lambda p: _copied(
        lambda path, out: Path(path).copy(out, preserve_metadata=True), p
    )
    CALLS["Path.info"] = lambda p: (Path(p).info.is_file(), Path(p).info.is_dir())
#: Each is given the root.
ROOT_CALLS = {
    "gzip": lambda p: gzip.open(f"{p}/packed.gz").read(),
    "bz2": lambda p: bz2.open(f"{p}/packed.bz2").read(),
    "tarfile": lambda p: _member(f"{p}/archive.tar"),
    "zipfile": lambda p: zipfile.ZipFile(f"{p}/arrays.npz").read("x.npy"),
    "tokenize": lambda p: _read(tokenize.open(f"{p}/rows.csv")),
    "filecmp": lambda p: filecmp.cmp(f"{p}/packed.gz", f"{p}/packed.bz2"),
    "np.load": lambda p: (np.load(f"{p}/array.npy").sum(), np.load(f"{p}/arrays.npz")["x"].sum()),
    "mmap_mode": lambda p: np.load(Path(p, "array.npy"), mmap_mode="r")[-1],
    "loadtxt": lambda p: [np.loadtxt(f"{p}/{n}").tolist() for n in ("rows.csv", "packed.gz")],
    "genfromtxt": lambda p: np.genfromtxt(Path(p, "rows.csv")).tolist(),
}


def _outcome(call, root, rest):
    try:
        result = call(root + rest)
    except (OSError, ValueError) as error:
        # Windows has codes of its own, such as EACCES for opening a folder. A mount has POSIX's.
        result = "Error" if WINDOWS else (type(error), getattr(error, "errno", None))
    return repr(result).replace(repr(root)[1:-1], "ROOT")


def differences(folder, mount, seed):
    """Fills `folder`, mounts it with `mount()`, and gives the calls whose outcomes differ."""
    write_tree(folder, seed)
    (folder / "rows.csv").write_text("1 2\n3 4\n")
    real, draws = str(folder.resolve()), random.Random(seed)
    known = sorted(str(path)[len(str(folder)) :] for path in folder.rglob("*"))
    folders = [rest for rest in known if os.path.isdir(real + rest)]
    large = [rest for rest in known if os.path.getsize(real + rest) > 300_000]
    rests = [*large[:2], *draws.sample(known, 20), *draws.sample(folders, 5)]
    for tail in ("/", "/.", "//a", "/missing", "/missing/../a", "x", "/../a", "/./a/", "\0"):
        rests += [rest + tail for rest in (*draws.sample(known, 2), draws.choice(folders))]
    trials = [(name, call, "") for name, call in (ROOT_CALLS | DEEP_CALLS).items()]
    trials += [(name, call, rest) for name, call in CALLS.items() for rest in ["", "/", *rests]]
    trials += [(name, call, rest) for name, call in DEEP_CALLS.items() for rest in rests[::4]]
    expected = [_outcome(call, real, rest) for _, call, rest in trials]
    assert not [e for e in expected[: len(ROOT_CALLS | DEEP_CALLS)] if "Error" in e]
    root = mount()
    found = [_outcome(call, root, rest) for _, call, rest in trials]
    return [
        (name, rest, wanted[:300], got[:300])
        for (name, _, rest), wanted, got in zip(trials, expected, found, strict=True)
        if got != wanted
    ]


def main():
    from lazyres._storage.served import ServedFolder

    for seed in range(4):
        with tempfile.TemporaryDirectory() as name:
            # A server's listing tells sizes, and a folder's does not.
            with lazyres.serve(ServedFolder(name), authkey="key") as server:
                url = f"lazyres://{server.address}/" if seed % 2 else name
                options = {"authkey": "key"} if seed % 2 else {}
                found = differences(Path(name), lambda: lazyres.mount(url, **options), seed)  # noqa: B023
            assert not found, "\n".join(map(str, found[:20]))
    print(f"No differences on Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main()
