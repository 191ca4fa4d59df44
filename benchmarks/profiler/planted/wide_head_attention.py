"""Attention with heads of 256 keeps the tiles of smaller heads. The cure has half the rows."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def attend(q, k, v, out, length, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    base, d = tl.program_id(1) * length, tl.arange(0, D)[None, :]
    mine = (base + tl.program_id(0) * M + tl.arange(0, M))[:, None] * D + d
    queries, total = tl.load(q + mine), tl.zeros((M, D), tl.float32)
    top, weight = tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)
    for start in range(0, length, N):
        at = (base + start + tl.arange(0, N))[:, None] * D + d
        scores = tl.dot(queries, tl.load(k + at).T) * (1.4427 / D**0.5)
        new = tl.maximum(top, tl.max(scores, 1))
        p, old = tl.exp2(scores - new[:, None]), tl.exp2(top - new)
        total = tl.dot(p.to(queries.dtype), tl.load(v + at), total * old[:, None])
        top, weight = new, weight * old + tl.sum(p, 1)
    tl.store(out + mine, total / weight[:, None])


def build(cured, scale):
    heads, length, rows = int(32 * scale), 2048, 64 if cured else 128
    q, k, v, out = torch.randn(4, heads, length, 256, device="cuda", dtype=torch.bfloat16)
    launch = attend[length // rows, heads]
    return lambda: launch(q, k, v, out, length, rows, 32, 256, num_stages=2)  # the cause
