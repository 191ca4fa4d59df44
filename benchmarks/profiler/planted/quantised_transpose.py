"""Each row is cast to FP8 and written as a column. The cure transposes square tiles."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def cast_transpose(x, out, factor, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    y = tl.clamp(tl.load(x + rows * n + columns).to(tl.float32) * factor, -448.0, 448.0)
    tl.store(out + columns * m + rows, y.to(tl.float8e4nv))  # the cause


def build(cured, scale):
    m, n = int(8192 * scale), 12288
    x = torch.randn(m, n, device="cuda", dtype=torch.bfloat16)
    out = torch.empty(n, m, device="cuda", dtype=torch.float8_e4m3fn)
    rows, columns = (64, 64) if cured else (1, 4096)
    return lambda: cast_transpose[n // columns, m // rows](x, out, 64.0, m, n, rows, columns)
