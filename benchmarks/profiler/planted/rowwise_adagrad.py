"""Row-wise Adagrad has a program for each embedding of 16 floats. The cure gives it 64."""

import torch
import triton
import triton.language as tl

KIND = "small-programs"


@triton.jit
def update(table, grads, moments, rate, D: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * D + tl.arange(0, D)
    g = tl.load(grads + at)
    moment = tl.load(moments + rows) + tl.sum(g * g, 1) / D
    tl.store(moments + rows, moment)
    tl.store(table + at, tl.load(table + at) - rate * g * tl.rsqrt(moment + 1e-8)[:, None])


def build(cured, scale):
    n, rows = int(1_536_000 * scale), 64 if cured else 1
    table, grads = torch.randn(2, n, 16, device="cuda")
    moments, launch = table.new_zeros(n), update[(n // rows,)]
    return lambda: launch(table, grads, moments, 0.01, 16, rows)  # the cause
