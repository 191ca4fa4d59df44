"""Each step of decoding copies its tokens to the host. The cure copies them all at the end."""

import torch

KIND = "host-wait"


def build(cured, scale):
    x = torch.randn(32, 2048, device="cuda", dtype=torch.bfloat16)
    head = x.new_empty(2048, int(32000 * scale)).normal_()

    def step():
        tokens = []
        for _ in range(16):
            chosen = (x @ head).argmax(1)
            tokens.append(chosen if cured else chosen.cpu())  # the cause
        return torch.stack(tokens).cpu()

    return step
