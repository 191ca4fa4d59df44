"""A detector's box loss picks its positive anchors with a mask. The cure multiplies by the mask."""

import torch

KIND = "host-wait"


def build(cured, scale):
    anchors = int(196608 * scale)
    features = torch.randn(anchors, 512, device="cuda", dtype=torch.float16)
    heads = (features.new_empty(10, 512, 8).normal_() / 23).unbind()
    targets, overlaps = features.new_empty(anchors, 8).normal_(), torch.rand(anchors, device="cuda")

    def step():
        total = 0
        for stage, head in enumerate(heads):
            positive = overlaps > 0.5 + 0.04 * stage
            count = positive.sum().clamp(min=1)
            errors = (features @ head - targets).abs().sum(1, dtype=torch.float32)
            errors = errors * positive if cured else errors[positive]  # the cause
            total = total + 0.9**stage * errors.sum() / count
        return total

    return step
