"""Pages of a one-byte KV cache are gathered by offsets read from memory. The cure hints at them."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def gather_pages(pool, offsets, out, HINT: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    page, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(offsets + page)
    if HINT:
        start = tl.multiple_of(start, 16)
    values = tl.load(pool + start + at)  # the cause
    tl.store(out + page * PAGE + at, values)


def build(cured, scale):
    pages, size = int(12000 * scale), 16 * 8 * 128
    pool = torch.randint(-127, 128, (2 * pages, size), device="cuda", dtype=torch.int8)
    offsets = torch.randperm(2 * pages, device="cuda")[:pages] * size
    out = pool.new_empty(pages, size)
    return lambda: gather_pages[size // 4096, pages](pool, offsets, out, cured, size, 4096)
