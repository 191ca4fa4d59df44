"""Keys are masked by a head size of 72 that is known only at run time. The cure has it constant."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def best_scores(q, k, out, length, size, SIZE: tl.constexpr, KNOWN: tl.constexpr):
    head, d = tl.program_id(1), tl.arange(0, 128)[None, :]
    rows = head * length + tl.program_id(0) * 64 + tl.arange(0, 64)
    queries = tl.load(q + rows[:, None] * SIZE + d, d < SIZE, 0.0)
    top, inside = tl.full((64,), -float("inf"), tl.float32), d < (SIZE if KNOWN else size)
    for start in range(0, length, 64):
        at = head * length + start + tl.arange(0, 64)
        keys = tl.load(k + at[:, None] * SIZE + d, inside, 0.0)  # the cause
        top = tl.maximum(top, tl.max(tl.dot(queries, keys.T), 1))
    tl.store(out + rows, top)


def build(cured, scale):
    heads, length = int(256 * scale), 1024
    q, k = torch.randn(2, heads, length, 72, device="cuda", dtype=torch.float16)
    out = torch.empty(heads, length, device="cuda")
    return lambda: best_scores[length // 64, heads](q, k, out, length, 72, 72, cured)
