"""A per-channel scale is applied to an image whose channels are last. The cure has them first."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def scale_planes(x, scales, out, pixels, plane_stride, pixel_stride, BLOCK: tl.constexpr):
    plane, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + plane * plane_stride + at * pixel_stride)  # the cause
    tl.store(out + plane * pixels + at, values * tl.load(scales + plane))


def build(cured, scale):
    planes, pixels = 24, int(2**21 * scale)
    out, scales = torch.rand(planes, pixels, device="cuda"), torch.rand(planes, device="cuda")
    x = out.clone() if cured else out.T.contiguous().T
    return lambda: scale_planes[pixels // 1024, planes](x, scales, out, pixels, *x.stride(), 1024)
