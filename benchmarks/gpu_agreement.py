"""Compares the checker with a real GPU. Needs one.

    python benchmarks/gpu_agreement.py kernels [--count 200]
    python benchmarks/gpu_agreement.py sanitizer FOLDER

`kernels` runs seeded random kernels on both: integers must be equal, and floats close.
`sanitizer` runs each script in FOLDER under compute-sanitizer and under `tilewright check`.
A script's comment `# expect: KIND` names its bug; one without is correct.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

_TOOLS = ("memcheck", "initcheck", "racecheck")


def disagreement(seed: int) -> str | None:
    import torch
    from random_kernels import generate

    import tilewright as tw

    kernel = generate(seed, sound=True)
    on_gpu, on_cpu = kernel.tensors(), kernel.tensors()
    with tempfile.TemporaryDirectory() as folder:
        launch = kernel.load(Path(folder))
        try:
            launch(on_gpu)
        except RuntimeError as error:
            return f"Triton's back end fails: {str(error).splitlines()[0]}"
        with tw.check() as report:
            launch(on_cpu)
    if report.errors or report.launches != 1:
        return f"the checker is not clean: {report.errors}"
    for name in ("shared", "int_out"):
        if differing := int((on_gpu[name] != on_cpu[name]).sum()):
            return f"{differing} integers of `{name}` differ"
    if not torch.allclose(on_gpu["float_out"], on_cpu["float_out"], rtol=1e-4, atol=1e-4):
        return f"floats differ by {(on_gpu['float_out'] - on_cpu['float_out']).abs().max():.3g}"
    return None


def kernels(count: int) -> bool:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(disagreement, range(count)))
    for seed, result in enumerate(results):
        if result:
            print(f"seed {seed}: {result}")
    print(f"{results.count(None)} of {count} kernels agree")
    return not any(results)


def sanitized(script: Path, tool: str) -> bool:
    # Without torch's caching allocator, each tensor is an allocation of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--tool", tool, sys.executable, str(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    return not re.search(r"SUMMARY: 0 (errors|hazards)", done.stdout)


def compare(script: Path) -> tuple[str, bool]:
    expected = re.findall(r"# expect: (\S+)", script.read_text())
    command = [sys.executable, "-m", "tilewright", "check", "--json", "-", str(script)]
    report = json.loads(subprocess.run(command, capture_output=True, timeout=300).stdout)
    found = sorted({f["kind"] for f in report["findings"] if f["severity"] == "error"})
    tools = [tool for tool in _TOOLS if sanitized(script, tool)]
    cells = (script.stem, *(", ".join(cell) or "none" for cell in (expected, found, tools)))
    return f"| {' | '.join(cells)} |", found == expected


def sanitizer(folder: Path) -> bool:
    print("| script | bug | tilewright check | compute-sanitizer |\n|---|---|---|---|")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(pool.map(compare, sorted(folder.glob("*.py"))))
    print(*(text for text, _ in rows), sep="\n")
    return all(right for _, right in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("kernels").add_argument("--count", type=int, default=200)
    commands.add_parser("sanitizer").add_argument("folder", type=Path)
    args = parser.parse_args()
    sys.exit(not (kernels(args.count) if args.command == "kernels" else sanitizer(args.folder)))


if __name__ == "__main__":
    main()
