"""A recurrent cell, stepped from Python. The cure is a graph."""

import torch

from benchmarks.workloads import captured

KIND = "graph"


def build(cured, scale):
    inputs, weights = torch.randn(2, 128, 128, device="cuda")

    def step():
        state = inputs[:16]
        for x in inputs[:48]:
            state = torch.tanh(state @ weights + x) * torch.sigmoid(state)  # the cause

    return captured(step).replay if cured else step
