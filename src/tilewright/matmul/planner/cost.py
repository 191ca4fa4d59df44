"""Predicts the time of a plan.

Tiles run in waves. A wave takes about as long as the slowest of its SMs' own work, its share of
the traffic with memory and its traffic with L2. An SM's step along k is in turn limited by the
tensor cores, by shared memory, or by the latency that its stages fail to cover.
"""

import math
from dataclasses import dataclass

from tilewright.hardware import Gpu
from tilewright.matmul.planner import resources
from tilewright.matmul.planner.load import expected_row_tiles, expected_weights
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import ELEMENT_BYTES, Problem, ceil_div

# Relative to bf16. Plain fp32 does not use the tensor cores.
_MATH_RATE = {"fp32": 1 / 15, "tf32": 0.5, "fp16": 1.0, "bf16": 1.0, "fp8": 2.0}


@dataclass(frozen=True)
class Rates:
    """What no data sheet gives. `python -m benchmarks.matmul --fit` fits these to an H100.

    The recorded sweep has no narrow weights, so `decode_cycles_per_weight` is only a guess.
    """

    math_efficiency: float = 1.0
    memory_efficiency: float = 1.01
    seek_bytes: float = 14.6
    shared_bytes_per_cycle: float = 139.0
    l2_bytes_per_sm_cycle: float = 53.4
    load_latency_us: float = 0.915
    step_us: float = 0.0688  # the barriers of one step
    promotion_us: float = 0.183
    promoted_values_us: float = 0.036
    exposed_by_depth: float = 0.34  # of a promotion, if another product runs meanwhile
    decode_cycles_per_weight: float = 0.08
    fill_us: float = 1.9  # from the launch of a program to its first product
    write_cycles_per_value: float = 0.0545
    imbalance_waves: float = 0.0973
    finish_us: float = 2.34
    finish_bytes_per_sm_cycle: float = 5.3
    split_slowdown: float = 1.07  # what is left unexplained of the time of a split sum
    sharpness: float = 2.25  # how fully the slowest limit of a wave hides the others


FITTED = Rates()


@dataclass(frozen=True)
class Estimate:
    time_us: float
    bound: str
    waves: float


def estimate(problem: Problem, plan: Plan, gpu: Gpu, rates: Rates = FITTED) -> Estimate:
    column_tiles = ceil_div(problem.n, plan.block_n)
    tiles = math.ceil(expected_row_tiles(problem, plan.block_m) * column_tiles) * plan.split_k
    if tiles == 0:
        return Estimate(0.0, "launch", 0.0)
    cycles_per_us = gpu.clock_khz / 1e3
    sms = gpu.sm_count - plan.idle_sms
    slots = sms * resources.programs_per_sm(problem, plan, gpu)
    steps = resources.step_count(problem, plan)
    exposed_us = _exposed_us(problem, plan, gpu, ceil_div(tiles, slots), rates)
    # Memory is slower when a tile takes only a short run of each line of the weights.
    run_bytes = plan.block_k * ELEMENT_BYTES[problem.weight_dtype]
    efficiency = rates.memory_efficiency * run_bytes / (run_bytes + rates.seek_bytes)
    memory_rate = gpu.bandwidth_bytes_per_s / 1e6 * efficiency
    memory_us = _memory_bytes(problem, plan, gpu, slots) / memory_rate / tiles
    l2_rate = rates.l2_bytes_per_sm_cycle * gpu.sm_count * cycles_per_us
    l2_us = steps * resources.stage_bytes(problem, plan) / l2_rate
    math_us, shared_us, latency_us = _step_us(problem, plan, gpu, rates)

    total_us = 0.0
    limits = dict.fromkeys(("tensor cores", "shared memory", "latency", "memory", "L2"), 0.0)
    for waves, width in (tiles // slots, slots), (1, tiles % slots):
        if waves * width == 0:
            continue
        together = ceil_div(width, sms)
        own = together * steps * math_us, together * steps * shared_us, steps * latency_us
        busy_us = max(own) + exposed_us
        total_us += waves * _slowest((busy_us, width * memory_us, width * l2_us), rates.sharpness)
        parts = own[0], own[1], own[2] + exposed_us, width * memory_us, width * l2_us
        for name, part in zip(limits, parts, strict=True):
            limits[name] += waves * part
    if plan.persistent and problem.experts:
        # Part-filled tiles finish early, but a persistent program cannot take over another's.
        total_us += rates.imbalance_waves * total_us / ceil_div(tiles, slots)
    if resources.needs_finish(problem, plan):
        sums_bytes = 4 * problem.batch * problem.m * problem.n * plan.split_k
        finish_rate = rates.finish_bytes_per_sm_cycle * gpu.sm_count * cycles_per_us
        total_us += rates.finish_us + sums_bytes / finish_rate
    if plan.split_k > 1:
        total_us *= rates.split_slowdown
    return Estimate(total_us, max(limits, key=limits.__getitem__), tiles / slots)


def _exposed_us(problem: Problem, plan: Plan, gpu: Gpu, waves: int, rates: Rates) -> float:
    """What a tile takes outside its loop over k."""
    cycles = plan.block_m * plan.block_n * rates.write_cycles_per_value
    if resources.needs_finish(problem, plan):
        cycles *= 2
    start_us = rates.fill_us / (waves if plan.persistent else 1)  # it loads ahead across tiles
    return start_us + cycles / gpu.clock_khz * 1e3


def _slowest(times: tuple[float, float, float], power: float) -> float:
    """A soft maximum: limits that are close to each other overlap imperfectly."""
    return (times[0] ** power + times[1] ** power + times[2] ** power) ** (1 / power)


def _step_us(problem: Problem, plan: Plan, gpu: Gpu, rates: Rates) -> tuple[float, float, float]:
    """One block of k: its time in the tensor cores, in shared memory, and from end to end."""
    cycles_per_us = gpu.clock_khz / 1e3
    flops_per_us = gpu.bf16_flops_per_s / gpu.sm_count / 1e6 * _MATH_RATE[problem.dtype]
    math_us = 2 * plan.block_m * plan.block_n * plan.block_k / flops_per_us / rates.math_efficiency
    if problem.weight_dtype != problem.dtype:
        math_us += plan.block_n * plan.block_k * rates.decode_cycles_per_weight / cycles_per_us

    left, right = resources.sides(problem, plan)
    if resources.uses_warpgroup_mma(problem, plan, gpu):
        lines_read = left + right * left / resources.WARPGROUP_LINES
    else:
        lines_read = 2 * math.sqrt(left * right * plan.num_warps)  # each warp reads its own edges
    moved = lines_read * plan.block_k * ELEMENT_BYTES[problem.dtype]
    moved += resources.stage_bytes(problem, plan)
    shared_us = moved / rates.shared_bytes_per_cycle / cycles_per_us

    serial_us = rates.step_us
    if resources.promotes_sums(problem, gpu):
        overlaps = resources.halving(problem, plan, gpu) == "depth"
        values = plan.block_m * plan.block_n / plan.num_warps / 2048  # 1 for 64 on each thread
        promotion_us = rates.promotion_us + rates.promoted_values_us * values
        serial_us += math_us + promotion_us * (rates.exposed_by_depth if overlaps else 1)
    return math_us, shared_us, max(serial_us, rates.load_latency_us / max(0.5, plan.num_stages - 1))


def _memory_bytes(problem: Problem, plan: Plan, gpu: Gpu, slots: int) -> float:
    a_bytes = problem.batch * problem.m * problem.k * ELEMENT_BYTES[problem.dtype]
    weights = expected_weights(problem)
    b_bytes = weights * problem.n * problem.k * ELEMENT_BYTES[problem.weight_dtype]
    out_bytes = problem.batch * problem.m * problem.out_n * ELEMENT_BYTES[problem.out_dtype]
    if problem.scales == "row":
        a_bytes += 4 * problem.batch * problem.m
        b_bytes += 4 * weights * problem.n
    # Half of L2 is what stays: each side of the chip keeps its own copy of what it reads.
    kept_bytes = gpu.l2_bytes / 2
    row_tiles = expected_row_tiles(problem, plan.block_m) / weights
    band = min(row_tiles, plan.group_m)
    if b_bytes / weights > kept_bytes:
        b_bytes *= row_tiles / band
    if a_bytes / weights * band / row_tiles > kept_bytes:
        a_bytes *= max(1, problem.n / plan.block_n * band / slots)
    return a_bytes + b_bytes + out_bytes
