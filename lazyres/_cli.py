"""The `lazyres` command: `check`, `serve` and `cache`. Only `check` imports torch."""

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
from types import ModuleType
from typing import Any, NamedTuple, TextIO

import lazyres
from lazyres._os import files
from lazyres._runtime.sizes import format_size
from lazyres._storage.archives import index
from lazyres._storage.cache.jobs import JobLog
from lazyres._storage.cache.source import FOLDER
from lazyres._storage.cache.usage import COPY, measure_sources
from lazyres._storage.cache_folder import cache_folder, named_folder

_EXIT_CLEAN = 0
_EXIT_FINDINGS = 1
_EXIT_COULD_NOT_RUN = 2

_TARGET = "module:factory or file.py:factory, where factory is a class, a function or an object"

# The cache folder may hold the user's own files too, and its locks and unfinished files belong to
# running jobs. So only files with these names are listed and removed.
_CACHE_FILE_KINDS = {
    "converted dict": re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{16})?\.lazydict"),
    "chunk index": re.compile(r"h5-index-[0-9a-f]{32}"),
}
# The small record that goes with a converted dict. It is removed, but not listed.
_DICT_RECORD = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{16}\.json")


class _UsageError(Exception):
    """A mistake that its message explains, so no traceback is shown."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = vars(_make_parser().parse_args(argv))
    command = options.pop("command")
    run: Callable[..., int] = options.pop("run")
    try:
        return run(**options)
    except _UsageError as error:
        print(f"lazyres {command}: {error}", file=sys.stderr)
    except (Exception, SystemExit):  # a target that calls sys.exit(0) has not passed the check
        traceback.print_exc()
        print(f"lazyres {command}: could not run {options['target']}", file=sys.stderr)
    return _EXIT_COULD_NOT_RUN


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lazyres",
        description="Lazy per-worker resources and concurrent reads for PyTorch datasets.",
    )
    parser.add_argument("--version", action="version", version=f"lazyres {lazyres.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser(
        "check",
        help="find out why a dataset or a loader fails with workers",
        epilog="Exits with 0 when clean, 1 with findings, and 2 when it could not run.",
        argument_default=argparse.SUPPRESS,  # the defaults are those of lazyres.check
    )
    check.set_defaults(run=_run_check)
    check.add_argument("target", metavar="TARGET", help=_TARGET)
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

    serve = commands.add_parser(
        "serve",
        help="serve a folder or an HDF5 file to lazyres:// URLs, or an object to rpc_ref fields",
        epilog="The key is read from LAZYRES_AUTHKEY. Traffic is encrypted.",
        argument_default=argparse.SUPPRESS,  # the defaults are those of lazyres.serve
    )
    serve.set_defaults(run=_run_serve)
    serve.add_argument("target", metavar="TARGET", help=f"a folder, an HDF5 file, or {_TARGET}")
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

    cache = commands.add_parser("cache", help="list what the cache folder holds, or clear it")
    cache.set_defaults(run=_run_cache)
    cache.add_argument(
        "target",
        metavar="FOLDER",
        nargs="?",
        help="a field's cache_dir; default: LAZYRES_CACHE_DIR, or else ~/.cache/lazyres",
    )
    cache.add_argument("--clear", action="store_true", help="remove it all; safe while jobs run")
    return parser


@contextlib.contextmanager
def _as_usage_error(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise _UsageError(error) from None


# lazyres check


def _run_check(target: str, json: bool = False, **settings: Any) -> int:
    output = _reserve_stdout() if json else sys.stdout
    report = lazyres.check(_load_target(target), **settings)
    text = report.to_json() if json else str(report)
    # On Windows, a pipe's encoding lacks most characters.
    encoding = output.encoding or "utf-8"
    printable = text.encode(encoding, "backslashreplace").decode(encoding)
    print(printable, file=output, flush=True)
    return _EXIT_CLEAN if report.ok else _EXIT_FINDINGS


def _reserve_stdout() -> TextIO:
    """Return the real stdout, and send all other output to stderr, that of C and workers too."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return reserved


# lazyres serve


def _run_serve(target: str, **settings: Any) -> int:
    key = os.environ.get("LAZYRES_AUTHKEY")
    if not key:  # `serve` would say so too, but only after a factory has spent minutes on loading
        raise _UsageError(
            "set LAZYRES_AUTHKEY to a secret that the clients have too. To make one: "
            'python -c "import secrets; print(secrets.token_hex(32))"'
        )
    # Imported before the target's folder joins `sys.path`, where its files may hide other modules.
    serve = lazyres.serve
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)

    with contextlib.suppress(KeyboardInterrupt):
        served = _object_to_serve(target)
        with _as_usage_error(OSError, ValueError):
            server = serve(served, authkey=key, **settings)
        with server:
            print(f"Listening on {server.address}", flush=True)
            server.serve_forever()
    return _EXIT_CLEAN


def _object_to_serve(target: str) -> object:
    from lazyres._formats.hdf5.served import ServedFile
    from lazyres._storage.served import ServedFolder

    if ":" in target and not os.path.exists(target):
        return _load_target(target)
    with _as_usage_error(OSError, ImportError):
        if os.path.isdir(target):
            return ServedFolder(target)
        if os.path.isfile(target) and not target.endswith(".py"):
            return ServedFile(target)
    raise _UsageError(f"{target} is not a folder or an HDF5 file. Give one, or {_TARGET}.")


# Loading the TARGET of check and serve


def _load_target(target: str) -> Any:
    """The object that `module:factory` or `file.py:factory` makes, or is."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise _UsageError(f"{target!r} is not a target. Write {_TARGET}.")
    sys.argv = [source]  # a script that parses its arguments on import must not see ours
    sys.path.insert(0, os.getcwd())
    found: Any = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    with _as_usage_error(AttributeError):
        for attribute in name.split("."):
            found = getattr(found, attribute)
    # Not `callable`: a ready dataset or model may have a `__call__` of its own.
    is_factory = issubclass(type(found), type | functools.partial) or inspect.isroutine(found)
    return found() if is_factory else found


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        is_module_or_its_package = f"{name}.".startswith(f"{error.name}.")
        if not is_module_or_its_package:
            raise  # the module is there, and one of its own imports is not
        raise _UsageError(f"no module {name!r} is in {os.getcwd()} or installed.") from None


def _import_file(path: Path) -> ModuleType:
    """Import a file by name, through `sys.path`, since a spawned worker finds its classes so."""
    if not path.is_file():
        raise _UsageError(f"there is no file {path}.")
    if "." in path.stem:
        raise _UsageError(f"workers cannot import {path}, since its name has a dot. Rename it.")
    path = Path(os.path.abspath(path))

    # A file in a package is imported from the folder that holds the outermost package.
    name_parts = [] if path.stem == "__init__" else [path.stem]
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        name_parts.insert(0, root.name)
        root = root.parent
    sys.path.insert(0, str(root))
    if root != path.parent:
        sys.path.append(str(path.parent))  # for a script that imports its neighbours by bare name

    module = _import_module(".".join(name_parts))
    imported_file = getattr(module, "__file__", None)
    if not imported_file or not path.samefile(imported_file):
        raise _UsageError(f"{path} has the name of another module, {module!r}. Rename it.")
    return module


# lazyres cache


class _CacheItem(NamedTuple):
    size: int
    kind: str
    last_use: str
    name: str
    remove: Callable[[], object]


def _run_cache(target: str | None, clear: bool) -> int:
    with _as_usage_error(OSError):
        folder = named_folder(target)
        items = []
        if folder.exists():  # `cache_folder` would create it
            folder = cache_folder(target)
            items = [*_cached_reads(folder), *_cache_files(folder)]
        items.sort(key=lambda item: item.size, reverse=True)
        for item in items:
            print(f"{format_size(item.size):>9}  {item.kind:14}  {item.last_use:16}  {item.name}")
        if clear and items:
            for item in items:
                item.remove()
            for name in filter(_DICT_RECORD.fullmatch, os.listdir(folder)):
                _remove_file(folder / name)

    total = format_size(sum(item.size for item in items))
    print(f"Removed {total} from {folder}" if clear else f"{total:>9}  in {folder}")
    return _EXIT_CLEAN


def _cached_reads(folder: Path) -> Iterator[_CacheItem]:
    """Yield an item for each source whose reads are cached, and one for all copies."""
    reads = str(folder / FOLDER)
    if not os.path.isdir(reads):
        return
    copies = []
    for source in measure_sources(reads):
        jobs = JobLog.read(f"{source.path}.jobs")
        last_use = "in use" if jobs.is_in_use() else _format_time(jobs.last_used)
        name = jobs.url or os.path.basename(source.path)
        item = _CacheItem(source.disk_bytes, "cached reads", last_use, name, source.remove)
        if source.path.endswith(COPY):
            copies.append(item._replace(kind="copy"))
        else:
            yield item
    yield from _as_one(copies, f"{len(copies):,} files") if len(copies) > 1 else copies


def _as_one(items: list[_CacheItem], name: str) -> Iterator[_CacheItem]:
    """There may be thousands of copies or of shards, so each kind takes one line."""

    def remove() -> None:
        for item in items:
            item.remove()

    if items:
        size = sum(item.size for item in items)
        last_use = max(item.last_use for item in items)  # "in use" sorts after every date
        yield _CacheItem(size, items[0].kind, last_use, name, remove)


def _cache_files(folder: Path) -> Iterator[_CacheItem]:
    """Yield an item for each converted dict and chunk index, and one for all archives' indexes."""
    for kind, pattern in _CACHE_FILE_KINDS.items():
        paths = [path for path in folder.iterdir() if pattern.fullmatch(path.name)]
        yield from _file_items(paths, kind)
    archives = folder / index.FOLDER
    paths = [*archives.glob("*/*.index"), *archives.glob("*/*.journal")]
    yield from _as_one([*_file_items(paths, "archive index")], f"{len(paths):,} in {index.FOLDER}")


def _file_items(paths: list[Path], kind: str) -> Iterator[_CacheItem]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # a running job may have removed it
            status = path.stat()
            last_use = _format_time(max(status.st_atime, status.st_mtime))
            remove = functools.partial(_remove_file, path)
            yield _CacheItem(files.disk_space(status), kind, last_use, path.name, remove)


def _remove_file(path: Path) -> None:
    """Remove a file without truncating it, so that a job that has mapped it goes on reading."""
    with contextlib.suppress(FileNotFoundError):
        files.remove(path)


def _format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else ""
