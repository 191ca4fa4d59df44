"""A mask whose bound is odd makes each store one of 2 bytes. The cure pads the tensors."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def increment(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)  # the cause


def build(cured, scale):
    n = int(2**27 * scale) - (0 if cured else 3)
    x, out = (torch.empty(n, device="cuda", dtype=torch.float16) for _ in range(2))
    return lambda: increment[(triton.cdiv(n, 1024),)](x, out, n, BLOCK=1024)
