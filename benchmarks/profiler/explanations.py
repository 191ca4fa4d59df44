"""What each process measures to test the profiler's explanations. With no GPU, it predicts."""

import argparse
import contextlib
import ctypes
import itertools
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton

import tilewright as tw
from benchmarks import workloads
from benchmarks.profiler import planted, training
from tilewright.compat import hooks, virtual_gpu
from tilewright.compat.seam import Rank, handling

_SCALES = {"tiny": 1 / 8, "test": 1 / 8, "real": 1}
_LEAST_ROUNDS, _LEAST_S = 7, 0.3
_PROFILED_STEPS = 5


def profile_of_a_step(
    script: ModuleType, cured: bool, scale: float, target: str | None = None
) -> tuple[Any, Callable[[], object]]:
    """The profile and the step. It has run before, so kernels have been compiled and tuned."""
    with tw.profile(target=target):  # with no GPU, this brings in the virtual one
        pass
    # Each profile on the virtual GPU would tune afresh, unless one check is around them all.
    is_virtual = virtual_gpu.installed()
    options = {"target": target or "h100", "bounds_only": True, "max_configs": 1}
    with tw.check(**options) if is_virtual else contextlib.nullcontext():
        with tw.profile():
            step = planted.warmed_up(script, cured, scale)
        with tw.profile() as profile:
            step()
    return profile, step


def _wall_ns(steps: Sequence[Callable[[], object]]) -> list[float]:
    """The median of each. They take turns, since the host's speed drifts."""
    rounds, end_s = [], time.perf_counter() + _LEAST_S
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < end_s:
        rounds.append([workloads.timed(step, "cuda") for step in steps])
    return [statistics.median(each) * 1e9 for each in zip(*rounds, strict=True)]


def compile_ahead(flags: argparse.Namespace, name: str) -> None:
    """Fills the caches, so that the process that is timed has the GPU for less long."""
    if (script := planted.load(name)).KIND not in planted.COMPILING:
        for cured in False, True:
            profile_of_a_step(script, cured, _SCALES[flags.size])[0].diagnose()


def advice(flags: argparse.Namespace, name: str, where: str) -> dict[str, Any]:
    script, scale = planted.load(name), _SCALES[flags.size]
    with tempfile.TemporaryDirectory() as folder:
        if script.KIND in planted.COMPILING:  # or a recompile would cost nothing
            os.environ["TRITON_CACHE_DIR"] = folder
        target = flags.target if where == "predicted" else None
        runs = [profile_of_a_step(script, each, scale, target) for each in (False, True)]
        (slow, cured), steps = zip(*runs, strict=True)
        first = slow.advice[0] if slow.advice else None
        found = {
            "first": f"{first.kind}:{first.line}" if first else "none",
            "named": bool(first)
            and (first.kind, first.file, first.line) == planted.cause_of(script),
            "twin": [each.kind for each in cured.advice],
            "saves_ns": first and first.saves_ns,
            "gpu_ns": [each.step.gpu_ns for each in (slow, cured)],
        }
        if not slow.predicted:
            found["slow_ns"], cured_ns = _wall_ns(steps)
            found["saved_ns"] = found["slow_ns"] - cured_ns
    return found


def resources_in_cubin(cubin: bytes) -> tuple[int, int]:
    """A thread's registers and local bytes."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path])
    registers, stack_bytes = re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(stack_bytes)


def _launches(name: str, size: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """Of a workload or a script. Each makes one launch of a Triton kernel."""
    if name in workloads.WORKLOADS:
        build, sizes = workloads.WORKLOADS[name]
        yield name, build("cuda", *sizes[size]).launch
    elif (script := planted.load(name)).KIND not in planted.OF_THE_HOST:
        yield name, script.build(False, _SCALES[size])
        yield f"{name}, cured", script.build(True, _SCALES[size])


def _kernel_of(launch: Callable[[], object]) -> Any:
    launched = []

    def note(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        launched.append(run(*args, **kwargs))
        return launched[-1]

    with handling(Rank.RECORD, {hooks.JIT_RUN: note}):
        launch()
    return launched[-1]  # a counting kernel is launched within it, and returns first


def launch_each(flags: argparse.Namespace, *names: str) -> list[str]:
    """For ncu to watch."""
    launches = (launch for name in names for _, launch in _launches(name, flags.size))
    return [_kernel_of(launch).name for launch in launches]


def variants(flags: argparse.Namespace, subject: str, where: str) -> dict[str, dict[str, Any]]:
    target, found = flags.target if where == "predicted" else None, {}
    with tw.profile(target=target):
        pass
    for name, launch in _launches(subject, flags.size):
        with tw.profile(target=target) as profile:
            compiled = _kernel_of(launch)
        (ours,) = profile.variants
        accesses = [access for line in ours.lines for access in line.accesses]
        entry = found[name] = {
            "kernel": ours.name,
            "resources": [ours.registers, ours.spill_bytes, ours.programs_per_sm],
            "cubin": resources_in_cubin(compiled.asm["cubin"]),
        }
        for kind in ("load", "store"):
            if some := [each for each in accesses if each.kind == kind and each.sectors]:
                used = sum(each.sectors * each.sector_use for each in some)
                entry[kind] = used / sum(each.sectors for each in some)
        if not profile.predicted:
            blocks, shared_bytes = ctypes.c_int(), ctypes.c_size_t(compiled.metadata.shared)
            ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveBlocksPerMultiprocessor(
                ctypes.byref(blocks),
                ctypes.c_void_p(compiled.function),
                32 * ours.warps,
                shared_bytes,
            )
            entry["driver"] = [compiled.n_regs, 4 * compiled.n_spills, blocks.value]
    return found


def predicted_step(flags: argparse.Namespace, name: str, mode: str) -> float:
    """In milliseconds."""
    torch.set_num_threads(1)  # there is a process on each core
    with tw.profile(target=flags.target):
        step = training.step_of(name, mode, flags.size)
    with tw.profile(target=flags.target) as profile:
        step()
    return profile.step.time_ns / 1e6


def measured_steps(flags: argparse.Namespace, *names: str) -> list[tuple[float, float]]:
    """Milliseconds: with no profile, and as a profile on the GPU reports them."""
    found = []
    for name, mode in itertools.product(names, training.BATCHES):
        (step := training.step_of(name, mode, flags.size))()
        (plain_ns,) = _wall_ns([step])
        with tw.profile() as profile:
            for _ in range(_PROFILED_STEPS):
                step()
        found.append((plain_ns / 1e6, profile.step.time_ns / _PROFILED_STEPS / 1e6))
    return found
