"""Launches the kernels of a mixture of experts that are not matmuls, below autograd."""

import torch
from triton import next_power_of_2

from tilewright.hardware import Gpu
from tilewright.matmul.kernels.routing import combine_kernel, sort_kernel, top_k_kernel
from tilewright.matmul.kernels.weight_gradient import weight_gradient_kernel
from tilewright.matmul.launcher import Launcher, Prepared, overlaps_launches, signature
from tilewright.matmul.operands import wants_tf32
from tilewright.matmul.planner.problem import ceil_div

_FEW_SLOTS, _MANY_SLOTS = 256, 4096
_COMBINE_BLOCK = 1024

_launchers: Prepared[Launcher] = Prepared()


def run_top_k(
    logits: torch.Tensor, top_k: int, renormalize: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and weights of each token's experts, both [tokens, top_k]."""
    tokens, experts = logits.shape

    def prepare(gpu: Gpu) -> Launcher:
        lanes = next_power_of_2(experts)
        block = max(1, min(16, 512 // lanes))
        shape = block, lanes, next_power_of_2(top_k)
        fixed = tokens, experts, *logits.stride(), top_k, renormalize, *shape
        programs = ceil_div(tokens, block)
        return Launcher(top_k_kernel, gpu, programs, (*fixed, overlaps_launches(gpu)))

    ids = logits.new_empty((tokens, top_k), dtype=torch.int32)
    weights = logits.new_empty((tokens, top_k), dtype=torch.float32)
    device = logits.get_device()
    launch = _launchers.find(("top_k", signature(logits), top_k, renormalize), device, prepare)
    launch(device, logits, ids, weights)
    return ids, weights


def run_sort(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each expert's count, then the slots and their tokens by expert, with dropped ones last."""
    ids = ids.contiguous()
    count = ids.numel()

    def prepare(gpu: Gpu) -> Launcher:
        block, warps = (_FEW_SLOTS, 2) if count <= _FEW_SLOTS else (_MANY_SLOTS, 16)
        fixed = count, experts, ids.shape[1], block, overlaps_launches(gpu)
        return Launcher(sort_kernel, gpu, experts + 1, fixed, num_warps=warps)

    rows_per_expert = ids.new_empty(experts, dtype=torch.int32)
    slots = ids.new_empty(count, dtype=torch.int32)
    tokens = ids.new_empty(count, dtype=torch.int32)
    device = ids.get_device()
    launch = _launchers.find(("sort", signature(ids), experts), device, prepare)
    launch(device, ids, rows_per_expert, slots, tokens)
    return rows_per_expert, slots, tokens


def run_combine(
    rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int
) -> torch.Tensor:
    """The weighted sum of each token's rows, leaving out those of ids that name no expert."""
    rows, ids, weights = rows.contiguous(), ids.contiguous(), weights.contiguous()
    (tokens, top_k), width = ids.shape, rows.shape[1]

    def prepare(gpu: Gpu) -> Launcher:
        fixed = width, experts, top_k, _COMBINE_BLOCK, overlaps_launches(gpu)
        return Launcher(combine_kernel, gpu, tokens * ceil_div(width, _COMBINE_BLOCK), fixed)

    out = rows.new_empty((tokens, width))
    device = rows.get_device()
    key = "combine", signature(rows), signature(ids), signature(weights), experts
    _launchers.find(key, device, prepare)(device, rows, ids, weights, out)
    return out


def run_weight_gradient(
    left: torch.Tensor, right: torch.Tensor, rows_per_expert: torch.Tensor
) -> torch.Tensor:
    """`left[rows].T @ right[rows]` for the rows of each expert."""
    left, right = left.contiguous(), right.contiguous()
    (m, height), width, experts = left.shape, right.shape[1], rows_per_expert.shape[0]
    tf32 = wants_tf32(left)

    def prepare(gpu: Gpu) -> Launcher:
        block, block_rows, warps = (128, 64, 8) if left.itemsize == 2 else (64, 32, 4)
        shape = block, block_rows, next_power_of_2(experts)
        fixed = m, height, width, experts, *shape, "tf32" if tf32 else "ieee"
        return Launcher(
            weight_gradient_kernel,
            gpu,
            experts * ceil_div(height, block) * ceil_div(width, block),
            (*fixed, overlaps_launches(gpu)),
            num_warps=warps,
            num_stages=3 if gpu.vendor == "nvidia" else 2,
        )

    out = left.new_empty((experts, height, width))
    device = left.get_device()
    key = "gradient", signature(left), signature(right), signature(rows_per_expert), tf32
    _launchers.find(key, device, prepare)(device, left, right, rows_per_expert, out)
    return out
