"""Frames are sliced by offsets that live on the GPU. The cure keeps the offsets in a list."""

import torch

KIND = "host-wait"


def build(cured, scale):
    speakers, width = 28, 512
    lengths = [int((8192 + 512 * (i % 7)) * scale) for i in range(speakers)]
    offsets = torch.tensor([0, *lengths], device="cuda").cumsum(0)
    frames = torch.randn(sum(lengths), width, device="cuda", dtype=torch.bfloat16)
    scatter = frames.new_empty(speakers, width, width)
    if cured:
        offsets = offsets.tolist()

    def step():
        for i in range(speakers):
            spoken = frames[offsets[i] : offsets[i + 1]]  # the cause
            torch.mm(spoken.T, spoken, out=scatter[i])
        return scatter

    return step
