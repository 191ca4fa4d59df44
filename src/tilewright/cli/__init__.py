"""The `tilewright` command."""

import argparse
import sys
from collections.abc import Sequence

import tilewright
from tilewright.cli import check, export, plan, profile, trace
from tilewright.cli.exit_code import ExitCode
from tilewright.errors import TilewrightError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    parser = argparse.ArgumentParser(
        prog="tilewright", description="A workbench for Triton GPU kernels.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {tilewright.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in check, trace, plan, profile, export:
        command.add_command(commands.add_parser)
    flags = parser.parse_args(argv)
    try:
        return int(flags.run(flags))
    except TilewrightError as error:
        print(f"tilewright: error: {error}", file=sys.stderr)
        return ExitCode.CANNOT_CHECK.value
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED.value
