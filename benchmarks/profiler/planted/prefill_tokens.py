"""A GELU is tuned for each batch's number of tokens. The cure tunes it for the width alone."""

import torch
import triton
import triton.language as tl

KIND = "autotune"


@triton.jit
def bias_gelu(x, bias, out, tokens, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tokens * width
    y = tl.load(x + at, inside).to(tl.float32) + tl.load(bias + at % width)
    tl.store(out + at, y * tl.sigmoid(1.702 * y), inside)


def build(cured, scale):
    most, width = int(8192 * scale), 5120
    x, out = torch.randn(2, most, width, device="cuda", dtype=torch.float16)
    bias, batches = x[0].clone(), iter(range(100_000))
    configs = [triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 4096}, num_warps=8)]
    kernel = triton.autotune(configs, key=["width"] if cured else ["tokens", "width"])(bias_gelu)

    def step():
        tokens = most - next(batches) * 7 % (most // 2)
        launch = kernel[lambda meta: (triton.cdiv(tokens * width, meta["BLOCK"]),)]
        launch(x, bias, out, tokens, width)  # the cause

    return step
