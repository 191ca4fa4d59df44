"""Kernels as users write them, which know nothing of fusion."""

import triton
import triton.language as tl


@triton.jit
def axpy(x, y, alpha, n, BLOCK: tl.constexpr = 64):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < n
    tl.store(y + at, alpha * tl.load(x + at, mask=live) + tl.load(y + at, mask=live), mask=live)


@triton.jit
def affine(x, out, shift, n, step, BLOCK: tl.constexpr):
    """Reads every `step`-th element, with 64-bit offsets."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at * step, mask=at < n) * 0.5 + shift, mask=at < n)


@triton.jit
def row_sums(x, out, width, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * width + at, mask=at < width, other=0)
    tl.store(out + tl.program_id(0), tl.sum(total))


@triton.jit
def _place(axis: tl.constexpr):
    return tl.program_id(axis), tl.num_programs(axis)


@triton.jit
def coordinates(out, skipped):
    """Each program writes its ids and the grid, which it learns in a helper."""
    x, width = _place(0)
    y, height = _place(1)
    z, depth = _place(2)
    if x == skipped:
        return
    at = out + ((z * height + y) * width + x) * 2
    tl.store(at, x + 10 * y + 100 * z)
    tl.store(at + 1, width + 10 * height + 100 * depth)


@triton.jit
def square_product(a, b, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@triton.jit
def through_table(addresses, out):
    source = tl.load(addresses).to(tl.pointer_type(tl.float32))
    tl.store(out, tl.load(source))


@triton.jit
def copy_tile(source, out):
    tl.store(out + tl.arange(0, 16), source.load([0]))


@triton.jit
def specialised_copy(x, out, n):
    for at in tl.range(n, warp_specialize=True):
        tl.store(out + at, tl.load(x + at))
