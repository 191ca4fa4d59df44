"""The parts of a step, the causes of compiles, and the advice."""

import itertools
import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw
from benchmarks.profiler import planted
from benchmarks.profiler.explanations import profile_of_a_step
from tests.profile import kernels
from tilewright.profile.diagnose.queue import Queue
from tilewright.profile.diagnosis import PARTS

pytestmark = [pytest.mark.any_triton, pytest.mark.usefixtures("gpu")]


# The benchmark has the others, some of which are bound by something else at an eighth of the size.
SCRIPTS = """
    deep_pipeline dependent_launches few_programs independent_launches item_in_a_loop low_occupancy
    needless_synchronize odd_length persistent_swiglu ragged_wave recompiles retuning
    single_query_decode small_modules small_programs spill strided_load strided_store unaligned_rows
"""


@pytest.mark.parametrize("name", SCRIPTS.split())
def test_the_first_advice_names_the_planted_cause_and_the_twin_does_not_get_it(name):
    script = planted.load(name)
    slow, cured = (profile_of_a_step(script, is_cured, 1 / 8)[0] for is_cured in (False, True))
    first = slow.to_json()["advice"][0]
    assert (first["kind"], first["file"], first["line"]) == planted.cause_of(script)
    assert script.KIND not in [each.kind for each in cured.advice]
    assert slow.notices == cured.notices == []
    assert 0.5 < (slow.step.time_ns - cured.step.time_ns) / first["saves_ns"] < 2
    assert sum(getattr(slow.step, key) for key in PARTS.values()) == slow.step.time_ns


@triton.jit
def sum_rows(x, out, width, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        total += tl.load(x + tl.program_id(0) * width + start + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(total))


def test_no_cure_saves_more_than_a_launch_takes():
    choose, x = random.Random(0), torch.empty(1 << 24, device="cuda")
    kinds = set()
    for programs in (1, 131, 133, 263, *(choose.randrange(1, 5000) for _ in range(12))):
        width = len(x) // programs // 1024 * 1024 // choose.choice((1, 2))
        with tw.profile() as p:
            sum_rows[(programs,)](x, torch.empty_like(x), width, 128, num_warps=1)
        least_ns = p.kernel("sum_rows").roofline_ns
        assert all(each.saves_ns <= p.step.gpu_ns - least_ns for each in p.advice), programs
        kinds |= {each.kind for each in p.advice}
    assert {"small-grid", "low-occupancy"} <= kinds


def test_the_queue_is_a_host_and_a_gpu_taking_turns():
    choose = random.Random(0)
    for count in [1, 2, 3, *[30] * 50]:
        host, gpu = ([choose.choice((0, 1, 5, 40)) for _ in range(count)] for _ in range(2))
        waits = [choose.random() < 0.2 for _ in range(count)]
        now, end, expected = 0, 0, []
        for host_ns, gpu_ns, waited in zip(host, gpu, waits, strict=True):
            now += host_ns
            end = max(now, end) + gpu_ns
            expected.append((now, end))
            now = end + 3 if waited else now
        queue = Queue(None, None, np.array(host), np.array(gpu), np.array(waits), 3)
        assert list(zip(*queue.schedule(), strict=True)) == expected


def chained(rows):
    return [(a, a, b) for a, b in itertools.pairwise(rows)]


def overlapping(rows):
    return [(x := rows.flatten()[at * 48 : at * 48 + 64], x, x) for at in range(len(rows))]


def overwriting_what_was_read(rows):
    return [(b, b, a) for a, b in itertools.pairwise(rows)]


def sharing_an_input(rows):
    return [(rows[0], x, x) for x in rows[1:]]


@pytest.mark.parametrize(
    ("arguments", "between", "kind"),
    [
        (sharing_an_input, False, "fuse"),
        (sharing_an_input, True, "graph"),
        (chained, False, "graph"),
        (overlapping, False, "graph"),
        (overwriting_what_was_read, False, "graph"),
    ],
)
def test_only_independent_launches_are_to_be_fused(arguments, between, kind):
    rows = torch.ones(60, 64, device="cuda")
    with tw.profile() as p:
        for tensors in arguments(rows) * 2:
            kernels.add[(1,)](*tensors, 64)
            if between:
                rows[0].add_(tensors[2])
    assert [each.kind for each in p.advice] == [kind]
    assert kind == "graph" or "these 59 launches" in p.advice[0].message


def test_each_kind_of_wait_has_its_line():
    x, pinned = torch.ones(64, device="cuda"), torch.ones(64).pin_memory()
    waits = [
        lambda: x.sum().item(),
        lambda: bool(x.any()),
        lambda: x.cpu(),
        lambda: x.tolist(),
        lambda: x.nonzero(),
        lambda: x[x > 0],
        lambda: x.index_put((x > 0,), x),
        lambda: x.masked_fill(x > 0, x[0]),
        lambda: x.repeat_interleave(x.long()),
        lambda: torch.linalg.eigh(x.view(8, 8)),
        lambda: torch.tensor([1.0], device="cuda"),
        lambda: torch.cuda.synchronize(),
        lambda: torch.cuda.current_stream().synchronize(),
        lambda: torch.cuda.current_stream().record_event().synchronize(),
    ]
    with tw.profile() as p:
        for wait in waits * 2:
            x.copy_(pinned, non_blocking=True)
            pinned.copy_(x.mul_(1), non_blocking=True)
            x[x > 1] = 1
            x.repeat_interleave(x.long() * 512, output_size=1 << 15)
            wait()
    found = {(each.line, each.count) for each in p.step.waits}
    assert found == {(wait.__code__.co_firstlineno, 2) for wait in waits}


def test_the_cause_of_each_compile_and_autotuning_run():
    @triton.jit
    def fill(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), n)

    x = torch.ones(4096, device="cuda")
    tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 2, 4)], ["n"])(fill)
    with tw.profile():
        fill[(1,)](x, 16, 16)
    with tw.profile() as p:
        for arguments in (x, 32, 16), (x, 17, 16), (x, 1, 16), (x[1:], 16, 16), (x.half(), 16, 16):
            fill[(1,)](*arguments)
        fill[(1,)](x, 16, 16, num_warps=2)
        for block in 32, 64, 128, 256:
            fill[(1,)](x, 16, block)
        for n in 16, 16, 32:
            tuned[(1,)](x, n)
    found = [(e.kind, *(v for c in e.causes for v in vars(c).values())) for e in p.compiles]
    assert found == [
        ("recompile", "n", "i32, a multiple of 16", "i32"),
        ("recompile", "n", "i32", "1"),
        ("recompile", "x", "*fp32, aligned", "*fp32"),
        ("recompile", "x", "*fp32, aligned", "*fp16, aligned"),
        ("recompile", "num_warps", "4", "2"),
        *(("recompile", "BLOCK", str(n), str(2 * n)) for n in (16, 32, 64, 128)),
        ("autotune",),
        ("autotune", "n", "16", "32"),
    ]
    assert p.compiles[-1].configs == 3 and p.advice == []  # powers of two soon run out
    assert p.step.bound in ("compiling", "autotuning") and p.step.steady_bound == "launches"


@pytest.mark.parametrize(
    ("earlier", "advice"), [((3, 5, 6), ["recompile"]), ((3, 5), []), ((2, 4, 8, 16, 5), [])]
)
def test_one_recompile_is_enough_if_there_were_others_before_the_profile(earlier, advice):
    @triton.jit
    def fill(x, VALUE: tl.constexpr):
        tl.store(x, VALUE)

    x = torch.ones(1, device="cuda")
    with tw.profile():
        for value in earlier:
            fill[(1,)](x, value)
    with tw.profile() as p:
        fill[(1,)](x, 7)
    assert [each.kind for each in p.advice] == advice


def test_dynamos_compiles_are_no_part_of_the_work():
    def backend(graph, inputs):
        for _ in range(9):
            torch.ones(4, device="cuda").sum().item()  # as Inductor does to trace its patterns
        return graph

    net = torch.compile(torch.nn.Sequential(torch.nn.Tanh()), backend=backend, dynamic=False)
    with tw.profile() as p:
        for size in 4, 4, 8:
            net(torch.ones(size, device="cuda"))
    assert [each.kind for each in p.compiles] == ["compile", "recompile"]
    assert "size mismatch at index 0. expected 4, actual 8" in p.compiles[1].causes[0].argument
    assert (p.step.bound, p.step.waits, p.advice) == ("compiling", [], [])
    assert p.modules[0].path == "Sequential" and p.compiles[1].file == __file__
