"""Finds the cases. A library may be imported only once the virtual GPU is in place."""

import argparse
import dataclasses
import importlib
import re
from collections.abc import Iterator

from benchmarks.libraries.case import Case

LIBRARIES = ("liger", "fla")


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--library", choices=LIBRARIES, help="by default, both")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")


def selected(flags: argparse.Namespace) -> Iterator[Case]:
    for library in [flags.library] if flags.library else LIBRARIES:
        for case in importlib.import_module(f"{__package__}.{library}_ops").cases():
            if re.search(flags.only, case.name):
                yield dataclasses.replace(case, name=f"{library} {case.name}")
