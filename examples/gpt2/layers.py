"""Launches the kernels, and tells autograd about them."""

import torch
import triton
from backward import add_norm_backward_kernel, attention_backward_kernel
from forward import add_norm_kernel, attention_kernel

BLOCK = 32


class AddNorm(torch.autograd.Function):
    """`x + update`, and the layer norm of that. `update` may be None."""

    @staticmethod
    def forward(ctx, x, update, weight, bias, eps):
        total, normed = torch.empty_like(x), torch.empty_like(x)
        rows, width = x.shape
        ctx.sizes = eps, width, triton.next_power_of_2(width)
        add_norm_kernel[(rows,)](x, update, weight, bias, total, normed, *ctx.sizes)
        ctx.save_for_backward(total, weight)
        return total, normed

    @staticmethod
    def backward(ctx, d_total, d_normed):
        total, weight = ctx.saved_tensors
        rows, width = total.shape
        d_x, sums = torch.empty_like(total), total.new_zeros(2, width, dtype=torch.float32)
        add_norm_backward_kernel[(rows,)](
            total, weight, d_total.contiguous(), d_normed.contiguous(), d_x, sums, *ctx.sizes
        )
        d_weight, d_bias = sums.to(weight.dtype).unbind()
        return d_x, d_x if ctx.needs_input_grad[1] else None, d_weight, d_bias, None


class Attention(torch.autograd.Function):
    """Causal attention within each run of `count` rows."""

    @staticmethod
    def forward(ctx, qkv, count, heads):
        rows, width = qkv.shape[0], qkv.shape[1] // 3
        out, log_norms = qkv.new_empty(rows, width), qkv.new_empty(rows, heads, dtype=torch.float32)
        ctx.grid = triton.cdiv(count, BLOCK), heads, rows // count
        ctx.sizes = count, heads, width // heads, BLOCK
        attention_kernel[ctx.grid](qkv, out, log_norms, *ctx.sizes)
        ctx.save_for_backward(qkv, out, log_norms)
        return out

    @staticmethod
    def backward(ctx, d_out):
        qkv, out, log_norms = ctx.saved_tensors
        d_qkv = torch.empty_like(qkv)
        attention_backward_kernel[ctx.grid](
            qkv, out, log_norms, d_out.contiguous(), d_qkv, *ctx.sizes
        )
        return d_qkv, None, None
