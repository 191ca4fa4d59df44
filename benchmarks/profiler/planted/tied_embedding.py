"""Embeddings are looked up in a head's transposed weights. The cure has a row for each word."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def embed(ids, table, positions, out, word_stride, feature_stride, WIDTH: tl.constexpr):
    token, at = tl.program_id(0), tl.arange(0, WIDTH)
    row = tl.load(table + tl.load(ids + token) * word_stride + at * feature_stride)  # the cause
    place = tl.load(positions + token % 1024 * WIDTH + at)
    tl.store(out + token * WIDTH + at, row + place)


def build(cured, scale):
    words, width = int(32000 * scale), 2048
    head = torch.randn(width, words, device="cuda", dtype=torch.float16)
    table = head.T.contiguous() if cured else head.T
    ids = torch.randint(words, (int(12288 * scale),), device="cuda")
    positions, out = head.new_empty(1024, width).normal_(), head.new_empty(len(ids), width)
    return lambda: embed[(len(ids),)](ids, table, positions, out, *table.stride(), width)
