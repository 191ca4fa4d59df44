"""A search reads MinHash signatures from records with a header of one byte. The cure pads it."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def hamming(codes, query, out, stride, BYTES: tl.constexpr, ROWS: tl.constexpr):
    rows, at = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BYTES)
    code = tl.load(codes + rows[:, None] * stride + at)  # the cause
    tl.store(out + rows, tl.sum((code != tl.load(query + at)).to(tl.int32), 1))


def build(cured, scale):
    rows, size, header = int(1_280_000 * scale), 256, 16 if cured else 1
    records = torch.randint(256, (rows, header + size), device="cuda", dtype=torch.uint8)
    codes, out = records[:, header:], torch.empty(rows, device="cuda", dtype=torch.int32)
    query = codes[0].clone()
    return lambda: hamming[(rows // 32,)](codes, query, out, codes.stride(0), size, 32)
