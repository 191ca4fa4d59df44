"""Rows of int8 genotypes have an odd length. The cure pads them with zeros to a multiple of 16."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def score(genotypes, effects, out, variants, PADDED: tl.constexpr, TRAITS: tl.constexpr):
    people = tl.program_id(1) * 128 + tl.arange(0, 128)[:, None]
    traits = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    rows, total = genotypes + people * variants, tl.zeros((128, 128), tl.int32)
    for start in range(0, PADDED, 64):
        at = start + tl.arange(0, 64)
        doses = tl.load(rows + at[None, :], at[None, :] < variants, 0)  # the cause
        weights = tl.load(effects + traits * PADDED + at[:, None])
        total = tl.dot(doses, weights, total, out_dtype=tl.int32)
    tl.store(out + people * TRAITS + traits, total)


def build(cured, scale):
    people, variants, padded, traits = int(264 * scale) * 128, 4093, 4096, 512
    genotypes = torch.randint(0, 3, (people, variants), device="cuda", dtype=torch.int8)
    effects = torch.randint(-127, 128, (traits, padded), device="cuda", dtype=torch.int8)
    out = torch.empty(people, traits, device="cuda", dtype=torch.int32)
    if cured:
        genotypes = torch.nn.functional.pad(genotypes, (0, -variants % 16))
    grid = (traits // 128, people // 128)

    def step():
        score[grid](genotypes, effects, out, genotypes.shape[1], padded, traits, num_warps=8)
        return out

    return step
