"""Why a plan cannot run a problem on a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.hardware import KIB, Gpu
from tilewright.matmul.planner import resources
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import SCALE_BLOCK, Problem

_AMD_ONLY = (
    "xcd_swizzle",
    "weight_cache_modifier",
    "waves_per_eu",
    "matrix_instr_nonkdim",
    "kpack",
)


@dataclass(frozen=True)
class Objection:
    fields: tuple[str, ...]  # those of the plan that are to blame
    reason: str


def objection_to(problem: Problem, plan: Plan, gpu: Gpu) -> Objection | None:
    for rules in _contradictions, _missing_features, _invariance, _excesses:
        for objection in rules(problem, plan, gpu):
            return objection
    return None


def _contradictions(problem: Problem, plan: Plan, gpu: Gpu) -> Iterator[Objection]:
    if plan.fused_scatter and not problem.scatter:
        yield Objection(("fused_scatter",), "the matmul has no scatter")
    if plan.fused_scatter and plan.split_k > 1:
        yield Objection(
            ("fused_scatter", "split_k"), "rows can be scattered only once their splits are added"
        )
    if plan.idle_sms and not plan.persistent:
        yield Objection(("idle_sms", "persistent"), "only a persistent kernel chooses its SMs")
    if plan.weight_cache_modifier and plan.tma:
        yield Objection(("weight_cache_modifier", "tma"), "TMA takes no cache modifier")
    is_plain = problem.dtype == problem.weight_dtype and problem.dtype != "fp8"
    if resources.has_two_parts(plan) and not is_plain:
        yield Objection(("block_m",), "with quantised operands it must be a power of two")
    if plan.stream_k:
        yield from _against_streaming(problem, plan, gpu)
    if plan.block_n // plan.epilogue_subtile < 16:
        yield Objection(("block_n", "epilogue_subtile"), "a piece needs at least 16 columns")
    if plan.block_k < (least := resources.least_block_k(problem, gpu)):
        yield Objection(("block_k",), f"{problem.weight_dtype} is multiplied {least} deep")
    depth = plan.block_k >> (resources.halving(problem, plan, gpu) == "depth")
    if problem.scales == "block" and depth > SCALE_BLOCK:
        yield Objection(("block_k",), f"the scales change after {SCALE_BLOCK} of k")
    if (
        plan.swap_operands
        and problem.weight_dtype == "mxfp4"
        and not resources.decodes_mxfp4(problem, plan, gpu)
    ):
        yield Objection(
            ("swap_operands", "block_k"), "mxfp4 is swapped only on Hopper, under bf16, 128 deep"
        )
    if plan.matrix_instr_nonkdim > min(plan.block_m, plan.block_n):
        yield Objection(
            ("matrix_instr_nonkdim", "block_m", "block_n"), "the instruction is wider than the tile"
        )


def _against_streaming(problem: Problem, plan: Plan, gpu: Gpu) -> Iterator[Objection]:
    if problem.experts:
        yield Objection(("stream_k",), "the tiles of experts are not streamed")
    if not plan.persistent:
        yield Objection(("stream_k", "persistent"), "only a persistent kernel shares its tiles")
    if resources.needs_finish(problem, plan):
        yield Objection(("stream_k", "split_k", "fused_scatter"), "sums are added up only once")
    if resources.has_two_parts(plan) or plan.block_n < 64:
        yield Objection(
            ("stream_k", "block_m", "block_n"), "a streamed tile is a power of two, from 64 wide"
        )
    if 2 * gpu.sm_count * (resources.step_count(problem, plan) + 1) >= 2**31:
        yield Objection(("stream_k",), "k has too many steps to share out")


def _missing_features(problem: Problem, plan: Plan, gpu: Gpu) -> Iterator[Objection]:
    if plan.tma and not resources.has_tma(gpu):
        yield Objection(("tma",), f"{gpu.name} has no TMA")
    if plan.tma and not problem.aligned:
        yield Objection(("tma",), "TMA needs contiguous weights, aligned to 16 bytes")
    if plan.kpack > 1 and gpu.arch == "gfx950":
        yield Objection(("kpack",), "gfx950's instructions already read 16 bytes")
    if gpu.vendor != "amd":
        for name in _AMD_ONLY:
            if getattr(plan, name) != getattr(Plan, name):
                yield Objection((name,), f"it is for AMD GPUs, and {gpu.name} is not one")


def _invariance(problem: Problem, plan: Plan, gpu: Gpu) -> Iterator[Objection]:
    """Tiles may vary with m as long as they add the same products in the same order."""
    if not problem.batch_invariant:
        return
    if plan.split_k > 1 or plan.stream_k:
        yield Objection(("split_k", "stream_k"), "batch-invariant mode adds along k in one order")
    if resources.has_warpgroup_mma(problem, gpu) and not resources.uses_warpgroup_mma(
        problem, plan, gpu
    ):
        yield Objection(
            ("block_m", "block_n", "num_warps", "swap_operands"),
            "batch-invariant mode keeps to one instruction, which needs 4 warps and 64 lines",
        )
    if resources.imprecise_products(problem, plan, gpu) > plan.block_k:
        yield Objection(("block_k",), "batch-invariant mode rounds fp8 sums at fixed places")


def _excesses(problem: Problem, plan: Plan, gpu: Gpu) -> Iterator[Objection]:
    if plan.idle_sms >= gpu.sm_count:
        yield Objection(("idle_sms",), f"{gpu.name} has only {gpu.sm_count} SMs")
    needed, limit = resources.registers(problem, plan, gpu), resources.register_limit(plan, gpu)
    if needed > limit:
        yield Objection(
            ("block_m", "block_n", "num_warps"),
            f"it needs about {needed} registers a thread, and would spill above {limit}",
        )
    needed = resources.shared_bytes(problem, plan, gpu)
    if needed > gpu.shared_bytes_per_block:
        yield Objection(
            ("block_m", "block_n", "block_k", "num_stages", "persistent", "epilogue_subtile"),
            f"it needs {needed / KIB:.0f} KiB of shared memory, "
            f"and {gpu.name} has {gpu.shared_bytes_per_block // KIB}",
        )
    if resources.program_count(problem, plan, gpu) > gpu.max_grid[0]:
        yield Objection(("block_m", "block_n", "split_k"), "it needs too many programs")
