"""How often the instructions of a compiled kernel run, and what follows for its time."""

import collections

import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw
from tilewright.profile.diagnose.machine_code import GLOBAL_ACCESSES
from tilewright.profile.diagnose.variants import study_all

pytestmark = pytest.mark.usefixtures("gpu")


@triton.jit
def walk(x, start, turns, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for turn in range(turns):
        total += tl.load(x + (start + turn) * BLOCK + tl.arange(0, BLOCK))
    return total


@triton.jit
def loops(x, outer, inner, last, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)
    for turn in range(outer):
        total = walk(x, turn, inner, BLOCK)
        if turn % 4 == 0:
            tl.store(at, total)
    total = tl.load(at)
    for _ in range(last):
        total = tl.exp(total)
    tl.store(at, tl.sin(total))


def executed(profile):
    """For one thread, how often each kind of instruction runs, and the bytes that it moves."""
    (studied,) = study_all(*profile.diagnose.__wrapped__.args)
    counts, size_bytes = collections.Counter(), 0
    for stretch in studied.studies[0].code:
        for each in stretch.instructions:
            counts[each.name] += stretch.executions
            size_bytes += stretch.executions * each.size_bytes * (each.name in GLOBAL_ACCESSES)
    return counts, size_bytes


@pytest.mark.parametrize(("block", "warps"), [(32, 1), (1024, 4)])
@pytest.mark.parametrize(("outer", "inner", "last"), [(8, 48, 80), (4, 160, 16)])
def test_unrolled_nested_and_rare_code_runs_as_often_as_its_ops(block, warps, outer, inner, last):
    with tw.profile() as p:
        x = torch.zeros(200, block, device="cuda")
        loops[(1,)](x, outer + 1, inner + 1, last + 1, block, num_warps=warps)
    (counts, size_bytes), threads = executed(p), 32 * warps
    assert size_bytes * threads == pytest.approx(p.kernel("loops").bytes, rel=0.05)
    assert counts["MUFU"] * threads == pytest.approx((last + 1) * block)
    assert counts["STL"] == 0  # `sin` uses local memory only for huge arguments


@triton.jit
def chase(x, out, outer):
    at = tl.arange(0, 32)
    for turn in range(outer):
        for _ in range(4):
            at = tl.load(x + turn * 32 + at)
        tl.store(out + at, turn)


def test_a_loop_that_is_unrolled_whole_runs_within_its_outer_one():
    with tw.profile() as p:
        chase[(1,)](*torch.zeros(2, 4096, device="cuda", dtype=torch.int32), 65, num_warps=1)
    assert executed(p)[1] * 32 == pytest.approx(p.kernel("chase").bytes, rel=0.05)


@triton.jit
def squash(x, n, TURNS: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + at, at < n).to(tl.float32)
    for _ in range(TURNS):
        values = tl.exp(-values)
    tl.store(x + at, values, at < n)


@pytest.mark.any_triton
@pytest.mark.parametrize(("turns", "advice"), [(0, ["unvectorized"]), (16, [])])
def test_narrow_accesses_do_not_matter_behind_special_functions(turns, advice):
    x = torch.empty(1 << 25, device="cuda", dtype=torch.float16)
    with tw.profile() as p:
        squash[(len(x) // 1024,)](x, len(x) - 1, turns)
    assert [each.kind for each in p.advice] == advice
