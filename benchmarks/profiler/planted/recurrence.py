"""A recurrent cell, stepped from Python. The cure is a graph."""

import torch

KIND = "graph"


def build(cured, scale):
    inputs, weights = torch.randn(2, 128, 128, device="cuda")

    def step():
        state = inputs[:16]
        for x in inputs[:48]:
            state = torch.tanh(state @ weights + x) * torch.sigmoid(state)  # the cause

    if not cured:
        return step
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.step = step  # which keeps its tensors alive
    return graph.replay
