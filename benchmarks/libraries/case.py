"""A library's op beside the same computation in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The largest error allowed, relative to the reference's norm.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[], Sequence[Any]]  # tensors that require a gradient get theirs compared
    op: Callable[..., Any]
    reference: Callable[..., Any]


@dataclass(frozen=True)
class Comparison:
    error: float  # the worst, over outputs and gradients
    tolerance: float

    @property
    def matches(self) -> bool:
        return self.error <= self.tolerance


def leaf(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return tensor.to("cuda", dtype).requires_grad_()


def normal(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
    return leaf(torch.randn(shape) * scale, dtype)


def compare(case: Case) -> Comparison:
    """Runs both sides forward and backward. The reference works in float32."""
    torch.manual_seed(0)
    inputs = case.inputs()
    tolerance = max(_TOLERANCE.get(x.dtype, 0) for x in inputs if isinstance(x, Tensor))
    wide = [x.detach().float().requires_grad_() if _is_leaf(x) else x for x in inputs]
    expected = _forward_and_backward(case.reference, wide)
    actual = _forward_and_backward(case.op, inputs)
    errors = [
        (got.float().reshape(want.shape) - want).norm() / want.norm().clamp(min=1e-6)
        for got, want in zip(actual, expected, strict=True)
    ]
    return Comparison(torch.stack(errors).nan_to_num(torch.inf).max().item(), tolerance)


def _is_leaf(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _forward_and_backward(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    # Many of these ops write over their inputs, and over the gradients that they are given.
    result = function(*(x.clone() if isinstance(x, Tensor) else x for x in inputs))
    outputs = [result] if isinstance(result, Tensor) else [y for y in result if y is not None]
    values = [y.detach().clone() for y in outputs]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    return [*values, *torch.autograd.grad(outputs, list(filter(_is_leaf, inputs)), seeds)]
