"""One token attends to a long cache, with a program for each head. The cure splits it."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def decode(q, k, v, out, sums, span):
    part, d = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, 128)
    query = tl.load(q + tl.program_id(0) * 128 + d).to(tl.float32) * 0.088
    top, weight, total = -float("inf"), 0.0, tl.zeros((128,), tl.float32)
    for start in range(0, span, 64):
        at = (part * span + start + tl.arange(0, 64))[:, None] * 128 + d
        scores = tl.sum(tl.load(k + at) * query, 1)
        new = tl.maximum(top, tl.max(scores))
        p, old = tl.exp(scores - new), tl.exp(top - new)
        total = total * old + tl.sum(p[:, None] * tl.load(v + at), 0)
        top, weight = new, weight * old + tl.sum(p)
    tl.store(out + part * 128 + d, total / weight)
    tl.store(sums + part, top + tl.log(weight))


def build(cured, scale):
    length, parts = int(32768 * scale), 32 if cured else 1
    k, v = torch.randn(2, 16, length, 128, device="cuda", dtype=torch.float16)
    q, out = k[:, 0].clone(), torch.empty(16, parts, 128, device="cuda")
    sums = out.new_empty(16, parts, 1)

    def step():
        decode[16, parts](q, k, v, out, sums, length // parts)  # the cause
        return (out * sums.softmax(1)).sum(1) if cured else out[:, 0]

    return step
