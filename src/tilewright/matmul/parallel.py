"""The exchanges of expert parallelism. Their sizes do not depend on the routing."""

from typing import Any

import torch
from torch import Tensor, distributed


def gather_rows(rows: Tensor, group: Any) -> Tensor:
    """Every rank's rows, in the order of the ranks."""
    return _Exchange.apply(rows, group, True)


def sum_and_share_rows(rows: Tensor, group: Any) -> Tensor:
    """This rank's share of the rows, summed over all ranks."""
    return _Exchange.apply(rows, group, False)


class _Exchange(torch.autograd.Function):
    """Each of the two exchanges is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any, gathering: bool) -> Tensor:
        ctx.group, ctx.gathering = group, gathering
        # gloo moves host memory, and not every build of it stages a GPU's tensors by itself.
        sent = (rows.cpu() if distributed.get_backend(group) == "gloo" else rows).contiguous()
        count = rows.shape[0] * group.size() if gathering else rows.shape[0] // group.size()
        received = sent.new_empty((count, rows.shape[1]))
        if gathering:
            distributed.all_gather_into_tensor(received, sent, group=group)
        else:
            distributed.reduce_scatter_tensor(received, sent, group=group)
        return received.to(rows.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Exchange.apply(grad, ctx.group, not ctx.gathering), None, None
