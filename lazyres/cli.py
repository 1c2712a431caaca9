"""The `lazyres` command: `check` and `serve`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import lazyres

CLEAN, FINDINGS, COULD_NOT_RUN = 0, 1, 2

_TARGET = "module:factory or file.py:factory, where factory is a class, a function or an object"


class _UsageError(Exception):
    """A mistake that its message explains, so no traceback is shown."""


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        status: int = options.run(options)
    except _UsageError as error:
        print(f"lazyres {options.command}: {error}", file=sys.stderr)
        return COULD_NOT_RUN
    except (Exception, SystemExit):  # a target that calls sys.exit(0) has not passed the check
        traceback.print_exc()
        print(f"lazyres {options.command}: could not run {options.target}", file=sys.stderr)
        return COULD_NOT_RUN
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lazyres", description=lazyres.__doc__)
    parser.add_argument("--version", action="version", version=f"lazyres {lazyres.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser(
        "check",
        help="find out why a dataset fails with workers",
        epilog="Exits with 0 when clean, 1 with findings, and 2 when it could not run.",
        argument_default=argparse.SUPPRESS,  # the defaults are those of lazyres.check
    )
    check.set_defaults(run=_check, json=False)
    check.add_argument("target", metavar="TARGET", help=_TARGET)
    check.add_argument("--json", action="store_true", help="print only the report, as JSON")
    check.add_argument(
        "--start-method",
        dest="start_methods",
        action="append",
        choices=["fork", "spawn", "forkserver"],
        help="may be repeated (default: all)",
    )
    check.add_argument("--num-workers", type=int, metavar="N", help="workers in each trial")
    check.add_argument("--samples", type=int, metavar="N", help="samples to read in each trial")
    check.add_argument("--timeout", type=float, metavar="S", help="seconds until it is a hang")

    serve = commands.add_parser(
        "serve",
        help="serve an object or an HDF5 file to rpc_ref fields",
        epilog="The key is read from LAZYRES_AUTHKEY. Traffic is not encrypted: use an SSH tunnel.",
        argument_default=argparse.SUPPRESS,
    )
    serve.set_defaults(run=_serve)
    serve.add_argument("target", metavar="TARGET", help=f"an HDF5 file, or {_TARGET}")
    serve.add_argument(
        "--listen", dest="address", metavar="HOST:PORT", help="default: a free port on 127.0.0.1"
    )
    serve.add_argument("--max-calls", type=int, metavar="N", help="calls that run at once")
    serve.add_argument("--max-connections", type=int, metavar="N", help="open connections")
    serve.add_argument("--max-request-bytes", type=int, metavar="N", help="size of one request")
    return parser


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in names}


def _check(options: argparse.Namespace) -> int:
    output = _reserve_stdout() if options.json else sys.stdout
    settings = _given(options, "start_methods", "num_workers", "samples", "timeout")
    report = lazyres.check(_load(options.target), **settings)
    print(report.to_json() if options.json else report, file=output, flush=True)
    return CLEAN if report.ok else FINDINGS


def _reserve_stdout() -> TextIO:
    """The real stdout. All else goes to stderr from now on: C code, workers, exit handlers."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return reserved


def _serve(options: argparse.Namespace) -> int:
    from lazyres.fields.rpc import serve
    from lazyres.fields.rpc.handshake import resolve_key

    if not os.environ.get("LAZYRES_AUTHKEY"):  # before a factory spends minutes on loading
        raise _UsageError(
            "set LAZYRES_AUTHKEY to a secret that the clients have too. To make one: "
            'python -c "import secrets; print(secrets.token_hex(32))"'
        )
    key = resolve_key(None)
    settings = _given(options, "address", "max_calls", "max_connections", "max_request_bytes")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        target = options.target
        served = _load(target) if ":" in target and not os.path.isfile(target) else _hdf5(target)
        with _explained(OSError, ValueError):
            server = serve(served, authkey=key, **settings)
        with server:
            print(f"Listening on {server.address}", flush=True)
            server.serve_forever()
    return CLEAN


def _hdf5(path: str) -> object:
    from lazyres.fields.rpc.hdf5 import ServedFile

    if path.endswith(".py") or not os.path.isfile(path):
        raise _UsageError(f"{path} is not an HDF5 file. Give one, or {_TARGET}.")
    with _explained(OSError, ImportError):
        return ServedFile(path)


@contextlib.contextmanager
def _explained(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise _UsageError(error) from None


def _load(target: str) -> Any:
    """The object that `module:factory` or `file.py:factory` makes, or is."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise _UsageError(f"{target!r} is not a target. Write {_TARGET}.")
    sys.argv = [source]  # a script that parses its arguments on import must not see ours
    sys.path.insert(0, os.getcwd())
    found: Any = _import_file(Path(source)) if source.endswith(".py") else _import(source)
    for part in name.split("."):
        with _explained(AttributeError):
            found = getattr(found, part)
    # Not `callable`: a dataset or a model that is ready may have a `__call__` of its own.
    is_factory = issubclass(type(found), type | functools.partial) or inspect.isroutine(found)
    return found() if is_factory else found


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        raise _UsageError(f"no module {name!r} is in {os.getcwd()} or installed.") from None


def _import_file(path: Path) -> Any:
    """Import by name, through `sys.path`, which is how a spawned worker will find its classes."""
    if not path.is_file():
        raise _UsageError(f"there is no file {path}.")
    if "." in path.stem:
        raise _UsageError(f"workers cannot import {path}, since its name has a dot. Rename it.")
    path = Path(os.path.abspath(path))
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if root != path.parent:
        sys.path.append(str(path.parent))  # for a script that imports its neighbours by bare name
    module = _import(".".join(parts))
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise _UsageError(f"{path} has the name of another module, {module!r}. Rename it.")
    return module
