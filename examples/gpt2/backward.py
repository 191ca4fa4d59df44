"""GPT-2's backward kernels."""

import triton
import triton.language as tl
from forward import head_tile, load_head, product, standardized


@triton.jit
def add_norm_backward_kernel(
    total, weight, d_total, d_normed, d_x, sums, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one row. `sums` starts at zero, for the gradients of weight and bias."""
    columns = tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(total + at, mask=live, other=0.0).to(tl.float32)
    unit, factor = standardized(row, live, eps, WIDTH)
    incoming = tl.load(d_normed + at, mask=live, other=0.0).to(tl.float32)
    tl.atomic_add(sums + columns, incoming * unit, mask=live, sem="relaxed")
    tl.atomic_add(sums + WIDTH + columns, incoming, mask=live, sem="relaxed")
    d_unit = incoming * tl.load(weight + columns, mask=live, other=0.0)
    d_row = (d_unit - (tl.sum(d_unit) + unit * tl.sum(d_unit * unit)) / WIDTH) * factor
    tl.store(d_x + at, d_row + tl.load(d_total + at, mask=live), mask=live)


@triton.jit
def score_gradients(qkv, out, d_out, log_norms, rows, keys, count, HEADS, HEAD: tl.constexpr):
    """The gradients that one block of scores gives to its queries, keys and values."""
    width = HEADS * HEAD
    q = load_head(qkv, rows, count, 3 * width, HEAD)
    k = load_head(qkv + width, keys, count, 3 * width, HEAD)
    v = load_head(qkv + 2 * width, keys, count, 3 * width, HEAD)
    d_mix = load_head(d_out, rows, count, width, HEAD)
    mean = tl.sum(d_mix.to(tl.float32) * load_head(out, rows, count, width, HEAD), 1)
    log_norm = tl.load(log_norms + rows * HEADS, mask=rows < count, other=0.0)
    weights = tl.exp(product(q, k.T) * HEAD**-0.5 - log_norm[:, None])
    weights = tl.where(keys[None, :] <= rows[:, None], weights, 0.0)
    d_scores = weights * (product(d_mix, v.T) - mean[:, None]) * HEAD**-0.5
    return product(d_scores, k), product(d_scores.T, q), product(weights.T, d_mix)


@triton.jit
def attention_backward_kernel(
    qkv, out, log_norms, d_out, d_qkv, count,
    HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program finds the gradients of some rows of one head: as queries, then keys and values."""
    WIDTH: tl.constexpr = HEADS * HEAD
    first, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    origin = tl.program_id(2).to(tl.int64) * count
    own = first + tl.arange(0, BLOCK)
    qkv += origin * 3 * WIDTH + head * HEAD
    d_qkv += origin * 3 * WIDTH + head * HEAD
    out += origin * WIDTH + head * HEAD
    d_out += origin * WIDTH + head * HEAD
    log_norms += origin * HEADS + head

    d_q = tl.zeros([BLOCK, HEAD], tl.float32)
    for start in range(0, first + BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        d_q += score_gradients(qkv, out, d_out, log_norms, own, keys, count, HEADS, HEAD)[0]
    d_k, d_v = tl.zeros_like(d_q), tl.zeros_like(d_q)
    for start in range(first, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        parts = score_gradients(qkv, out, d_out, log_norms, rows, own, count, HEADS, HEAD)
        d_k += parts[1]
        d_v += parts[2]

    live = own[:, None] < count
    tl.store(head_tile(d_qkv, own, 3 * WIDTH, HEAD), d_q, mask=live)
    tl.store(head_tile(d_qkv + WIDTH, own, 3 * WIDTH, HEAD), d_k, mask=live)
    tl.store(head_tile(d_qkv + 2 * WIDTH, own, 3 * WIDTH, HEAD), d_v, mask=live)
