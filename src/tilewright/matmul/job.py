"""Turns a plan into launches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import triton

from tilewright import symbolic
from tilewright.compat.fast.allocation import Allocator
from tilewright.hardware import Gpu
from tilewright.matmul.index_check import IndexCheck, index_check
from tilewright.matmul.kernels.finish import finish_kernel, finish_stream_kernel
from tilewright.matmul.kernels.matmul import matmul_kernel
from tilewright.matmul.kernels.variant import Extras, Trained, Variant
from tilewright.matmul.launcher import Launcher, allocator, overlaps_launches
from tilewright.matmul.operands import Operands, is_one, may_exceed
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import ELEMENT_BYTES, SCALE_BLOCK, Problem, ceil_div
from tilewright.matmul.planner.resources import (
    MOST_SUMS,
    decodes_mxfp4,
    halving,
    has_tf32,
    imprecise_products,
    needs_finish,
    program_count,
    programs_per_sm,
    short_rows,
    smaller_part,
    uses_warpgroup_mma,
)
from tilewright.matmul.windows import Window, copies_weights, stacking, through, windows_for

_FINISH_BLOCK_N = 512
_STREAMED_PIECE = 16, 64
_PREFETCH_BYTES = 32 << 10  # for each tile. More would outlast the pause between two kernels


@dataclass(frozen=True)
class Job:
    """A matmul that lacks only its tensors."""

    out_shape: tuple[int, ...]
    new_out: Allocator
    check: IndexCheck | None  # if it has indices that are the user's
    multiply: Launcher | None = None  # if the result is not empty
    finish: tuple[Allocator, Launcher] | None = None  # for the partial sums, and to add them
    is_streamed: bool = False  # only some of its tiles are left as partial sums


def run_job(
    job: Job, a: torch.Tensor, b: torch.Tensor, extras: Extras, out: torch.Tensor | None = None
) -> torch.Tensor:
    if out is None:
        out = job.new_out(a)
    if job.check is not None:
        job.check(a, extras)
    if job.multiply is None:
        return out
    device = a.get_device()
    if job.finish is None:
        job.multiply(device, a, b, out, None, *extras)
    else:
        new_partials, finish = job.finish
        partials = new_partials(a)
        results = (out, partials) if job.is_streamed else (partials, None)
        job.multiply(device, a, b, *results, *extras)
        finish(device, partials, out, *extras)
    return out


def prepare_job(operands: Operands, plan: Plan, gpu: Gpu, **training: Any) -> Job:
    """`training` has those fields of the `Variant` that choose an epilogue of training."""
    problem = operands.problem
    m, n, k, out_n, batch = operands.sizes
    check = None if operands.checked_rows is None else index_check(operands, gpu)
    result = operands.out_shape, allocator(operands.out_shape, operands.out_dtype), check
    if not all(may_exceed(size, 0) for size in operands.out_shape):
        return Job(*result)
    is_boxed = operands.a_copyable and copies_weights(operands, plan)
    halved = halving(problem, plan, gpu) if is_boxed else ""
    if problem.scales == "block" and not halved:  # the plan may have counted on halves
        plan = replace(plan, block_k=min(plan.block_k, SCALE_BLOCK))
    windows = windows_for(operands, plan, gpu, halved)
    # In an export these must not test a size.
    least, most = (symbolic.minimum, symbolic.maximum) if symbolic.active() else (min, max)
    programs = program_count(problem, plan, gpu, (m, n, batch), least)
    steps = most(1, ceil_div(k, plan.block_k * plan.split_k))
    variant = _variant(operands, plan, gpu, windows, halved, steps)
    if training:  # its epilogues mask only rows
        variant = variant._replace(moves_columns=False, **training)
    options: dict[str, Any] = {"num_warps": plan.num_warps, "num_stages": plan.num_stages}
    if problem.batch_invariant:
        # Whether a multiply and an add are fused may differ from one tile shape to another.
        options["enable_fp_fusion"] = False
    if variant.await_products and programs_per_sm(problem, plan, gpu) > 1 and plan.num_warps == 8:
        options["maxnreg"] = 128  # another program on the SM must hide the wait
    if gpu.vendor == "amd":
        for name in "waves_per_eu", "matrix_instr_nonkdim", "kpack":
            options[name] = getattr(plan, name)
    sizes = operands.checked_rows, m, n, k, out_n, problem.experts or batch
    fixed = operands.strides, *sizes, plan.split_k, steps, plan.group_m, variant
    arrange = partial(_for_training if training else _for_multiply, windows, variant)
    multiply = Launcher(matmul_kernel, gpu, programs, fixed, arrange, **options)
    if plan.stream_k:
        finish = _finish_stream(operands, plan, variant, gpu, programs, steps)
        return Job(*result, multiply, finish, is_streamed=True)
    return Job(
        *result, multiply, _finish(operands, plan, variant, gpu) if variant.partial else None
    )


def _finish(
    operands: Operands, plan: Plan, variant: Variant, gpu: Gpu
) -> tuple[Allocator, Launcher]:
    m, n, _, out_n, batch = operands.sizes
    rows = batch * m
    sizes = rows, n, out_n, operands.problem.experts, plan.split_k
    fixed = *sizes, _FINISH_BLOCK_N, variant.expert_lanes, *_ending(variant)
    launcher = Launcher(finish_kernel, gpu, rows * ceil_div(n, _FINISH_BLOCK_N), fixed, _for_finish)
    return allocator((rows, plan.split_k, n), torch.float32), launcher


def _finish_stream(
    operands: Operands, plan: Plan, variant: Variant, gpu: Gpu, programs: int, steps: int
) -> tuple[Allocator, Launcher]:
    m, n, _, out_n, batch = operands.sizes
    streamed = batch * ceil_div(m, plan.block_m) * ceil_div(n, plan.block_n) % programs
    area = plan.block_m * plan.block_n
    sizes = m, n, out_n, batch, steps, plan.group_m, programs, plan.block_m, plan.block_n
    fixed = *sizes, *_STREAMED_PIECE, *_ending(variant)
    pieces = streamed * (area // math.prod(_STREAMED_PIECE))
    launcher = Launcher(finish_stream_kernel, gpu, pieces, fixed, _for_finish)
    return allocator((programs, MOST_SUMS, area), torch.float32), launcher


def _ending(variant: Variant) -> tuple[str, bool, bool]:
    return variant.activation, variant.checked, variant.overlap_launch


def _variant(
    operands: Operands, plan: Plan, gpu: Gpu, windows: tuple[Window, ...], halved: str, steps: int
) -> Variant:
    problem, k = operands.problem, operands.sizes.k
    a_rank, b_rank, out_rank = (len(window["shape"]) if window else 0 for window in windows[:3])
    mxfp4 = problem.weight_dtype == "mxfp4"
    clipped_by_tma = a_rank > 0 and b_rank > 0 and not mxfp4  # its scales come through pointers
    b_blocks, n = len(operands.strides.b_scale) == 3 and not mxfp4, operands.sizes.n
    is_movable = type(n) is int and n % 32 == 0 and not b_blocks  # it must stay aligned
    return Variant(
        block_m=plan.block_m,
        block_n=plan.block_n,
        block_k=plan.block_k,
        rest_m=smaller_part(plan.block_m),
        short_m=short_rows(problem, plan, gpu),
        persistent=plan.persistent,
        stream_k=plan.stream_k,
        swap_operands=plan.swap_operands,
        epilogue_subtile=plan.epilogue_subtile,
        xcd_swizzle=plan.xcd_swizzle,
        weight_cache_modifier=plan.weight_cache_modifier,
        expert_lanes=triton.next_power_of_2(problem.experts) if problem.experts else 0,
        a_descriptor=a_rank,
        b_descriptor=b_rank,
        out_descriptor=out_rank,
        moves_columns=b_rank > 0 and out_rank == 0 and is_movable,
        a_k_major=is_one(operands.strides.a[2]),
        b_k_major=is_one(operands.strides.b[2]),
        even_k=clipped_by_tma or (type(k) is int and steps * plan.block_k * plan.split_k == k),
        partial="split" * needs_finish(problem, plan),
        activation=problem.activation or "none",
        stacked=stacking(operands),
        checked=operands.checked_rows is not None,
        mxfp4=mxfp4,
        own_decoding=decodes_mxfp4(problem, plan, gpu),
        num_stages=plan.num_stages,
        input_precision="tf32" if problem.dtype == "tf32" and has_tf32(gpu) else "ieee",
        imprecise_products=imprecise_products(problem, plan, gpu),
        halved=halved,
        await_products=_overwrites_operands(problem, plan, gpu),
        overlap_launch=overlaps_launches(gpu),
        prefetch_depth=_prefetch_depth(problem, plan),
        a_blocks=len(operands.strides.a_scale) == 3,
        b_blocks=b_blocks,
    )


def _prefetch_depth(problem: Problem, plan: Plan) -> int:
    """It pays only for few rows. An expert's weights are not known until the routing is."""
    if problem.experts or plan.block_m > 64 or not plan.tma or problem.weight_dtype == "mxfp4":
        return 0
    if plan.stream_k:  # its first weights are not those of a whole tile
        return 0
    return int(_PREFETCH_BYTES / plan.block_n / ELEMENT_BYTES[problem.weight_dtype])


def _overwrites_operands(problem: Problem, plan: Plan, gpu: Gpu) -> bool:
    """Whether Triton may refill an operand's registers while Hopper's tensor cores still read them.

    Weights that are widened go that way. Triton 3.8 has the fix (triton-lang/triton#9514).
    """
    in_registers = problem.weight_dtype != problem.dtype and uses_warpgroup_mma(problem, plan, gpu)
    return in_registers and gpu.arch == "sm_90" and triton.__version__.startswith(("3.6", "3.7"))


def _for_multiply(windows: Sequence[Window], variant: Variant, tensors: Any) -> tuple[Any, ...]:
    """`tensors` are `a`, `b`, the result, the streamed sums and the extras."""
    a, b, out, partials = tensors[:4]
    weights = b if variant.prefetch_depth else None
    rest = windows[3] and through(windows[3], a)
    return *map(through, windows, (a, b, out)), rest, weights, partials, Extras(*tensors[4:])


def _for_training(windows: Sequence[Window], variant: Variant, tensors: Any) -> tuple[Any, ...]:
    """`tensors` are `a`, `b`, the extras and those of a `Trained`."""
    end = 2 + len(Extras._fields)
    arranged = *tensors[:2], Trained(*tensors[end:]), None, *tensors[2:end]
    return _for_multiply(windows, variant, arranged)


def _for_finish(tensors: Any) -> tuple[Any, ...]:
    return *tensors[:2], Extras(*tensors[2:])
