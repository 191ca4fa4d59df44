"""Exported libraries on a GPU: that they are right, how fast they call, and how fast they build.

    python -m benchmarks.export [SECTION ...] [--stand-in]

Each library is exported by a process that cannot see the GPU, and is run by a C++ program. With
--stand-in there need be no GPU: the tests' stand-in driver runs the kernels on the CPU engine. Its
times then mean nothing, and the sections that need NVIDIA's own tools leave those out.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
from triton.backends.nvidia.driver import libcuda_dirs

import tilewright as tw
from benchmarks.exported.program import Program, differences, in_python, make_cases
from benchmarks.exported.subjects import SUBJECTS, Chain

CALLS = 1000
SHAPE = SUBJECTS["chain"].shapes[0][:2]


class Bench:
    def __init__(self, folder, stand_in):
        self.folder, self.stand_in, self.missed = folder, stand_in, []
        self._exports = {}
        self.gpu = tw.check if stand_in else contextlib.nullcontext  # where Python launches
        self._pool = ThreadPoolExecutor(len(SUBJECTS))

    def report(self, text, is_met=True):
        print(f"  {text}{'' if is_met else '  MISSED'}", flush=True)
        self.missed += [text] * (not is_met)

    def child(self, task, name, **environment):
        """Runs `export_subject` or `build_peer` in a new process, and returns its seconds."""
        command = [
            sys.executable,
            "-m",
            "benchmarks.export",
            "--child",
            task,
            name,
            str(self.folder),
        ]
        command += ["--stand-in"] * bool(self.stand_in)
        done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace")[-3000:])
        return json.loads(done.stdout.splitlines()[-1])

    def cold(self, name):
        """Empty caches for all that a build might keep."""
        variables = "TILEWRIGHT_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
        return {each: str(self.folder / f"{name}-{each}") for each in variables}

    def start(self, name):
        if name not in self._exports:
            self._exports[name] = self._pool.submit(self._export, name)
        return self._exports[name]

    def _export(self, name):
        caches = self.cold("export") if name == "chain" else {}
        seconds = self.child("export", name, CUDA_VISIBLE_DEVICES="", **caches)
        if self.stand_in:
            return seconds, Program(
                self.folder / name, [self.stand_in.folder], self.stand_in.computing
            )
        return seconds, Program(self.folder / name, libcuda_dirs())

    def programs(self):
        """Of every subject that exports. One that does not is reported."""
        futures = {name: self.start(name) for name in SUBJECTS}
        wait(futures.values())
        for name, future in futures.items():
            with self.surviving(name):
                program = future.result()[1]
            if not future.exception():
                yield name, program

    @contextlib.contextmanager
    def surviving(self, name):
        try:
            yield
        except Exception:
            self.report(f"{name} failed: {traceback.format_exc(-3)}", is_met=False)

    @functools.cached_property
    def peer_seconds(self):
        return self.child("peer", "chain", **self.cold("peer"))


@functools.cache
def reference(name):
    cases = make_cases(SUBJECTS[name].shapes)
    return cases, in_python(SUBJECTS[name].make("cuda"), cases)


def compare(bench, name, program, mode, **options):
    with bench.surviving(f"{name}, {mode}"):
        with bench.gpu():
            cases, expected = reference(name)
        runs = program.run(mode, cases, **options)
        wrong = sorted(
            {SUBJECTS[name].shapes[n] for run in runs for n in differences(run, expected)}
        )
        refused = sum(each is None for each in expected)
        text = f"{name}, {mode}: {len(runs)} x {len(cases)} cases ({refused} that Python refuses)"
        bench.report(f"{text}, {len(wrong)} differ from Python {wrong or ''}", not wrong)


def identical(bench):
    """Bit for bit against Python, over sizes of 0 and 1, odd sizes and unaligned memory."""
    for name, program in bench.programs():
        for mode in ("plain", "graph", "captured")[: 2 + SUBJECTS[name].can_be_captured]:
            compare(bench, name, program, mode)
        linked = subprocess.check_output(["ldd", program.folder / "libsubject.so"], text=True)
        needed = [line.split()[0] for line in linked.splitlines()]
        is_free = not any(word in each for each in needed for word in ("python", "torch", "c10"))
        bench.report(f"{name} links {', '.join(needed)}", is_free)


def sanitizer(bench):
    """The same cases under compute-sanitizer, which fails the run on any error."""
    tool = ["env"] if bench.stand_in else ["compute-sanitizer", "--error-exitcode", "9"]
    for name, program in bench.programs():
        compare(bench, name, program, "plain", under=tool)


def threads(bench):
    """Eight threads on eight streams share one new instance."""
    for name, program in bench.programs():
        for mode in "plain", "graph":
            compare(bench, name, program, mode, threads=8, rounds=1 if bench.stand_in else 3)


def best_us(call, calls):
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return min(times)


def build(bench):
    """The chain of 20 launches, from empty caches, with nothing else running."""
    ours, peer = bench.start("chain").result()[0], bench.peer_seconds
    text = f"export {ours:.1f} s, AOTInductor {peer:.1f} s: {peer / ours:.1f} times (10 wanted)"
    bench.report(text, bool(bench.stand_in) or peer >= 10 * ours)


def speed(bench):
    """A call of the chain of 20 launches: the best mean of eight runs, the GPU's work included."""
    program, calls = bench.start("chain").result()[1], 1 if bench.stand_in else CALLS
    times = {f"C++, {mode}": program.time_us(mode, SHAPE, calls) for mode in ("plain", "graph")}
    with bench.surviving("building with AOTInductor"):
        bench.peer_seconds  # noqa: B018
    with bench.gpu():
        chain, x = Chain("cuda"), torch.randn(SHAPE, device="cuda")
        times["Python"] = best_us(lambda: chain(x), calls)
        for mode in "plain", "graph":
            with bench.surviving(f"jit, {mode}"):
                launcher = tw.export(chain, (x,), jit=True, graph=mode == "graph")
                is_same = torch.equal(launcher(x), chain(x))
                bench.report(f"jit, {mode}: the same bits as Python", is_same)
                times[f"jit, {mode}"] = best_us(functools.partial(launcher, x), calls)
        with bench.surviving("AOTInductor"):
            peer = chain if bench.stand_in else load_peer(bench.folder)
            torch.testing.assert_close(peer(x), chain(x))
            times["AOTInductor"] = best_us(lambda: peer(x), calls)
    for name, time_us in times.items():
        bench.report(f"{name}: {time_us:.1f} us")
    for ours, rival, wanted in (
        ("C++, plain", "Python", 5),
        ("C++, plain", "AOTInductor", 1.25),
        ("C++, graph", "AOTInductor", 4),
    ):
        ratio = times[rival] / times[ours]
        text = f"{ours}: {ratio:.2f} times as fast as {rival} ({wanted} wanted)"
        bench.report(text, bool(bench.stand_in) or ratio >= wanted)


SECTIONS = {each.__name__: each for each in (build, speed, identical, threads, sanitizer)}


def export_subject(name, folder, stand_in):
    assert not torch.cuda.is_available()
    subject, export = SUBJECTS[name], tw.export
    function, example = subject.make("cpu"), torch.zeros(subject.shapes[0][:2])
    options = {"dynamic": subject.dynamic, "target": "h100", "name": "subject"}
    with stand_in.learning() if stand_in else contextlib.nullcontext():
        start = time.perf_counter()
        export(function, (example,), path=folder / name, **options)
        return time.perf_counter() - start


def build_peer(name, folder, stand_in):
    from torch._inductor import aoti_compile_and_package

    with tw.check() if stand_in else contextlib.nullcontext():
        chain, x = Chain("cuda"), torch.randn(SHAPE, device="cuda")
        start = time.perf_counter()
        program = torch.export.export(chain, (x,), strict=True)
        if not stand_in:
            aoti_compile_and_package(program, package_path=str(folder / "chain.pt2"))
        return time.perf_counter() - start


def load_peer(folder):
    """Its C++ runner, without the wrapper in Python that takes trees apart."""
    from torch._inductor import aoti_load_package

    runner = aoti_load_package(str(folder / "chain.pt2")).loader
    return lambda x: runner.boxed_run([x])[0]


def stand_in_at(folder):
    from tests.export.stand_in import StandIn

    return StandIn(folder / "stand-in")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--stand-in", action="store_true", help="try the code with no GPU")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        task, name, folder = *flags.child[:2], Path(flags.child[2])
        work = export_subject if task == "export" else build_peer
        return print(work(name, folder, flags.stand_in and stand_in_at(folder)))
    if unknown := set(flags.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        bench = Bench(folder, flags.stand_in and stand_in_at(folder))
        print("a stand-in driver" if flags.stand_in else torch.cuda.get_device_name())
        for name in flags.sections or SECTIONS:
            print(f"{name}: {SECTIONS[name].__doc__}", flush=True)
            with bench.surviving(name):
                SECTIONS[name](bench)
    return int(bool(bench.missed))


if __name__ == "__main__":
    sys.exit(main())
