"""A chain of float instructions must give the bits that they give one by one."""

import random

import pytest
import torch

from tilewright.cpu.bind import bind
from tilewright.cpu.run import Settings

pytestmark = pytest.mark.any_triton

HEADER = """\
import triton
import triton.language as tl


@triton.jit
def kernel(x, out, scalar, edge, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at = tl.program_id(0) * ROWS * COLUMNS + row * COLUMNS + column
    v0, v1 = tl.load(x + at), tl.load(x + at + 1, column < edge, 2.0)
    down, across = tl.load(x + tl.program_id(0) + row), tl.load(x + column)
    box, rows, mixed = column < edge, row > 0, v0 > 0
"""
FORMS = [
    *(f"{{a}} {sign} {{b}}" for sign in "+-*/"),
    *(f"{{b}} {sign} {{a}}" for sign in "+-*/"),
    *("{a} * {a}", "{a} - {a}", "-{a}", "tl.maximum({a}, {b})", "tl.fma({a}, {a}, {b})"),
    *("tl.exp(-tl.abs({a}))", "{a}.to(tl.float16).to(tl.float32)"),
    *("({a}.to(tl.bfloat16) * 3).to(tl.float32)", "tl.where({m}, {a}, {b})"),
    *("tl.where({m}, {a}, {b})", "tl.where({m}, {b}, {a})", "{a} - tl.max({a}, 1)[:, None]"),
]
MASKS = ["box", "rows", "mixed", "box & rows", "edge > 0", "edge < 0"]
PLACES = [
    "at",
    "at",
    "at + (ROWS - 1 - 2 * row) * COLUMNS",
    "at + (row ^ 1) % ROWS * COLUMNS - row * COLUMNS",
]


def source(rng):
    lines, names = [], ["v0", "v1"]
    for _ in range(rng.randint(6, 30)):
        a = rng.choice([names[-1]] * 3 + [rng.choice(names)])
        b = rng.choice([rng.choice(names), "down", "across", "scalar", "1.5"])
        mask = rng.choice(MASKS)
        names.append(f"v{len(names)}")
        lines.append(f"{names[-1]} = " + rng.choice(FORMS).format(a=a, b=b, m=mask))
    for slot, name in enumerate([names[-1], *rng.sample(names, 2)]):
        lines.append(f"tl.store(out + at * 3 + {slot}, {name})")
    for slot in range(3, 6):  # a chain writes these itself, where their rows allow it
        place, mask = rng.choice(PLACES), rng.choice([*MASKS, "column >= edge", "row < 3", "None"])
        value = rng.choice(FORMS[:9]).format(a=rng.choice(names), b="v1")
        lines.append(f"tl.store(out + {3 * slot} * ROWS * COLUMNS + {place}, {value}, {mask})")
    return HEADER + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("seed", range(24))
def test_a_chain_changes_no_bit(launches, load_module, seed):
    rng = random.Random(seed)
    rows, columns = rng.choice([(1, 512), (4, 256), (8, 64), (16, 32), (32, 16), (64, 4)])
    x = torch.randn(3 * rows * columns + 1, generator=torch.Generator().manual_seed(seed)).cuda()
    dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    out = torch.empty(18 * rows * columns, device="cuda", dtype=dtype)
    kernel = load_module(source(rng)).kernel
    kernel[(3,)](x, out, 0.7, rng.randrange(2, columns), rows, columns)
    bound, results = bind(launches[0]), []
    assert "\nchain " in bound.compiled.text
    for per_lane in (True, False):
        out.zero_()
        settings = Settings(grid=(3, 1, 1), resident=9, max_steps=9, per_lane=per_lane)
        assert not bound.executable.run(bound.arguments, settings).faults
        results.append(out.nan_to_num(7.0).view(torch.int16).cpu())
    assert torch.equal(*results)
