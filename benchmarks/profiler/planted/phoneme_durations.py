"""Phonemes are repeated to a length that torch must read back. The cure tells it the length."""

import torch

KIND = "host-wait"


def build(cured, scale):
    utterances = []
    for i in range(max(int(32 * scale), 4)):
        durations = torch.randint(2, 12, (90 + 3 * i,))
        phonemes = torch.randn(len(durations), 384, device="cuda", dtype=torch.bfloat16)
        utterances.append((phonemes, durations.cuda(), int(durations.sum())))

    def step():
        frames = []
        for phonemes, durations, length in utterances:
            size = length if cured else None
            frames.append(phonemes.repeat_interleave(durations, 0, output_size=size))  # the cause
        return torch.cat(frames)

    return step
