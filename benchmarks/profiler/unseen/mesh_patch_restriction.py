"""Each patch of an adaptive mesh is coarsened by its own launch. The cure is tw.foreach."""

import torch
import triton
import triton.language as tl

import tilewright as tw

KIND = "fuse"


@triton.jit
def restrict(fine, coarse, width, cells, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    corner = (at // width * 4 * width + at % width * 2)[:, None] + tl.arange(0, 2)[None, :]
    inside = at[:, None] < cells
    pairs = tl.load(fine + corner, inside, 0.0) + tl.load(fine + corner + 2 * width, inside, 0.0)
    tl.store(coarse + at, 0.25 * tl.sum(pairs, 1), at < cells)


def build(cured, scale):
    shapes = [(int(128 * scale) + 8 * (i % 5), 16 * (1 + i % 3)) for i in range(180)]
    fines = [torch.randn(2 * height, 2 * width, device="cuda") for height, width in shapes]
    coarses = [torch.empty(shape, device="cuda") for shape in shapes]
    widths, counts = [width for _, width in shapes], [patch.numel() for patch in coarses]
    grids = [(triton.cdiv(cells, 256),) for cells in counts]

    def step():
        if cured:
            tw.foreach(restrict, grids, fines, coarses, widths, counts, BLOCK=256)
        else:
            for i, grid in enumerate(grids):
                restrict[grid](fines[i], coarses[i], widths[i], counts[i], BLOCK=256)  # the cause
        return coarses

    return step
