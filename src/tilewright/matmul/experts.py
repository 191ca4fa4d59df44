"""`tilewright.moe`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import UsageError
from tilewright.matmul import ops, parallel, routing
from tilewright.matmul.dense import constraints_of, matmul, require_tensor
from tilewright.matmul.launcher import require_gpu
from tilewright.matmul.operands import FLOATS, INDICES, require_device, require_dtype
from tilewright.matmul.planner.plan import Plan


def moe(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    logits: Tensor | None = None,
    top_k: int | None = None,
    renormalize: bool = True,
    expert_ids: Tensor | None = None,
    expert_weights: Tensor | None = None,
    activation: str | None = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    group: Any = None,
    batch_invariant: bool = False,
    up_plan: Plan | Mapping[str, Any] | None = None,
    down_plan: Plan | Mapping[str, Any] | None = None,
) -> Tensor:
    """A mixture-of-experts layer. For each token, the weighted sum over its experts e of

        activation(x @ up[e] + up_bias[e]) @ down[e] + down_bias[e]

    Give either the router's `logits` and `top_k`, or `expert_ids` and `expert_weights`. With a
    process `group`, each rank passes its own tokens and its own share of the experts.
    docs/matmul.md describes each argument.
    """
    _require_layer(x, up, down)
    constraints_of("up_plan", up_plan)
    constraints_of("down_plan", down_plan)
    experts = up.shape[0]
    routed = experts if group is None else experts * group.size()
    if (logits is None) == (expert_ids is None):
        raise UsageError("give either `logits` and `top_k`, or `expert_ids` and `expert_weights`")
    if logits is not None:
        ids, weights = _choose(x, logits, top_k, renormalize, routed, expert_weights)
    else:
        ids, weights = _given_routing(x, expert_ids, expert_weights, top_k)
    tokens = x if x.dim() == 2 else x.flatten(0, -2)
    if group is not None:
        tokens, ids, weights = (parallel.gather_rows(t, group) for t in (tokens, ids, weights))
        ids = ids - experts * group.rank()  # the other ranks' experts fall outside, and are dropped

    sort = ops.sort_op if ops.needs_dispatcher(ids) else routing.run_sort
    counts, sorted_slots, sorted_tokens = sort(ids, experts)
    hidden = _project(
        "up",
        tokens,
        up,
        bias=up_bias,
        b_scale=up_scale,
        activation=activation,
        rows_per_expert=counts,
        gather=sorted_tokens,
        batch_invariant=batch_invariant,
        plan=up_plan,
    )
    rows = _project(
        "down",
        hidden,
        down,
        bias=down_bias,
        b_scale=down_scale,
        rows_per_expert=counts,
        scatter=sorted_slots,
        batch_invariant=batch_invariant,
        plan=down_plan,
    )
    combine = ops.combine_op if ops.needs_dispatcher(rows, weights) else routing.run_combine
    out = combine(rows, ids, weights, experts)
    if group is not None:
        out = parallel.sum_and_share_rows(out, group)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[-1])


def _project(name: str, rows: Tensor, weights: Tensor, **arguments: Any) -> Tensor:
    """A matmul whose errors name the layer's arguments, and not its own."""
    try:
        return matmul(rows, weights, **arguments)
    except UsageError as error:
        message = str(error)
        for own, layers in (
            ("`a`", "`x`" if name == "up" else "the result of `up`"),
            ("`b`", f"`{name}`"),
            ("`bias`", f"`{name}_bias`"),
            ("`b_scale`", f"`{name}_scale`"),
        ):
            message = message.replace(own, layers)
        raise UsageError(message) from None


def _require_layer(x: Tensor, up: Tensor, down: Tensor) -> None:
    for name, tensor in ("x", x), ("up", up), ("down", down):
        require_tensor(name, tensor)
    require_gpu("x", x)
    require_dtype("x", x.dtype, FLOATS)
    if x.dim() < 2:
        raise UsageError(f"`x` must be [..., tokens, hidden], not {list(x.shape)}")
    for name, weights in ("up", up), ("down", down):
        if weights.dim() != 3 or weights.shape[0] == 0:
            raise UsageError(f"`{name}` must be [experts, k, n], not {list(weights.shape)}")
    if down.shape[0] != up.shape[0]:
        raise UsageError(f"`down` has {down.shape[0]} experts, but `up` has {up.shape[0]}")


def _choose(
    x: Tensor, logits: Tensor, top_k: int | None, renormalize: bool, experts: int, weights: object
) -> tuple[Tensor, Tensor]:
    if weights is not None:
        raise UsageError("`expert_weights` goes with `expert_ids`, and not with `logits`")
    if not isinstance(top_k, int) or not 1 <= top_k <= experts:
        raise UsageError(f"`top_k` must be an integer from 1 to {experts}, not {top_k!r}")
    logits = _per_token("logits", logits, x, FLOATS, experts)
    choose = ops.top_k_op if ops.needs_dispatcher(logits) else routing.run_top_k
    return choose(logits, top_k, renormalize)


def _given_routing(x: Tensor, ids: Any, weights: Any, top_k: int | None) -> tuple[Tensor, Tensor]:
    ids = _per_token("expert_ids", ids, x, INDICES, top_k)
    return ids, _per_token("expert_weights", weights, x, FLOATS, ids.shape[1])


def _per_token(
    name: str, tensor: Tensor, x: Tensor, dtypes: tuple[torch.dtype, ...], width: int | None
) -> Tensor:
    require_tensor(name, tensor)
    require_device(name, tensor, "x", x)
    require_dtype(name, tensor.dtype, dtypes)
    shape = tensor.shape
    if shape[:-1] != x.shape[:-1] or shape[-1] == 0 or (width is not None and shape[-1] != width):
        wanted = ", ".join(map(str, (*x.shape[:-1], width or "top_k")))
        raise UsageError(f"`{name}` must have shape [{wanted}], not {list(shape)}")
    return tensor if tensor.dim() == 2 else tensor.flatten(0, -2)
