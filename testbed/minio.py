"""MinIO on loopback: an S3 server that checks signatures."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import ssl
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

KEY_ID, SECRET = "minio-test-key", "minio-test-secret"


def find() -> str | None:
    """The program, from where `make test` puts it or from the PATH."""
    installed = Path(__file__).parent.parent / ".tools" / "minio" / "bin"
    return shutil.which("minio", path=f"{installed}{os.pathsep}{os.environ['PATH']}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(folder: Path, region: str, tls: Path | None = None) -> Iterator[str]:
    address = f"127.0.0.1:{free_port()}"
    url = f"{'https' if tls else 'http'}://{address}"
    settings = {
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_SITE_REGION": region,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [str(find()), "server", str(folder / "data"), "--quiet", "--address", address]
    command += ["--certs-dir", str(tls or folder / "no-certs")]
    trust = ssl.create_default_context(cafile=tls / "ca.crt") if tls else None
    with subprocess.Popen(command, env={**os.environ, **settings}) as process:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"{url}/minio/health/cluster", context=trust).close()
                    break
                time.sleep(0.1)
            yield url
        finally:
            process.kill()
