"""Five running sums, each as wide as a huge block, spill. The cure is a smaller block."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def correlate(predicted, measured, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    zero = tl.zeros((BLOCK,), tl.float32)
    sx, sy, sxx, syy, sxy = zero, zero, zero, zero, zero
    for start in range(0, n, BLOCK):
        x = tl.load(predicted + start + at).to(tl.float32)
        y = tl.load(measured + start + at).to(tl.float32)
        sx, sy = sx + x, sy + y
        sxx, syy, sxy = sxx + x * x, syy + y * y, sxy + x * y
    mx, my = tl.sum(sx) / n, tl.sum(sy) / n
    spread = (tl.sum(sxx) / n - mx * mx) * (tl.sum(syy) / n - my * my)
    tl.store(out + tl.program_id(0), (tl.sum(sxy) / n - mx * my) * tl.rsqrt(spread))


def build(cured, scale):
    channels, n = int(1056 * scale), 131072
    measured = torch.randn(channels, n, device="cuda", dtype=torch.float16)
    predicted = torch.randn_like(measured).add_(measured)
    out, block = torch.empty(channels, device="cuda"), 1024 if cured else 16384

    def step():
        correlate[(channels,)](predicted, measured, out, n, block)  # the cause
        return out

    return step
