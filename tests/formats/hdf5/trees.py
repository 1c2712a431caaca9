"""A seeded file with a little of everything, and all that a sample can ask of it."""

import h5py
import hdf5plugin
import numpy as np

FILTERS = [
    {},
    {"chunks": (4, 5)},
    {"chunks": (1, 16), "compression": "lzf", "maxshape": (None, 16)},
    {"chunks": (5, 8), "compression": "gzip", "fletcher32": True, "maxshape": (None, None)},
    {"chunks": (3, 16), **hdf5plugin.Zstd()},
    {"chunks": (12, 16), **hdf5plugin.Blosc()},
    {"chunks": (6, 6), "scaleoffset": 0},
]
SAMPLES = len(FILTERS)
INDEXES = np.s_[3, 2:9, ::5, [1, 2, 7], (slice(4), 3), ...]


def write_tree(path, seed, libver=None, **options):
    rng = np.random.default_rng(seed)
    with h5py.File(path, "w", libver=libver, **options) as file:
        file["type"] = np.dtype([("a", "i2"), ("b", h5py.string_dtype())])
        groups = [file.create_group(f"s{i}", track_order=i % 3 == 1) for i in range(SAMPLES)]
        for group, filters in zip(groups, rng.permutation(FILTERS), strict=True):
            data = rng.integers(9, size=(12, 16))
            x = group.create_dataset("x", data=data, **filters)
            words = ["é" * size for size in rng.integers(1500, size=3)]
            group["text"] = np.array(words, h5py.string_dtype())
            ragged = group.create_dataset("deep/ragged", (2,), h5py.vlen_dtype("i4"), chunks=(1,))
            ragged[1] = rng.integers(9, size=rng.integers(1, 50))
            group.create_dataset("pairs", (1,), file["type"])[0] = (seed, "b")
            group["soft"], group["lost"] = h5py.SoftLink(x.name), h5py.SoftLink("/nowhere")
            group["again"], group["deep/loop"], group["é"] = x, group["deep"], h5py.Empty("f4")
            group.attrs["x"], group.attrs["region"] = x.ref, x.regionref[2:4]
            layout = h5py.VirtualLayout(data.shape, data.dtype)
            layout[:] = h5py.VirtualSource(".", x.name, data.shape)
            group.create_virtual_dataset("virtual", layout, fillvalue=-1)
        # Added in turns, so that each object's header has parts all over the file.
        for number in range(10):
            for group in groups:
                for member in (group, group["x"], file):
                    if rng.random() < (0.6 if member is not file else 0.1):
                        member.attrs[f"a{number}"] = [np.arange(30), "text"][number % 2]
                if rng.random() < 0.3:
                    group[f"n{number}"] = number
    return path


def plain(value):
    """A value in a form that compares with `==`."""
    for kind in (h5py.Dataset, h5py.Group, h5py.Datatype):
        if isinstance(value, kind):
            return kind.__name__, value.name
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, plain(value.tolist())
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return type(value).__name__ if isinstance(value, h5py.HardLink) else repr(value)


def outcome(question):
    try:
        return plain(question())
    except (KeyError, IndexError) as error:
        return type(error).__name__


def visited(visit):
    seen = []
    visit(lambda *arguments: seen.append(arguments))
    return seen


def read_direct(dataset):
    dataset.read_direct(target := np.zeros((4, 16)), np.s_[3:7])
    return target


def survey(file, i, seed=0):
    """The answers to all questions, which are asked in an order of their own for each sample."""
    name = f"s{i}"
    questions = {
        "members": lambda: [list(file[name]), list(reversed(file[name])), len(file[name])],
        "root": lambda: [list(file.keys()), list(file.attrs.items()), list(file["type"].attrs)],
        "items": lambda: [list(file[name].items()), list(file[name]["deep"].values())],
        "in": lambda: [f"{name}/{end}" in file for end in ("soft", "lost", "no", "deep/ragged")],
        "get": lambda: [file.get(f"{name}/{end}", 0) for end in ("x", "lost", "no/x", "deep")],
        "links": lambda: [file[name].get(end, getlink=True) for end in ("soft", "again", "no")],
        "class": lambda: file.get(f"{name}/deep", getclass=True),
        "default": lambda: file.get("no", own := h5py.Group(file["/"].id)) is own,
        "file": lambda: [file.name, file.mode, file.libver, file.swmr_mode, file.userblock_size],
        "missing": lambda: file[name]["no"],
        "visit": lambda: visited(file[name].visititems),
        "visit links": lambda: visited(file[name].visititems_links),
        "find": lambda: file.visit(lambda path: path if path.endswith("0/pairs") else None),
        "attrs": lambda: [list(file[name]["x"].attrs.items()), len(file[name].attrs)],
        "has attrs": lambda: [(f"a{n}" in file[name].attrs) for n in range(10)],
        "get attrs": lambda: [file[name].attrs.get(f"a{n}") for n in range(10)],
        "references": lambda: file[file[name].attrs["x"]][file[name].attrs["region"]],
        "rows": lambda: [file[name]["soft"][index] for index in INDEXES],
        "beyond": lambda: file[name]["x"][12],
        "whole": lambda: [np.asarray(file[name]["x"]), read_direct(file[name]["x"])],
        "views": lambda: [file[name]["x"].astype("f4")[1], file[name]["pairs"].fields("b")[:]],
        "text": lambda: [file[name]["text"].asstr()[:], list(file[name]["text"])],
        "ragged": lambda: file[name]["deep/loop/loop/ragged"][:],
        "virtual": lambda: [file[name]["virtual"].shape, file[name]["virtual"][2:5]],
        "parent": lambda: [file[name]["deep/ragged"].parent, file[name]["x"].file == file],
        "low level": lambda: h5py.Dataset(file[name]["x"].id)[5],
    }
    order = np.random.default_rng([seed, i]).permutation(list(questions))
    return {question: outcome(questions[question]) for question in order}
