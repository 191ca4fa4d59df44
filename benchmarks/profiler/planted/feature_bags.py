"""A launch pools the embeddings of each sparse feature. The cure is one launch for all."""

import torch
import triton
import triton.language as tl

import tilewright as tw

KIND = "fuse"


@triton.jit
def pool(table, ids, out, BAG: tl.constexpr, D: tl.constexpr):
    samples, d = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, D)
    total = tl.zeros((32, D), tl.float32)
    for slot in range(BAG):
        total += tl.load(table + tl.load(ids + samples * BAG + slot)[:, None] * D + d)
    tl.store(out + samples[:, None] * D + d, total / BAG)


def build(cured, scale):
    sizes, batch = [500 + 173 * i for i in range(max(int(128 * scale), 32))], 256
    tables = [torch.randn(n, 32, device="cuda", dtype=torch.float16) for n in sizes]
    ids = [torch.randint(n, (batch, 4), device="cuda") for n in sizes]
    pooled = [tables[0].new_empty(batch, 32) for _ in sizes]

    def step():
        if cured:
            tw.foreach(pool, (batch // 32,), tables, ids, pooled, BAG=4, D=32)
            return
        for table, bags, out in zip(tables, ids, pooled, strict=True):
            pool[(batch // 32,)](table, bags, out, BAG=4, D=32)  # the cause

    return step
