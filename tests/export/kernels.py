"""Kernels, and the wrappers that a user would write around them."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def add_kernel(x, y, out, n, alpha, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n, 0) + alpha * tl.load(y + i, i < n, 0), i < n)


def add(x, y, alpha=1.0, out=None):
    out = torch.empty_like(x) if out is None else out
    n = x.numel()
    add_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n, alpha, BLOCK=128)
    return out


@triton.jit
def softmax_kernel(x, out, stride, n, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + i, i < n, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(out + row * n + i, powers / tl.sum(powers), i < n)


def softmax(x):
    rows, n = x.shape
    out = x.new_empty(rows, n)
    softmax_kernel[(rows,)](x, out, x.stride(0), n, triton.next_power_of_2(n))
    return out


@triton.jit
def total_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + i, i < n, 0)))


def total(x):
    out = torch.zeros((), dtype=x.dtype, device=x.device)
    total_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 64)
    return out


@triton.jit
def scalars_kernel(
    whole,
    real,
    flag,
    i8: tl.int8,
    u8: tl.uint8,
    i16: tl.int16,
    u16: tl.uint16,
    i32,
    u32: tl.uint32,
    i64: tl.int64,
    u64,
    one,
    nothing,
    half: tl.float16,
    brain: tl.bfloat16,
    single,
    double: tl.float64,
    nested,
    SCALE: tl.constexpr,
):
    """Writes down each of its arguments."""
    integers = flag, i8, u8, i16, u16, i32, u32, i64, u64, one, nested[0], nested[1][1], SCALE
    for n in tl.static_range(len(integers)):
        tl.store(whole + n, tl.cast(integers[n], tl.int64))
    reals = half, brain, single, double, nested[1][0], tl.load(nested[2])
    for n in tl.static_range(len(reals)):
        tl.store(real + n, tl.cast(reals[n], tl.float64))


def scalars(x, n, r, flag, whole=None, real=None):
    if whole is None:
        whole, real = x.new_empty(13, dtype=torch.int64), x.new_empty(6, dtype=torch.float64)
    integers = (
        flag,
        n % 100,
        n % 200,
        n % 999 - 500,
        n % 60000,
        n % 7919,
        n % 2**32,
        n,
        2**63 + 5,
        1,
    )
    nested = 7, (r / 3, x.shape[0]), x
    scalars_kernel[(1,)](whole, real, *integers, None, r, r, r, r, nested, SCALE=3)
    return whole, real


@triton.jit
def tile_kernel(source, out, rows, columns, BLOCK: tl.constexpr):
    """Reads through a descriptor of the host's, and writes through one of its own."""
    target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [BLOCK, BLOCK])
    corner = [tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK]
    target.store(corner, source.load(corner) * 2)


def doubled_by_tiles(x, out=None):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=x.device))
    out, (rows, columns) = torch.empty_like(x) if out is None else out, x.shape
    grid = triton.cdiv(rows, 16), triton.cdiv(columns, 16)
    source = TensorDescriptor.from_tensor(x, [16, 16])
    tile_kernel[grid](source, out, rows, columns, 16)
    return out


@triton.autotune(
    [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 512}, num_warps=8)],
    key=["n"],
    restore_value=["x"],
)
@triton.jit
def increment_kernel(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n, 0) + 1, i < n)


def increment(x):
    increment_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel())
    return x
