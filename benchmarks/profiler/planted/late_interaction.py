"""A reranker has a program for each of 150 queries. The cure splits the documents seven ways."""

import torch
import triton
import triton.language as tl

KIND = "ragged-wave"


@triton.jit
def max_sim(queries, documents, scores, n, Q: tl.constexpr, T: tl.constexpr, D: tl.constexpr):
    query, d = tl.program_id(0), tl.arange(0, D)
    mine = tl.load(queries + (query * Q + tl.arange(0, Q))[:, None] * D + d)
    for document in range(tl.program_id(1), n, tl.num_programs(1)):
        theirs = tl.load(documents + (document * T + tl.arange(0, T))[:, None] * D + d)
        tl.store(scores + query * n + document, tl.sum(tl.max(tl.dot(mine, theirs.T), 1)))


def build(cured, scale):
    count, n = 150, int(280 * scale)
    queries = torch.randn(count, 128, 128, device="cuda", dtype=torch.float16)
    documents = torch.randn(n, 256, 128, device="cuda", dtype=torch.float16)
    scores, launch = torch.empty(count, n, device="cuda"), max_sim[count, 7 if cured else 1]
    return lambda: launch(queries, documents, scores, n, 128, 256, 128, num_warps=8)  # the cause
