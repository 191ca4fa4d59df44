"""A Chebyshev series in doubles keeps 64 points on each thread. The cure keeps eight."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def clenshaw(points, coefficients, out, degree, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    twice = 2 * tl.load(points + at)
    last, before = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for i in range(degree):
        last, before = twice * last + (tl.load(coefficients + degree - i) - before), last
    tl.store(out + at, 0.5 * twice * last - before + tl.load(coefficients))


def build(cured, scale):
    n, degree, block = int(2**22 * scale), 40, 1024 if cured else 8192
    points = torch.rand(n, device="cuda", dtype=torch.float64)
    coefficients = torch.randn(degree + 1, device="cuda", dtype=torch.float64)
    out, launch = torch.empty_like(points), clenshaw[(n // block,)]
    return lambda: launch(points, coefficients, out, degree, block)  # the cause
