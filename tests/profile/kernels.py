"""Small kernels that several tests of the profiler launch."""

import torch
import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr = 1024):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def double_some(x, lengths):
    """Row r of 64 has `lengths[r]` lanes."""
    i = tl.arange(0, 64)
    at, live = x + tl.program_id(0) * 64 + i, i < tl.load(lengths + tl.program_id(0))
    tl.store(at, tl.load(at, live) * 2, live)


@triton.jit
def take_tickets(counters, x, n, LOOPS: tl.constexpr, SHARED: tl.constexpr):
    counter = counters if SHARED else counters + tl.program_id(0) // 8
    ticket = tl.atomic_add(counter, 1)
    if LOOPS:
        while ticket < n:
            tl.store(x + ticket, tl.load(x + ticket) * 2)
            ticket = tl.atomic_add(counter, 1)
    elif ticket < n:
        tl.store(x + ticket, tl.load(x + ticket) * 2)


def _described(grid, kernel, args):
    return {"name": f"scale[{args['n']}]", "flops16": 7 * args["n"], "first": args["x"][:2]}


@triton.jit(launch_metadata=_described)
def scale(x, n):
    i = tl.arange(0, 64)
    tl.store(x + i, tl.load(x + i, i < n) * 2, i < n)


def adder(n):
    x = torch.ones(n, device="cuda")
    out = torch.empty_like(x)

    def launch():
        add[(triton.cdiv(n, 1024),)](x, x, out, n)

    launch.out = out
    return launch
