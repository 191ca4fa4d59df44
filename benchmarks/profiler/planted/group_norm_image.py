"""Group norm of one large image has a program for each of 32 groups. The cure splits them."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def moments(x, sums, span, BLOCK: tl.constexpr):
    group, part = tl.program_id(0), tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    first, second = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, span, BLOCK):
        values = tl.load(x + part * span + start + tl.arange(0, BLOCK)).to(tl.float32)
        first, second = first + values, second + values * values
    tl.atomic_add(sums + 2 * group, tl.sum(first))
    tl.atomic_add(sums + 2 * group + 1, tl.sum(second))


def build(cured, scale):
    x = torch.randn(128, int(1024 * scale), 1024, device="cuda", dtype=torch.float16)
    size, parts = x.numel() // 32, 32 if cured else 1

    def step():
        sums = torch.zeros(32, 2, device="cuda")
        moments[32, parts](x, sums, size // parts, 4096, num_warps=8)  # the cause
        return sums / size

    return step
