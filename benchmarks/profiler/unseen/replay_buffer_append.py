"""A ring buffer's moving head is a constexpr. The cure passes it as an ordinary argument."""

import torch
import triton
import triton.language as tl

KIND = "recompile"


@triton.jit(do_not_specialize=["head"])
def append(seen, mean, spread, ring, head, capacity, WIDTH: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, WIDTH)
    scaled = (tl.load(seen + row * WIDTH + at) - tl.load(mean + at)) / tl.load(spread + at)
    tl.store(ring + (head + row) % capacity * WIDTH + at, tl.clamp(scaled, -5.0, 5.0))


@triton.jit
def append_at(seen, mean, spread, ring, HEAD: tl.constexpr, capacity, WIDTH: tl.constexpr):
    append(seen, mean, spread, ring, HEAD, capacity, WIDTH)


def build(cured, scale):
    actors, width = int(16384 * scale), 2048
    capacity = 4 * actors + 1
    seen = torch.randn(actors, width, device="cuda")
    mean, spread = seen.mean(0), seen.std(0)
    ring = torch.zeros(capacity, width, device="cuda", dtype=torch.float16)
    kernel, head = append if cured else append_at, 0

    def step():
        nonlocal head
        kernel[(actors,)](seen, mean, spread, ring, head, capacity, width)  # the cause
        head = (head + actors) % capacity
        return ring

    return step
