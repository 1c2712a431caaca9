"""Hosts in which worker processes cannot work."""

from __future__ import annotations

import multiprocessing
import sys


def why_processes_fail() -> str | None:
    gevent = sys.modules.get("gevent.monkey")
    if gevent is not None and gevent.is_module_patched("socket"):
        return "gevent's patched sockets break the passing of tensors between processes"
    if multiprocessing.current_process().daemon:
        return "this process is daemonic, so it may not start processes"
    return None
