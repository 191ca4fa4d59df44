"""Predicts the time of a plan.

Tiles run in waves. A wave takes about as long as the slowest of its SMs' own work, its share of
the traffic with memory and its traffic with L2. An SM's step along k is in turn limited by the
tensor cores, by shared memory, or by the latency that its stages fail to cover.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.hardware import Gpu
from tilewright.matmul.planner import resources
from tilewright.matmul.planner.load import expected_row_tiles, expected_weights
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import ELEMENT_BYTES, Problem, ceil_div

# Relative to bf16. Plain fp32 does not use the tensor cores.
_MATH_RATE = {"fp32": 1 / 15, "tf32": 0.5, "fp16": 1.0, "bf16": 1.0, "fp8": 2.0}


@dataclass(frozen=True)
class Rates:
    """What no data sheet gives. `python -m benchmarks.matmul --fit` fits these to a sweep."""

    math_efficiency: float = 1.0
    memory_efficiency: float = 1.05
    seek_bytes: float = 12.6
    shared_bytes_per_cycle: float = 150.0
    l2_bytes_per_sm_cycle: float = 76.3
    load_latency_us: float = 1.0
    step_us: float = 0.00255  # the barriers of one step
    promotion_us: float = 0.106
    promoted_values_us: float = 0.00106
    exposed_by_depth: float = 0.0106  # of a promotion, if another product runs meanwhile
    decode_cycles: float = 0.08  # for each narrow weight
    own_decode_cycles: float = 0.0385
    reorder_cycles: float = 0.0246  # for each activation, under swapped mxfp4
    decode_us: float = 0.652  # from a step's first load of a scale to its first product
    exposed_by_decoding: float = 0.223  # a program's own time for a step, over the SM's
    zero_fill_cycles_per_byte: float = 0.0577  # of TMA, for rows past the end
    short_tile_overhead: float = 0.496  # its weights take longer to come than its product
    narrow_part_slowdown: float = 1.14  # where two warpgroups each take half a part's width
    fill_us: float = 2.29  # from the launch of a program to its first product
    write_cycles_per_value: float = 0.0883
    imbalance_waves: float = 0.0694
    gather_slowdown: float = 1.13  # of a loop over tiles, which must then carry its rows' pointers
    finish_us: float = 1.6
    finish_bytes_per_sm_cycle: float = 3.87
    split_slowdown: float = 1.05  # what is left unexplained of the time of a split sum
    sharpness: float = 2.16  # how fully the slowest limit of a wave hides the others
    own_sharpness: float = 6.64  # the same, among the limits within an SM


FITTED = Rates()


@dataclass(frozen=True)
class Estimate:
    time_us: float
    bound: str
    waves: float


class _Wave(NamedTuple):
    repeats: int
    programs: int
    tiles_each: float = 1.0  # under stream-k, a share of one
    sums_each: float = 1.0


def estimate(problem: Problem, plan: Plan, gpu: Gpu, rates: Rates = FITTED) -> Estimate:
    column_tiles = ceil_div(problem.n, plan.block_n)
    row_tiles = expected_row_tiles(problem, plan.block_m)
    tiles = math.ceil(row_tiles * column_tiles) * plan.split_k
    if tiles == 0:
        return Estimate(0.0, "launch", 0.0)
    cycles_per_us = gpu.clock_khz / 1e3
    sms = gpu.sm_count - plan.idle_sms
    slots = sms * resources.programs_per_sm(problem, plan, gpu)
    steps = resources.step_count(problem, plan)
    used = 1.0  # the share of a tile's rows that are computed
    if short := resources.short_rows(problem, plan, gpu):
        short_tiles = row_tiles - expected_row_tiles(problem, plan.block_m, over=short)
        parts = expected_row_tiles(problem, short) + short_tiles * rates.short_tile_overhead
        used = min(1, parts * short / (row_tiles * plan.block_m))
    exposed_us = _exposed_us(problem, plan, gpu, ceil_div(tiles, slots), used, rates)
    # Memory is slower when a tile takes only a short run of each line of the weights.
    run_bytes = plan.block_k * ELEMENT_BYTES[problem.weight_dtype]
    efficiency = rates.memory_efficiency * run_bytes / (run_bytes + rates.seek_bytes)
    memory_rate = gpu.bandwidth_bytes_per_s / 1e6 * efficiency
    memory_us = _memory_bytes(problem, plan, gpu, slots) / memory_rate / tiles
    l2_rate = rates.l2_bytes_per_sm_cycle * gpu.sm_count * cycles_per_us
    # Rows that a low tile lacks are not loaded.
    present = min(used, problem.batch * problem.m / (row_tiles * plan.block_m))
    absent_bytes = plan.block_m * plan.block_k * ELEMENT_BYTES[problem.dtype] * (1 - present)
    step_bytes = resources.stage_bytes(problem, plan) - absent_bytes * (
        plan.block_m < 128 or short > 0
    )
    l2_us = steps * step_bytes / l2_rate
    math_us, shared_us, latency_us = _step_us(problem, plan, gpu, used, rates)

    total_us = 0.0
    limits = dict.fromkeys(("tensor cores", "shared memory", "latency", "memory", "L2"), 0.0)
    last = _Wave(1, tiles % slots)
    sums_bytes = 0.0
    if plan.stream_k and last.programs:
        last = _streamed_wave(last.programs, slots, min(int(row_tiles), plan.group_m), steps)
        sums_bytes = 4 * last.programs * last.sums_each * plan.block_m * plan.block_n * present
    elif resources.needs_finish(problem, plan):
        sums_bytes = 4 * problem.batch * problem.m * problem.n * plan.split_k
    for waves, width, share, sums in _Wave(tiles // slots, slots), last:
        if waves * width == 0:
            continue
        together, depth = ceil_div(width, sms), steps * share
        own = together * depth * math_us, together * depth * shared_us, depth * latency_us
        shared = width * share * memory_us, width * share * l2_us
        busy_us = _slowest(own, rates.own_sharpness) + exposed_us * sums
        total_us += waves * _slowest((busy_us, *shared), rates.sharpness)
        for name, part in zip(limits, (*own[:2], own[2] + exposed_us, *shared), strict=True):
            limits[name] += waves * part
    if plan.persistent and problem.experts:
        # Part-filled tiles finish early, but a persistent program cannot take over another's.
        total_us += rates.imbalance_waves * total_us / ceil_div(tiles, slots)
        total_us *= rates.gather_slowdown if problem.gather else 1
    if sums_bytes:
        finish_rate = rates.finish_bytes_per_sm_cycle * gpu.sm_count * cycles_per_us
        total_us += rates.finish_us + sums_bytes / finish_rate
    if plan.split_k > 1:
        total_us *= rates.split_slowdown
    return Estimate(total_us, max(limits, key=limits.__getitem__), tiles / slots)


def _streamed_wave(tiles: int, programs: int, team: int, steps: int) -> _Wave:
    """What `stream_shares` in kernels/schedule.py comes to."""
    team = min(team, programs)
    strips = ceil_div(tiles, team)
    share = max(ceil_div(strips * steps, programs // team), min(steps, resources.LEAST_SHARE))
    teams = ceil_div(strips * steps, share)
    return _Wave(1, teams * team, share / steps, 1 + (strips - math.gcd(strips, teams)) / teams)


def _exposed_us(
    problem: Problem, plan: Plan, gpu: Gpu, waves: int, used: float, rates: Rates
) -> float:
    """What a tile takes outside its loop over k."""
    cycles = plan.block_m * used * plan.block_n * rates.write_cycles_per_value
    if resources.needs_finish(problem, plan):
        cycles *= 2
    start_us = rates.fill_us / (waves if plan.persistent else 1)  # it loads ahead across tiles
    return start_us + cycles / gpu.clock_khz * 1e3


def _slowest(times: tuple[float, float, float], power: float) -> float:
    """A soft maximum: limits that are close to each other overlap imperfectly."""
    return (times[0] ** power + times[1] ** power + times[2] ** power) ** (1 / power)


def _step_us(
    problem: Problem, plan: Plan, gpu: Gpu, used: float, rates: Rates
) -> tuple[float, float, float]:
    """One block of k: its time in the tensor cores, in shared memory, and from end to end."""
    cycles_per_us = gpu.clock_khz / 1e3
    flops_per_us = gpu.bf16_flops_per_s / gpu.sm_count / 1e6 * _MATH_RATE[problem.dtype]
    weights = plan.block_n * plan.block_k
    math_us = 2 * plan.block_m * used * weights / flops_per_us / rates.math_efficiency
    if resources.has_two_parts(plan) and plan.num_warps > 4:
        math_us *= rates.narrow_part_slowdown
    serial_us = rates.step_us
    if problem.weight_dtype != problem.dtype:
        is_own = resources.decodes_mxfp4(problem, plan, gpu)
        cycles = weights * (rates.own_decode_cycles if is_own else rates.decode_cycles)
        if is_own and plan.swap_operands:
            cycles += plan.block_m * plan.block_k * rates.reorder_cycles
        math_us += cycles / cycles_per_us
        serial_us += math_us * rates.exposed_by_decoding + rates.decode_us

    if plan.tma and not (problem.gather or resources.masks_rows(problem, plan)):
        zeros = max(0, plan.block_m - problem.m) * plan.block_k * ELEMENT_BYTES[problem.dtype]
        serial_us += zeros * rates.zero_fill_cycles_per_byte / cycles_per_us

    left, right = resources.sides(problem, plan, gpu)
    if resources.uses_warpgroup_mma(problem, plan, gpu):
        lines_read = left + right * left / resources.WARPGROUP_LINES
        if resources.has_two_parts(plan) and plan.swap_operands:
            lines_read += left
    else:
        lines_read = 2 * math.sqrt(left * right * plan.num_warps)  # each warp reads its own edges
    moved = lines_read * used * plan.block_k * ELEMENT_BYTES[problem.dtype]
    moved += resources.stage_bytes(problem, plan)
    shared_us = moved / rates.shared_bytes_per_cycle / cycles_per_us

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
