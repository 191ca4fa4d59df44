"""Four warps hold the real and imaginary sums of a big tile and spill. The cure uses eight."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def beamform(v_re, v_im, w_re, w_im, power, BEAMS: tl.constexpr, DISHES: tl.constexpr):
    samples = tl.program_id(1) * 128 + tl.arange(0, 128)[:, None]
    beams = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    real, imaginary = tl.zeros((128, 128), tl.float32), tl.zeros((128, 128), tl.float32)
    for start in range(0, DISHES, 32):
        at = start + tl.arange(0, 32)
        left, right = samples * DISHES + at[None, :], beams * DISHES + at[:, None]
        a, b = tl.load(v_re + left), tl.load(v_im + left)
        c, d = tl.load(w_re + right), tl.load(w_im + right)
        real = tl.dot(b, d, tl.dot(a, c, real))
        imaginary = tl.dot(-a, d, tl.dot(b, c, imaginary))
    tl.store(power + samples * BEAMS + beams, real * real + imaginary * imaginary)


def build(cured, scale):
    samples, beams, dishes = int(128 * scale) * 128, 1024, 1024
    voltages = torch.randn(2, samples, dishes, device="cuda", dtype=torch.float16).unbind()
    weights = torch.randn(2, beams, dishes, device="cuda", dtype=torch.float16).unbind()
    power = torch.empty(samples, beams, device="cuda")
    grid, warps = (beams // 128, samples // 128), 8 if cured else 4

    def step():
        beamform[grid](*voltages, *weights, power, beams, dishes, num_warps=warps)  # the cause
        return power

    return step
