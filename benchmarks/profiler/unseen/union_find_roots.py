"""One two-warp program for each SM chases parent links. The cure launches 16 for each SM."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


@triton.jit
def find(parents, roots, n, hops, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        node = tl.load(parents + at)
        for _ in range(hops):
            node = tl.load(parents + node)
        tl.store(roots + at, node)


def build(cured, scale):
    n, hops = int(2**22 * scale), 10
    nodes = torch.arange(n, device="cuda", dtype=torch.int32)
    earlier = (torch.rand(n, device="cuda") * (nodes // 2)).int()
    parents, roots = torch.where(nodes < n // 1024, nodes, earlier), torch.empty_like(nodes)
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    programs = sms * (16 if cured else 1)

    def step():
        find[(programs,)](parents, roots, n, hops, 64, num_warps=2)  # the cause
        return roots

    return step
