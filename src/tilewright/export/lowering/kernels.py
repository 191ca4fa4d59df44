"""The kernels that are written by hand, and the functions that generated ones call."""

# Triton gives an annotation on a kernel's parameter a meaning of its own.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-(2**63))


@triton.jit
def load_where(pointers, mask):
    pointers, mask = tl.broadcast(pointers, mask)
    return tl.load(pointers, mask, other=0)


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def divide(a, b):
    """Triton's `/` on float32 is not correctly rounded."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def modulo(b, rest):
    """With the divisor's sign, as Python has it. `rest` has the dividend's."""
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def floor_divide(a, b, rest):
    """Of floats, by way of the remainder, since rounding may make the quotient whole."""
    quotient = divide(a - rest, b) - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    return tl.where(b == 0, divide(a, b), tl.floor(quotient + 0.5))


@triton.jit
def fits_shift(places):
    return (places >= 0) & (places < places.dtype.primitive_bitwidth)


@triton.jit
def square_root(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def round_to_even(x):
    """AMD's libdevice lacks `rint` in Triton 3.6. A zero keeps the sign."""
    low = tl.floor(x)
    rises = (x - low > 0.5) | ((x - low == 0.5) & (tl.floor(low * 0.5) != low * 0.5))
    whole = tl.where(rises, low + 1, low)
    return tl.where(whole == 0, x * 0.0, whole)


@triton.jit
def ranked(value, position, FALLS: tl.constexpr, NAN_FIRST: tl.constexpr):
    """An integer that is greater for what comes earlier in order. Ties keep theirs."""
    rank = value.to(tl.int32, bitcast=True)
    if value.dtype.is_floating():
        rank = tl.where(rank < 0, -(rank & 0x7FFFFFFF), rank)  # which makes both zeros alike
    rank = rank if FALLS else ~rank
    rank = tl.where(value != value, 0x7FFFFFFF if NAN_FIRST else -0x7FFFFFFF, rank)
    return (rank.to(tl.int64) << 32) | (~position & 0xFFFFFFFF)


HELPERS = {
    each.__name__: each
    for each in (
        *(load_where, multiply, divide, modulo, floor_divide, fits_shift),
        *(square_root, round_to_even, ranked),
    )
}


@triton.jit
def running_total(
    out, source, units, UNIT: tl.constexpr, IS_PRODUCT: tl.constexpr, BLOCK: tl.constexpr
):
    """A program for each row, of so many units."""
    length = units * UNIT
    first = tl.program_id(0).to(tl.int64) * length
    carry = tl.full((), IS_PRODUCT, out.dtype.element_ty)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(source + first + at, at < length, other=IS_PRODUCT).to(carry.dtype)
        if IS_PRODUCT:
            totals = tl.cumprod(values, 0) * carry
            carry *= tl.reduce(values, 0, multiply)
        else:
            totals = tl.cumsum(values, 0) + carry
            carry += tl.sum(values, 0)
        tl.store(out + first + at, totals, at < length)


@triton.jit
def select_first(
    values,
    places,
    source,
    rows,
    LENGTH: tl.constexpr,
    WANTED: tl.constexpr,
    FALLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """The first few of each row in order, one at a time."""
    row = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    at, slot = tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)[None, :]
    line = tl.load(source + row * LENGTH + at, (row < rows) & (at < LENGTH), other=0)
    line = line.to(tl.float32 if line.dtype.is_floating() else tl.int32)
    ranks = tl.where(at < LENGTH, ranked(line, at.to(tl.int64), FALLS, FALLS), _LOWEST)
    chosen = tl.zeros((BLOCK_M, BLOCK_K), tl.int64)
    for count in range(WANTED):
        best = tl.max(ranks, 1)[:, None]
        chosen = tl.where(slot == count, ~best & 0xFFFFFFFF, chosen)
        ranks = tl.where(ranks == best, _LOWEST, ranks)
    is_kept, to = (row < rows) & (slot < WANTED), row * WANTED + slot
    tl.store(places + to, chosen, is_kept)
    tl.store(values + to, tl.load(source + row * LENGTH + chosen, is_kept), is_kept)


@triton.jit
def _attend(
    state,
    q,
    keys,
    values,
    steps,
    start,
    end,
    scale,
    spans,  # for each row, the first key that it sees and the end. None if all see these keys
    mask,  # its rows, and whether to read them
    DEPTH: tl.constexpr,
    V_DEPTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Takes in the keys from `start` to `end`. Without spans, the peak is not scaled."""
    total, peak, weight = state
    key_step, value_step, mask_step = steps
    depth, value_depth = tl.arange(0, q.shape[1]), tl.arange(0, total.shape[1])
    factor = scale * _LOG2_E if spans is None else _LOG2_E
    for first in range(start, end, BLOCK_N):
        at = first + tl.arange(0, BLOCK_N)
        has_key, has_value = (depth < DEPTH)[None, :], (value_depth < V_DEPTH)[None, :]
        if spans is not None:
            has_key, has_value = has_key & (at < end)[:, None], has_value & (at < end)[:, None]
        k = tl.load(keys + at[:, None] * key_step + depth, has_key, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if spans is not None:
            scores *= scale
            seen = (at[None, :] >= spans[0][:, None]) & (at[None, :] < spans[1][:, None])
            if mask is not None:
                given = tl.load(mask[0][:, None] + at[None, :] * mask_step, seen & mask[1], other=0)
                if given.dtype.is_floating():
                    scores += given.to(tl.float32)
                else:
                    seen &= (given != 0) | ~mask[1]
            scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        # Subtracting first keeps large scores, and a mask of the lowest float, from overflowing.
        shares = tl.exp2((scores - base[:, None]) * factor)
        decay = tl.exp2((peak - base) * factor)
        v = tl.load(values + at[:, None] * value_step + value_depth, has_value, other=0)
        total = tl.dot(shares.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)
    return total, peak, weight


@triton.jit
def _offset(strides, batch, head, position, UNIT: tl.constexpr):
    """Strides count in units, so that Triton knows their alignment and needs one binary."""
    return (batch * strides[0] + head * strides[1] + position * strides[2]) * UNIT


@triton.jit
def flash_attention(
    tensors,  # out, q, k, v
    strides,  # of each one's batch, head and position
    mask,
    mask_strides,
    spans,  # for each row of the mask: its first key, its end, and whether it must be read
    span_strides,
    partials,  # for each split of each row: its sums, and its greatest score and sum of shares
    sizes,
    scale,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    V_DEPTH: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """A tile's rows are the positions times the query heads that share one head of keys."""
    out, q, k, v = tensors
    batches, key_heads, length, key_length, splits = sizes
    program = tl.program_id(0)
    if MAX_SPLITS > 1:
        split, program = program % splits, program // splits
    key_head, program = (program % key_heads).to(tl.int64), program // key_heads
    batch, block = (program % batches).to(tl.int64), program // batches
    k += _offset(strides[2], batch, key_head, 0, UNIT)
    v += _offset(strides[3], batch, key_head, 0, UNIT)
    steps = strides[2][2] * UNIT, strides[3][2] * UNIT, mask_strides[3]
    # The last positions see the most keys, so they go first.
    rows = (tl.cdiv(length * GROUP, BLOCK_M) - 1 - block) * BLOCK_M + tl.arange(0, BLOCK_M)
    position, head = rows // GROUP, key_head * GROUP + rows % GROUP
    is_row, place = position < length, position.to(tl.int64)
    depth, value_depth = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    q += _offset(strides[1], batch, head, place, UNIT)[:, None] + depth
    q = tl.load(q, is_row[:, None] & (depth < DEPTH), other=0)

    low, high = tl.zeros_like(position), tl.where(is_row, key_length, 0)
    if mask is not None:
        spans += _offset(span_strides, batch, head, place, 1)
        low, high = tl.load(spans, is_row, other=0), tl.load(spans + 1, is_row, other=0)
        needs_mask = tl.max(tl.load(spans + 2, is_row, other=0)) > 0
        mask = mask + _offset(mask_strides, batch, head, place, 1), needs_mask
    if IS_CAUSAL:
        high = tl.minimum(high, position + 1)
    start = tl.min(tl.where(low < high, low, key_length))
    end = tl.max(high)
    if MAX_SPLITS > 1:
        share = tl.cdiv(tl.maximum(end - start, 0), splits * BLOCK_N) * BLOCK_N
        start += split * share
        end = tl.minimum(end, start + share)

    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    state = tl.zeros([BLOCK_M, BLOCK_V], tl.float32), peak, tl.zeros_like(peak)
    if BLOCK_M >= 64:  # whole blocks of keys that every row sees need no test
        shared = tl.min(tl.where(is_row, tl.where(low <= start, high, 0), end))
        is_plain = scale > 0
        if mask is not None:
            is_plain &= ~needs_mask
        count = tl.where(is_plain, tl.maximum(tl.minimum(shared, end) - start, 0), 0)
        middle = start + count // BLOCK_N * BLOCK_N
        total, peak, weight = _attend(
            state, q, k, v, steps, start, middle, scale, None, None, DEPTH, V_DEPTH, BLOCK_N
        )
        start, state = middle, (total, tl.where(is_plain, peak * scale, peak), weight)
    state = _attend(
        state, q, k, v, steps, start, end, scale, (low, high), mask, DEPTH, V_DEPTH, BLOCK_N
    )
    total, peak, weight = state

    is_value = is_row[:, None] & (value_depth < V_DEPTH)
    if MAX_SPLITS > 1 and splits > 1:
        totals, statistics = partials
        slot = ((batch * key_heads * GROUP + head) * length + place) * MAX_SPLITS + split
        tl.store(totals + slot[:, None] * V_DEPTH + value_depth, total, is_value)
        tl.store(statistics + slot * 2, peak, is_row)
        tl.store(statistics + slot * 2 + 1, weight, is_row)
    else:
        to = out + _offset(strides[0], batch, head, place, UNIT)[:, None] + value_depth
        tl.store(to, total / tl.where(weight == 0, 1.0, weight)[:, None], is_value)


@triton.jit
def join_splits(
    out,
    strides,
    partials,
    sizes,
    V_DEPTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """A program for each row of `flash_attention`."""
    totals, statistics = partials
    heads, length, splits = sizes
    row = tl.program_id(0).to(tl.int64)
    split, depth = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_V)
    slot, is_split = row * MAX_SPLITS + split, split < splits
    peaks = tl.load(statistics + slot * 2, is_split, other=float("-inf"))
    weights = tl.load(statistics + slot * 2 + 1, is_split, other=0)
    is_value = is_split[:, None] & (depth < V_DEPTH)
    values = tl.load(totals + slot[:, None] * V_DEPTH + depth, is_value, other=0)
    peak = tl.max(peaks)
    shares = tl.exp(peaks - tl.where(peak == float("-inf"), 0.0, peak))
    weight = tl.sum(shares * weights)
    total = tl.sum(shares[:, None] * values, 0) / tl.where(weight == 0, 1.0, weight)
    out += _offset(strides, row // length // heads, row // length % heads, row % length, UNIT)
    tl.store(out + depth, total, depth < V_DEPTH)
