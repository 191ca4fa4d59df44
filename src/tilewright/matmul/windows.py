"""Which matrices TMA moves for a plan, and in what boxes."""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.hardware import Gpu
from tilewright.matmul.operands import Operands, is_one, may_exceed
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import ELEMENT_BYTES
from tilewright.matmul.planner.resources import (
    has_two_parts,
    masks_rows,
    needs_finish,
    short_rows,
    smaller_part,
)

# The fields of a `TensorDescriptor` but its tensor, or None for an operand read through pointers.
Window = dict[str, Any] | None


def stacking(operands: Operands) -> str:
    _, along_n, along_k = operands.strides.b
    by_halves = is_one(along_n) and not is_one(along_k)
    return ("halves" if by_halves else "pairs") if operands.stacked else ""


def copies_weights(operands: Operands, plan: Plan) -> bool:
    """Triton passes stacked weights through registers, if TMA brings them as the left operand."""
    is_right_operand = not plan.swap_operands and operands.problem.weight_dtype != "mxfp4"
    is_in_parts = operands.problem.scales == "block" or has_two_parts(plan)
    if is_in_parts and stacking(operands) == "halves":
        return False  # its two products would need four accumulators
    return plan.tma and (not operands.stacked or (is_right_operand and plan.block_n > 16))


def _stores_tiles(operands: Operands, plan: Plan) -> bool:
    """A descriptor costs the host microseconds, which only a large or repeated store earns back."""
    problem = operands.problem
    is_boxed = not (problem.experts or problem.scatter or needs_finish(problem, plan))
    is_whole = not (plan.stream_k or has_two_parts(plan))
    is_worthwhile = plan.persistent or plan.block_m >= 128
    return is_boxed and is_whole and is_worthwhile and operands.out_copyable


def windows_for(operands: Operands, plan: Plan, gpu: Gpu, halved: str) -> tuple[Window, ...]:
    """Those of `a`, `b`, the result, and `a` for a tile's smaller part."""
    problem, strides = operands.problem, operands.strides
    a = b = out = rest = None
    if not plan.tma:
        return a, b, out, rest
    m, n, k, out_n, batch = operands.sizes
    batches, depth = problem.experts or batch, plan.block_k >> (halved == "depth")
    if operands.a_copyable and not masks_rows(problem, plan):
        rows = plan.block_m - smaller_part(plan.block_m)
        a = _window((batches, m, k), strides.a, rows >> (halved == "rows"), depth)
        if few := smaller_part(plan.block_m) or short_rows(problem, plan, gpu):
            rest = _window((batches, m, k), strides.a, few, depth)
    if copies_weights(operands, plan):
        packing = 2 if problem.weight_dtype == "mxfp4" else 1
        window = _window_of_pairs if stacking(operands) == "pairs" else _window
        columns = plan.block_n >> (stacking(operands) == "halves")
        b = window((batches, n, k // packing), strides.b, columns, depth // packing)
    piece = plan.block_n // plan.epilogue_subtile >> problem.is_gated
    if _stores_tiles(operands, plan) and piece * ELEMENT_BYTES[problem.out_dtype] >= 16:
        out_strides = m * out_n if may_exceed(batches, 1) else 0, out_n, 1
        out = _window((batches, m, out_n), out_strides, plan.block_m, piece)
    return a, b, out, rest


def _window(shape: tuple[int, ...], strides: tuple[int, ...], lines: int, depth: int) -> Window:
    axes = [1, 2] if is_one(strides[2]) else [2, 1]
    if may_exceed(strides[0], 0):
        axes.insert(0, 0)
    return {
        "shape": [shape[axis] for axis in axes],
        "strides": [strides[axis] for axis in axes],
        "block_shape": [(1, lines, depth)[axis] for axis in axes],
    }


def _window_of_pairs(
    shape: tuple[int, ...], strides: tuple[int, ...], lines: int, depth: int
) -> Window:
    """Splits the columns of stacked weights in two dimensions, so that a copy interleaves them."""
    (batches, n, k), (along_batch, along_n, along_k) = shape, strides
    if not may_exceed(along_batch, 0):  # TMA takes no stride of 0
        batches, along_batch = 1, n * along_n
    return {
        "shape": [batches, n // 2, 2, k],
        "strides": [along_batch, along_n, n // 2 * along_n, along_k],
        "block_shape": [1, lines // 2, 2, depth],
    }


def through(window: Window, tensor: torch.Tensor) -> Any:
    if window is None:
        return tensor
    # The constructor takes microseconds to repeat checks that `describe` has made once.
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__.update(window, base=tensor)
    return descriptor
