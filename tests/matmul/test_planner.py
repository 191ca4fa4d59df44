"""The planner, which needs no GPU."""

import itertools
import json
import random
import subprocess
import sys
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

import tilewright as tw
from tilewright.cli import main
from tilewright.hardware import GPUS, find_gpu, gpu_from_properties
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.load import expected_row_tiles
from tilewright.matmul.planner.problem import Problem
from tilewright.matmul.planner.resources import has_fp8

pytestmark = pytest.mark.any_triton


def test_planning_imports_neither_torch_nor_triton():
    code = "import sys, tilewright; tilewright.plan(1, 64, 64); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "triton"} & set(modules)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_every_gpu_has_a_plan_for_every_kind_of_problem(gpu):
    kinds = [{}, {"dtype": "fp32"}, {"dtype": "tf32"}, {"weight_dtype": "mxfp4"}]
    kinds += [{"experts": 8, "scatter": True}, {"batch": 7, "activation": "swiglu"}]
    kinds += [{"dtype": "fp8"}, {"weight_dtype": "fp8"}] * has_fp8(gpu)
    sizes = itertools.product((0, 1, 300, 10**6), (2, 4096), (32, 8192), (False, True))
    for kind, (m, n, k, invariant) in itertools.product(kinds, sizes):
        plan = tw.plan(m, n, k, target=gpu.name, batch_invariant=invariant, **kind)
        assert (plan.matrix_instr_nonkdim > 0) == (gpu.vendor == "amd")


def test_plans_follow_the_shape():
    assert tw.plan(1, 8192, 8192).block_m == 16
    assert tw.plan(16, 256, 65536).split_k > 1
    assert tw.plan(8192, 8192, 8192).persistent
    assert tw.plan(4096, 4096, 4096, experts=512).block_m < tw.plan(4096, 4096, 4096).block_m


def test_known_counts_are_used():
    spread, crowded = [8] * 512, [4096] + [0] * 511
    plans = [tw.plan(4096, 4096, 4096, rows_per_expert=counts) for counts in (spread, crowded)]
    assert plans[0].block_m < plans[1].block_m


@pytest.mark.parametrize(
    ("m", "experts", "block_m", "over"),
    [(8, 128, 16, 0), (2048, 32, 64, 0), (9000, 8, 16, 0), (4096, 64, 128, 64)],
)
def test_expected_tiles_match_a_simulation(m, experts, block_m, over):
    problem, choose = Problem(m=m, n=64, k=64, experts=experts), random.Random(0).choices
    total = 0
    for _ in range(50):
        owners = choose(range(experts), k=m)
        counts = tuple(map(owners.count, range(experts)))
        total += expected_row_tiles(replace(problem, rows_per_expert=counts), block_m, over)
    assert expected_row_tiles(problem, block_m, over) == pytest.approx(total / 50, rel=0.05)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (512, 16384), (9984, 320)])
def test_all_values_of_m_need_at_most_twelve_kernels(n, k):
    plans = {tw.plan(m, n, k) for m in range(1, 8193, 16)}
    # The number of splits and of programs are a kernel's arguments, and not part of it.
    kernels = {replace(plan, split_k=min(plan.split_k, 2), idle_sms=0) for plan in plans}
    finishers = {plan.stream_k for plan in plans if plan.stream_k or plan.split_k > 1}
    masks_rows = any((plan.block_m, plan.block_n) == (64, 128) for plan in plans)
    assert len(kernels) + len(finishers) + masks_rows <= 12


@pytest.mark.parametrize(
    "kind", [{"target": "mi300x"}, {"target": "b200"}, {"weight_dtype": "fp8"}]
)
def test_invariance_keeps_one_plan_where_tiles_are_not_known_to_agree(kind):
    plans = {tw.plan(m, 4096, 4096, batch_invariant=True, **kind) for m in (1, 100, 8192)}
    assert [plan.split_k for plan in plans] == [1]


@pytest.mark.parametrize(
    ("target", "constraints"),
    [
        ("h100", {"block_m": 256, "block_n": 128}),
        ("h100", {"block_k": 512, "num_warps": 8, "group_m": 1}),
        ("h100", {"num_stages": 12, "split_k": 5}),
        ("h100", {"idle_sms": 20, "epilogue_subtile": 4}),
        ("h100", {"tma": False, "swap_operands": True, "persistent": True}),
        ("mi300x", {"xcd_swizzle": 4, "weight_cache_modifier": ".cg", "waves_per_eu": 3}),
        ("mi300x", {"matrix_instr_nonkdim": 32, "kpack": 1}),
    ],
)
def test_constraints_are_honoured(target, constraints):
    plan = tw.plan(1000, 4096, 4096, target=target, **constraints)
    assert constraints.items() <= asdict(plan).items()
    assert tw.plan(3, 512, 512, target=target, **asdict(plan)) == plan


def test_scopes_nest_and_a_call_overrides_them():
    with tw.constrain(block_m=32, split_k=2), tw.constrain(split_k=3):
        inside, overridden = tw.plan(999, 4096, 4096), tw.plan(999, 4096, 4096, block_m=64)
    assert (inside.block_m, inside.split_k, overridden.block_m) == (32, 3, 64)
    assert tw.plan(999, 4096, 4096).split_k == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"block_m": 48}, "`block_m` must be one of 16, 32"),
        ({"persistent": 1}, "`persistent` must be one of False, True"),
        ({"blok_m": 64}, "no field `blok_m`"),
        ({"scatter": True, "fused_scatter": True, "split_k": 2}, "fused_scatter=True, split_k=2"),
        ({"tma": True, "target": "a100"}, "tma=True cannot apply: a100 has no TMA"),
        ({"idle_sms": 4, "persistent": False}, "only a persistent kernel"),
        ({"idle_sms": 132}, "idle_sms=132 cannot apply: h100 has only 132"),
        ({"block_k": 512, "num_stages": 16}, "num_stages=16 cannot apply: .* shared memory"),
        ({"block_m": 256, "block_n": 256}, "block_n=256 cannot apply: .* registers"),
        ({"batch_invariant": True, "split_k": 2}, "split_k=2 cannot apply: batch-invariant"),
        ({"batch_invariant": True, "stream_k": True}, "stream_k=True cannot apply: batch-inv"),
        ({"experts": 8, "stream_k": True}, "the tiles of experts are not streamed"),
        ({"block_m": 192, "dtype": "fp8"}, "block_m=192 cannot apply: with quantised operands"),
        ({"xcd_swizzle": 8}, "it is for AMD GPUs"),
        ({"target": "h9000"}, "unknown target 'h9000'"),
        ({"dtype": "int8"}, "`dtype` must be one of"),
        ({"dtype": "fp8", "target": "a100"}, "`dtype` is fp8, which a100 does not have"),
        ({"m": -1}, "`m` must be an integer"),
        ({"rows_per_expert": [900, 900]}, "adds up to 1800, but m is 1000"),
    ],
)
def test_what_cannot_apply_is_named(arguments, message):
    with pytest.raises(tw.UsageError, match=message):
        tw.plan(**{"m": 1000, "n": 4096, "k": 4096, **arguments})


def test_a_gpu_missing_from_the_table_is_planned_from_its_properties():
    properties = SimpleNamespace(
        name="NVIDIA A10M",
        major=8,
        minor=6,
        multi_processor_count=72,
        total_memory=24 << 30,
        shared_memory_per_block_optin=99 << 10,
        shared_memory_per_multiprocessor=100 << 10,
        memory_clock_rate=6_251_000,
        memory_bus_width=384,
    )
    gpu = gpu_from_properties(properties)
    assert (gpu.arch, gpu.sm_count) == ("sm_86", 72)
    assert gpu.bandwidth_bytes_per_s == pytest.approx(600e9, rel=0.01)
    plan = decide(Problem(m=8192, n=8192, k=8192), gpu, {"num_stages": 5}).plan
    assert (plan.block_m + plan.block_n) * plan.block_k * 2 * 4 <= 99 << 10
    h100 = find_gpu("h100")
    assert gpu_from_properties(SimpleNamespace(name=h100.title, multi_processor_count=132)) is h100


def test_the_command_gives_the_fields_as_json(capsys):
    arguments = "plan 64 4096 4096 --dtype fp16 --target sm_80 --constrain split_k=2 --json -"
    assert main(arguments.split()) == 0
    plan = tw.plan(64, 4096, 4096, dtype="fp16", target="a100", split_k=2)
    stored = json.loads(capsys.readouterr().out)
    assert asdict(plan).items() <= stored.items()
    assert tw.Plan.from_json(stored) == plan
    del stored["stream_k"]  # as the first release wrote it
    assert tw.Plan.from_json(stored) == plan
    for damage, cause in ({"version": 2}, "version 2"), ({"block_m": None}, "`block_m`"):
        with pytest.raises(tw.UsageError, match=cause):
            tw.Plan.from_json(stored | damage)


def test_the_command_explains_and_refuses(capsys):
    assert main(["plan", "1", "8192", "8192", "--explain", "--batch-invariant"]) == 0
    chosen, rivals = capsys.readouterr().out.split("rivals:")
    assert "bound by memory" in chosen
    assert "bound by" in rivals
    assert main(["plan", "1", "8192", "8192", "--constrain", "kpack=2"]) == 2
    assert "kpack=2 cannot apply" in capsys.readouterr().err
