"""A softmax with a bug that its own test misses. Run it with `tilewright check`.

The load has no mask, so the last row reads past the end of `x`. `tl.where` hides the stray values
and the result is right, until the day that `x` ends at the end of a page.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x, out, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + cols
    row = tl.load(x + at)
    row = tl.where(cols < width, row, float("-inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), mask=cols < width)


x = torch.randn(8, 1000, device="cuda")
out = torch.empty_like(x)
softmax_kernel[(8,)](x, out, 1000, BLOCK=1024)
torch.testing.assert_close(out, x.softmax(1))
print("the result matches torch")
