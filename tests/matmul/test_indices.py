"""Indices that torch would refuse fail an assertion on the GPU, and touch nothing out of bounds."""

import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tests.matmul.oracle import assert_close, interleaved_moe, randn
from tilewright.matmul import index_check, launcher, parallel


def multiply(experts=0, rows=4, plan=None, dtype=torch.int64, **indices):
    indices = {name: torch.tensor(v, device="cuda", dtype=dtype) for name, v in indices.items()}
    b = randn(*[experts] * (experts > 0), 32, 16)
    return tw.matmul(randn(rows, 32), b, a_scale=randn(rows, 1), plan=plan, **indices)


def route_to(last, gradients=False, group=None, choices=1):
    ids = torch.tensor([[0], [2], [-1], [last]], device="cuda").repeat(1, choices)
    x = randn(4, 32).requires_grad_(gradients)
    weights = randn(3, 32, 32), randn(3, 16, 32)
    return interleaved_moe(x, *weights, expert_ids=ids, expert_weights=ids.float(), group=group)


MOST, SPLIT = 2**31 - 1, {"split_k": 2}
BAD = {
    "`gather` past the end": partial(multiply, gather=[0, 4, 1]),
    "`gather` before the start": partial(multiply, gather=[0, -5, 1]),
    "`gather` past 32 bits": partial(multiply, gather=[0, 2**32, 1]),
    "`gather` in a later block": partial(multiply, gather=[0] * 1024 + [4]),
    "`scatter` past the end": partial(multiply, scatter=[0, 1, 2, 100_000]),
    "`scatter` with split sums": partial(multiply, scatter=[0, 1, -5, 2], plan=SPLIT),
    "`scatter` twice": partial(multiply, scatter=[0, 3, 2, -1]),
    "`rows_per_expert` too many": partial(multiply, 2, rows_per_expert=[3, 2]),
    "`rows_per_expert` with split sums": partial(multiply, 2, 4, SPLIT, rows_per_expert=[3, 99]),
    "`rows_per_expert` negative": partial(multiply, 2, rows_per_expert=[5, -1]),
    "`rows_per_expert` past 32 bits": partial(multiply, 2, rows_per_expert=[2**32, 1]),
    "`rows_per_expert` wraps": partial(
        multiply, 3, dtype=torch.int32, rows_per_expert=[MOST, MOST, 3]
    ),
    "`rows_per_expert` of no rows": partial(multiply, 2, 0, rows_per_expert=[0, 1]),
    "`expert_ids` past the last": partial(route_to, 3),
    "`expert_ids` below -1": partial(route_to, -2),
    "`expert_ids` past 32 bits": partial(route_to, 2**32),
    "`expert_ids` among many": partial(route_to, 3, choices=3100),
    "`expert_ids` with gradients": partial(route_to, 3, True),
}


@pytest.mark.any_triton
@pytest.mark.parametrize("case", BAD)
def test_the_checker_shows_the_assertion(gpu, case):
    with tw.check() as report:
        BAD[case]()
    first, *others = report.errors
    assert first.kind == "assertion" and case.split()[0] in first.message
    assert first.launched_at.file == __file__
    assert not [finding for finding in others if finding.kind == "out-of-bounds"]


@pytest.mark.any_triton
@pytest.mark.parametrize(("last", "is_bad"), [(-2, True), (0, False), (8, False), (9, True)])
def test_with_expert_parallelism_any_ranks_expert_is_valid(gpu, monkeypatch, last, is_bad):
    monkeypatch.setattr(parallel._AllToAll, "apply", lambda rows, *how: rows)
    with tw.check() as report:
        route_to(last, group=SimpleNamespace(rank=lambda: 1, size=lambda: 3))
    assert [finding.kind for finding in report.findings] == ["assertion"] * is_bad


def test_a_gpu_fails_the_assertion(real_gpu):
    """Each in a process of its own, since the GPU is of no more use to it."""
    command, root = [sys.executable, "-m", "tests.matmul.test_indices"], Path(__file__).parents[2]
    start = partial(subprocess.Popen, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    processes = {case: start([*command, case], cwd=root) for case in BAD}
    outputs = {case: process.communicate(timeout=300)[0] for case, process in processes.items()}
    for case, output in outputs.items():
        assert f"Assertion `{case.split()[0]}" in output, output[-2000:]
        # The driver gives either name to a failed assertion.
        assert re.search("device-side assert|unspecified launch failure", output), output[-2000:]


@pytest.mark.parametrize(("m", "split_k"), [(512, 1), (1500, 2)])
def test_valid_indices_pass_and_may_count_from_the_end(cuda, m, split_k):
    a, b = randn(9, 32), randn(32, 16)
    for _ in range(4):  # the check's memory then holds what earlier calls have left
        gather, scatter = (
            torch.randint(-9, 9, (m,), device="cuda"),
            torch.randperm(m, device="cuda"),
        )
        scatter[::3] -= m
        result = tw.matmul(a, b, gather=gather, scatter=scatter, plan={"split_k": split_k})
        assert_close(result[scatter], a[gather].double() @ b.double())


@pytest.mark.any_triton
@pytest.mark.parametrize("seed", range(10))
def test_a_repeated_row_is_found_whatever_the_marks_hold(gpu, monkeypatch, seed):
    rng, m = random.Random(seed), 700
    marks = torch.tensor([rng.randrange(-5, m + 5) for _ in range(m)], device="cuda").int()
    monkeypatch.setattr(index_check, "_marks_allocator", lambda m: lambda like: marks)
    monkeypatch.setattr(launcher, "_prepared", {})
    scatter = rng.sample(range(m), m)
    if repeats := seed % 2:
        to, source = rng.sample(range(m), 2)
        scatter[to] = scatter[source]
    with tw.check() as report:
        multiply(rows=m, scatter=scatter)
    assert [finding.kind for finding in report.findings][:1] == ["assertion"] * repeats


@pytest.mark.any_triton
def test_rows_that_no_expert_owns_may_gather_anything(cuda):
    assert multiply(2, rows_per_expert=[1, 1], gather=[3, 0, 99, -99])[:2].isfinite().all()


if __name__ == "__main__":
    try:
        BAD[sys.argv[1]]()
    finally:  # the driver prints the assertion at a wait, and a later launch may fail before that
        torch.cuda.synchronize()
