"""The host reads each tensor's norm to clip it. The cure clamps the factor on the GPU."""

import torch

KIND = "host-wait"


def build(cured, scale):
    gradients = torch.rand(24, int(6e6 * scale), device="cuda").unbind()

    def step():
        for gradient in gradients:
            norm = gradient.norm()
            factor = norm.clamp_(max=1) if cured else min(norm.item(), 1)  # the cause
            gradient.mul_(factor)

    return step
