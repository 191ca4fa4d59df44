"""A filter's lanes read every 32nd sample of a signal. The cure keeps each phase in a row."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def decimate(signal, taps, out, per_frame, per_phase, BLOCK: tl.constexpr):
    frames = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for phase in range(32):
        samples = tl.load(signal + frames * per_frame + phase * per_phase)  # the cause
        total += samples * tl.load(taps + phase)
    tl.store(out + frames, total)


def build(cured, scale):
    frames = int(3 * 2**20 * scale)
    signal = torch.randn(frames, 32, device="cuda")
    if cured:
        signal = signal.T.contiguous().T
    taps, out = torch.rand(32, device="cuda"), signal.new_empty(frames)
    return lambda: decimate[(frames // 512,)](signal, taps, out, *signal.stride(), 512)
