"""Voltages are recorded neuron by neuron, a tick at a time. The cure records them tick-major."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def integrate(currents, trace, n, ticks, neuron_stride, tick_stride, BLOCK: tl.constexpr):
    neurons = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    voltage = tl.zeros((BLOCK,), tl.float32)
    for tick in range(ticks):
        voltage = 0.9 * voltage + tl.load(currents + tick * n + neurons)
        tl.store(trace + neurons * neuron_stride + tick * tick_stride, voltage)  # the cause
        voltage = tl.where(voltage > 1.0, 0.0, voltage)


def build(cured, scale):
    n, ticks = int(2048 * scale) * 512, 48
    currents = 0.3 * torch.rand(ticks, n, device="cuda")
    trace = currents.new_empty(ticks, n).T if cured else currents.new_empty(n, ticks)

    def step():
        integrate[(n // 512,)](currents, trace, n, ticks, *trace.stride(), 512)
        return trace

    return step
