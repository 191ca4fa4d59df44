"""A chain of small launches, each of which needs the last. The cure is a graph."""

import torch
import triton
import triton.language as tl

from benchmarks.workloads import captured

KIND = "graph"


@triton.jit
def relax(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, (tl.load(x + at) + tl.load(x + (at + 16) % n)) / 2)


def build(cured, scale):
    pair = list(torch.ones(2, 2048, device="cuda"))

    def step():
        for turn in range(max(int(300 * scale), 60)):
            relax[(8,)](pair[turn % 2], pair[1 - turn % 2], 2048, BLOCK=256)  # the cause

    return captured(step).replay if cured else step
