"""Seeded random kernels, counted by the profiler and, lane by lane, from the tracer's records."""

import collections
import dataclasses
import random
import re
from collections.abc import Callable
from pathlib import Path

import torch

import tilewright as tw
from benchmarks import random_kernels
from benchmarks.profiler.forms import Counts, counts_of
from tilewright.trace.records import Access

_LOAD = re.compile(r"^( +)(\w+) = tl\.load\(.*$", re.MULTILINE)
_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
_ARITHMETIC = {"add", "sub", "mul", "div", "maximum", "exp", "sqrt"}


def compare_wild(seed: int, folder: Path) -> tuple[Counts, Counts]:
    """The bytes of a kernel whose masks come from any op, by the profiler and by the tracer."""
    kernel = random_kernels.generate(seed, sound=True)
    # The tracer also shows the loads that a compiler deletes, so each load is given a use.
    used = r"\g<0>\n\1tl.atomic_add(shared, tl.sum(\2).to(tl.int32), sem='relaxed')"
    launch = dataclasses.replace(kernel, source=_LOAD.sub(used, kernel.source)).load(folder)
    ours, theirs = _both(lambda: launch(kernel.tensors()))
    return {"bytes": ours["bytes"]}, {"bytes": theirs["bytes"]}


def compare_arithmetic(seed: int, folder: Path) -> tuple[Counts, Counts]:
    """The FLOPs and bytes of ragged loops and branches around masked arithmetic and dots."""
    rng = random.Random(seed)
    body = [line for _ in range(rng.randint(2, 4)) for line in _stage(rng, depth=0)]
    source = _HEADER + "".join(f"    {line}\n" for line in body)
    shell = random_kernels.RandomKernel(
        seed, source, (rng.randint(1, 4), rng.randint(1, 2)), 0, _sizes(rng), ()
    )
    launch = shell.load(folder)
    tensors = {
        "x": torch.rand(8 * 512, device="cuda"),
        "table": torch.tensor([rng.randint(0, 20) for _ in range(512)], device="cuda"),
        "out": torch.zeros(8 * 512, device="cuda"),
    }
    return _both(lambda: launch(tensors))


_HEADER = """\
import triton
import triton.language as tl


@triton.jit
def kernel(x, table, out, n, m):
    p = tl.program_id(0) * 2 + tl.program_id(1)
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    at = p * 512 + i * 16 + j
"""


def _sizes(rng: random.Random) -> tuple[int, int]:
    return rng.randint(2, 15), rng.randint(2, 15)


def _mask(rng: random.Random, depth: int) -> str:
    turn = f"t{depth - 1}" if depth else "p"
    terms = [
        *("i < n", "j < m", f"i + {turn} < n", f"j <= i + {turn}", "(i + j) % 3 != 0"),
        *(f"j < tl.load(table + p + {turn})", "tl.load(table + i) > n", "tl.load(table + j) < m"),
        *("(i < n) | (j < m)", "tl.load(table + i * 16 + j) > 5"),
    ]
    return " & ".join(f"({term})" for term in rng.sample(terms, rng.randint(1, 3)))


def _stage(rng: random.Random, depth: int) -> list[str]:
    """Every op of a stage lies between its loads and its store, whose masks say what it costs."""
    if depth < 2 and rng.random() < 0.6:
        turn, name = f"t{depth}", f"v{rng.getrandbits(24)}"  # a Triton variable keeps one type
        head = rng.choice(
            [
                [f"{name}end = tl.load(table + p) % 4", f"for {turn} in range({name}end):"],
                [f"for {turn} in range(p, n, 3):"],
                [f"for {turn} in range(m % 5, 0, -2):"],
                [f"{turn} = tl.load(table + p + 7)", f"if {turn} % 3 != 0:"],
                [f"{turn} = p", f"while tl.load(table + {turn}) > 6 and {turn} < 11:"],
            ]
        )
        step = [f"{turn} += 1"] if head[-1].startswith("while") else []
        lines = [*head, *(f"    {line}" for line in (*_stage(rng, depth + 1), *step))]
        return [re.sub(rf"\b{turn}\b", name, line) for line in lines]
    a, dtype = f"a{rng.getrandbits(24)}", rng.choice(["float16", "float32", "float64"])
    lines = [f"{a}m = {_mask(rng, depth)}", f"{a}s = {_mask(rng, depth)}"]
    if rng.random() < 0.4:
        factors = (f"tl.load(x + at, {a}{side}, 0.0).to(tl.float16)" for side in "ms")
        return [*lines, f"tl.store(out + at, tl.dot({', '.join(factors)}))"]
    lines.append(f"{a} = tl.load(x + at, {a}m, 1.0).to(tl.{dtype})")
    forms = ["{} * 3", "{0} + {0}", "{} - 1", "{0} * {0}"]
    forms += ["tl.exp(-{})", "tl.maximum({}, 0.5)", "{} / 3"] if dtype == "float32" else []
    lines += (f"{a} = {rng.choice(forms).format(a)}" for _ in range(rng.randint(1, 4)))
    return [*lines, f"tl.store(out + at, {a}, {a}s)"]


def _both(launch: Callable[[], object]) -> tuple[Counts, Counts]:
    with tw.profile() as profile:
        launch()
    with tw.trace() as trace:
        launch()
    assert profile.kernel("kernel").counts == "exact" and trace.launches[0].complete
    totals: collections.Counter[str] = collections.Counter()
    for records in trace.launches[0].programs.values():
        loads, ops = [], []
        for record in records:
            if isinstance(record, Access):
                totals["bytes"] += record.bytes
            if record.kind == "load" and record.tensor == "x":
                loads.append(record.live)
            elif record.kind == "dot":
                totals["flops16"] += 2 * int((loads[0].astype(int) @ loads[1]).sum())
            elif record.name in _ARITHMETIC and record.dtype in _BITS:
                ops.append(f"flops{_BITS[record.dtype]}")
            elif record.kind == "store":
                for key in ops if loads else ():
                    totals[key] += int((loads[0] & record.live).sum())
                loads, ops = [], []
    return counts_of(profile.kernel("kernel")), dict(+totals)
