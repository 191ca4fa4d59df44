"""A seven-point stencil's lanes run along the slowest axis. The cure takes the fastest."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def diffuse(u, out, lane_stride, row_stride, plane_stride, N: tl.constexpr):
    lane, row, plane = tl.arange(0, N), tl.program_id(0), tl.program_id(1)
    at = lane * lane_stride + row * row_stride + plane * plane_stride
    total = tl.zeros((N,), tl.float32)
    for k in tl.static_range(7):
        shift = (-N * N, -N, -1, 0, 1, N, N * N)[k]
        total += tl.load(u + N * N + at + shift) * (0.4 if k == 3 else 0.1)  # the cause
    tl.store(out + (plane * tl.num_programs(0) + row) * N + lane, total)


def build(cured, scale):
    n = 256 if scale >= 1 else 128
    u, out = torch.rand(n + 2, n, n, device="cuda"), torch.empty(n, n, n, device="cuda")
    strides = (1, n, n * n) if cured else (n * n, n, 1)
    field = out if cured else out.permute(2, 1, 0)

    def step():
        diffuse[n, n](u, out, *strides, n)
        return field

    return step
