"""Each half-precision block asks if it overflowed before it clamps. The cure always clamps."""

import torch

KIND = "host-wait"


def build(cured, scale):
    layers, width = max(int(24 * scale), 4), 512
    weights = list(torch.randn(layers, width, width, device="cuda", dtype=torch.float16) / 64)
    tokens = torch.randn(2048, width, device="cuda", dtype=torch.float16)

    def step():
        hidden = tokens
        for weight in weights:
            hidden = torch.addmm(hidden, hidden.relu(), weight)
            if cured or hidden.isinf().any():  # the cause
                hidden = hidden.clamp(-64504, 64504)
        return hidden

    return step
