"""Attention with heads of 256 keeps the tiles of smaller heads. The cure has half the rows."""

import torch

from benchmarks.profiler.planted.deep_pipeline import attend

KIND = "spill"


def build(cured, scale):
    heads, length, rows = int(32 * scale), 2048, 64 if cured else 128
    q, k, v, out = torch.randn(4, heads, length, 256, device="cuda", dtype=torch.bfloat16)
    launch = attend[length // rows, heads]
    return lambda: launch(q, k, v, out, length, rows, 32, 256, num_stages=2)  # the cause
