"""Boosted trees are walked by a grid capped at 264 small programs. The cure lifts the cap."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


@triton.jit
def predict(x, features, values, out, n, trees, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        rows, total = start + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        for tree in range(trees):
            base, node = tree << (DEPTH + 1), tl.full((BLOCK,), 1, tl.int32)
            for _ in range(DEPTH):
                value = tl.load(x + tl.load(features + base + node) * n + rows)
                node = 2 * node + (value > tl.load(values + base + node))
            total += tl.load(values + base + node)
        tl.store(out + rows, total)


def build(cured, scale):
    n, trees, depth = int(2**19 * scale), 40, 5
    x, out = torch.randn(12, n, device="cuda"), torch.empty(n, device="cuda")
    features = torch.randint(12, (trees, 2 << depth), device="cuda", dtype=torch.int32)
    values = torch.randn(trees, 2 << depth, device="cuda")
    launch = predict[(n // 64 if cured else min(n // 64, 264),)]
    return lambda: launch(x, features, values, out, n, trees, depth, 64, num_warps=2)  # the cause
