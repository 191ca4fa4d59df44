"""The gradient of a bias. Torch's `sum` takes the host longer than a prepared launch."""

# Triton gives an annotation on a kernel's parameter a meaning of its own.
# mypy: allow-untyped-defs

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tilewright.hardware import Gpu
from tilewright.matmul.kernels.overlap import await_inputs
from tilewright.matmul.launcher import Launcher, allocator, overlaps_launches
from tilewright.matmul.planner.problem import ceil_div

MAX_ROWS = 4096  # a program takes all rows. With more, the GPU and not the host bounds a step
_BLOCK_M, _BLOCK_N = 256, 16


@triton.jit
def column_sum_kernel(
    rows, out, m, n, stride, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    columns = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, m, BLOCK_M):
        row = start + tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
        live = (row < m) & (columns < n)[None, :]
        total += tl.load(rows + row * stride + columns[None, :], mask=live, other=0.0)
    tl.store(out + columns, tl.sum(total, 0), mask=columns < n)


def column_summer(
    gpu: Gpu, like: torch.Tensor, dtype: torch.dtype
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Adds up, in float32, the contiguous rows of matrices with the signature of `like`."""
    (m, n), device = like.shape, like.get_device()
    fixed = m, n, like.stride(0), _BLOCK_M, _BLOCK_N, overlaps_launches(gpu)
    launch = Launcher(column_sum_kernel, gpu, ceil_div(n, _BLOCK_N), fixed)
    new = allocator((n,), dtype)

    def column_sums(rows: torch.Tensor) -> torch.Tensor:
        launch(device, rows, out := new(rows))
        return out

    return column_sums
