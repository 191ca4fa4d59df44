"""Each of 264 options is priced by Monte Carlo on a single warp. The cure has eight for each."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


@triton.jit
def price(strikes, out, seed, rounds, PATHS: tl.constexpr):
    option, total = tl.program_id(0), tl.zeros((PATHS,), tl.float32)
    strike = tl.load(strikes + option)
    for i in range(rounds):
        z = tl.randn(seed, (option * rounds + i) * PATHS + tl.arange(0, PATHS))
        total += tl.maximum(100 * tl.exp(0.03 + 0.2 * z) - strike, 0)
    tl.store(out + option, tl.sum(total) / (rounds * PATHS))


def build(cured, scale):
    strikes = torch.linspace(60, 140, 264, device="cuda")
    out, rounds, warps = torch.empty_like(strikes), int(512 * scale), 8 if cured else 1
    return lambda: price[(264,)](strikes, out, 1234, rounds, 256, num_warps=warps)  # the cause
