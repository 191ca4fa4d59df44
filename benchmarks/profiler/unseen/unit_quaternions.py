"""Each program normalises a single quaternion. The cure gives each program 512 of them."""

import torch
import triton
import triton.language as tl

KIND = "small-programs"


@triton.jit
def normalise(rotations, out, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * 4 + tl.arange(0, 4)[None, :]
    q = tl.load(rotations + at)
    tl.store(out + at, q * tl.rsqrt(tl.sum(q * q, 1) + 1e-12)[:, None])


def build(cured, scale):
    n = int(4096 * scale) * 512
    rotations = torch.randn(n, 4, device="cuda")
    out, rows = torch.empty_like(rotations), 512 if cured else 1

    def step():
        normalise[(n // rows,)](rotations, out, rows)  # the cause
        return out

    return step
