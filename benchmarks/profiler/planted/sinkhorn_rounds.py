"""Sinkhorn's rounds on a small matrix are 120 tiny launches in a chain. The cure is a graph."""

import torch
import triton
import triton.language as tl

from benchmarks.workloads import captured

KIND = "graph"


@triton.jit
def rescale(costs, other, out, N: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, N)
    x = tl.load(other + at) - tl.load(costs + row * N + at)
    top = tl.max(x)
    tl.store(out + row, -top - tl.log(tl.sum(tl.exp(x - top))))


def build(cured, scale):
    costs, (f, g) = 10 * torch.rand(256, 256, device="cuda"), torch.zeros(2, 256, device="cuda")
    halves = [(costs, g, f), (costs.T.contiguous(), f, g)] * max(int(60 * scale), 10)

    def step():
        for matrix, other, out in halves:
            rescale[(256,)](matrix, other, out, 256)  # the cause

    return captured(step).replay if cured else step
