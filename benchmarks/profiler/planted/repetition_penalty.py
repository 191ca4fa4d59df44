"""A launch penalises the repeated tokens of each request. The cure is one launch for all."""

import torch
import triton
import triton.language as tl

import tilewright as tw

KIND = "fuse"


@triton.jit
def penalise(logits, seen, penalty, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, repeated = tl.load(logits + at, at < n), tl.load(seen + at, at < n) != 0
    tl.store(logits + at, tl.where(repeated & (x > 0), x / penalty, x), at < n)


def build(cured, scale):
    requests, words = max(int(96 * scale), 32), 32000
    logits = [torch.randn(words, device="cuda") for _ in range(requests)]
    seen = [(torch.rand(words, device="cuda") < 0.02).to(torch.int8) for _ in range(requests)]
    penalties = [1.05 + 0.05 * (i % 4) for i in range(requests)]

    def step():
        if cured:
            tw.foreach(penalise, (16,), logits, seen, penalties, words, BLOCK=2048)
            return
        for row, mask, penalty in zip(logits, seen, penalties, strict=True):
            penalise[(16,)](row, mask, penalty, words, BLOCK=2048)  # the cause

    return step
