"""A periodogram has 48 programs of 2,048 frequencies. The cure has 768 of 128."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def periodogram(times, flux, power, spacing, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    omega = (at + 1) * spacing
    real, imaginary = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for i in range(n):
        phase, y = omega * tl.load(times + i), tl.load(flux + i)
        real += y * tl.cos(phase)
        imaginary += y * tl.sin(phase)
    tl.store(power + at, (real * real + imaginary * imaginary) / n)


def build(cured, scale):
    frequencies, n = 98304, int(2000 * scale)
    block, warps = (128, 4) if cured else (2048, 32)
    times, flux = 27 * torch.rand(n, device="cuda"), torch.randn(n, device="cuda")
    power, launch = flux.new_empty(frequencies), periodogram[(frequencies // block,)]
    return lambda: launch(times, flux, power, 1e-3, n, block, num_warps=warps)  # the cause
