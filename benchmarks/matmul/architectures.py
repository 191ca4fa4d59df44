"""Compiles plans for every GPU in the table, with none present, and checks that they fit.

Run it as `python -m benchmarks.matmul.architectures [GPU ...]`.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import triton

from tests.matmul.offline import compile_problem, leaves_registers_in_flight
from tilewright.hardware import GPUS, find_gpu
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.explain import label
from tilewright.matmul.planner.problem import Problem
from tilewright.matmul.planner.resources import has_fp8, shared_bytes

KINDS = (
    {},
    {"activation": "swiglu", "experts": 16, "gather": True},
    {"activation": "clamped_swiglu", "experts": 16, "gather": True, "stacked": True},
    {"activation": "swiglu", "k_major": False, "stacked": True},
    {"experts": 16, "scatter": True},
    {"out_dtype": "fp32", "k_major": False},
    {"aligned": False},
    {"dtype": "fp32", "weight_dtype": "fp32", "out_dtype": "fp32"},
    {"dtype": "tf32", "weight_dtype": "tf32", "out_dtype": "fp32", "k_major": False},
    {"dtype": "fp8", "weight_dtype": "fp8"},
    {"dtype": "fp8", "weight_dtype": "fp8", "max_num_imprecise_acc": 2**20, "out_dtype": "fp8"},
    {"dtype": "fp8", "weight_dtype": "fp8", "scales": "block"},
    {"weight_dtype": "fp8"},
    {"weight_dtype": "mxfp4", "activation": "swiglu", "experts": 16, "gather": True},
)
ROWS = (1, 32, 64, 128, 256, 1024, 8192)


def cases(gpu):
    """Each kernel that the planner chooses for some kind of problem and number of rows."""
    for kind in KINDS:
        if "fp8" in kind.values() and not has_fp8(gpu):
            continue
        kernels, fields = {}, {name: value for name, value in kind.items() if name != "stacked"}
        for m in ROWS:
            problem = Problem(m=m, n=4096, k=4096 + (not kind.get("aligned", True)), **fields)
            plan = decide(problem, gpu, {}).plan
            kernels[replace(plan, split_k=min(plan.split_k, 2), idle_sms=0)] = (
                problem,
                plan,
                gpu,
                "stacked" in kind,
            )
        yield from kernels.values()


def complaint(case) -> str | None:
    problem, plan, gpu, stacked = case
    where = f"{gpu.name}: {label(plan)} for {problem}"
    try:
        compiled = compile_problem(problem, plan, gpu, stacked)
    except Exception as error:
        return f"{where} does not compile: {str(error)[-300:]}"
    if triton.__version__.startswith("3.6") and leaves_registers_in_flight(compiled):
        return f"{where} may overwrite an operand that is in use"
    used, bound = compiled.metadata.shared, shared_bytes(problem, plan, gpu)
    if used > bound:
        limit = gpu.shared_bytes_per_block
        return f"{where} takes {used} bytes, above the planner's {bound}; the GPU has {limit}"
    return None


def main() -> int:
    gpus = list(dict.fromkeys(map(find_gpu, sys.argv[1:] or [gpu.arch for gpu in GPUS])))
    context = multiprocessing.get_context("spawn")
    complaints, kernels = [], 0
    for gpu in gpus:
        todo = list(cases(gpu))
        kernels += len(todo)
        # New processes each time: one that mixed AMD targets has failed to assemble good kernels.
        with ProcessPoolExecutor(len(os.sched_getaffinity(0)), context) as pool:
            complaints += filter(None, pool.map(complaint, todo))
    print(*complaints, f"{kernels} kernels for {len(gpus)} architectures", sep="\n")
    print(f"{len(complaints)} failed to compile or to fit")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
