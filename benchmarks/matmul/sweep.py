"""Times many plans for each problem: to fit the cost model, and to see what planning gives up."""

import itertools
import json
import random
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

import tilewright as tw
from benchmarks.matmul.dense import LAYERS, SHAPES, draw, operands
from benchmarks.matmul.layers import MODELS, random_mxfp4
from benchmarks.matmul.timing import compile_in_parallel, copies_for, replay_us, verdict
from tilewright.hardware import gpu_from_properties
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.explain import label
from tilewright.matmul.planner.problem import ELEMENT_BYTES, Problem

FITTING_SEED, HELD_OUT_SEED, FP8_SEED, DRAWN_SEED = 1, 2, 3, 101
_HOPELESS = 2.5  # times the best prediction


def random_problems(seed: int, count: int) -> list[Problem]:
    """m from 1 to 8192, and n and k from 512 to 16384, all uniform in their logarithms."""
    uniform = random.Random(seed).uniform
    return [
        Problem(
            m=round(2 ** uniform(0, 13)),
            n=64 * round(2 ** uniform(3, 8)),
            k=64 * round(2 ** uniform(3, 8)),
        )
        for _ in range(count)
    ]


def fitting_problems() -> list[Problem]:
    problems = [Problem(m=m, n=n, k=k) for m, n, k in SHAPES] + random_problems(FITTING_SEED, 90)
    rng = random.Random(DRAWN_SEED)
    drawn = [Problem(m=m, n=n, k=k) for m, n, k in (draw(rng) for _ in range(200))]
    problems += drawn
    problems += [replace(each, n=each.k, k=each.n, k_major=False) for each in drawn[:35]]
    problems += [Problem(m=each.n, n=each.k, k=each.m, k_major=False) for each in drawn[:35]]
    fp8 = partial(replace, dtype="fp8", weight_dtype="fp8")
    problems += map(fp8, problems[: len(SHAPES)] + random_problems(FP8_SEED, 30))
    problems += [fp8(each, scales="block") for each in drawn[:40]]
    for m, (n, k) in itertools.product((16, 64, 256, 1024), LAYERS):
        problems.append(fp8(Problem(m=m, n=n, k=k), max_num_imprecise_acc=2**20))
    for model, tokens in itertools.product(MODELS.values(), (1, 4, 32, 128, 512, 2048, 8192)):
        hidden, inner, experts, top_k = model
        ragged = partial(Problem, m=tokens * top_k, experts=experts)
        problems.append(ragged(n=2 * inner, k=hidden, gather=True, activation="swiglu"))
        problems.append(ragged(n=hidden, k=inner, scatter=True))
        if model == MODELS["gpt-oss-20b"]:
            problems += [replace(each, weight_dtype="mxfp4") for each in problems[-2:]]
    return problems


def _gpu():
    return gpu_from_properties(torch.cuda.get_device_properties())


def _plans(problem: Problem, wide: bool) -> list[tw.Plan]:
    """The planner's candidates, its choice first. A wide sweep adds tiles that it never offers."""
    gpu = _gpu()
    ranked = list(decide(problem, gpu, {}).ranked)
    limit = _HOPELESS * ranked[0][1].time_us
    if wide:
        tiles = itertools.product((16, 32, 64, 128, 256), (32, 64, 128, 256))
        for (block_m, block_n), split_k, deep in itertools.product(tiles, (1, 2, 4), (0, 1)):
            area = block_m * block_n
            if area > 128 * 256 or block_m > max(16, 2 * problem.m):
                continue
            fixed = {"block_m": block_m, "block_n": block_n, "split_k": split_k}
            fixed |= {
                "block_k": 64 if area > 64 * 64 else 128,
                "persistent": False,
                "stream_k": False,
            }
            fixed["num_warps"] = 8 if area > 128 * 128 else 4
            stage_bytes = (block_m + block_n) * fixed["block_k"] * 2
            # One program on an SM, or two.
            fixed["num_stages"] = max(2, min(8, (100_000 << deep) // stage_bytes))
            ranked += decide(problem, gpu, fixed).ranked[:1]
    return list(dict.fromkeys(plan for plan, estimate in ranked if estimate.time_us <= limit))


def _calls(problem: Problem) -> list:
    """The problem once for each copy of its weights, lacking only a plan."""
    m, n, k, experts = problem.m, problem.n, problem.k, problem.experts
    if not experts:
        dtype = torch.float8_e4m3fn if problem.dtype == "fp8" else torch.bfloat16
        a, weights = operands(m, n, k, dtype)
        options = {"max_num_imprecise_acc": problem.max_num_imprecise_acc}
        if problem.scales == "block":
            options["a_scale"] = torch.rand(m, k // 128, device="cuda")
            options["b_scale"] = torch.rand(n // 128, k // 128, device="cuda").T
        if not problem.k_major:
            weights = [b.contiguous() for b in weights]
        return [partial(tw.matmul, a, b, **options) for b in weights]
    random_bf16 = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    owners = torch.randint(experts, (m,), device="cuda")
    arguments = {
        "rows_per_expert": owners.bincount(minlength=experts).int(),
        "gather" if problem.gather else "scatter": owners.argsort(stable=True).int(),
        "activation": problem.activation,
        "swiglu_layout": "interleaved" if problem.is_gated else None,
    }
    a = random_bf16(m, k)
    copies = copies_for(min(m, experts) * n * k * ELEMENT_BYTES[problem.weight_dtype])
    if problem.weight_dtype == "mxfp4":
        sets = [random_mxfp4(experts, k, n) for _ in range(copies)]
        return [partial(tw.matmul, a, b, b_scale=scale, **arguments) for b, scale in sets]
    return [
        partial(tw.matmul, a, random_bf16(experts, n, k).mT, **arguments) for _ in range(copies)
    ]


def _compile(case: tuple[Problem, tw.Plan]) -> None:
    problem, plan = case
    _calls(replace(problem, m=min(problem.m, 256), n=1024))[0](plan=plan)
    torch.cuda.empty_cache()


def _timed(problems: list[Problem], wide: bool, rounds: int):
    plans = {problem: _plans(problem, wide) for problem in problems}
    kernels = {}
    for problem, candidates in plans.items():
        for plan in candidates:
            shape = replace(plan, split_k=min(plan.split_k, 2), idle_sms=0)
            kernels[replace(problem, m=0, n=0, k=0), shape] = problem, plan
    compile_in_parallel(_compile, list(kernels.values()))
    for problem, candidates in plans.items():
        calls = _calls(problem)
        rivals = {plan: [partial(call, plan=plan) for call in calls] for plan in candidates}
        yield problem, replay_us(rivals, rounds, burst_us=700)
        del calls, rivals
        torch.cuda.empty_cache()


def record(path: Path) -> None:
    with path.open("w") as file:
        for problem, times in _timed(fitting_problems(), wide=False, rounds=4):
            plans = [{"plan": asdict(plan), "us": us} for plan, us in times.items()]
            print(
                json.dumps({"gpu": _gpu().name, "problem": asdict(problem), "plans": plans}),
                file=file,
            )


def held_out() -> bool:
    print("    m      n      k  plans  ratio  planned | best")
    ratios = []
    for problem, times in _timed(random_problems(HELD_OUT_SEED, 24), wide=True, rounds=5):
        planned, best = next(iter(times)), min(times, key=times.get)
        ratios.append(times[best] / times[planned])
        print(
            f"{problem.m:5} {problem.n:6} {problem.k:6} {len(times):6} {ratios[-1]:6.3f}  "
            f"{label(planned)} | {label(best)}"
        )
    return verdict("planned against the best of a sweep", ratios, 0.97)
