"""The tuning key is the number of points, new in each sweep. The cure rounds it to a power of 2."""

import torch
import triton
import triton.language as tl

KIND = "autotune"


@triton.autotune([triton.Config({"BLOCK": block}) for block in (512, 1024, 2048)], key=["size"])
@triton.jit
def voxelise(xs, ys, zs, codes, n, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.clamp(tl.load(xs + at, at < n, 0.0) * 10 + 512, 0.0, 1023.0).to(tl.int32)
    y = tl.clamp(tl.load(ys + at, at < n, 0.0) * 10 + 512, 0.0, 1023.0).to(tl.int32)
    z = tl.clamp(tl.load(zs + at, at < n, 0.0) * 5 + 128, 0.0, 255.0).to(tl.int32)
    tl.store(codes + at, (z << 20) | (y << 10) | x, at < n)


def build(cured, scale):
    most = int(2**24 * scale)
    xs, ys, zs = 15 * torch.randn(3, most, device="cuda")
    codes, sweep = torch.empty(most, device="cuda", dtype=torch.int32), 0

    def step():
        nonlocal sweep
        sweep += 1
        n = most - 16 * (sweep * 389 % 8191)
        size = triton.next_power_of_2(n) if cured else n

        def grid(meta):
            return (triton.cdiv(n, meta["BLOCK"]),)

        voxelise[grid](xs, ys, zs, codes, n, size)  # the cause
        return codes[:n]

    return step
