"""A matmul in a function that is being exported: a plan for each range of its rows.

No size is tested here, since each test would be one more way through the whole function. What
depends on a size or an address is left to the library, which chooses at each call.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from tilewright import symbolic
from tilewright.hardware import Gpu
from tilewright.matmul.job import prepare_job, run_job
from tilewright.matmul.kernels.variant import Extras
from tilewright.matmul.operands import Operands, Options, describe, wants_tf32
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.constraints import Constraints
from tilewright.matmul.planner.cost import estimate
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import ELEMENT_BYTES, MAX_DIMENSION, Problem
from tilewright.matmul.planner.resources import step_count
from tilewright.support.errors import UsageError

_ROWS = (*range(1, 32), *range(32, 1024, 16), *range(1024, 8192, 128), 8192, 16384, 65536)
_FEW_ROWS = (16, 128, 4096)
# Each plan is a kernel to build and to carry, so one is kept on until it is this much too slow.
_TOLERATED = 1.08

Ranges = list[tuple[int, Plan]]  # each plan, after the most rows that it is for


def record_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    extras: Extras,
    options: Options,
    constraints: Constraints,
    into: torch.Tensor | None = None,
) -> torch.Tensor:
    operands = describe(a, b, extras, options, wants_tf32(a))
    sizes, problem = operands.sizes, operands.problem
    fits: Any = True
    for size in sizes:
        fits &= size <= MAX_DIMENSION
    symbolic.require(fits, UsageError, f"a matmul has a size over {MAX_DIMENSION}")
    out = a.new_empty(operands.out_shape, dtype=operands.out_dtype) if into is None else into

    def launch(case: Operands, plan: Plan) -> None:
        run_job(prepare_job(case, plan, symbolic.gpu()), a, b, extras, out)

    branches: list[Any] = []
    covered: Any = False
    is_exact = type(sizes.n) is type(sizes.k) is type(sizes.batch) is int
    for condition, case in _cases(operands):
        is_usual = not branches or symbolic.hint(condition & (covered ^ True))
        rows = _ROWS if is_exact and is_usual else _FEW_ROWS if is_usual else (problem.m,)
        with contextlib.suppress(*[UsageError] * bool(branches)):  # such as `tma=True`, unaligned
            for most, plan in _ranges(case.problem, sizes.m, rows, constraints):
                taken = fits & condition & (sizes.m <= most)
                branches.append((taken, functools.partial(launch, case, plan)))
            covered |= condition
    is_empty = out.numel() == 0
    symbolic.require(covered | is_empty, UsageError, "the matmul's plan needs aligned operands")
    symbolic.choose(branches)
    return out


def _cases(operands: Operands) -> Iterator[tuple[Any, Operands]]:
    """What TMA can move: both operands, the weights alone, or neither."""
    problem, sizes = operands.problem, operands.sizes
    weights, rows = operands.b_copyable, operands.a_copyable
    out: Any = True
    if type(sizes.out_n) is not int:
        out = sizes.out_n * int(ELEMENT_BYTES[problem.out_dtype]) % 16 == 0
    aligned = replace(operands, problem=replace(problem, aligned=True), b_copyable=True)
    if weights is not False:
        if rows is not False:
            yield weights & rows & out, replace(aligned, a_copyable=True)
        if rows is not True or out is not True:
            yield (
                weights & (sizes.m > 0),
                replace(
                    aligned,
                    a_copyable=False,
                    out_copyable=type(sizes.out_n) is int and operands.out_copyable,
                ),
            )
    if weights is not True:
        plain = replace(problem, aligned=False)
        yield True, replace(operands, problem=plain, a_copyable=False, b_copyable=False)


def _ranges(problem: Problem, m: Any, rows: tuple[int, ...], constraints: Constraints) -> Ranges:
    gpu, (low, high) = symbolic.gpu(), symbolic.bounds(m)
    within = tuple(each for each in rows if low <= each <= high)
    ends = [max(1, int(high))] * (high <= max(rows))

    def plan() -> Ranges:
        return _plan_ranges(problem, gpu, sorted({*within, *ends, max(1, problem.m)}), constraints)

    return symbolic.remember((replace(problem, m=0), within, low, high, constraints), plan)


def _plan_ranges(problem: Problem, gpu: Gpu, rows: list[int], constraints: Constraints) -> Ranges:
    """The example's rows get the plan that they get in Python.

    Others get one that splits the sum over k where Python's plan does, and is about as fast.
    """

    @functools.cache
    def best(m: int) -> Plan:
        return decide(replace(problem, m=m), gpu, dict(constraints)).plan

    def splits(plan: Plan) -> tuple[int, int]:
        if plan.stream_k:  # where its sums are cut follows from its tile
            return 0, plan.block_m * plan.block_n
        return plan.split_k, step_count(problem, plan) * plan.block_k if plan.split_k > 1 else 0

    def changes(low: int, high: int) -> Iterator[int]:
        """The last row counts before `splits` changes."""
        if splits(best(low)) != splits(best(high)):
            middle = (low + high) // 2
            yield from (*changes(low, middle), *changes(middle, high)) if middle > low else (low,)

    if len(rows) > len(_FEW_ROWS) + 2:
        rows = sorted({*rows, *(m for pair in itertools.pairwise(rows) for m in changes(*pair))})
    ranges: Ranges = []
    for m in reversed(rows):  # a plan for many rows serves fewer better than the other way round
        plan, here = best(m), replace(problem, m=m)
        if ranges and m != problem.m and splits(kept := ranges[-1][1]) == splits(plan):
            limit = _TOLERATED * estimate(here, plan, gpu).time_us
            plan = kept if estimate(here, kept, gpu).time_us <= limit else plan
        if not ranges or plan != ranges[-1][1]:
            ranges.append((m if ranges else MAX_DIMENSION, plan))
    return ranges[::-1]
