"""Candidate plans: each tile shape, with the constraints imposed and the other fields derived."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tilewright.hardware import Gpu
from tilewright.matmul.planner import resources
from tilewright.matmul.planner.load import expected_row_tiles
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import ELEMENT_BYTES, Problem, ceil_div
from tilewright.matmul.planner.tiles import Tile, tiles_for

_SPLITS = (2, 3, 4, 6, 8, 16, 32, 64)
_MIN_STEPS_PER_SPLIT = 2
_LONG_SUM_STEPS = 128
_AMD_DIES = 8


def propose(problem: Problem, gpu: Gpu, constraints: Mapping[str, Any]) -> Iterator[Plan]:
    for tile in tiles_for(problem, gpu):
        plan = _fitted(problem, gpu, _first_guess(problem, gpu, tile, constraints), constraints)
        yield plan
        pinned = problem.batch_invariant or constraints.get("fused_scatter") or plan.persistent
        if tile.splittable and not pinned and "split_k" not in constraints:
            for split_k in _useful_splits(problem, gpu, plan):
                split = replace(plan, split_k=split_k, fused_scatter=False)
                yield _fitted(problem, gpu, split, constraints)


def _first_guess(problem: Problem, gpu: Gpu, tile: Tile, constraints: Mapping[str, Any]) -> Plan:
    # Depth follows k but never m, so that changing m compiles nothing new.
    least = 16 if resources.is_16_bit(problem) else 128 if problem.dtype == "fp8" else 64
    covers_k = max(least, 1 << (problem.k - 1).bit_length())
    block_k = min(int(tile.depth_bytes / ELEMENT_BYTES[problem.dtype]), covers_k)
    block_k = max(block_k, resources.least_block_k(problem, gpu))
    fields: dict[str, Any] = {
        "block_m": tile.block_m,
        "block_n": tile.block_n,
        "block_k": block_k,
        "num_warps": tile.num_warps,
        "num_stages": min(tile.num_stages, max(3, ceil_div(problem.k, block_k) + 1)),
        "persistent": tile.persistent or any(map(constraints.get, ("idle_sms", "stream_k"))),
        "stream_k": tile.stream_k,
        "tma": resources.has_tma(gpu) and problem.aligned,
        "fused_scatter": problem.scatter and constraints.get("split_k", 1) == 1,
    }
    if tile.persistent and problem.experts:
        # Gathered rows hold their pointers in registers, which leaves room for only a small
        # piece. Other rows leave fastest all at once, which after a short sum is worth a stage.
        in_pieces = problem.gather or problem.k > _LONG_SUM_STEPS * block_k
        fields |= {"epilogue_subtile": 4} if in_pieces else {"num_stages": 3}
        weight_bytes = problem.n * problem.k * ELEMENT_BYTES[problem.weight_dtype]
        band_bytes = 16 * tile.block_m * problem.k * ELEMENT_BYTES[problem.dtype]
        if band_bytes <= gpu.l2_bytes / 2 < weight_bytes:
            fields["group_m"] = 16  # each band reads the weights from memory again
    if 0 < problem.m <= 2 * tile.block_m * problem.experts:
        fields["group_m"] = 16  # a band's edge that cuts an expert reads its weights twice
    if gpu.vendor == "amd":
        fields |= _amd_fields(problem, gpu, constraints.get("block_m", tile.block_m))
    fields |= constraints
    few_rows = fields["block_m"] < resources.WARPGROUP_LINES <= fields["block_n"]
    swappable = resources.has_warpgroup_mma(problem, gpu)
    # Only the left operand can be widened in registers, and not through shared memory.
    widened = problem.weight_dtype != problem.dtype and fields["block_n"] >= 64
    swapped = swappable and (few_rows or widened)
    if problem.weight_dtype == "mxfp4":
        is_own = resources.can_decode_mxfp4(problem, gpu)
        swapped = is_own and fields["block_m"] < 128 <= fields["block_k"] and widened
        fields["tma"] = constraints.get("tma", fields["tma"] and is_own)
    fields.setdefault("swap_operands", swapped)
    if fields["persistent"] and not (problem.experts or fields["stream_k"]):
        fields.setdefault("idle_sms", _spare_sms(problem, gpu, fields))
    return Plan(**fields)


def _amd_fields(problem: Problem, gpu: Gpu, block_m: int) -> dict[str, Any]:
    read_once = problem.m <= block_m * max(1, problem.experts)
    return {
        "num_stages": 2,  # loads are staged in registers, and one ahead is what fits
        "xcd_swizzle": _AMD_DIES if (9, 4) <= gpu.capability < (10, 0) else 1,
        "weight_cache_modifier": ".cg" if read_once else "",
        "waves_per_eu": 2 if block_m < 128 else 0,  # narrow tiles wait on memory
        "matrix_instr_nonkdim": 16,
        "kpack": 1 if gpu.arch == "gfx950" else 2,  # 16-byte reads of shared memory
    }


def _spare_sms(problem: Problem, gpu: Gpu, fields: Mapping[str, Any]) -> int:
    """SMs that would not shorten the last wave. Idle, they leave their power to the others."""
    row_tiles = problem.batch * ceil_div(problem.m, fields["block_m"])
    tiles = max(1, row_tiles * ceil_div(problem.n, fields["block_n"]) * fields.get("split_k", 1))
    return gpu.sm_count - ceil_div(tiles, ceil_div(tiles, gpu.sm_count))


def _fitted(problem: Problem, gpu: Gpu, plan: Plan, constraints: Mapping[str, Any]) -> Plan:
    """Gives up what is cheapest, and not constrained, until the plan fits or nothing is left."""
    while changes := [
        change for change in _economies(problem, gpu, plan) if change[0] not in constraints
    ]:
        plan = replace(plan, **dict(changes[:1]))
    return plan


def _economies(problem: Problem, gpu: Gpu, plan: Plan) -> Iterator[tuple[str, Any]]:
    shallowest = resources.least_block_k(problem, gpu)
    if resources.registers(problem, plan, gpu) > resources.register_limit(plan, gpu):
        if plan.num_warps < 8:
            yield "num_warps", plan.num_warps * 2
        if not problem.aligned and plan.block_k > shallowest:
            yield "block_k", plan.block_k // 2
    if resources.shared_bytes(problem, plan, gpu) > gpu.shared_bytes_per_block:
        if plan.persistent and plan.epilogue_subtile < 4 and plan.block_n > 32:
            yield "epilogue_subtile", plan.epilogue_subtile * 2
        if plan.num_stages > 3:
            yield "num_stages", plan.num_stages - 1
        if plan.block_k > shallowest:
            yield "block_k", plan.block_k // 2
        if plan.num_stages > 1:
            yield "num_stages", plan.num_stages - 1


def _useful_splits(problem: Problem, gpu: Gpu, plan: Plan) -> list[int]:
    """Splitting k only pays when it gives work to SMs that would have none."""
    tiles = expected_row_tiles(problem, plan.block_m) * ceil_div(problem.n, plan.block_n)
    room = gpu.sm_count * max(2, resources.programs_per_sm(problem, plan, gpu))
    most = min(room / max(1, tiles), problem.k / plan.block_k / _MIN_STEPS_PER_SPLIT)
    return [split for split in _SPLITS if split <= most]
