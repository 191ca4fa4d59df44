"""Each electrode's long record is walked by just two warps. The cure gives it thirty-two."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


@triton.jit
def teager(signal, out, n, BLOCK: tl.constexpr):
    record = signal + tl.program_id(0) * n
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(record + at)
        before = tl.load(record + at - 4, at >= 4, 0.0)
        after = tl.load(record + at + 4, at < n - 4, 0.0)
        total += x * x - before * after
    tl.store(out + tl.program_id(0), tl.sum(total) / n)


def build(cured, scale):
    electrodes, n = 256, int(96 * scale) * 4096
    signal = torch.randn(electrodes, n, device="cuda")
    out, warps = signal.new_empty(electrodes), 32 if cured else 2

    def step():
        teager[(electrodes,)](signal, out, n, 128 * warps, num_warps=warps)  # the cause
        return out

    return step
