"""Keys are written to a cache whose tokens are its last dimension. The cure has them first."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def write_keys(keys, cache, token_stride, feature_stride, WIDTH: tl.constexpr):
    token, at = tl.program_id(0), tl.arange(0, WIDTH)
    row = tl.load(keys + token * WIDTH + at)
    tl.store(cache + token * token_stride + at * feature_stride, row)  # the cause


def build(cured, scale):
    keys = torch.rand(int(20_000 * scale), 1024, device="cuda", dtype=torch.bfloat16)
    cache = keys.clone() if cured else keys.T.contiguous().T
    return lambda: write_keys[(len(keys),)](keys, cache, *cache.stride(), WIDTH=1024)
