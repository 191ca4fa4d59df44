"""Runs the benchmarks. The exit code is 1 if one misses its target."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
import triton

from benchmarks.matmul import blocks, dense, fit, host, layers, options, sweep, training

# `host` counts compilations, so it comes first.
SECTIONS = {
    "host": host.host,
    "bf16": dense.bf16,
    "fp8": dense.fp8,
    "held-out": sweep.held_out,
    "moe": layers.moe,
    "stacked": options.stacked,
    "index-check": options.index_check,
}
# These draw their shapes from a seed.
DRAWN = {
    "dense": dense.drawn,
    "layers": layers.drawn,
    "mxfp4": layers.drawn_mxfp4,
    "blocks": blocks.drawn,
    "training": training.training,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matmul", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS | DRAWN)}")
    parser.add_argument("--seed", type=int, default=0, help="from which shapes are drawn")
    parser.add_argument("--record", type=Path, metavar="FILE", help="time every candidate plan")
    parser.add_argument("--fit", type=Path, metavar="FILE", help="fit the cost model to a record")
    flags = parser.parse_args()
    sections = SECTIONS | {name: partial(run, flags.seed) for name, run in DRAWN.items()}
    if unknown := set(flags.sections) - set(sections):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if flags.record:
        sweep.record(flags.record)
    if flags.fit:
        fit.fit(flags.fit)
    if flags.record or flags.fit:
        return 0
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    met = [run() for name, run in sections.items() if name in (flags.sections or sections)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
