"""The gradients of the custom ops. Products use the kernels; elementwise steps use torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional
from triton import next_power_of_2

from tilewright import symbolic
from tilewright.capture import deferral
from tilewright.hardware import Gpu
from tilewright.matmul import ops
from tilewright.matmul.column_sums import MAX_ROWS, column_summer
from tilewright.matmul.job import run_job
from tilewright.matmul.kernels.variant import Extras
from tilewright.matmul.launcher import prepared, signature
from tilewright.matmul.operands import FLOATS, Options, wants_tf32
from tilewright.matmul.peaks import disown_kernel
from tilewright.matmul.planner.constraints import Constraints, in_scope
from tilewright.matmul.planner.problem import CLAMPED_ALPHA, CLAMPED_LIMIT, GATED
from tilewright.matmul.quantized import each_scale, widened
from tilewright.matmul.routing import TopK
from tilewright.matmul.run import plan_job, run_matmul
from tilewright.support.errors import UnsupportedError

_INPUTS = ("a", "b", *Extras._fields, *Options._fields, "constraints")
_ALIGNED_ELEMENTS = 16
_NO_EXTRAS = Extras()
_PLAIN_OPTIONS = [Options(batch_invariant=each, trusted=True) for each in (False, True)]
_GELU_FORMS = {"gelu": "none", "gelu_tanh": "tanh"}
_RELU_POWERS = {"relu": 1, "relu2": 2}
_NO_QUANTIZED_BACKWARD = (
    "a matmul with `out_scale`, an fp8 result or `fp8_activations` has no backward"
)


def register_gradients() -> None:
    ops.matmul_op.register_autograd(_matmul_backward, setup_context=_save_matmul)
    ops.quantize_op.register_autograd(_refuse_backward)
    ops.quantize_blocks_op.register_autograd(_refuse_backward)
    ops.top_k_op.register_autograd(_top_k_backward, setup_context=_save_top_k)
    ops.combine_op.register_autograd(_combine_backward, setup_context=_save_combine)


def multiply(
    a: Tensor, b: Tensor, extras: Extras, options: Options, constraints: Constraints | None
) -> Tensor:
    """By the cheapest way that serves the caller. None also sets aside the scope's constraints."""
    given = [tensor for tensor in extras if tensor is not None]
    is_plain = not ops.needs_dispatcher(a, b, *given)
    if not is_plain and ops.is_traced(a, b, *given):
        text = None if constraints is None else ops.spelled(constraints)
        return ops.matmul_op(a, b, *extras, *options, text)
    fixed = () if constraints is None else in_scope.get() + constraints
    if is_plain:
        return run_matmul(a, b, extras, options, fixed)
    if len(given) == (extras.bias is not None) and a.dtype is b.dtype and a.dtype in FLOATS:
        # What `apply` does first is for functorch, which is not at work here.
        return super(Function, _Linear).apply(a, b, extras.bias, options, fixed)
    return _RecordedMatmul.apply(a, b, *extras, *options, fixed)


class _Linear(Function):
    """Floats and at most a bias, as in most layers. The host bounds their training step."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, options: Options, fixed: Constraints
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(a, b, bias)
        return run_matmul(a, b, Extras(bias), options, fixed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, bias), options = ctx.saved_tensors, ctx.options
        if grad.dtype not in FLOATS:
            raise UnsupportedError(_NO_QUANTIZED_BACKWARD)
        is_seen = torch.is_grad_enabled() or ops.is_traced(grad)
        product: Any = multiply if is_seen else run_matmul
        fixed = None if is_seen else ()
        plain = _PLAIN_OPTIONS[bool(options.batch_invariant)]
        if options.activation:  # computed again, since the fused epilogue never wrote it
            grad = _through_activation(grad, product(a, b, Extras(bias), plain, fixed), options)
        grad, wanted = _with_aligned_rows(grad, a.dtype), ctx.needs_input_grad[:3]
        if is_seen or symbolic.active() or deferral.current_queue():
            by = functools.partial(product, extras=_NO_EXTRAS, options=plain, constraints=fixed)
            steps = by, by, functools.partial(_column_sums, bias=bias)
        else:
            kinds = signature(a), signature(b), signature(grad), bias is None or signature(bias)
            key = _Linear, kinds, plain.batch_invariant, wanted, wants_tf32(a)
            steps = prepared(
                key, a.get_device(), lambda gpu: _steps(gpu, a, b, bias, grad, plain, wanted)
            )
        to_a, to_b = steps[0](grad, b.mT) if wanted[0] else None, None
        if wanted[1]:
            to_b = steps[1](*_factors_for(b, a, grad))
            to_b = to_b.mT if b.stride(-2) == 1 else to_b
        return to_a, to_b, steps[2](grad) if wanted[2] else None, None, None


def _factors_for(b: Tensor, a: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Of the gradient of `b`, or of its transpose if that is how `b` lies in memory."""
    return (grad.mT, a) if b.stride(-2) == 1 else (a.mT, grad)


def _steps(
    gpu: Gpu, a: Tensor, b: Tensor, bias: Any, grad: Tensor, plain: Options, wanted: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """A function for each gradient of a `_Linear` that is wanted. They hold no tensor."""

    def product(left: Tensor, right: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        job = plan_job(gpu, left, right, _NO_EXTRAS, plain, ())
        return lambda left, right: run_job(job, left, right, _NO_EXTRAS)

    to_b = _factors_for(b, a, grad)
    to_bias: Any = None
    if wanted[2] and grad.dim() == 2 and bias.shape == grad.shape[1:] and len(grad) <= MAX_ROWS:
        to_bias = column_summer(gpu, grad, bias.dtype)
    elif wanted[2]:
        to_bias = functools.partial(_column_sums, bias=bias.detach().to("meta"))
    return wanted[0] and product(grad, b.mT), wanted[1] and product(*to_b), to_bias


def _column_sums(grad: Tensor, bias: Tensor) -> Tensor:
    if grad.dim() == 2 and grad.dtype is bias.dtype and bias.shape == grad.shape[1:]:
        return grad.sum(0)  # torch adds in fp32, and rounds once
    return grad.sum(-2, dtype=torch.float32).sum_to_size(bias.shape).to(bias.dtype)


class _RecordedMatmul(Function):
    """The op and its gradient, at a fraction of the op's cost to the host."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out = run_matmul(inputs[0], inputs[1], *ops.split_arguments(inputs[2:]), inputs[-1])
        _save_matmul(ctx, inputs, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _matmul_backward(ctx, grad)


def _save_matmul(ctx: Any, inputs: tuple, output: Tensor) -> None:
    extras, ctx.options = ops.split_arguments(inputs[2:])
    ctx.save_for_backward(*inputs[:2], *extras)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *others = ctx.saved_tensors
    extras, options = Extras(*others), ctx.options
    wanted = dict(zip(_INPUTS, ctx.needs_input_grad, strict=True))
    if extras.out_scale is not None or grad.dtype not in FLOATS:
        raise UnsupportedError(_NO_QUANTIZED_BACKWARD)
    # The products see the numbers that the operands stand for, and the scales come in afterwards.
    scales = each_scale(a, extras.a_scale, (-1,)), each_scale(b, extras.b_scale, (-2, -1))
    operands = {"a": (a, scales[0]), "b": (b, scales[1])}
    dtype = a.dtype if a.dtype in FLOATS else torch.bfloat16
    grads = _unscaled_gradients(
        widened(a, scales[0], dtype),
        widened(b, scales[1], dtype),
        extras._replace(a_scale=None, b_scale=None),
        options,
        grad,
        wanted | {name: wanted[name] or wanted[f"{name}_scale"] for name in operands},
    )
    for name, (values, scale) in operands.items():
        if wanted[f"{name}_scale"]:
            if scale is not getattr(extras, f"{name}_scale"):
                raise UnsupportedError(f"`{name}_scale` has blocks, and so can have no gradient")
            terms = grads[name].float() * values.float()
            grads[f"{name}_scale"] = terms.sum_to_size(scale.shape).to(scale.dtype)
        if wanted[name]:
            grads[name] = widened(grads[name], scale, values.dtype)
    return tuple(grads.get(name) if wanted[name] else None for name in _INPUTS)


def _refuse_backward(ctx: Any, *grads: Tensor) -> None:
    raise UnsupportedError(_NO_QUANTIZED_BACKWARD)


def _unscaled_gradients(
    a: Tensor, b: Tensor, extras: Extras, options: Options, grad: Tensor, wanted: dict[str, bool]
) -> dict[str, Tensor]:
    counts = extras.rows_per_expert
    grads: dict[str, Tensor] = {}

    if not options.trusted:  # the forward pass has checked them, but they may count from the end
        extras = extras._replace(
            gather=_from_start(extras.gather, a.shape[0]),
            scatter=_from_start(extras.scatter, grad.shape[0]),
        )

    def product(left: Tensor, right: Tensor, extras: Extras) -> Tensor:
        result = multiply(left, right, extras, _PLAIN_OPTIONS[bool(options.batch_invariant)], None)
        return owned_rows(result, extras.rows_per_expert)

    if extras.scatter is not None:
        grad = grad.index_select(0, extras.scatter)
    if options.activation or wanted["row_weights"]:
        # Computed again, since the fused epilogue never wrote it.
        linear = product(a, b, extras._replace(scatter=None, row_weights=None))
    if wanted["row_weights"]:
        terms = owned_rows(grad, counts).float() * activate(linear.float(), options)
        grads["row_weights"] = terms.sum(-1).to(extras.row_weights.dtype)
    if extras.row_weights is not None:
        grad = grad * extras.row_weights[:, None]
    if options.activation:
        grad = _through_activation(grad, linear, options)
    grad = _with_aligned_rows(grad, a.dtype)

    if wanted["a"]:
        grads["a"] = product(grad, b.mT, Extras(rows_per_expert=counts))
        if extras.gather is not None:
            sums = a.new_zeros(a.shape, dtype=torch.float32)
            # Unlike `index_add`, this sorts the rows, and so adds them in one order.
            sums = sums.index_put((extras.gather,), grads["a"].float(), accumulate=True)
            grads["a"] = sums.to(a.dtype)
    if wanted["b"]:
        is_copied = counts is None and extras.gather is not None
        rows = a.index_select(0, extras.gather) if is_copied else a
        # In the weights' own layout, so that accumulating the gradient needs no transposing copy.
        left, right = (grad, rows) if b.stride(-2) == 1 else (rows, grad)
        if counts is None:
            gradient = product(left.mT, right, Extras())
        else:
            gradient = ops.weight_gradient_op(left, right, counts, extras.gather, left is rows)
        grads["b"] = gradient.mT if b.stride(-2) == 1 else gradient
    if wanted["bias"] and counts is None:
        grads["bias"] = _column_sums(grad, extras.bias)
    elif wanted["bias"]:
        sums = ops.weight_gradient_op(grad.new_ones((grad.shape[0], 1)), grad, counts)[:, 0]
        grads["bias"] = sums.sum_to_size(extras.bias.shape).to(extras.bias.dtype)
    return grads


def _from_start(index: Tensor | None, rows: int) -> Tensor | None:
    return None if index is None else index % rows


def _with_aligned_rows(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """An odd width, such as a vocabulary's, would slow both products far more than a copy does."""
    width = grad.shape[-1]
    if width % _ALIGNED_ELEMENTS == 0:
        return (grad if grad.dtype is dtype else grad.to(dtype)).contiguous()
    padded = *grad.shape[:-1], width + -width % _ALIGNED_ELEMENTS
    return grad.new_empty(padded, dtype=dtype)[..., :width].copy_(grad)


def owned_rows(
    rows: Tensor, rows_per_expert: Tensor | None, scatter: Tensor | None = None
) -> Tensor:
    """Zeroes the rows after the last expert's, which the kernel leaves unwritten."""
    if rows_per_expert is None:
        return rows
    if not torch.compiler.is_compiling() and symbolic.active():  # a library has no torch to call
        experts = int(rows_per_expert.shape[0])
        sizes = *rows.shape, experts, next_power_of_2(experts)
        disown_kernel[(rows.shape[0],)](rows, rows_per_expert, scatter, *sizes, BLOCK=1024)
        return rows
    owned = torch.arange(rows.shape[0], device=rows.device) < rows_per_expert.sum()
    if scatter is not None:
        owned = torch.zeros_like(owned).scatter(0, scatter.long() % rows.shape[0], owned)
    return torch.where(owned[:, None], rows, 0)


def _gates_and_partners(linear: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    shape, axis = ((2, -1), -2) if options.stacked else ((-1, 2), -1)
    return linear.unflatten(-1, shape).unbind(axis)


def _clamped(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Operands for which a plain SwiGLU gives the clamped one."""
    limit = CLAMPED_LIMIT
    return gate.clamp(max=limit) * CLAMPED_ALPHA, (up.clamp(-limit, limit) + 1) / CLAMPED_ALPHA


def activate(linear: Tensor, options: Options) -> Tensor:
    activation = options.activation
    if activation in _RELU_POWERS:
        return linear.relu() ** _RELU_POWERS[activation]
    if activation not in GATED:
        return (
            functional.gelu(linear, approximate=_GELU_FORMS[activation]) if activation else linear
        )
    return gated(*_gates_and_partners(linear, options), activation)


def gated(gate: Tensor, up: Tensor, activation: str | None) -> Tensor:
    if activation == "clamped_swiglu":
        gate, up = _clamped(gate, up)
    return functional.silu(gate) * up


def _through_activation(grad: Tensor, linear: Tensor, options: Options) -> Tensor:
    """In fp32, in which torch's own gradient of GELU computes whatever it is given."""
    if options.activation not in _GELU_FORMS or grad.dtype is not linear.dtype:
        grad, linear = grad.float(), linear.float()
    if options.activation in _GELU_FORMS:
        form = _GELU_FORMS[options.activation]
        return torch.ops.aten.gelu_backward.default(grad, linear, approximate=form)
    if options.activation in _RELU_POWERS:
        return torch.where(
            linear <= 0, 0, grad if options.activation == "relu" else 2 * linear * grad
        )
    given = _gates_and_partners(linear, options)
    is_clamped = options.activation == "clamped_swiglu"
    gate, up = _clamped(*given) if is_clamped else given
    to_gate, to_up = torch.ops.aten.silu_backward(grad * up, gate), grad * functional.silu(gate)
    if is_clamped:
        to_gate = torch.where(given[0] <= CLAMPED_LIMIT, to_gate * CLAMPED_ALPHA, 0)
        to_up = torch.where(given[1].abs() <= CLAMPED_LIMIT, to_up / CLAMPED_ALPHA, 0)
    return torch.stack((to_gate, to_up), -2 if options.stacked else -1).flatten(-2)


def _save_top_k(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.rule = TopK(*inputs[2:])
    ctx.save_for_backward(inputs[0], *output)


def _top_k_backward(ctx: Any, _: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The choice itself has no gradient, and so nor has its bias."""
    (logits, ids, weights), rule = ctx.saved_tensors, ctx.rule
    ids, weighted = ids.long(), grad * weights
    total = weighted.sum(-1, keepdim=True)
    if rule.renormalize:
        weighted = weighted - weights / rule.scale * total
    if rule.sigmoid:
        weighted = weighted * (-logits.gather(1, ids).float()).sigmoid()
    result = weights.new_zeros(logits.shape).scatter(1, ids, weighted)
    if not (rule.renormalize or rule.sigmoid):
        result = result - logits.float().softmax(-1) * total
    return result.to(logits.dtype), None, *[None] * len(rule)


def _save_combine(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.experts = inputs
    ctx.save_for_backward(*tensors)


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, ids, weights = ctx.saved_tensors
    served = ((ids >= 0) & (ids < ctx.experts))[:, :, None]
    rows_grad = weights_grad = None
    if ctx.needs_input_grad[0]:
        rows_grad = grad[:, None, :] * torch.where(served, weights[:, :, None], 0)
        rows_grad = rows_grad.flatten(0, 1).to(rows.dtype)
    if ctx.needs_input_grad[2]:
        written = torch.where(served, rows.unflatten(0, ids.shape), 0)
        weights_grad = (written.float() * grad[:, None, :]).sum(-1).to(weights.dtype)
    return rows_grad, None, weights_grad, None
