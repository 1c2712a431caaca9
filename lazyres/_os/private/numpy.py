"""What lazyres knows of NumPy's insides. Importing this imports NumPy."""

import ctypes
import importlib
import struct
from typing import Any

import numpy as np

_MT19937_LAYOUT = "624Ii"  # the words, then the position


def global_random_state() -> np.random.RandomState:
    """The generator behind the functions of `numpy.random`."""
    generator: np.random.RandomState = vars(np.random.mtrand)["_rand"]
    return generator


def bit_generator_memory(generator: Any) -> "ctypes.Array[ctypes.c_char] | None":
    """A live view of its state, never to be written. None unless it is an MT19937 as we know it."""
    if type(generator) is not np.random.MT19937:
        return None
    address, size = generator.ctypes.state_address, struct.calcsize(_MT19937_LAYOUT)
    if not 0 < address - id(generator) <= type(generator).__basicsize__ - size:
        return None  # the view would reach outside the object
    view, state = (ctypes.c_char * size).from_address(address), generator.state["state"]
    return view if view.raw == struct.pack(_MT19937_LAYOUT, *state["key"], state["pos"]) else None


def file_openers() -> dict[str | None, Any]:
    """What `np.loadtxt` opens a file with, by its suffix. The entry for None is `open`."""
    openers: dict[str | None, Any] = vars(
        importlib.import_module("numpy.lib._datasource")._file_openers
    )["_file_openers"]
    return openers
