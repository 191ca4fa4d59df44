"""Two warps bisect for each request's top-p threshold. The cure has sixteen."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


@triton.jit
def bisect(probabilities, out, p, words, BLOCK: tl.constexpr):
    row, low, high = probabilities + tl.program_id(0) * words, 0.0, 1.0
    for _ in range(20):
        middle, mass = (low + high) / 2, tl.zeros((BLOCK,), tl.float32)
        for start in range(0, words, BLOCK):
            x = tl.load(row + start + tl.arange(0, BLOCK)).to(tl.float32)
            mass += tl.where(x >= middle, x, 0.0)
        enough = tl.sum(mass) >= p
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    tl.store(out + tl.program_id(0), low)


def build(cured, scale):
    requests, words, warps = 256, int(32768 * scale), 16 if cured else 2
    probabilities = (3 * torch.randn(requests, words, device="cuda")).softmax(1).bfloat16()
    out, launch = torch.empty(requests, device="cuda"), bisect[(requests,)]
    return lambda: launch(probabilities, out, 0.9, words, 256 * warps, num_warps=warps)  # the cause
