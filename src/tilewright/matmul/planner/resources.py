"""What a plan takes of a GPU: shared memory, registers and programs."""

from collections.abc import Callable
from typing import Any

from tilewright.hardware import KIB, Gpu
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import (
    ELEMENT_BYTES,
    MXFP4_GROUP,
    SCALE_BLOCK,
    Problem,
    ceil_div,
)

_BOOKKEEPING_BYTES = 2 * KIB  # barriers, and the scratch of reductions
_ADDRESS_REGISTERS = 40
WARPGROUP_LINES = 64
LEAST_SHARE = 4  # of steps, under stream-k: fewer would not repay writing their sum
MOST_SUMS = 3  # a program's share is at most two tiles' steps, and so meets at most three tiles


def has_tma(gpu: Gpu) -> bool:
    return gpu.vendor == "nvidia" and gpu.capability >= (9, 0)


def has_tf32(gpu: Gpu) -> bool:
    return gpu.vendor == "nvidia" or gpu.arch == "gfx942"


def has_fp8(gpu: Gpu) -> bool:
    """On RDNA 3, Triton's emulation of it takes minutes to compile."""
    return gpu.capability >= (8, 9) and not gpu.arch.startswith("gfx11")


def has_warpgroup_mma(problem: Problem, gpu: Gpu) -> bool:
    """Hopper's and datacentre Blackwell's instructions, which read shared memory directly."""
    return gpu.vendor == "nvidia" and gpu.capability[0] in (9, 10) and problem.dtype != "fp32"


def sides(problem: Problem, plan: Plan, gpu: Gpu) -> tuple[int, int]:
    """The lines of the instruction's left and right operands. Triton swaps mxfp4 by itself."""
    if plan.swap_operands or (
        problem.weight_dtype == "mxfp4" and not decodes_mxfp4(problem, plan, gpu)
    ):
        return plan.block_n, plan.block_m
    return plan.block_m, plan.block_n


def is_16_bit(problem: Problem) -> bool:
    return problem.dtype == problem.weight_dtype and problem.dtype in ("fp16", "bf16")


def smaller_part(lines: int) -> int:
    """Triton's tiles are powers of two, so any other is made of two. 0 if it is one."""
    return lines - (1 << lines.bit_length() - 1)


def has_two_parts(plan: Plan) -> bool:
    return smaller_part(plan.block_m) > 0


def masks_rows(problem: Problem, plan: Plan) -> bool:
    """Whether `a` comes through pointers because it is lower than the tile.

    TMA is slow to fill rows with zeros. But each tile that may go either way is one more kernel.
    """
    return is_16_bit(problem) and problem.m < plan.block_m == 64 < plan.block_n


def short_rows(problem: Problem, plan: Plan, gpu: Gpu) -> int:
    """How many rows an expert's last tile computes if it has no more, or 0 for always all.

    A loop over tiles is pipelined as one, so it cannot choose. Programs that share an SM gain
    little, since the weights of a narrow tile take as long to come as its product.
    """
    is_large = plan.block_m >= 128 and plan.block_n == 256 and not plan.swap_operands
    is_served = problem.experts and is_16_bit(problem) and gpu.arch == "sm_90"
    if is_served and is_large and not plan.persistent:
        return smaller_part(plan.block_m) or plan.block_m // 2
    return 0


def can_decode_mxfp4(problem: Problem, gpu: Gpu) -> bool:
    return gpu.arch == "sm_90" and (problem.dtype, problem.weight_dtype) == ("bf16", "mxfp4")


def decodes_mxfp4(problem: Problem, plan: Plan, gpu: Gpu) -> bool:
    """Whether the kernel does so itself, as kernels/mxfp4.py describes, and not Triton."""
    is_large = plan.block_k >= 128 if plan.swap_operands else plan.block_m >= 128
    return is_large and can_decode_mxfp4(problem, gpu)


def uses_warpgroup_mma(problem: Problem, plan: Plan, gpu: Gpu) -> bool:
    fills_a_group = plan.num_warps >= 4 and sides(problem, plan, gpu)[0] >= WARPGROUP_LINES
    return fills_a_group and has_warpgroup_mma(problem, gpu)


def needs_finish(problem: Problem, plan: Plan) -> bool:
    """Whether the kernel leaves fp32 sums for a second one."""
    return plan.split_k > 1 or (problem.scatter and not plan.fused_scatter)


def least_block_k(problem: Problem, gpu: Gpu) -> int:
    if problem.weight_dtype == "mxfp4":
        return 128 if gpu.vendor == "amd" else 32  # Triton cannot decode less on gfx942
    return 32 if problem.dtype == "fp8" else 16


def step_count(problem: Problem, plan: Plan) -> int:
    """The blocks of k that each split sums. The kernel needs at least one, if only of padding."""
    return max(1, ceil_div(problem.k, plan.block_k * plan.split_k))


def promotes_sums(problem: Problem, gpu: Gpu) -> bool:
    """Hopper sums fp8 products in a short accumulator, which must then be emptied into fp32."""
    limited = problem.max_num_imprecise_acc < problem.k or problem.scales == "block"
    return problem.dtype == "fp8" and gpu.arch == "sm_90" and limited


def imprecise_products(problem: Problem, plan: Plan, gpu: Gpu) -> int:
    """How many products go into the short accumulator at a time; 0 for no limit."""
    if not promotes_sums(problem, gpu):
        return 0
    if problem.scales == "block":
        return min(SCALE_BLOCK, plan.block_k)
    limit = 1 << problem.max_num_imprecise_acc.bit_length() - 1
    return min(limit, 128 if problem.batch_invariant else plan.block_k)


def may_halve(problem: Problem) -> bool:
    """A product in halves needs TMA to load both operands, along k."""
    return problem.k_major and not problem.gather


def halving(problem: Problem, plan: Plan, gpu: Gpu) -> str:
    """Whether a promoted product is made in halves of its "rows" or "depth", if TMA loads `a`."""
    products, (left, right) = imprecise_products(problem, plan, gpu), sides(problem, plan, gpu)
    is_boxed = plan.tma and may_halve(problem)
    if not (products and is_boxed and uses_warpgroup_mma(problem, plan, gpu)):
        return ""
    at_once = plan.num_warps // 4 * WARPGROUP_LINES
    if left == 2 * at_once and plan.block_k == products and not plan.swap_operands:
        return "rows"
    # A loop that is flattened over tiles cannot carry a product that is still under way.
    can_overlap = left <= at_once and right <= 128 and not plan.persistent
    return "depth" if can_overlap and plan.block_k == 2 * products else ""


def stage_bytes(problem: Problem, plan: Plan) -> float:
    """What a program loads for one block of k."""
    weight_bytes = ELEMENT_BYTES[problem.weight_dtype]
    if problem.weight_dtype == "mxfp4":
        weight_bytes += 1 / MXFP4_GROUP
    return plan.block_k * (
        plan.block_m * ELEMENT_BYTES[problem.dtype] + plan.block_n * weight_bytes
    )


def shared_bytes(problem: Problem, plan: Plan, gpu: Gpu) -> int:
    """An upper bound on what Triton allocates."""
    element_bytes = ELEMENT_BYTES[problem.dtype]
    warpgroup = uses_warpgroup_mma(problem, plan, gpu)
    # Elsewhere the oldest stage is already in registers, and needs no buffer.
    buffers = plan.num_stages if warpgroup or gpu.arch == "gfx950" else max(1, plan.num_stages - 1)
    pipeline = buffers * stage_bytes(problem, plan)
    # An operand that must be widened, or transposed when it is not 16 bits, is staged once more.
    if problem.weight_dtype != problem.dtype or (problem.dtype == "fp32" and plan.tma):
        pipeline += plan.block_n * plan.block_k * element_bytes
    elif warpgroup and element_bytes != 2 and not problem.k_major:
        pipeline += stage_bytes(problem, plan) * (2 if gpu.capability[0] == 10 else 1)

    piece = plan.block_m * plan.block_n / plan.epilogue_subtile
    if needs_finish(problem, plan) or (plan.swap_operands and problem.is_gated):
        epilogue = piece * 4
    else:
        epilogue = piece * ELEMENT_BYTES[problem.out_dtype] / (1 + problem.is_gated)
    if gpu.vendor == "amd":
        epilogue = min(epilogue, gpu.shared_bytes_per_block / 2)  # it goes through in rounds
    total = pipeline + epilogue if plan.persistent else max(pipeline, epilogue)
    return int(total) + _BOOKKEEPING_BYTES


def registers(problem: Problem, plan: Plan, gpu: Gpu) -> int:
    """An estimate for each thread: the accumulators, and the pointers of what TMA does not load."""
    threads = plan.num_warps * gpu.warp_size
    values = plan.block_m * plan.block_n
    if problem.scales == "block" and not halving(problem, plan, gpu):
        values *= 2
    elif promotes_sums(problem, gpu):  # a short accumulator for one instruction of each warpgroup
        left, right = sides(problem, plan, gpu)
        short = min(left, plan.num_warps // 4 * WARPGROUP_LINES or left) * right
        values += short * (2 if halving(problem, plan, gpu) == "depth" else 1)
    if not problem.aligned:  # each element is loaded alone, and has a 64-bit pointer
        values += 2 * (plan.block_m + plan.block_n) * plan.block_k
    return values // threads + _ADDRESS_REGISTERS


def register_limit(plan: Plan, gpu: Gpu) -> int:
    per_thread = 512 if gpu.warp_size == 64 else 255  # only CDNA has accumulation registers too
    return min(per_thread, gpu.registers_per_sm // (plan.num_warps * gpu.warp_size))


def programs_per_sm(problem: Problem, plan: Plan, gpu: Gpu) -> int:
    """How many programs can be resident together."""
    if plan.persistent:
        return 1
    threads = plan.num_warps * gpu.warp_size
    by_shared = gpu.shared_bytes_per_sm // shared_bytes(problem, plan, gpu)
    by_registers = gpu.registers_per_sm // (threads * registers(problem, plan, gpu))
    return max(1, min(by_shared, by_registers, gpu.max_threads_per_sm // threads))


def program_count(
    problem: Problem, plan: Plan, gpu: Gpu, sizes: Any = None, least: Callable[..., Any] = min
) -> int:
    """The grid. With experts it covers the worst routing, and spare programs leave at once.

    An export gives expressions for the `sizes` m, n and batch, and their `least`.
    """
    m, n, batch = sizes or (problem.m, problem.n, problem.batch)
    busy = least(problem.experts, m)
    row_tiles = busy + (m - busy) // plan.block_m if problem.experts else ceil_div(m, plan.block_m)
    tiles = batch * row_tiles * ceil_div(n, plan.block_n) * plan.split_k
    if plan.stream_k:
        return gpu.sm_count - plan.idle_sms
    return least(tiles, gpu.sm_count - plan.idle_sms) if plan.persistent else tiles
