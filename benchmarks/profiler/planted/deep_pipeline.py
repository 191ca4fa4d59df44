"""Attention's six stages leave room for one program of four warps on an SM. The cure has two."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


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
    heads, length, stages = int(96 * scale), 2048, 2 if cured else 6
    q, k, v, out = torch.randn(4, heads, length, 64, device="cuda", dtype=torch.float16)
    launch = attend[length // 64, heads]
    return lambda: launch(q, k, v, out, length, 64, 128, 64, num_stages=stages)  # the cause
