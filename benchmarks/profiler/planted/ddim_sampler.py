"""A small diffusion policy is denoised in 20 steps from Python. The cure is a graph."""

import torch

from benchmarks.workloads import captured

KIND = "graph"


def build(cured, scale):
    nn, steps = torch.nn, max(int(20 * scale), 4)
    layers = nn.Linear(112, 256), nn.Mish(), nn.Linear(256, 256), nn.Mish(), nn.Linear(256, 112)
    denoiser = nn.Sequential(*layers).cuda().requires_grad_(False)
    noise, times = torch.randn(8, 112, device="cuda"), torch.randn(steps, 112, device="cuda")
    alphas = [0.1 + 0.89 * t / steps for t in range(steps + 1)]

    def step():
        x = noise
        for t in range(steps):
            ratio = (alphas[t + 1] / alphas[t]) ** 0.5
            weight = (1 - alphas[t + 1]) ** 0.5 - ratio * (1 - alphas[t]) ** 0.5
            x = ratio * x + weight * denoiser(x + times[t])  # the cause
        return x

    return captured(step).replay if cured else step
