"""Ops whose CUDA form does more than their CPU form, written in terms of other ops.

They run on device tensors, so marks, graphs and generators need no special care here.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Attention with more scores than this goes block by block, so that it fits in memory.
_MOST_SCORES = 1 << 24
_SCALE_BLOCK = 128
_LONG_ROW = 1024

_libraries: list[torch.library.Library] = []  # a library's kernels go when it does


def install() -> None:
    kernels: dict[str, Callable[..., Any]] = {"native_dropout": _dropout, "histc": _histc}
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        kernels[f"{name}.dtype"] = functools.partial(_matmul_to, getattr(aten, name))
        kernels[f"{name}.dtype_out"] = _with_out(kernels[f"{name}.dtype"])
    for name, kernel in (("_int_mm", _int_mm), ("_scaled_mm", _scaled_mm)):
        kernels[name], kernels[f"{name}.out"] = kernel, _with_out(kernel)
    kernels |= {"sqrt": _sqrt, "sqrt_": lambda x: x.copy_(_sqrt(x)), "sqrt.out": _with_out(_sqrt)}
    kernels |= {"_foreach_sqrt": _each(aten.sqrt), "_foreach_sqrt_": _each(aten.sqrt_)}
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        if hasattr(aten, name):
            kernels[name] = kernels[f"{name}.Tensor"] = lambda *arguments: False
    # Autograd sees the parts of these.
    composites: dict[str, Callable[..., Any]] = {
        "scaled_dot_product_attention": _attention,
        "softmax.int": functools.partial(_softmax, aten._softmax.default),
        "log_softmax.int": functools.partial(_softmax, aten._log_softmax.default),
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
    }
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # about overriding kernels
        for name, kernel in (kernels | composites).items():
            library.impl(name, kernel, "CUDA")
        for name, kernel in composites.items():
            library.impl(name, kernel, "AutogradCUDA")


def _with_out(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        result = kernel(*args, **kwargs)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return run


def _each(op: Any) -> Callable[[list[Tensor]], list[Tensor] | None]:
    def run(tensors: list[Tensor]) -> list[Tensor] | None:
        results = [op(tensor) for tensor in tensors]
        return None if op.__name__.endswith("_") else results

    return run


def _sqrt(x: Tensor) -> Tensor:
    """A GPU rounds it correctly. The CPU's kernel is off by one bit now and then."""
    dtype = torch.result_type(x, 1.0)
    return x.to(torch.promote_types(dtype, torch.float64)).pow(0.5).to(dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU kernel would draw from the CPU's generator."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """CUDA also takes integers, which is how routers count the tokens of each expert."""
    values = x if x.is_floating_point() else x.double()
    return aten.histc.out(values, bins, low, high, out=values.new_empty(0)).to(x.dtype)


def _matmul_to(op: Callable[..., Tensor], *args: Any, **scalars: Any) -> Tensor:
    *tensors, out_dtype = args
    a, b = tensors[-2:]
    if a.dtype != b.dtype:
        raise RuntimeError("input dtypes must be the same")
    if out_dtype != a.dtype and not (out_dtype == torch.float32 and a.itemsize == 2):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return op(*(tensor.to(out_dtype) for tensor in tensors), **scalars)


def _int_mm(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        raise RuntimeError(f"Expected int8 operands but got {a.dtype} and {b.dtype}")
    # Doubles hold these sums exactly, and have a fast matmul on every CPU.
    return torch.mm(a.double(), b.double()).long().int()


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_a.dtype != torch.float32 or scale_b.dtype != torch.float32:
        raise NotImplementedError(
            f"tilewright's virtual GPU has _scaled_mm only with float32 scales, not {scale_a.dtype}"
        )
    result = torch.mm(_scaled(a, scale_a), _scaled(b, scale_b))
    if bias is not None:
        result = result + bias
    out_dtype = out_dtype or a.dtype
    if out_dtype.itemsize == 1:  # cuBLAS scales and saturates only an fp8 result
        limit = torch.finfo(out_dtype).max
        result = (result if scale_result is None else result * scale_result).clamp(-limit, limit)
    return result.to(out_dtype)


def _scaled(matrix: Tensor, scale: Tensor) -> Tensor:
    """`matrix` in fp32, times its scales: one in all, or one a row, a column or a block."""
    if scale.numel() == 1:
        return matrix.float() * scale.reshape(())
    if scale.dim() != 2:
        raise RuntimeError(f"Invalid scaling configuration: a scale of shape {list(scale.shape)}")
    for dim, size in enumerate(matrix.shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(_SCALE_BLOCK, dim).narrow(dim, 0, size)
    return matrix.float() * scale


def _softmax(
    op: Callable[..., Tensor], x: Tensor, dim: int, dtype: torch.dtype | None = None
) -> Tensor:
    """On CUDA, torch would ask the kernel to widen fp16 itself, which the CPU's cannot."""
    x = x.to(dtype or x.dtype)
    if type(x) is Tensor and x.dtype == torch.float64 and x.numel() > _LONG_ROW:
        # Tests take float64 for the truth, but the CPU's kernel sums a row in order, and drops the
        # small terms that follow a large one. `sum` adds as a tree, like a GPU.
        shifted = x - x.detach().amax(dim, keepdim=True)
        powers = shifted.exp()
        total = powers.sum(dim, keepdim=True)
        return powers / total if op is aten._softmax.default else shifted - total.log()
    return op(x, dim, False)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """On CUDA, torch would ask the real card which fused kernel to use."""
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is None and dropout_p == 0 and _suits_blocked_attention(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        result, _ = aten._scaled_dot_product_flash_attention_for_cpu(
            *(x.to(wide).contiguous() for x in (q, k, v)), 0.0, is_causal, scale=scale
        )
        return result.to(q.dtype).contiguous()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -torch.inf)
    result, _ = aten._scaled_dot_product_attention_math(
        q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return result


def _suits_blocked_attention(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        type(q) is Tensor  # not while it is traced
        and q.dim() == 4
        and k.shape == v.shape
        and (*q.shape[:2], q.shape[3]) == (*k.shape[:2], k.shape[-1])
        and q.shape[:3].numel() * k.shape[2] > _MOST_SCORES
    )


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_keep + hidden_keep).sigmoid() * (hidden - new), new
