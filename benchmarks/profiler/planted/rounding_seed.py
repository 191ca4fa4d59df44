"""Stochastic rounding takes each step's seed as a constexpr. The cure passes it at run time."""

import torch
import triton
import triton.language as tl

KIND = "recompile"


@triton.jit(do_not_specialize=["seed"])
def round_down(master, out, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(master + at).to(tl.uint32, bitcast=True)
    bits += tl.randint(seed, at).to(tl.uint32) & 0xFFFF
    tl.store(out + at, (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True))


@triton.jit
def round_with(master, out, SEED: tl.constexpr, BLOCK: tl.constexpr):
    round_down(master, out, SEED, BLOCK)


def build(cured, scale):
    master = torch.randn(int(2**26 * scale), device="cuda")
    out, seeds = torch.empty_like(master, dtype=torch.bfloat16), iter(range(1234, 2**30))
    launch = (round_down if cured else round_with)[(len(master) // 1024,)]
    return lambda: launch(master, out, next(seeds), 1024)  # the cause
