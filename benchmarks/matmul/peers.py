"""A mixture-of-experts layer built from each peer. `triton_kernels` must be importable."""

import torch
import triton
import triton.language as tl
from triton_kernels import matmul_ogs as ogs
from triton_kernels import tensor as tensors
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.tensor_details import layout
from triton_kernels.topk import topk


def grouped_mm_layer(x, up, down, logits, top_k):
    """`up` holds all the gate columns first, which is the faster order for torch's own ops."""
    scores, ids = logits.topk(top_k)
    sorted_ids, slots = ids.flatten().to(torch.int16).sort()
    experts = torch.arange(up.shape[0], device=x.device, dtype=torch.int16)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, linear = torch._grouped_mm(x.index_select(0, slots // top_k), up, ends).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * linear, down, ends)
    places = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    by_token = rows.index_select(0, places).unflatten(0, ids.shape)
    return (scores.softmax(-1).to(x.dtype)[:, None] @ by_token)[:, 0]


@triton.jit
def _swiglu(tile):
    gate, linear = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * linear


_SWIGLU = ogs.FusedActivation(ogs.FnSpecs("plain_swiglu", _swiglu, (), reduction_n=2), ())


def triton_kernels_layer(x, up, down, logits, top_k, precisions=(None, None), **constraints):
    opt_flags.reset_opt_flags_constraints()
    opt_flags.update_opt_flags_constraints(constraints)
    chosen = topk(logits, top_k)
    order = chosen.mask_metadata
    slots, places = order.col_sorted_indx, order.row_sorted_indx
    ragged = tensors.make_ragged_tensor_metadata(order.col_sum, len(slots))
    weights = chosen.vals.flatten()[slots]
    routing = ogs.RoutingData(weights, order.col_sum, logits.shape[1], top_k, ragged)
    hidden = ogs.matmul_ogs(
        *(x, up, None, routing),
        gather_indx=ogs.GatherIndx(slots, places),
        precision_config=precisions[0],
        fused_activation=_SWIGLU,
    )
    return ogs.matmul_ogs(
        *(hidden, down, None, routing),
        scatter_indx=ogs.ScatterIndx(places, slots),
        precision_config=precisions[1],
        gammas=weights,
    )


def swizzled_mxfp4(values, scales):
    """Weights in the layout that `triton_kernels` prefers on this GPU, and their precision."""
    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    values = tensors.convert_layout(tensors.wrap_torch_tensor(values, tensors.FP4), kind, **options)
    kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    scales = tensors.convert_layout(tensors.wrap_torch_tensor(scales), kind, **options)
    return values, ogs.PrecisionConfig(weight_scale=scales)
