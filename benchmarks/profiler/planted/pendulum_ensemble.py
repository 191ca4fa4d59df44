"""Each lane writes the history of its own pendulum into a row. The cure puts time first."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def swing(angles, history, member_stride, time_stride, steps, BLOCK: tl.constexpr):
    members = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    angle, speed = tl.load(angles + members), tl.zeros((BLOCK,), tl.float32)
    for t in range(steps):
        speed -= 0.05 * (angle - angle * angle * angle / 6)
        angle += 0.05 * speed
        tl.store(history + members * member_stride + t * time_stride, angle)  # the cause


def build(cured, scale):
    members, steps = int(2**19 * scale), 100
    angles = torch.rand(members, device="cuda")
    history = angles.new_empty(steps, members).T if cured else angles.new_empty(members, steps)
    return lambda: swing[(members // 512,)](angles, history, *history.stride(), steps, 512)
