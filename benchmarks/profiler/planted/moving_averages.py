"""A launch for the average of each of 150 weights. The cure is one launch for all."""

import torch
import triton
import triton.language as tl

import tilewright as tw

KIND = "fuse"


@triton.jit
def follow(average, weight, rate, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    old = tl.load(average + at, at < n)
    tl.store(average + at, old + rate * (tl.load(weight + at, at < n) - old), at < n)


def build(cured, scale):
    averages, weights = ([torch.rand(50_000, device="cuda") for _ in range(150)] for _ in range(2))

    def step():
        if cured:
            tw.foreach(follow, (49,), averages, weights, 0.01, 50_000, BLOCK=1024)
            return
        for average, weight in zip(averages, weights, strict=True):
            follow[(49,)](average, weight, 0.01, 50_000, BLOCK=1024)  # the cause

    return step
