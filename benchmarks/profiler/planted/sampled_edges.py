"""Edge scores are tuned for each sampled subgraph's size. The cure tunes them once."""

import torch
import triton
import triton.language as tl

KIND = "autotune"


@triton.jit
def score(nodes, sources, targets, out, edges, D: tl.constexpr, BLOCK: tl.constexpr):
    at, d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D)
    u, v = tl.load(sources + at, at < edges, 0), tl.load(targets + at, at < edges, 0)
    products = tl.load(nodes + u[:, None] * D + d) * tl.load(nodes + v[:, None] * D + d)
    tl.store(out + at, tl.sigmoid(tl.sum(products, 1)), at < edges)


def build(cured, scale):
    most, nodes = int(2**21 * scale), torch.randn(50_000, 64, device="cuda")
    sources, targets = torch.randint(len(nodes), (2, most), device="cuda", dtype=torch.int32)
    out, samples = nodes.new_empty(most), iter(range(10**6))
    configs = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 128}, num_warps=8)]
    kernel = triton.autotune(configs, key=["D"] if cured else ["edges", "D"])(score)

    def step():
        edges = most - 1 - next(samples) * 346 % (most // 4)
        launch = kernel[lambda meta: (triton.cdiv(edges, meta["BLOCK"]),)]
        launch(nodes, sources, targets, out, edges, 64)  # the cause

    return step
