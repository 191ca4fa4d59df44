"""Every pass of a sorting network is launched from Python. The cure replays a CUDA graph."""

import torch
import triton
import triton.language as tl

KIND = "graph"


@triton.jit(do_not_specialize=["span", "gap"])
def exchange(keys, span, gap, BLOCK: tl.constexpr):
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    low = pair // gap * 2 * gap + pair % gap
    a, b = tl.load(keys + low), tl.load(keys + low + gap)
    keep = (a <= b) == ((low & span) == 0)
    tl.store(keys + low, tl.where(keep, a, b))
    tl.store(keys + low + gap, tl.where(keep, b, a))


def build(cured, scale):
    n = triton.next_power_of_2(int(131072 * scale))
    depths = torch.rand(n, device="cuda")
    keys = torch.empty_like(depths)

    def sort():
        keys.copy_(depths)
        for stage in range(1, n.bit_length()):
            for level in reversed(range(stage)):
                exchange[(n // 512,)](keys, 1 << stage, 1 << level, BLOCK=256)  # the cause
        return keys

    if cured:
        sort()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            sort()

    def step():
        if not cured:
            return sort()
        graph.replay()
        return keys

    return step
