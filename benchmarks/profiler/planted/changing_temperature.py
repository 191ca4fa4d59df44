"""A temperature that changes at every call is a constexpr. The cure passes it at run time."""

import torch
import triton
import triton.language as tl

KIND = "recompile"


@triton.jit
def soften(x, temperature: tl.constexpr):
    powers = tl.exp(tl.load(x + tl.arange(0, 512)) / temperature)
    tl.store(x + tl.arange(0, 512), powers / tl.sum(powers))


@triton.jit
def soften_by_any(x, temperature):
    powers = tl.exp(tl.load(x + tl.arange(0, 512)) / temperature)
    tl.store(x + tl.arange(0, 512), powers / tl.sum(powers))


def build(cured, scale):
    x, temperatures = torch.rand(512, device="cuda"), iter(range(101, 10_000))

    def step():
        for _ in range(5):
            (soften_by_any if cured else soften)[(1,)](x, next(temperatures) / 100)  # the cause

    return step
