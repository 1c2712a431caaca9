"""`lazyres serve`."""

import argparse
import contextlib
import os
import signal
from typing import Any

from lazyres.cli.targets import TARGET, load
from lazyres.cli.usage import CLEAN, UsageError, explained, given


def add_command(commands: Any) -> None:
    serve = commands.add_parser(
        "serve",
        help="serve a folder or an HDF5 file to lazyres:// URLs, or an object to rpc_ref fields",
        epilog="The key is read from LAZYRES_AUTHKEY. Traffic is encrypted.",
        argument_default=argparse.SUPPRESS,
    )
    serve.set_defaults(run=_serve)
    serve.add_argument("target", metavar="TARGET", help=f"a folder, an HDF5 file, or {TARGET}")
    serve.add_argument(
        "--listen", dest="address", metavar="HOST:PORT", help="default: a free port on 127.0.0.1"
    )
    serve.add_argument(
        "--max-calls",
        type=int,
        metavar="N",
        help="calls that run at once; default: 1 for an object, 128 for a folder or an HDF5 file",
    )
    serve.add_argument("--max-connections", type=int, metavar="N", help="open connections")
    serve.add_argument("--max-request-bytes", type=int, metavar="N", help="size of one request")


def _serve(options: argparse.Namespace) -> int:
    from lazyres.rpc.handshake import resolve_key
    from lazyres.rpc.server import serve

    if not os.environ.get("LAZYRES_AUTHKEY"):  # before a factory spends minutes on loading
        raise UsageError(
            "set LAZYRES_AUTHKEY to a secret that the clients have too. To make one: "
            'python -c "import secrets; print(secrets.token_hex(32))"'
        )
    key = resolve_key(None)
    settings = given(options, "address", "max_calls", "max_connections", "max_request_bytes")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        served = _served(options.target)
        with explained(OSError, ValueError):
            server = serve(served, authkey=key, **settings)
        with server:
            print(f"Listening on {server.address}", flush=True)
            server.serve_forever()
    return CLEAN


def _served(target: str) -> object:
    from lazyres.fields.rpc.folder import ServedFolder
    from lazyres.fields.rpc.hdf5 import ServedFile

    if ":" in target and not os.path.exists(target):
        return load(target)
    with explained(OSError, ImportError):
        if os.path.isdir(target):
            return ServedFolder(target)
        if os.path.isfile(target) and not target.endswith(".py"):
            return ServedFile(target)
    raise UsageError(f"{target} is not a folder or an HDF5 file. Give one, or {TARGET}.")
