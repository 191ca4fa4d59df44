"""A plan for each architecture compiles and fits. benchmarks/matmul/architectures.py tries more."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import triton

from tests.matmul.offline import compile_problem, leaves_registers_in_flight
from tilewright.hardware import find_gpu
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.problem import Problem
from tilewright.matmul.planner.resources import shared_bytes

ARCHITECTURES = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950")


def test_plans_compile_and_fit_shared_memory():
    # In a process of its own, since the virtual GPU replaces Triton's compiler for good.
    done = subprocess.run(
        [sys.executable, "-m", "tests.matmul.test_architectures"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == list(ARCHITECTURES)


def main():
    problem = Problem(m=256, n=4096, k=4096)
    for gpu in map(find_gpu, ARCHITECTURES):
        plan = decide(problem, gpu, {}).plan
        used = compile_problem(problem, plan, gpu).metadata.shared
        assert 0 < used <= shared_bytes(problem, plan, gpu) <= gpu.shared_bytes_per_block, gpu.arch
        print(gpu.arch)
    if triton.__version__.startswith("3.6"):
        problem, h100 = replace(problem, weight_dtype="mxfp4"), find_gpu("h100")
        compiled = compile_problem(problem, decide(problem, h100, {"block_m": 64}).plan, h100)
        assert "warp_group_dot" in compiled.asm["ttgir"]
        assert not leaves_registers_in_flight(compiled)
        # A call, or weights that pass through registers, would make ptxas wait for each product.
        problem = Problem(m=512, n=1024, k=1024, experts=4, gather=True, activation="swiglu")
        compiled = compile_problem(problem, decide(problem, h100, {"block_m": 64}).plan, h100, True)
        assert "call.uni" not in compiled.asm["ptx"]
        assert not re.search(r"ttg.local_load.*bf16", compiled.asm["ttgir"])
        problem = Problem(m=64, n=64, k=16, activation="swiglu", k_major=False)
        compiled = compile_problem(problem, decide(problem, h100, {"block_m": 64}).plan, h100, True)
        assert compiled.asm["ttir"].count("tt.dot ") == 2  # the gates, and their partners


if __name__ == "__main__":
    main()
