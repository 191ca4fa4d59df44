"""A sign-flip test has a program for each of 140 resamples. The cure takes each in parts."""

import torch
import triton
import triton.language as tl

KIND = "ragged-wave"


@triton.jit
def resample(differences, sums, seed, share, BLOCK: tl.constexpr):
    trial, part = tl.program_id(0), tl.program_id(1)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, share, BLOCK):
        at = part * share + start + tl.arange(0, BLOCK)
        x = tl.load(differences + at)
        total += tl.where(tl.rand(seed + trial, at) < 0.5, x, -x)
    tl.store(sums + trial * tl.num_programs(1) + part, tl.sum(total))


def build(cured, scale):
    trials, n, parts = 140, int(2**20 * scale), 16 if cured else 1
    differences = torch.randn(n, device="cuda")
    sums, launch = differences.new_empty(trials, parts), resample[trials, parts]
    return lambda: launch(differences, sums, 2024, n // parts, 2048, num_warps=16)  # the cause
