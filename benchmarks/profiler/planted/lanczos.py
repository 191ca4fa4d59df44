"""Lanczos takes each diagonal entry as a Python float. The cure leaves it on the GPU."""

import torch

KIND = "host-wait"


def build(cured, scale):
    n = int(8192 * scale)
    matrix = torch.randn(n, n, device="cuda") / n**0.5
    matrix, start = matrix + matrix.T, torch.randn(n, device="cuda")

    def step():
        v, previous, beta, diagonal = start / start.norm(), torch.zeros_like(start), 0.0, []
        basis = start.new_zeros(17, n)
        for j in range(16):
            w = matrix @ v
            alpha = w.dot(v) if cured else float(w.dot(v))  # the cause
            w = w - alpha * v - beta * previous
            w = w - (basis @ w) @ basis
            beta = w.norm()
            previous, v = v, w / beta
            basis[j] = previous
            diagonal.append(alpha)
        return diagonal

    return step
