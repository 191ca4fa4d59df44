"""Programmatic dependent launch: a kernel is set up while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Must come before any access to memory, since earlier kernels may still be running."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def admit_next_kernel(OVERLAP: tl.constexpr):
    """Lets the next kernel start, as far as its own `await_inputs`."""
    if OVERLAP:
        gdc_launch_dependents()
