"""Beam search over a small decoder is driven from Python. The cure is a graph."""

import torch

from benchmarks.workloads import captured

KIND = "graph"


def build(cured, scale):
    beams, words, width = 5, 1024, 256
    table, head = torch.randn(2, words, width, device="cuda") / 16
    first = torch.randn(beams, width, device="cuda")

    def step():
        state, scores, tokens = first, first.new_zeros(beams, 1), []
        for _ in range(max(int(24 * scale), 4)):
            totals = (state @ head.T).log_softmax(1) + scores
            best, at = totals.view(-1).topk(beams)
            state = (0.5 * state[at // words] + table[at % words]).tanh() * 4  # the cause
            scores = best[:, None]
            tokens.append(at)
        return torch.stack(tokens)

    return captured(step).replay if cured else step
