"""A persistent codebook search has 144 programs, as a whole GH100 has SMs. The cure has 132."""

import torch
import triton
import triton.language as tl

KIND = "ragged-wave"


@triton.jit
def quantise(x, codebook, out, tiles, codes, D: tl.constexpr):
    d, lanes = tl.arange(0, D)[None, :], tl.arange(0, 128)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        rows = tile * 128 + lanes
        vectors = tl.load(x + rows[:, None] * D + d)
        best, chosen = tl.full((128,), -float("inf"), tl.float32), tl.zeros((128,), tl.int32)
        for start in range(0, codes, 128):
            entries = tl.load(codebook + (start + lanes)[:, None] * D + d)
            top, at = tl.max(tl.dot(vectors, entries.T), 1, return_indices=True)
            best, chosen = tl.maximum(best, top), tl.where(top > best, start + at, chosen)
        tl.store(out + rows, chosen)


def build(cured, scale):
    tiles, programs = 1536, 132 if cured else 144
    x = torch.randn(tiles * 128, 256, device="cuda", dtype=torch.bfloat16)
    codebook, out = x[: int(2048 * scale)].clone(), x.new_empty(len(x), dtype=torch.int32)
    launch, n = quantise[(programs,)], len(codebook)
    return lambda: launch(x, codebook, out, tiles, n, 256, num_warps=8, num_stages=2)  # the cause
