"""A mixture of experts and its gradients, below autograd. kernels/training.py has the method."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.hardware import Gpu
from tilewright.matmul import routing
from tilewright.matmul.job import Job, prepare_job
from tilewright.matmul.kernels.variant import Extras, Trained
from tilewright.matmul.launcher import prepared, signatures
from tilewright.matmul.layer import errors_named_for
from tilewright.matmul.operands import Options, describe, wants_tf32
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.constraints import Constraints
from tilewright.matmul.planner.problem import GATED, ceil_div
from tilewright.matmul.planner.resources import has_two_parts
from tilewright.matmul.planner.training import THROUGH_ACTIVATION
from tilewright.matmul.run import run_matmul
from tilewright.matmul.weight_gradient import run_weight_gradient


class Inputs(NamedTuple):
    """Those that have gradients."""

    x: Any
    up: Any
    up_bias: Any
    down: Any
    down_bias: Any
    weights: Any


class Order(NamedTuple):
    """What `routing.run_sort` gives."""

    counts: Tensor
    slots: Tensor
    tokens: Tensor


def new_results(given: Inputs) -> tuple[Tensor, Tensor]:
    """The layer's result, and the activation's input."""
    x = given.x
    out = x.new_empty((x.shape[0], given.down.shape[2]))
    return out, x.new_empty((given.weights.numel(), given.up.shape[2]))


def run_forward(
    given: Inputs,
    ids: Tensor,
    order: Order,
    options: Options,
    constraints: tuple[Constraints, Constraints],
) -> tuple[Tensor, Tensor]:
    x, extras = given.x, Extras(given.up_bias, rows_per_expert=order.counts, gather=order.tokens)
    with errors_named_for("up"):
        job, _ = _job(x, given.up, extras, options, constraints[0], stage="forward")
    kept = Trained(job.new_out(x), x.new_empty((ids.numel(), given.up.shape[2])))
    if job.multiply:
        job.multiply(x.get_device(), x, given.up, *extras, *kept)
    with errors_named_for("down"):
        extras = Extras(given.down_bias, rows_per_expert=order.counts, scatter=order.slots)
        rows = run_matmul(kept.hidden, given.down, extras, _linear(options), constraints[1])
    return routing.run_combine(rows, ids, given.weights, len(order.counts)), kept.linear


def run_backward(
    grad: Tensor,
    given: Inputs,
    ids: Tensor,
    order: Order,
    linear: Tensor,
    options: Options,
    wanted: Inputs,
) -> Inputs:
    """Each temporary is freed before the next is made, which keeps the peak low."""
    grad, experts = grad.contiguous(), len(order.counts)
    hidden, linear_grad, weights_grad = _through_activation(grad, given, order, linear, options)
    grads = dict.fromkeys(Inputs._fields)
    if wanted.down:
        grads["down"] = _weight_gradient(given.down, hidden, grad, order, gathers_input=False)
    del hidden
    if wanted.x:
        extras = Extras(rows_per_expert=order.counts, scatter=order.slots)
        rows = run_matmul(linear_grad, given.up.mT, extras, _linear(options), ())
        grads["x"] = routing.run_combine(rows, ids, None, experts)
        del rows
    if wanted.up:
        grads["up"] = _weight_gradient(given.up, given.x, linear_grad, order, gathers_input=True)
    if wanted.up_bias:
        ones = linear_grad.new_ones((ids.numel(), 1))
        grads["up_bias"] = _like(
            given.up_bias, run_weight_gradient(ones, linear_grad, order.counts)
        )
    if wanted.down_bias:
        shares = given.weights.flatten()[order.slots, None].to(grad.dtype)
        sums = run_weight_gradient(shares, grad, order.counts, order.tokens)
        grads["down_bias"] = _like(given.down_bias, sums)
    if wanted.weights:
        weights_grad = weights_grad.sum(0).view(ids.shape)
        if given.down_bias is not None:
            by_expert = grad.float() @ given.down_bias.expand(experts, -1).float().T
            chosen = by_expert.gather(1, ids.long().clamp(0, experts - 1))
            weights_grad += torch.where((ids >= 0) & (ids < experts), chosen, 0)
        grads["weights"] = weights_grad.to(given.weights.dtype)
    return Inputs(**grads)


def new_weights_like(weights: Tensor) -> Tensor:
    """In their own layout, so that accumulating the gradient needs no transposing copy."""
    return (
        weights.new_empty(weights.mT.shape).mT
        if _is_transposed(weights)
        else weights.new_empty(weights.shape)
    )


def _is_transposed(weights: Tensor) -> bool:
    return weights.stride(1) == 1


def _through_activation(
    grad: Tensor, given: Inputs, order: Order, linear: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    down, weights = given.down.mT, given.weights.contiguous()
    extras = Extras(rows_per_expert=order.counts, gather=order.tokens)
    job, pieces = _job(
        *(grad, down, extras, _linear(options), THROUGH_ACTIVATION, weights.dtype),
        stage="backward",
        activation=options.activation or "none",
        stacked_gradient=options.stacked or options.activation not in GATED,
    )
    terms = grad.new_zeros((pieces, weights.numel()), dtype=torch.float32)  # 0 for dropped slots
    out = Trained(job.new_out(grad), linear, torch.empty_like(linear), terms, order.slots, weights)
    if job.multiply:
        job.multiply(grad.get_device(), grad, down, *extras, *out)
    return out.hidden, out.linear_gradient, terms


def _job(
    a: Tensor,
    b: Tensor,
    extras: Extras,
    options: Options,
    constraints: Constraints,
    weights_dtype: torch.dtype | None = None,
    **training: Any,
) -> tuple[Job, int]:
    """With the number of pieces in which it writes a row."""

    def prepare(gpu: Gpu) -> tuple[Job, int]:
        operands = describe(a, b, extras, options, wants_tf32(a))
        # The epilogue needs the whole sum, and more registers than a tile of two parts leaves.
        ranked = decide(operands.problem, gpu, dict(constraints, split_k=1)).ranked
        plan = min((plan for plan, _ in ranked), key=has_two_parts)
        pieces = ceil_div(operands.sizes.n, plan.block_n // plan.epilogue_subtile)
        return prepare_job(operands, plan, gpu, **training), pieces

    facts = options, constraints, wants_tf32(a), weights_dtype, *training.values()
    return prepared((*signatures((a, b, *extras)), *facts), a.get_device(), prepare)


def _linear(options: Options) -> Options:
    return options._replace(activation=None, stacked=False)


def _weight_gradient(
    weights: Tensor, inputs: Tensor, grad: Tensor, order: Order, *, gathers_input: bool
) -> Tensor:
    if _is_transposed(weights):
        return run_weight_gradient(grad, inputs, order.counts, order.tokens, not gathers_input).mT
    return run_weight_gradient(inputs, grad, order.counts, order.tokens, gathers_input)


def _like(bias: Tensor, sums: Tensor) -> Tensor:
    return sums[:, 0].sum_to_size(bias.shape).to(bias.dtype)
