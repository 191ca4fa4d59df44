"""A deep network of tiny layers, bound by torch's host code. The cure is a graph."""

import torch
from torch import nn

from benchmarks.workloads import captured

KIND = "graph"


def build(cured, scale):
    layers = (kind for _ in range(40) for kind in (nn.Linear(64, 64), nn.Tanh()))
    net, x = nn.Sequential(*layers).cuda(), torch.ones(8, 64, device="cuda")

    @torch.no_grad()
    def step():
        return net(x)  # the cause

    return captured(step).replay if cured else step
