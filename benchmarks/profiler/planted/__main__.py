"""Runs a few steps of one script."""

import argparse

from benchmarks.profiler import planted

parser = argparse.ArgumentParser(description=planted.__doc__)
parser.add_argument("name", choices=planted.NAMES + planted.UNSEEN)
parser.add_argument("--cured", action="store_true")
parser.add_argument("--scale", type=float, default=1)
flags = parser.parse_args()
step = planted.warmed_up(planted.load(flags.name), flags.cured, flags.scale)
for _ in range(3):
    step()
