"""The `tilewright` command."""

import argparse
import functools
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import tilewright
from tilewright.findings.render import paragraph, printable
from tilewright.processes.exit_code import ExitCode
from tilewright.support.errors import TilewrightError

_COMMANDS = "check", "prove", "trace", "record", "plan", "profile", "export", "doctor"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parser(wanted: str | None = None) -> argparse.ArgumentParser:
    """If a command is `wanted`, the others are left out, since they take time to import."""
    root = _Parser(
        prog="tilewright", description="A workbench for Triton GPU kernels.", allow_abbrev=False
    )
    root.add_argument("--version", action="version", version=f"%(prog)s {tilewright.__version__}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_parser = functools.partial(commands.add_parser, allow_abbrev=False)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        importlib.import_module(f"{__name__}.{name}").add_command(add_parser)
    importlib.import_module(f"{__name__}.completion").add_command(add_parser, root)
    return root


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    words = sys.argv[1:] if argv is None else argv
    flags = parser(words[0] if words else None).parse_args(words)
    try:
        return int(flags.run(flags))
    except TilewrightError as error:
        print(f"tilewright: error: {paragraph(str(error))}", file=sys.stderr)
        return ExitCode.CANNOT_CHECK.value
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED.value
    except BrokenPipeError:  # as in `tilewright view -o - FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush would fail too
        return ExitCode.CANNOT_CHECK.value
