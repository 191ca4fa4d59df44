"""The host reads the top speed to choose each time step. The cure reads it in the kernel."""

import torch
import triton
import triton.language as tl

KIND = "host-wait"


@triton.jit
def advance(u, out, speed, speeds, tick, ON_DEVICE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if ON_DEVICE:
        speed = tl.load(speeds + tick)
    here, left = tl.load(u + at), tl.load(u + at - 1, at > 0, 1.0)
    new = here - 0.4 / speed * (here * here - left * left)
    tl.store(out + at, new)
    tl.atomic_max(speeds + tick + 1, tl.max(new), sem="relaxed")


def build(cured, scale):
    n, ticks = int(1536 * scale) * 4096, 32
    initial = torch.rand(n, device="cuda") + 0.5
    fields = [torch.empty_like(initial) for _ in range(2)]
    speeds = torch.zeros(ticks + 1, device="cuda")
    speeds[0] = initial.max()

    def step():
        speeds[1:].zero_()
        u = initial
        for tick in range(ticks):
            speed = 0.0 if cured else speeds[tick].item()  # the cause
            advance[(n // 4096,)](u, fields[tick % 2], speed, speeds, tick, cured, 4096)
            u = fields[tick % 2]
        return u

    return step
