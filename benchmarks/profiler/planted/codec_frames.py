"""A streaming audio codec quantises a few frames in 32 stages. The cure is a graph."""

import torch

from benchmarks.workloads import captured

KIND = "graph"


def build(cured, scale):
    books = torch.randn(max(int(32 * scale), 6), 1024, 128, device="cuda") / 8
    stages = [(book, book.T, book.square().sum(1)) for book in books]
    frames = torch.randn(8, 128, device="cuda")

    def step():
        rest, codes = frames, []
        for book, columns, norms in stages:
            code = (norms - 2 * (rest @ columns)).argmin(1)  # the cause
            rest = rest - book.index_select(0, code)
            codes.append(code)
        return torch.stack(codes)

    return captured(step).replay if cured else step
