"""`lazyres check`."""

import argparse
import os
import sys
from typing import Any, TextIO

import lazyres
from lazyres.cli.targets import TARGET, load
from lazyres.cli.usage import CLEAN, FINDINGS, given


def add_command(commands: Any) -> None:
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
