"""How fast tracing is beside tilelens's tracer, and how large and quick its page is.

    python benchmarks/trace.py [speed] [page] [--tilelens PYTHON]

Each figure comes from a fresh process. Exits 1 if a target is missed or cannot be measured.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from check import MEGABYTE, NAMES, Target, header, row

_REPEATS = 3  # the first launch of either tool also compiles or patches the kernel


def measure(tool: str, name: str, python: str = sys.executable, page: str = "") -> Any:
    command = [python, __file__, "--child", tool, name, page]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if done.returncode and tool != "tilelens":
        sys.exit(f"{tool} failed on {name}:\n{done.stderr}")
    if done.returncode:
        print(f"tilelens failed on {name}: {done.stderr.splitlines()[-1]}", file=sys.stderr)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def _case(name: str, device: str) -> Any:
    import torch
    import workloads

    torch.manual_seed(0)
    build, sizes = workloads.WORKLOADS[name]
    return build(device, *sizes["test"])


def _verify(case: Any) -> None:
    import torch

    tolerance = {"atol": case.tolerance, "rtol": case.tolerance}
    torch.testing.assert_close(case.out.float(), case.reference(), **tolerance)


def time_tilelens(name: str) -> dict[str, float]:
    import tilelens
    import workloads

    kernel = getattr(workloads, f"{name}_kernel")
    setattr(workloads, f"{name}_kernel", tilelens.trace("tracer")(kernel))
    case, seconds = _case(name, "cpu"), []
    for _ in range(2):
        tilelens.clear()
        start = time.perf_counter()
        case.launch()
        seconds.append(time.perf_counter() - start)
    return {"best_s": min(seconds)}


def time_trace(name: str, values: bool, page: str) -> dict[str, float]:
    """The time is that of the whole `with` block, for every op of every program."""
    import tilewright as tw

    with tw.check():
        case, seconds = _case(name, "cuda"), []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        with tw.trace(values=values) as trace:
            case.launch()
        seconds.append(time.perf_counter() - start)
    _verify(case)
    (launch,) = trace.launches
    assert launch.complete and not trace.findings, trace
    start = time.perf_counter()
    records = sum(map(len, launch.programs.values()))
    result = {"best_s": min(seconds), "records": records, "read_s": time.perf_counter() - start}
    if page:
        trace.save(page)
    return result


def speed(tilelens_python: str) -> Iterator[Target]:
    columns = ("records", "trace", "reading them all", "tilelens", "tilelens ÷ trace")
    header("Size test, every program, best launch in ms", *columns, "with the reading")
    gains = []
    for name in NAMES:
        ours, theirs = measure("trace", name), measure("tilelens", name, tilelens_python)
        cells = [ours["records"], ours["best_s"] * 1e3, ours["read_s"] * 1e3]
        if theirs:
            gains.append(theirs["best_s"] / ours["best_s"])
            with_reading = theirs["best_s"] / (ours["best_s"] + ours["read_s"])
            cells += [theirs["best_s"] * 1e3, gains[-1], with_reading]
        row(name, *cells, *["failed", "", ""] * (not theirs))
    yield f"at least 20 times tilelens on the {len(gains)} that it ran", min(gains, default=0) >= 20


def page(_: str) -> Iterator[Target]:
    from playwright.sync_api import sync_playwright

    header("The page of matmul at size test", "MB", "ms to load and take one step")
    sizes, times = [], []
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for tool in "trace", "values":
            path = Path(folder) / f"{tool}.html"
            measure(tool, "matmul", page=str(path))
            tab = browser.new_page(viewport={"width": 1440, "height": 900})
            start = time.perf_counter()
            tab.goto(path.as_uri())
            tab.wait_for_selector("body[data-ready]")
            tab.keyboard.press("ArrowDown")
            tab.wait_for_selector("[data-tensor=b].active")
            tab.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            times.append(time.perf_counter() - start)
            sizes.append(path.stat().st_size / MEGABYTE)
            row("with values" if tool == "values" else "matmul", sizes[-1], times[-1] * 1e3)
    yield "the page is under 5 MB", max(sizes) < 5
    yield "the page is usable within 2 s", max(times) < 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="speed|page")
    parser.add_argument(
        "--tilelens",
        metavar="PYTHON",
        default=sys.executable,
        help="a Python with tilelens and Triton 3.6",
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        tool, name, path = args.child
        result = (
            time_tilelens(name) if tool == "tilelens" else time_trace(name, tool == "values", path)
        )
        return print(json.dumps(result))
    sections = [s for s in (speed, page) if s.__name__ in args.sections or not args.sections]
    if len(sections) < len(set(args.sections)):
        parser.error("the sections are speed and page")
    missed = False
    for target, met in [target for section in sections for target in section(args.tilelens)]:
        print("met   " if met else "MISSED", target)
        missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
