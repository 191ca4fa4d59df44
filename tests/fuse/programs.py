"""Seeded random programs over overlapping views of a few buffers."""

import random

import torch
import triton

from tests.fuse.kernels import affine, axpy, row_sums

_BUFFERS, _LENGTH = 3, 1024


def buffers(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(_LENGTH, generator=generator).cuda() for _ in range(_BUFFERS)]


def run(seed, memory, steps=30, reads_numbers=True, moved=(None, 0), gain=1.0):
    """Changes `memory`, and returns the tensors and numbers that it computed on the way.

    `moved` names a step, and how far its views are shifted. `gain` multiplies every scalar.
    """
    rng, seen = random.Random(seed), []

    def views(*sizes):
        """They never overlap each other, as that would be a race within one launch."""
        places = rng.sample(range(_BUFFERS), len(sizes))
        shift = moved[1] * (step == moved[0])
        starts = (rng.choice([0, 0, 64, 128, 256, rng.randrange(512)]) + shift for _ in sizes)
        return [memory[b][at : at + n] for b, at, n in zip(places, starts, sizes, strict=True)]

    for step in range(steps):  # noqa: B007 (`views` reads it)
        n, scalar = rng.choice([1, 64, 64, 64, 100, 128]), gain * rng.uniform(-1, 1)
        x, y = views(n, n)
        match rng.randrange(12):
            case 0 | 1 | 2:
                axpy[(triton.cdiv(n, 64),)](x, y, scalar, n)
            case 3 | 4:
                x, y = views(2 * n, n)
                affine[(triton.cdiv(n, 32),)](
                    x[::2], y, scalar, n, 2, 32, num_warps=rng.choice([1, 4])
                )
            case 5:
                row_sums[(2,)](*views(256, 2), 128, 128)
            case 6:
                y.mul_(scalar).add_(x)
            case 7:
                axpy[(triton.cdiv(n, 64),)](x * scalar, y, 0.5, n)
            case 8:
                seen.append(x - y)
            case 9:
                y.copy_(x.flip(0))
            case 10:
                y[::2].neg_()
            case _:
                reads = rng.random() < 0.3 and reads_numbers
                seen.append(x.max().item() if reads else x.sort().values)
    return seen


def flattened(memory, seen):
    return torch.cat([torch.as_tensor(part, device="cuda").flatten() for part in (*memory, *seen)])
