"""`tilewright.matmul`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from tilewright.matmul.backward import multiply, owned_rows, register_gradients
from tilewright.matmul.kernels.variant import Extras
from tilewright.matmul.launcher import require_gpu
from tilewright.matmul.operands import FLOATS, FP8, Options, expanded, require_dtype
from tilewright.matmul.ops import is_autocast_on, quantize_op
from tilewright.matmul.planner.constraints import Constraints
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import GATED, SCALES
from tilewright.support.errors import UsageError

_PLAN_FIELDS = tuple(field.name for field in fields(Plan))
_TENSOR_OR_NONE = frozenset({Tensor, torch.nn.Parameter, type(None)})
_MXFP4_DTYPES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)

register_gradients()


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    swiglu_layout: str | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_scale: Tensor | str | None = None,
    out_dtype: torch.dtype | None = None,
    rows_per_expert: Tensor | None = None,
    gather: Tensor | None = None,
    scatter: Tensor | None = None,
    row_weights: Tensor | None = None,
    max_num_imprecise_acc: int = 128,
    batch_invariant: bool = False,
    plan: Plan | Mapping[str, Any] | None = None,
) -> Any:
    """`a @ b`, with shapes and broadcasting as in `torch.matmul`, and any of these fused in:

        out[scatter] = row_weights * activation((a * a_scale)[gather] @ (b * b_scale) + bias)
                       / out_scale

    With `rows_per_expert`, `b` is [experts, k, n] and each expert multiplies its own run of rows.
    A gated activation needs `swiglu_layout`, which is "interleaved" or "stacked".
    An `out_scale` of "tensor" or "row" is computed, and returned after the result.
    `plan` is a whole plan, or constraints on its fields. docs/matmul.md describes each argument.
    """
    if isinstance(out_scale, str):
        if out_scale not in SCALES:
            raise UsageError(f"`out_scale` must be a tensor or one of {SCALES}, not {out_scale!r}")
        narrow = out_dtype or FP8[0]
        require_dtype("out_dtype", narrow, FP8)
        per_row, out_scale, out_dtype = out_scale == "row", None, torch.float32
    else:
        narrow = None
    extras = Extras(
        bias, a_scale, b_scale, out_scale, rows_per_expert, gather, scatter, row_weights
    )
    require_tensor("a", a)
    require_tensor("b", b)
    if not _TENSOR_OR_NONE.issuperset(map(type, extras)):
        for name, tensor in zip(Extras._fields, extras, strict=True):
            if tensor is not None:
                require_tensor(name, tensor)
    require_gpu("a", a)
    b = as_bytes(b)
    if b_scale is not None:
        extras = extras._replace(b_scale=as_bytes(b_scale))
    if is_autocast_on():
        a, b = autocast(a), autocast(b)
        out_dtype = out_dtype or torch.get_autocast_dtype("cuda")
    has_layout = activation in GATED or swiglu_layout is not None
    stacked = has_layout and is_stacked(activation, swiglu_layout)
    options = Options(activation, out_dtype, max_num_imprecise_acc, batch_invariant, stacked)
    constraints = constraints_of("plan", plan)
    if a.dim() == 2 and b.dim() == (2 if rows_per_expert is None else 3):
        out = multiply(a, b, extras, options, constraints)
    else:
        out = _broadcast(a, b, extras, options, constraints)
    if narrow is None:
        return out
    if out.dim() == 0:
        raise UsageError("a computed `out_scale` needs a result with at least one dimension")
    return quantize_op(owned_rows(out, rows_per_expert, scatter), narrow, per_row)


def autocast(operand: Tensor) -> Tensor:
    """As for torch's own matmul, but an operand that is quantised stays so."""
    return operand.to(torch.get_autocast_dtype("cuda")) if operand.dtype in FLOATS else operand


def is_stacked(activation: str | None, layout: str | None) -> bool:
    """There is no default: shapes cannot tell the layouts apart, and a wrong one is silent."""
    if activation in GATED and layout not in ("interleaved", "stacked"):
        raise UsageError(
            f"{activation!r} needs `swiglu_layout`, not {layout!r}: 'interleaved' if the gates are "
            "the even columns of the weights, or 'stacked' if they are the first half"
        )
    if activation not in GATED and layout is not None:
        raise UsageError(f"`swiglu_layout` is given, but `activation` is {activation!r}")
    return layout == "stacked"


def as_bytes(tensor: Tensor) -> Tensor:
    """Triton takes the values and the scales of mxfp4 as plain bytes."""
    return tensor.view(torch.uint8) if tensor.dtype in _MXFP4_DTYPES else tensor


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise UsageError(f"`{name}` must be a tensor, not {type(value).__name__}")


def constraints_of(name: str, plan: Plan | Mapping[str, Any] | None) -> Constraints:
    if plan is None:
        return ()
    if isinstance(plan, Plan):
        return tuple([(field, getattr(plan, field)) for field in _PLAN_FIELDS])
    if not isinstance(plan, (dict, Mapping)):  # an abstract class is slow to test
        raise UsageError(f"`{name}` must be a Plan or a dict of its fields, not {plan!r}")
    for field, value in plan.items():
        if not isinstance(value, (int, str)):
            raise UsageError(f"`{field}` in `{name}` must be one value, not {value!r}")
    return tuple(plan.items())


def _broadcast(
    a: Tensor, b: Tensor, extras: Extras, options: Options, constraints: Constraints
) -> Tensor:
    """Reduces every other shape to two matrices, or to two batches of them."""
    for name in "rows_per_expert", "gather", "scatter", "row_weights":
        if getattr(extras, name) is not None:
            form = "[k, n]" if extras.rows_per_expert is None else "[experts, k, n]"
            raise UsageError(
                f"with `{name}`, `a` must be [rows, k] and `b` {form}, "
                f"not {list(a.shape)} and {list(b.shape)}"
            )
    if a.dim() == 0 or b.dim() == 0:
        raise UsageError(f"`{'b' if a.dim() else 'a'}` must have at least one dimension")
    if b.dim() == 1:
        return _broadcast(a, b[:, None], extras, options, constraints).squeeze(-1)
    if a.dim() == 1:
        return _broadcast(a[None], b, extras, options, constraints).squeeze(-2)

    if b.dim() == 2:
        if extras.a_scale is not None and extras.a_scale.dim() > 1:
            per_row = expanded("a_scale", extras.a_scale, (*a.shape[:-1], extras.a_scale.shape[-1]))
            extras = extras._replace(a_scale=per_row.flatten(0, -2))
        out = multiply(a.flatten(0, -2), b, extras, options, constraints)
        return out.view(*a.shape[:-1], out.shape[-1])

    try:
        batch = a.shape[:-2]
        if batch != b.shape[:-2]:
            batch = torch.broadcast_shapes(batch, b.shape[:-2])
    except RuntimeError:
        raise UsageError(
            f"the batches of `a` and `b` do not broadcast: {list(a.shape)} and {list(b.shape)}"
        ) from None

    def stacked(name: str, tensor: Tensor, rank: int = 2) -> Tensor:
        return expanded(name, tensor, (*batch, *tensor.shape[-rank:])).flatten(0, -rank - 1)

    for name, rank in ("a_scale", 2), ("b_scale", 2), ("bias", 1):
        tensor = getattr(extras, name)
        if tensor is not None and tensor.dim() > rank:
            extras = extras._replace(**{name: stacked(name, tensor, rank)})
    out = multiply(stacked("a", a), stacked("b", b), extras, options, constraints)
    return out.view(*batch, *out.shape[1:])
