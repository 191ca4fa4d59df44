"""Makes new tensors of a known shape without the cost of torch's dispatcher."""

import math
from collections.abc import Callable, Sequence

import torch
from torch._C._dynamo import guards

from tilewright.compat import virtual_gpu
from tilewright.compat.torch.streams import current_device

Allocator = Callable[[torch.Tensor], torch.Tensor]


def fast_allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Allocator | None:
    """Stands for `like.new_empty(shape, dtype=dtype)`. None without a real GPU."""
    if not virtual_gpu.real_gpu_in_use():
        return None
    strides = tuple(math.prod(max(n, 1) for n in shape[at + 1 :]) for at in range(len(shape)))

    def new(like: torch.Tensor) -> torch.Tensor:
        if torch._C._len_torch_dispatch_stack() or like.get_device() != current_device():
            return like.new_empty(shape, dtype=dtype)
        return guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined]

    return new


def new_tensors(
    shapes: Sequence[tuple[int, ...]],
    strides: Sequence[tuple[int, ...]],
    dtypes: Sequence[torch.dtype],
) -> list[torch.Tensor]:
    """On the current GPU, under no dispatch mode."""
    if virtual_gpu.installed() or torch.are_deterministic_algorithms_enabled():
        layouts = zip(shapes, strides, dtypes, strict=True)
        return [torch.empty_strided(*each, dtype=dtype, device="cuda") for *each, dtype in layouts]
    return list(map(guards._empty_strided_cuda, shapes, strides, dtypes))  # type: ignore[attr-defined]
