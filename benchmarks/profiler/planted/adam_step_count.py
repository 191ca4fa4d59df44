"""Adam's step count, for its bias correction, is a constexpr. The cure passes it at run time."""

import torch
import triton
import triton.language as tl

KIND = "recompile"


@triton.jit(do_not_specialize=["t"])
def adam(p, g, m, v, t):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    grad = tl.load(g + at)
    mean, square = 0.9 * tl.load(m + at) + 0.1 * grad, 0.99 * tl.load(v + at) + 0.01 * grad * grad
    update = mean / (1 - tl.exp(-0.10536 * t)) * tl.rsqrt(square / (1 - tl.exp(-0.01 * t)) + 1e-12)
    tl.store(p + at, tl.load(p + at) - 1e-3 * update)
    tl.store(m + at, mean)
    tl.store(v + at, square)


@triton.jit
def adam_at(p, g, m, v, STEP: tl.constexpr):
    adam(p, g, m, v, STEP)


def build(cured, scale):
    p, g, m, v = torch.rand(4, int(16384 * scale), 1024, device="cuda")
    kernel, counts = adam if cured else adam_at, iter(range(1, 100_000))
    return lambda: kernel[(len(p),)](p, g, m, v, next(counts))  # the cause
