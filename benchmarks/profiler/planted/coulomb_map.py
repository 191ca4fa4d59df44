"""A potential map is cut into 136 equal tiles, for 132 SMs. The cure has smaller ones."""

import torch
import triton
import triton.language as tl

KIND = "ragged-wave"


@triton.jit
def potential(atoms, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y, z = (at % 64) * 0.5, (at // 64 % 64) * 0.5, (at // 4096) * 0.5
    total = tl.zeros((BLOCK,), tl.float32)
    for i in tl.range(0, count, loop_unroll_factor=4):
        dx, dy = x - tl.load(atoms + 4 * i), y - tl.load(atoms + 4 * i + 1)
        dz, charge = z - tl.load(atoms + 4 * i + 2), tl.load(atoms + 4 * i + 3)
        total += charge * tl.rsqrt(dx * dx + dy * dy + dz * dz + 0.01)
    tl.store(out + at, total)


def build(cured, scale):
    atoms = 32 * torch.rand(int(2048 * scale), 4, device="cuda")
    out = atoms.new_empty(272, 64, 64)
    block, warps = (1024, 2) if cured else (8192, 16)
    launch = potential[(out.numel() // block,)]
    return lambda: launch(atoms, out, len(atoms), block, num_warps=warps)  # the cause
