"""How fast `tilewright check` is, beside Triton's interpreter, eager torch and tilelens.

    python benchmarks/check.py [speed] [threads] [start] [bounds] [scaling] [reports]
        [--tilelens PYTHON]

Each figure comes from a fresh process. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

NAMES = ("add", "softmax", "layernorm", "matmul", "attention", "scatter")
# The size that grows tenfold for ten times the work and ten times the output.
GROWING = {"add": 0, "softmax": 0, "layernorm": 0, "matmul": 0, "attention": 0, "scatter": 1}
MEGABYTE = 1e6
SOFTMAX = Path(__file__).parents[1] / "examples" / "softmax.py"

Target = tuple[str, bool]


def measure(tool: str, name: str, size: str, python: str = sys.executable, **env: str) -> Any:
    """The result of `child`, or None if it failed."""
    if tool == "interpreter":
        env["TRITON_INTERPRET"] = "1"
    done = subprocess.run(
        [python, __file__, "--child", tool, name, size],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=900,
    )
    if done.returncode and tool != "tilelens":
        sys.exit(f"{tool} failed on {name}:\n{done.stderr}")
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def best_ms(name: str, *tools: str) -> list[float]:
    """At size test. The tools take turns, so that a busy spell of the machine meets them all."""
    rounds = [[measure(tool, name, "test")["best_s"] * 1e3 for tool in tools] for _ in range(3)]
    return [min(each) for each in zip(*rounds, strict=True)]


def child(tool: str, name: str, size: str) -> None:
    with contextlib.ExitStack() as stack:
        report = None
        if tool in ("check", "bounds", "serial", "masks"):
            import tilewright as tw

            is_bounded, count = tool in ("bounds", "masks"), 1 if tool == "serial" else None
            report = stack.enter_context(tw.check(bounds_only=is_bounded, threads=count))
        import torch
        import workloads

        if tool == "masks":
            import masks

            seconds = _times(getattr(masks, name)())
            assert not report.findings, report
            return print(json.dumps({"best_s": min(seconds), "worst_s": max(seconds)}))
        if tool == "tilelens":
            import tilelens

            kernel = getattr(workloads, f"{name}_kernel")
            setattr(workloads, f"{name}_kernel", tilelens.trace("sanitizer")(kernel))
        torch.manual_seed(0)
        build, sizes = workloads.WORKLOADS[name]
        shape = list(sizes[size.removesuffix("x10")])
        shape[GROWING[name]] *= 10 if size.endswith("x10") else 1
        case = build("cuda" if report else "cpu", *shape)
        before = _memory("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        seconds = _times(case.reference if tool == "torch" else case.launch)
        result = {"first_s": seconds[0], "best_s": min(seconds), "worst_s": max(seconds)}
        result |= {"grown_bytes": _memory("VmHWM") - before, "written_bytes": case.out.nbytes}
        if tool == "check":
            tolerance = {"atol": case.tolerance, "rtol": case.tolerance}
            torch.testing.assert_close(case.out.float(), case.reference(), **tolerance)
        assert not report or not report.findings, report
    print(json.dumps(result))


def _times(action: Callable[[], object]) -> list[float]:
    """At least 20 runs, or two that take over 3 s, and more for up to a second and a half."""
    seconds: list[float] = []
    while len(seconds) < (2 if sum(seconds) > 3 else 20) or (
        sum(seconds) < 1.5 and len(seconds) < 500
    ):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return seconds


def _memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def row(*cells: object) -> None:
    print(
        "| "
        + " | ".join(
            f"{c:.3g}"
            if isinstance(c, float) and c < 100
            else f"{c:.0f}"
            if isinstance(c, float)
            else str(c)
            for c in cells
        )
        + " |",
        flush=True,
    )


def header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    row("workload", *cells)
    row(*["---"] * (len(cells) + 1))


def speed(tilelens_python: str) -> Iterator[Target]:
    columns = ("check", "interpreter", "torch", "tilelens", "interpreter ÷ check", "check ÷ torch")
    header("Size test, all checks on, best launch in ms", *columns)
    gains, costs = [], []
    for name in NAMES:
        check, eager = best_ms(name, "check", "torch")
        interpreter = measure("interpreter", name, "test")["best_s"] * 1e3
        lens = measure("tilelens", name, "test", tilelens_python)
        gains.append(interpreter / check)
        costs.append(check / eager)
        lens_ms = lens["best_s"] * 1e3 if lens else "failed"
        row(name, check, interpreter, eager, lens_ms, gains[-1], costs[-1])
    gain, cost = statistics.geometric_mean(gains), statistics.geometric_mean(costs)
    row("geometric mean", "", "", "", "", gain, cost)
    yield "at least 150 times the interpreter in the mean", gain >= 150
    yield "at least 30 times the interpreter on each", min(gains) >= 30
    yield "within 1.5 times torch in the mean", cost <= 1.5
    yield "within 3 times torch on each", max(costs) <= 3


def threads(_: str) -> Iterator[Target]:
    header("Size test, best launch in ms", "one thread", "all", "gain")
    gains = []
    for name in NAMES:
        one, every = best_ms(name, "serial", "check")
        gains.append(one / every)
        row(name, one, every, gains[-1])
    row("geometric mean", "", "", gain := statistics.geometric_mean(gains))
    yield "two threads at least 1.7 times as fast as one", gain >= 1.7


def start(_: str) -> Iterator[Target]:
    from tilewright.support.cache import cache_dir

    header("Size tiny, first launch in ms", "cold, front end included", "warm", "interpreter")
    measure("check", NAMES[0], "tiny")  # builds the virtual GPU
    colds, ahead = [], []
    for name in NAMES:
        with tempfile.TemporaryDirectory() as empty:
            for built in cache_dir().glob("*/extensions"):
                shutil.copytree(built, empty / built.relative_to(cache_dir()))
            cold, warm = (
                measure("check", name, "tiny", TILEWRIGHT_CACHE_DIR=empty)["first_s"] * 1e3
                for _ in range(2)
            )
        interpreter = measure("interpreter", name, "tiny")["first_s"] * 1e3
        row(name, cold, warm, interpreter)
        colds.append(cold)
        ahead.append(warm <= interpreter)
    yield "under 0.5 s with a cold cache", max(colds) < 500
    yield "no slower than the interpreter with a warm one", all(ahead)

    header("A whole process, best of 20 in s", "time", "more than the imports")
    imports = "import torch, triton"
    commands = {
        "the imports": ["-c", imports],
        "the imports, and torch's `assert_close`": [
            *("-c", f"{imports}; torch.testing.assert_close(torch.ones(1), torch.ones(1))")
        ],
        "a check of examples/softmax.py": ["-m", "tilewright", "check", str(SOFTMAX)],
    }
    rounds = [[_process_s(each) for each in commands.values()] for _ in range(20)]
    best = [min(each) for each in zip(*rounds, strict=True)]
    for name, seconds in zip(commands, best, strict=True):
        row(name, seconds, seconds - best[0])
    yield "a warm check at most 0.4 s more than the imports", best[-1] - best[0] <= 0.4


def _process_s(arguments: list[str]) -> float:
    begin = time.perf_counter()
    subprocess.run([sys.executable, *arguments], capture_output=True)
    return time.perf_counter() - begin


def bounds(_: str) -> Iterator[Target]:
    header("Size real, bounds only, in ms", "slowest launch", "best launch")
    slowest = []
    for name in NAMES:
        result = measure("bounds", name, "real")
        slowest.append(result["worst_s"])
        row(name, result["worst_s"] * 1e3, result["best_s"] * 1e3)
    yield "each launch under 1 s", max(slowest) < 1

    from masks import MASKS

    header("Masks that are no boxes, at production size, in ms", "slowest launch", "best launch")
    results = {each.__name__: measure("masks", each.__name__, "real") for each in MASKS}
    for name, result in results.items():
        row(name, result["worst_s"] * 1e3, result["best_s"] * 1e3)
    yield "each of those under 2 s", all(each["worst_s"] < 2 for each in results.values())

    header("Bounds only over a full check, best launch", "size tiny", "size test")
    shares = []
    for name in NAMES:
        for size in "tiny", "test":
            only, full = (measure(tool, name, size)["best_s"] for tool in ("bounds", "check"))
            shares.append(only / full)
        row(name, *shares[-2:])
    yield "bounds only is never slower than a full check", max(shares) <= 1


def scaling(_: str) -> Iterator[Target]:
    header("Ten times size test", "ms", "times size test", "MB written", "checker's MB")
    linear, frugal = [], []
    for name in NAMES:
        small, large = (measure("check", name, size) for size in ("test", "testx10"))
        growth, written = large["best_s"] / small["best_s"], large["written_bytes"]
        # An output from torch.empty takes its memory when the launch first writes it.
        own = max(large["grown_bytes"] - written, 0)
        row(name, large["best_s"] * 1e3, growth, written / MEGABYTE, own / MEGABYTE)
        linear.append(growth < 12)
        frugal.append(large["grown_bytes"] < 2 * written + 200 * MEGABYTE)
    yield "time grows linearly", all(linear)
    yield "memory under twice the bytes written plus 200 MB", all(frugal)


def reports(_: str) -> Iterator[Target]:
    from reporting import LAUNCHES, LINES, costs

    header(f"{LINES} findings, each from {LAUNCHES} launches, in ms", "time", "share of the run")
    run_s, parts = costs()
    row("the run: front end and launches", run_s * 1e3, "")
    for name, seconds in parts.items():
        row(name, seconds * 1e3, f"{seconds / run_s:.1%}")
        yield f"{name} costs under 10% of the run", seconds < 0.1 * run_s


def main() -> None:
    sections = {each.__name__: each for each in (speed, threads, start, bounds, scaling, reports)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="|".join(sections), default=list(sections))
    parser.add_argument(
        "--tilelens",
        metavar="PYTHON",
        default=sys.executable,
        help="a Python with tilelens, which needs Triton 3.6",
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(*args.child)
    if unknown := set(args.sections) - set(sections):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    targets = [target for name in args.sections for target in sections[name](args.tilelens)]
    print()
    for target, met in targets:
        print(f"{'met   ' if met else 'MISSED'} {target}")
    sys.exit(not all(met for _, met in targets))


if __name__ == "__main__":
    main()
