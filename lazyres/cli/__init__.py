"""The `lazyres` command. Each subcommand has a module with an `add_command`."""

import argparse
import sys
import traceback
from collections.abc import Sequence

import lazyres
from lazyres.cli import cache, check, serve
from lazyres.cli.usage import COULD_NOT_RUN, UsageError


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

    for module in (check, serve, cache):
        module.add_command(commands)
    return parser
