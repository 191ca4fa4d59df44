"""One warp holds the whole state of a head of linear attention. The cure has eight."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def recur(q, k, v, out, length, D: tl.constexpr):
    state = tl.zeros((D, D), tl.float32)
    for t in range(length):
        at = (tl.program_id(0) * length + t) * D + tl.arange(0, D)
        key, value = tl.load(k + at).to(tl.float32), tl.load(v + at).to(tl.float32)
        state = 0.95 * state + key[:, None] * value[None, :]
        tl.store(out + at, tl.sum(state * tl.load(q + at).to(tl.float32)[:, None], 0))


def build(cured, scale):
    heads, length, warps = int(1024 * scale), 48, 8 if cured else 1
    q, k, v, out = torch.randn(4, heads, length, 128, device="cuda", dtype=torch.bfloat16)
    return lambda: recur[(heads,)](q, k, v, out, length, 128, num_warps=warps)  # the cause
