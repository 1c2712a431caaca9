"""The `lazyres` command. Each subcommand has a module with an `add_command`.

`lazyres serve`.

`lazyres check`.

`lazyres cache`.

Finding the object that a command line names.

What the subcommands share: exit statuses, options and errors.
"""

import argparse
import contextlib
import functools
import importlib
import inspect
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import lazyres
from lazyres._os import files
from lazyres._runtime.sizes import format_size
from lazyres._storage.cache.budget import remove_source, source_sizes
from lazyres._storage.cache.jobs import JobLog
from lazyres._storage.cache.source import FOLDER
from lazyres._storage.cache_folder import cache_folder, named_folder

CLEAN, FINDINGS, COULD_NOT_RUN = 0, 1, 2


class UsageError(Exception):
    """A mistake that its message explains, so no traceback is shown."""


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in names}


@contextlib.contextmanager
def explained(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UsageError(error) from None


TARGET = "module:factory or file.py:factory, where factory is a class, a function or an object"


def load(target: str) -> Any:
    """The object that `module:factory` or `file.py:factory` makes, or is."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"{target!r} is not a target. Write {TARGET}.")
    sys.argv = [source]  # a script that parses its arguments on import must not see ours
    sys.path.insert(0, os.getcwd())
    found: Any = _import_file(Path(source)) if source.endswith(".py") else _import(source)
    for part in name.split("."):
        with explained(AttributeError):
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
        raise UsageError(f"no module {name!r} is in {os.getcwd()} or installed.") from None


def _import_file(path: Path) -> Any:
    """Import by name, through `sys.path`, which is how a spawned worker will find its classes."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}.")
    if "." in path.stem:
        raise UsageError(f"workers cannot import {path}, since its name has a dot. Rename it.")
    path = Path(os.path.abspath(path))
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if root != path.parent:
        sys.path.append(str(path.parent))  # for a script that imports its neighbours by bare name
    module = _import(".".join(parts))
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise UsageError(f"{path} has the name of another module, {module!r}. Rename it.")
    return module


# The folder may hold the user's own files too. Locks and unfinished files belong to running jobs.
_KINDS = {
    "converted dict": re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{16})?\.lazydict"),
    "chunk index": re.compile(r"h5-index-[0-9a-f]{32}"),
}
_RECORD = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{16}\.json")


class _Item(NamedTuple):
    size: int
    kind: str
    last_use: str
    name: str
    remove: Callable[[], object]


def _add_cache_command(commands: Any) -> None:
    cache = commands.add_parser("cache", help="list what the cache folder holds, or clear it")
    cache.set_defaults(run=_cache)
    cache.add_argument(
        "target",
        metavar="FOLDER",
        nargs="?",
        help="a field's cache_dir; default: LAZYRES_CACHE_DIR, or else ~/.cache/lazyres",
    )
    cache.add_argument("--clear", action="store_true", help="remove it all; safe while jobs run")


def _cache(options: argparse.Namespace) -> int:
    with explained(OSError):
        folder = named_folder(options.target)
        items = []
        if folder.exists():
            folder = cache_folder(options.target)
            items = sorted([*_sources(folder), *_files(folder)], key=lambda item: -item.size)
        for item in items:
            print(f"{format_size(item.size):>9}  {item.kind:14}  {item.last_use:16}  {item.name}")
        if options.clear:
            for item in items:
                item.remove()
            for name in filter(_RECORD.fullmatch, os.listdir(folder) if items else ()):
                _remove(folder / name)
    total = format_size(sum(item.size for item in items))
    print(f"Removed {total} from {folder}" if options.clear else f"{total:>9}  in {folder}")
    return CLEAN


def _sources(folder: Path) -> Iterator[_Item]:
    reads = str(folder / FOLDER)
    for source, size in source_sizes(reads).items() if os.path.isdir(reads) else ():
        marks = JobLog.read(os.path.join(reads, f"{source}.jobs"))
        last_use = "in use" if marks.is_in_use() else _date(marks.last_used)
        remove = functools.partial(remove_source, reads, source)
        yield _Item(size, "cached reads", last_use, marks.url or source, remove)


def _files(folder: Path) -> Iterator[_Item]:
    for path in folder.iterdir():
        for kind, pattern in _KINDS.items():
            if pattern.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    remove = functools.partial(_remove, path)
                    used = _date(max(status.st_atime, status.st_mtime))
                    yield _Item(files.disk_space(status), kind, used, path.name, remove)


def _remove(path: Path) -> None:
    """Not truncated: a job that has mapped the file goes on reading it."""
    with contextlib.suppress(FileNotFoundError):
        files.remove(path)


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else ""


def _add_check_command(commands: Any) -> None:
    check = commands.add_parser(
        "check",
        help="find out why a dataset or a loader fails with workers",
        epilog="Exits with 0 when clean, 1 with findings, and 2 when it could not run.",
        argument_default=argparse.SUPPRESS,  # the defaults are those of lazyres.check
    )
    check.set_defaults(run=_check, json=False)
    check.add_argument("target", metavar="TARGET", help=TARGET)
    check.add_argument("--json", action="store_true", help="print only the report, as JSON")
    check.add_argument(
        "--start-method",
        dest="start_methods",
        action="append",
        choices=["fork", "spawn", "forkserver"],
        help="may be repeated (default: all, or a loader's own)",
    )
    check.add_argument("--num-workers", type=int, metavar="N", help="workers in each trial")
    check.add_argument("--samples", type=int, metavar="N", help="samples to read in each trial")
    check.add_argument("--timeout", type=float, metavar="S", help="seconds until it is a hang")


def _check(options: argparse.Namespace) -> int:
    output = _reserve_stdout() if options.json else sys.stdout
    settings = given(options, "start_methods", "num_workers", "samples", "timeout")
    report = lazyres.check(load(options.target), **settings)
    text = report.to_json() if options.json else str(report)
    encoding = output.encoding or "utf-8"  # on Windows, a pipe's lacks most characters
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=output, flush=True)
    return CLEAN if report.ok else FINDINGS


def _reserve_stdout() -> TextIO:
    """The real stdout. All else goes to stderr from now on: C code, workers, exit handlers."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return reserved


def _add_serve_command(commands: Any) -> None:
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
    from lazyres._remote.handshake import resolve_key
    from lazyres._remote.server import serve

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
    from lazyres._formats.hdf5.served import ServedFile
    from lazyres._storage.served import ServedFolder

    if ":" in target and not os.path.exists(target):
        return load(target)
    with explained(OSError, ImportError):
        if os.path.isdir(target):
            return ServedFolder(target)
        if os.path.isfile(target) and not target.endswith(".py"):
            return ServedFile(target)
    raise UsageError(f"{target} is not a folder or an HDF5 file. Give one, or {TARGET}.")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        status: int = options.run(options)
    except UsageError as error:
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

    _add_check_command(commands)
    _add_serve_command(commands)
    _add_cache_command(commands)
    return parser
