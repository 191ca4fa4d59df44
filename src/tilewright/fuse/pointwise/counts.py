"""Advances an optimizer's counts of steps, which are on the host, at less than an op for each."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.compat.fast.layouts import add_to_scalars
from tilewright.compat.torch.dispatch import FOREACH_ADDS


def advanced(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the op adds 1 to each of a list of scalars on the CPU, and that has been done."""
    if op not in FOREACH_ADDS or not args[0] or kwargs.get("alpha", 1) != 1:
        return False
    counts, step, source = list(args[0]), args[1], 0
    if type(step) is torch.Tensor and step.is_cpu and not step.dim():
        step, source = step.item(), step.data_ptr()
    return type(step) in (int, float) and step == 1 and add_to_scalars(counts, 1, source)
