"""Launches the kernels of a mixture of experts that are not matmuls, below autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from tilewright.hardware import Gpu
from tilewright.matmul.kernels.routing import (
    combine_kernel,
    count_kernel,
    place_kernel,
    sort_kernel,
)
from tilewright.matmul.kernels.top_k import top_k_kernel
from tilewright.matmul.launcher import (
    KEEP_ASSERTIONS,
    Launch,
    Launcher,
    allocator,
    launch_prepared,
    overlaps_launches,
)
from tilewright.matmul.planner.problem import ceil_div

_FEW_SLOTS, _SOME_SLOTS, _MANY_SLOTS = 256, 1024, 4096
_MOST_SCANNED, _MOST_BINS, _SORTED_AT_ONCE = 12_288, 2048, 1024
_COMBINE_BLOCK = 1024


class TopK(NamedTuple):
    """How experts are chosen from logits, and weighted. `tw.moe` describes the fields."""

    top_k: int
    renormalize: bool
    sigmoid: bool
    groups: int
    top_groups: int
    scale: float


def top_k_launcher(
    gpu: Gpu, shape: tuple[int, ...], strides: tuple[int, ...], rule: TopK
) -> Launcher:
    tokens, experts = shape[0], int(shape[1])
    lanes = next_power_of_2(experts)
    # One warp has a token, since a reduction across warps costs two barriers for each choice.
    block, warps = max(1, 128 // lanes), max(1, min(8, lanes // 1024))
    tile = block, lanes, next_power_of_2(rule.top_k), next_power_of_2(rule.groups)
    fixed = tokens, experts, *strides, rule, *tile, overlaps_launches(gpu)
    return Launcher(top_k_kernel, gpu, ceil_div(tokens, block), fixed, num_warps=warps)


def sort_launcher(
    gpu: Gpu, tokens: int, top_k: int, experts: int, valid_ids: tuple[int, int] | None
) -> Launch:
    count = tokens * top_k
    # Each expert's program reads all the slots, which is quickest only while they are few.
    scans = type(count) is int and count * ceil_div(experts + 1, gpu.sm_count)
    if scans > _MOST_SCANNED and experts + 2 <= _MOST_BINS:
        return _counting_sort(gpu, count, top_k, experts, valid_ids)
    # Arithmetic on this, unlike a test, lets an export keep both.
    few = tokens * top_k <= _FEW_SLOTS
    block, warps = _MANY_SLOTS - few * (_MANY_SLOTS - _FEW_SLOTS), 16 - few * 14
    if type(count) is int and _FEW_SLOTS < count <= _SOME_SLOTS:
        block, warps = _SOME_SLOTS, 8
    fixed = tokens * top_k, experts, valid_ids, top_k, block, overlaps_launches(gpu)
    options = KEEP_ASSERTIONS if valid_ids else {}
    return Launcher(sort_kernel, gpu, experts + 1, fixed, num_warps=warps, **options)


def _counting_sort(
    gpu: Gpu, count: int, top_k: int, experts: int, valid_ids: tuple[int, int] | None
) -> Launch:
    span = _SORTED_AT_ONCE * ceil_div(count, _SORTED_AT_ONCE * gpu.sm_count)
    programs, bins = ceil_div(count, span), next_power_of_2(experts + 2)
    sizes, tile = (count, experts, span), (bins, _SORTED_AT_ONCE, overlaps_launches(gpu))
    options = KEEP_ASSERTIONS if valid_ids else {}
    tally = Launcher(
        count_kernel, gpu, programs, (*sizes, valid_ids, *tile), num_warps=8, **options
    )
    place = Launcher(place_kernel, gpu, programs, (*sizes, top_k, *tile), num_warps=8)
    new_tallies = allocator((programs, bins), torch.int32)

    def launch(device: int, ids: Tensor, *results: Tensor) -> None:
        tally(device, ids, tallies := new_tallies(ids))
        place(device, ids, tallies, *results)

    return launch


def combine_launcher(gpu: Gpu, tokens: int, top_k: int, experts: int, width: int) -> Launcher:
    fixed = width, experts, top_k, _COMBINE_BLOCK, overlaps_launches(gpu)
    return Launcher(combine_kernel, gpu, tokens * ceil_div(width, _COMBINE_BLOCK), fixed)


# Each `new_` function allocates the results of the op after it, and is that op's fake kernel.


def new_top_k(logits: Tensor, bias: Tensor | None, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def run_top_k(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    renormalize: bool,
    sigmoid: bool,
    groups: int,
    top_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The ids and weights of each token's experts, both [tokens, top_k]."""
    rule = TopK(top_k, renormalize, sigmoid, groups, top_groups, scale)
    results = new_top_k(logits, bias, top_k)
    launch_prepared(top_k_launcher, (logits.shape, logits.stride(), rule), [logits, bias], results)
    return results


def new_sort(ids: Tensor, experts: int, *_: object) -> Any:
    return tuple(ids.new_empty(n, dtype=torch.int32) for n in (experts, ids.numel(), ids.numel()))


def run_sort(
    ids: Tensor, experts: int, lowest_id: int, end_id: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each expert's count, then the slots and their tokens by expert, with dropped ones last.

    Any id from `lowest_id` up to `end_id` is valid, and is dropped unless it is an expert's.
    """
    facts = *ids.shape, experts, (lowest_id, end_id)
    launch_prepared(sort_launcher, facts, [ids.contiguous()], results := new_sort(ids, experts))
    return results


def new_combine(rows: Tensor, ids: Tensor, *_: object) -> Tensor:
    return rows.new_empty((ids.shape[0], rows.shape[1]))


def run_combine(rows: Tensor, ids: Tensor, weights: Tensor | None, experts: int) -> Tensor:
    """The weighted sum of each token's rows, leaving out those of ids that name no expert."""
    inputs = rows.contiguous(), ids.contiguous(), None if weights is None else weights.contiguous()
    out = new_combine(rows, ids)
    launch_prepared(combine_launcher, (*ids.shape, experts, rows.shape[1]), inputs, [out])
    return out
