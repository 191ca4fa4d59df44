"""Each layer uploads the positions for RoPE from a list. The cure has one pinned upload."""

import torch

KIND = "host-wait"


def build(cured, scale):
    x = torch.randn(8, 4096, device="cuda", dtype=torch.bfloat16)
    weights = x.new_empty(int(28672 * scale), 4096).normal_(std=1 / 64)
    angles = torch.rand(2048, 2048, device="cuda", dtype=torch.bfloat16)
    lengths = [100 + 37 * i for i in range(8)]
    pinned = torch.tensor(lengths).pin_memory()

    def step():
        once = pinned.to("cuda", non_blocking=True) if cured else None
        for _ in range(14):
            at = once if cured else torch.tensor(lengths, device="cuda")  # the cause
            angle, (a, b) = angles[at], x.chunk(2, 1)
            cos, sin = angle.cos(), angle.sin()
            out = torch.cat((a * cos - b * sin, a * sin + b * cos), 1) @ weights.T
        return out

    return step
