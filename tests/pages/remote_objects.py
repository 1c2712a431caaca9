"""The file at home, and the server that the page's shell commands start."""

import atexit
import contextlib
import os

import h5py
import numpy as np

from tests.support.remote import KEY, server_process

with h5py.File("features.h5", "w") as file:
    file["features"] = np.random.default_rng(0).random((64, 36, 32), np.float32)

running = contextlib.ExitStack()
atexit.register(running.close)
_, os.environ["FEATURES_ADDRESS"] = running.enter_context(server_process("features.h5"))
os.environ["LAZYRES_AUTHKEY"] = KEY
