"""The tile shapes that the planner chooses among.

The list is short on purpose: each entry, and each split one again, is a kernel to compile. With the
kernels that add sums up, a dense 16-bit layer needs at most 12 over all values of m.
"""

from dataclasses import dataclass

from tilewright.hardware import Gpu
from tilewright.matmul.planner.problem import Problem
from tilewright.matmul.planner.resources import (
    has_warpgroup_mma,
    is_16_bit,
    may_halve,
    promotes_sums,
)


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    depth_bytes: int  # of a row of `a`, in one block of k
    num_warps: int
    num_stages: int  # fewer are used where shared memory is short
    persistent: bool = False
    splittable: bool = False
    stream_k: bool = False


# Each fills an SM's shared memory, since a narrow tile is limited by its bytes in flight.
# With 192 rows, or with stream-k, a problem whose last wave would be ragged may fill the SMs.
_HOPPER = (
    Tile(16, 64, 512, 4, 5, splittable=True),
    Tile(32, 64, 512, 4, 4),
    Tile(64, 64, 256, 4, 6),
    Tile(64, 128, 128, 4, 8),
    Tile(128, 128, 128, 4, 5, persistent=True),
    Tile(128, 128, 128, 4, 5, persistent=True, stream_k=True),
    Tile(192, 128, 128, 4, 5),
    Tile(128, 256, 128, 8, 4, persistent=True),
)
# For other dtypes and widths, and for Blackwell.
_WARPGROUP = (
    Tile(16, 64, 512, 4, 5, splittable=True),
    Tile(32, 64, 512, 4, 4),
    Tile(64, 32, 512, 4, 4),
    Tile(64, 64, 256, 4, 6, splittable=True),
    Tile(64, 128, 128, 4, 8),
    Tile(128, 128, 128, 4, 6, splittable=True),
    Tile(128, 128, 128, 4, 5, persistent=True),
    Tile(128, 256, 128, 8, 4, persistent=True),
)
# Experts give many short tiles. Two programs on an SM hide each other's start and end.
_WARPGROUP_RAGGED = (
    Tile(16, 64, 512, 4, 5, splittable=True),
    Tile(16, 64, 256, 4, 4),
    Tile(16, 128, 256, 4, 3),
    Tile(32, 128, 128, 4, 5),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 128, 8, 3),
    Tile(128, 256, 128, 8, 4),
    Tile(128, 256, 128, 8, 4, persistent=True),
)
_HOPPER_RAGGED = (*_WARPGROUP_RAGGED, Tile(192, 256, 128, 8, 4))
# Emptying the short accumulator stalls the tensor cores: take two sums a step, or share the SM.
_PROMOTED_FP8 = (
    Tile(16, 64, 256, 4, 5, splittable=True),
    Tile(32, 64, 256, 4, 4, splittable=True),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 64, 256, 4, 6),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 128, 256, 4, 4, splittable=True),
    Tile(128, 128, 128, 4, 3, splittable=True),
)
# Each step's product is scaled as it is added, so a second program must keep the tensor cores busy.
_BLOCK_SCALED = (
    Tile(16, 64, 128, 4, 8, splittable=True),
    Tile(32, 64, 128, 4, 6, splittable=True),
    Tile(64, 64, 128, 4, 4, splittable=True),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 128, 8, 4),
)
# The same where TMA loads both operands, so that the product can be made in halves.
_BLOCK_SCALED_HALVES = (
    Tile(16, 64, 256, 4, 5, splittable=True),
    Tile(32, 64, 256, 4, 4, splittable=True),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 64, 256, 4, 6, splittable=True),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 128, 256, 4, 4),
    Tile(128, 128, 128, 4, 3),
)
# Decoding takes more instructions than multiplying, so many warps must be resident.
_MXFP4 = (
    Tile(16, 32, 128, 2, 4, splittable=True),
    Tile(32, 64, 256, 4, 3, splittable=True),
    Tile(64, 64, 128, 4, 3),
    Tile(128, 64, 128, 4, 3),
    Tile(128, 128, 128, 8, 4),
)
_HOPPER_MXFP4 = (
    Tile(16, 64, 256, 4, 4, splittable=True),
    Tile(16, 128, 256, 4, 3),
    Tile(32, 128, 256, 4, 3),
    Tile(64, 128, 256, 4, 3),
    Tile(128, 128, 128, 8, 3),
)
# Operands pass through registers: older and consumer GPUs, AMD, fp32, and unaligned weights.
_THROUGH_REGISTERS = (
    Tile(16, 64, 256, 4, 4, splittable=True),
    Tile(32, 64, 256, 4, 4, splittable=True),
    Tile(64, 64, 128, 4, 4, splittable=True),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 128, 8, 4),
    Tile(128, 256, 128, 8, 3),
)


def tiles_for(problem: Problem, gpu: Gpu) -> tuple[Tile, ...]:
    is_hopper = gpu.arch == "sm_90" and problem.aligned
    if problem.weight_dtype == "mxfp4":
        if is_hopper and problem.dtype == "bf16":
            return _HOPPER_MXFP4
        # With the pointers of gathered rows, the last has too many registers to share an SM.
        return _MXFP4[:-1] if problem.gather else _MXFP4
    if problem.scales == "block":
        is_halved = is_hopper and problem.dtype == "fp8" and may_halve(problem)
        return _BLOCK_SCALED_HALVES if is_halved else _BLOCK_SCALED
    if problem.dtype == "fp32" or not problem.aligned:
        return _THROUGH_REGISTERS[:-1]  # the widest would spill
    if not has_warpgroup_mma(problem, gpu):
        return _THROUGH_REGISTERS
    if promotes_sums(problem, gpu):
        return _PROMOTED_FP8
    # Stacked weights that are contiguous along n take two products, as a tile of two parts does.
    # Such a tile is stored through pointers, and spills unless Triton can vectorise that.
    allows_parts = (problem.k_major or not problem.is_gated) and problem.out_n % 16 == 0
    if is_hopper and is_16_bit(problem) and allows_parts:
        return _HOPPER_RAGGED if problem.experts else _HOPPER
    return _WARPGROUP_RAGGED if problem.experts else _WARPGROUP
