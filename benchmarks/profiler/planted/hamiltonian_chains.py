"""Hamiltonian Monte Carlo takes its leapfrog steps from Python. The cure is a graph."""

import torch
import triton
import triton.language as tl

from benchmarks.workloads import captured

KIND = "graph"


@triton.jit
def leap(position, momentum, force, dt, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    q = tl.load(position + at)
    p = tl.load(momentum + at) + dt * (tl.load(force + at) - q)
    tl.store(momentum + at, p)
    tl.store(position + at, q + dt * p)


def build(cured, scale):
    x = torch.randn(256, 32, device="cuda", dtype=torch.float64)
    labels, start = (x[:, 0] > 0).double(), torch.randn(2, 64, 32, device="cuda").double()

    def step():
        q, p = start.clone()
        for _ in range(max(int(40 * scale), 6)):
            force = (labels - (q @ x.T).sigmoid()) @ x  # the cause
            leap[(8,)](q, p, force, 0.01, 256)
        return q

    return captured(step).replay if cured else step
