"""Chooses each token's experts from the router's logits."""

import triton
import triton.language as tl

from tilewright.matmul.kernels.overlap import admit_next_kernel, await_inputs

_TAKEN = tl.constexpr(-(2**63))


@triton.jit
def _ordered(bits):
    """Maps a float's bits to an integer with the same order, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _keys(values, live):
    """With the lane in its low bits a key is unique, so even NaN and -inf give distinct lanes."""
    values = tl.where(values == values, values, float("nan"))  # the greatest, whatever its sign
    ties = values.shape[1] - tl.arange(0, values.shape[1])[None, :]
    keys = _ordered(values.to(tl.int32, bitcast=True)).to(tl.int64) << 32 | ties
    return tl.where(live, keys, _TAKEN)


@triton.jit
def _value(keys):
    return _ordered((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _in_best_groups(keys, experts, R: tl.constexpr, BY_TWO: tl.constexpr, LANES: tl.constexpr):
    """A group counts as its best expert, or as the sum of its best two."""
    group_of = tl.arange(0, keys.shape[1])[None, :] // (experts // R.groups)
    groups = tl.arange(0, LANES)[None, :]
    merits = tl.zeros((keys.shape[0], LANES), tl.float32)
    for group in range(R.groups):
        best = tl.max(tl.where(group_of == group, keys, _TAKEN), 1, keep_dims=True)
        merit = _value(best)
        if BY_TWO:
            rest = (group_of == group) & (keys != best)
            second = tl.max(tl.where(rest, keys, _TAKEN), 1, keep_dims=True)
            merit += tl.where(second == _TAKEN, 0.0, _value(second))
        merits = tl.where(groups == group, merit, merits)
    group_keys = _keys(merits, groups < R.groups)
    kept = tl.full(keys.shape, _TAKEN, tl.int64)
    for _ in range(R.top_groups):
        best = tl.max(group_keys, 1, keep_dims=True)
        kept = tl.where(group_of == LANES - (best & 0xFFFFFF), keys, kept)
        group_keys = tl.where(group_keys == best, _TAKEN, group_keys)
    return kept


@triton.jit(do_not_specialize=["tokens"])
def top_k_kernel(
    logits,
    bias,
    ids,
    weights,
    tokens,
    experts,
    token_stride,
    expert_stride,
    R: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    CHOICE_LANES: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Each token's best experts, in falling order, and their weights. Ties go to the first."""
    await_inputs(OVERLAP)
    admit_next_kernel(OVERLAP)
    rows = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    lanes = tl.arange(0, EXPERT_LANES)[None, :]
    choices = tl.arange(0, CHOICE_LANES)[None, :]
    live = lanes < experts
    pointers = logits + rows * token_stride + lanes.to(tl.int64) * expert_stride
    values = tl.load(pointers, mask=(rows < tokens) & live, other=0.0).to(tl.float32)
    if not R.sigmoid and (bias is not None or not R.renormalize):
        peak = tl.max(tl.where(live, values, -float("inf")), 1, keep_dims=True)
        total = tl.sum(tl.where(live, tl.exp(values - peak), 0.0), 1, keep_dims=True)

    # With no bias the logits have the order of the scores, and never round to a tie.
    merits = values
    if bias is not None:
        merits = tl.sigmoid(values) if R.sigmoid else tl.exp(values - peak) / total
        merits += tl.load(bias + lanes, mask=live, other=0.0).to(tl.float32)
    keys = _keys(merits, live)
    if R.top_groups < R.groups:
        keys = _in_best_groups(keys, experts, R, bias is not None, GROUP_LANES)
    best = tl.zeros((BLOCK_TOKENS, CHOICE_LANES), tl.int32)
    chosen_ids = best
    # A warp reduces 32 bits in one instruction, so two such are quicker than one of a whole key.
    orders = (keys >> 32).to(tl.int32)
    for choice in range(R.top_k):
        order = tl.max(orders, 1, keep_dims=True)
        lane = tl.min(tl.where(orders == order, lanes, EXPERT_LANES), 1, keep_dims=True)
        best = tl.where(choices == choice, order, best)
        chosen_ids = tl.where(choices == choice, lane, chosen_ids)
        orders = tl.where(lanes == lane, _TAKEN >> 32, orders)

    mask = (rows < tokens) & (choices < R.top_k)
    if bias is None:
        chosen = _ordered(best).to(tl.float32, bitcast=True)
    else:
        pointers = logits + rows * token_stride + chosen_ids.to(tl.int64) * expert_stride
        chosen = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    chosen = tl.where(choices < R.top_k, chosen, -float("inf"))
    if R.sigmoid:
        shares = tl.sigmoid(chosen)
        if R.renormalize:
            shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20  # as DeepSeek-V3 has it
    elif R.renormalize:
        shares = tl.exp(chosen - tl.max(chosen, 1, keep_dims=True))
        shares /= tl.sum(shares, 1, keep_dims=True)
    else:
        shares = tl.exp(chosen - peak) / total
    tl.store(ids + rows * R.top_k + choices, chosen_ids, mask=mask)
    tl.store(weights + rows * R.top_k + choices, shares * R.scale, mask=mask)
