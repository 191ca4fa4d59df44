"""Chooses the sections, and prints their tables."""

import argparse
import csv
import itertools
import os
import statistics
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.profiler.processes import TIMEOUT_S, measure, predictions, run_here, side_by_side

# The cells of a row, and whether it meets its target. None is a row that has no target.
Rows = Iterator[tuple[tuple[object, ...], bool | None]]

_COMMAND = [sys.executable, str(Path(__file__).parents[1] / "profile.py")]
_ROUNDS = 7
_NCU = {
    "bytes": [f"l1tex__t_bytes_pipe_lsu_mem_global_op_{op}.sum" for op in ("ld", "st", "red")],
    "distinct_bytes": ["dram__bytes.sum"],
    "flops16": ["sm__ops_path_tensor_src_fp16_dst_fp32.sum"],
    "flops32": [
        f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum"
        for op in ("fadd", "fmul", "ffma", "ffma")
    ],
}


def _child(flags: argparse.Namespace, *words: str) -> list[str]:
    """A command for ncu to run."""
    options = (f"--{name}={getattr(flags, name)}" for name in ("size", "seeds", "target"))
    return [*_COMMAND, *options, "--child", *words]


def counts(flags: argparse.Namespace) -> Rows:
    yield ("case", "counted", "expected"), None
    for name, ours, expected in measure(flags, "counts"):
        yield (name, ours, expected), ours == expected


def times(flags: argparse.Namespace) -> Rows:
    ours, theirs = (measure(flags, "times", tool) for tool in ("tilewright", "torch"))
    yield ("kernel", "tilewright us", "torch.profiler us", "ratio"), None
    long = {name: time_us for name, time_us in theirs.items() if time_us > 20}
    for name, time_us in long.items():
        ratio = ours.get(name, 0) / time_us
        cells = name[:60], f"{ours.get(name, 0):.1f}", f"{time_us:.1f}", f"{ratio:.3f}"
        yield cells, abs(ratio - 1) <= 0.03
    if not long:
        yield ("no kernel took over 20 us", "", "", ""), False


def overhead(flags: argparse.Namespace) -> Rows:
    tools = ("none", "tilewright", "proton")
    runs = [{tool: measure(flags, "overhead", tool) for tool in tools} for _ in range(_ROUNDS)]
    yield ("us for each launch: least (median) of the rounds", *tools), None
    for case in runs[0]["none"]:
        times = [[run[tool][case] for run in runs] for tool in tools]
        _, ours, proton = map(min, times)
        # A kernel that is steered by memory is counted by a second one, at each launch.
        met = ours <= proton if case in ("eager", "graph") else None
        met = ours < 20 if case == "eager, steered by memory" else met
        yield (case, *(f"{min(each):.2f} ({statistics.median(each):.2f})" for each in times)), met
    times = measure(flags, "training_overhead", *tools)
    cells = (f"{min(each):.1f} ({statistics.median(each):.1f})" for each in times)
    yield ("ms for a training step", *cells), None


def host(flags: argparse.Namespace) -> Rows:
    yield ("us of the host's own, with no GPU", "none", "tilewright"), None
    for case, both in measure(flags, "host").items():
        yield (case, *(f"{each:.2f}" for each in both)), None


def records(flags: argparse.Namespace) -> Rows:
    found = measure(flags, "records")
    yield ("records over 4 streams", "found", "wanted"), None
    yield ("received", found["received"], found["sent"]), found["received"] == found["sent"]
    for key in ("dropped", "series with a wrong value", "host waited"):
        yield (key, found[key], 0), not found[key]
    for key, limit in (("host MiB gained", 64), ("device MiB gained", 0)):
        yield (key, found[key], f"at most {limit}"), found[key] <= limit
    yield ("seconds", found["seconds"], ""), None


def ncu(flags: argparse.Namespace) -> Rows:
    """The hardware counts whole sectors and padded tiles, and expands `exp` and divisions."""
    yield ("kernel", "count", "tilewright", "ncu", "ratio"), None
    names = ",".join(sorted({name for each in _NCU.values() for name in each}))
    options = ["--clock-control", "none", "--csv", "--print-units", "base", "--metrics", names]
    chosen = ["-k", "regex:^(add|softmax|layernorm|matmul|attention|scatter)_kernel$"]
    command = ["ncu", *options, *chosen, *_child(flags, "once", "none")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    if "ERR_NVGPUCTRPERM" in done.stdout + done.stderr:
        yield ("ncu may not read this GPU's counters", "", "", "", ""), None
        return
    lines = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    read = {(x["Kernel Name"], x["Metric Name"]): x["Metric Value"].replace(",", "") for x in lines}
    if not read:
        raise RuntimeError(f"ncu gave no counters:\n{done.stdout}{done.stderr}")
    for kernel, row in measure(flags, "once", "tilewright").items():
        for key, metrics in _NCU.items():
            values = [read.get((kernel, metric), "n/a") for metric in metrics]
            if row[key] and "n/a" not in values and (theirs := sum(map(float, values))):
                ratio = f"{row[key] / theirs:.3f}"
                yield (kernel, key, f"{row[key]:.4g}", f"{theirs:.4g}", ratio), None


def _has_gpu() -> bool:
    import torch

    return bool(torch.cuda.device_count())


def advice(flags: argparse.Namespace) -> Rows:
    """On a GPU, what the twin really saves is set against each of the two profiles' figures."""
    from benchmarks.profiler.planted import NAMES, UNSEEN, load

    figures = "saves us", "the twin saves", "saved over predicted", "GPU us of both"
    yield ("script", "profile", "first advice", "it is the cause", "twin's", *figures), None
    names = [name for name in UNSEEN + NAMES if name in (flags.only or [name])]
    predicted = predictions(flags, [("advice", name, "predicted") for name in names])
    side_by_side(flags, [("compile_ahead", name) for name in names if _has_gpu()])
    for name, prediction in zip(names, predicted, strict=True):
        runs = {"predicted": prediction}
        if _has_gpu():
            runs["measured"] = measure(flags, "advice", name, "measured")
        saved_ns = runs.get("measured", {}).get("saved_ns")
        for where, run in runs.items():
            ratio = saved_ns / run["saves_ns"] if saved_ns and run["saves_ns"] else None
            met = run["named"] and load(name).KIND not in run["twin"] and 0.5 <= (ratio or 1) <= 2
            share = f"{saved_ns / runs['measured']['slow_ns']:.0%}" if saved_ns else "no GPU"
            label, twin = name + " (unseen)" * (name in UNSEEN), ", ".join(run["twin"]) or "none"
            cells = f"{(run['saves_ns'] or 0) / 1e3:.0f}", share, f"{ratio:.2f}" if ratio else ""
            gpu = " ".join(f"{each / 1e3:.0f}" for each in run["gpu_ns"])
            yield (label, where, run["first"], run["named"], twin, *cells, gpu), met


def _subjects(flags: argparse.Namespace) -> list[str]:
    from benchmarks.profiler.planted import NAMES, OF_THE_HOST, UNSEEN, load
    from benchmarks.workloads import WORKLOADS

    scripts = (name for name in NAMES + UNSEEN if load(name).KIND not in OF_THE_HOST)
    return [name for name in (*WORKLOADS, *scripts) if name in (flags.only or [name])]


def _variants(flags: argparse.Namespace, where: str) -> dict[str, Any]:
    run = predictions if where == "predicted" else side_by_side
    found = run(flags, [("variants", name, where) for name in _subjects(flags)])
    return {name: entry for each in found for name, entry in each.items()}


def resources(flags: argparse.Namespace) -> Rows:
    """Those found with no GPU, against Triton's own cubin, and against any driver."""
    real = _variants(flags, "measured") if _has_gpu() else {}
    yield ("kernel", "registers, local bytes, programs on an SM", "cubin", "driver"), None
    for name, ours in _variants(flags, "predicted").items():
        driver = real[name]["driver"] if real else None
        met = ours["resources"][:2] == ours["cubin"] and driver in (None, ours["resources"])
        yield (name, ours["resources"], ours["cubin"], driver or "no GPU"), met


def sectors(flags: argparse.Namespace) -> Rows:
    ours = _variants(flags, "predicted")
    # Loads that are pipelined are copies to shared memory, which ncu counts apart.
    ops = {"load": ("ld", "ldgsts"), "store": ("st",)}
    use_of = "smsp__sass_average_data_bytes_per_sector_mem_global_op_{}.pct".format
    bytes_of = "smsp__sass_data_bytes_mem_global_op_{}.sum".format
    metrics = ",".join(of(op) for of in (use_of, bytes_of) for some in ops.values() for op in some)
    kernels = "|".join({each["kernel"] for each in ours.values()})
    options = ["--clock-control", "none", "--csv", "--print-units", "base", "--metrics", metrics]
    child = _child(flags, "launch_each", *_subjects(flags))
    command = ["ncu", *options, "-k", f"regex:^({kernels})$", *child]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=True)
    lines = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    read = {
        (int(x["ID"]), x["Metric Name"]): float(
            x["Metric Value"].replace("n/a", "0").replace(",", "")
        )
        for x in lines
    }
    yield ("kernel", "access", "sector use", "ncu"), None
    for number, (name, entry) in enumerate(ours.items()):
        for kind in (kind for kind in ops if kind in entry):
            pairs = [(read[number, bytes_of(op)], read[number, use_of(op)]) for op in ops[kind]]
            moved = sum(size_bytes / percent * 100 for size_bytes, percent in pairs if percent)
            use, theirs = entry[kind], sum(size_bytes for size_bytes, _ in pairs) / moved
            yield (name, kind, f"{use:.3f}", f"{theirs:.3f}"), abs(use - theirs) <= 0.1 * theirs


def step(flags: argparse.Namespace) -> Rows:
    from benchmarks.profiler.training import BATCHES, FITTED, UNSEEN

    yield ("model", "mode", "predicted ms", "measured ms", "a profile's figure"), None
    names = [name for name in UNSEEN | FITTED if name in (flags.only or [name])]
    cases = list(itertools.product(names, BATCHES))
    predicted = predictions(flags, [("predicted_step", *case) for case in cases])
    measured = iter(measure(flags, "measured_steps", *names) if _has_gpu() else ())
    for (name, mode), ours in zip(cases, predicted, strict=True):
        real = next(measured, None)
        cells = [f"{each:.1f}" for each in real] if real else ["no GPU", ""]
        label = name + " (fitted)" * (name in FITTED)
        yield (label, mode, f"{ours:.1f}", *cells), real and abs(ours / real[0] - 1) <= 0.3


SECTIONS: dict[str, Callable[[argparse.Namespace], Rows]] = {
    each.__name__: each
    for each in (counts, times, overhead, host, records, ncu, advice, resources, sectors, step)
}


def _show(name: str, flags: argparse.Namespace) -> bool:
    print(f"\n## {name}\n", flush=True)
    verdicts = []
    try:
        for cells, met in SECTIONS[name](flags):
            verdict = {None: "", True: "met", False: "MISSED"}[met]
            print("|", " | ".join(map(str, cells)), "|", verdict, "|", flush=True)
            if not verdicts:
                print("|---" * (len(cells) + 1) + "|")
            verdicts.append(met)
    except Exception:
        traceback.print_exc()
        return False
    return False not in verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description="Measures the profiler.")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--size", choices=("tiny", "test", "real"), default="real")
    parser.add_argument("--seeds", type=int, default=5, help="for each kind of random kernel")
    parser.add_argument("--target", default="h100", help="to predict for: the GPU at hand")
    parser.add_argument("--predictions", type=Path, metavar="FILE", help="where they are kept")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the scripts or the models")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)!r}")
    if flags.child:
        run_here(flags, *flags.child)
        os._exit(0)  # without the second that it takes to shut CUDA down
    results = [_show(name, flags) for name in flags.sections or SECTIONS]
    return 0 if all(results) else 1
