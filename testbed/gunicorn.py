"""`scoring_app` in a real gunicorn on loopback."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROWS = [[row, 1, 2, 3] for row in range(40)]
SCORES = [sum(row) for row in ROWS]


@contextlib.contextmanager
def running(worker_class: str, preload: bool = False) -> Iterator[Callable[[str], Any]]:
    """Yields a function that posts the 40 rows to a path, and returns the answer."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "testbed.scoring_app:app", "--timeout=120"]
        command += [f"--bind=fd://{listener.fileno()}", f"--worker-class={worker_class}"]
        command += ["--log-level=warning", "--no-control-socket"]
        command += ["--preload"] * preload + ["--threads=4"] * (worker_class == "gthread")
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        def post(path: str) -> Any:
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{url}/{path}", json.dumps(ROWS).encode(), headers)
            with direct.open(request, timeout=100) as answer:
                return json.load(answer)

        with subprocess.Popen(
            command,
            cwd=Path(__file__).parent.parent,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        ) as server:
            try:
                yield post
            finally:
                os.killpg(server.pid, signal.SIGKILL)
