"""Torch's dispatch modes, and the state that decides where an op goes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from tilewright.compat.torch.dynamo import never_traced

OpHandler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

ITEM = torch.ops.aten._local_scalar_dense.default
FOREACH_ADDS = torch.ops.aten._foreach_add_.Tensor, torch.ops.aten._foreach_add_.Scalar
FOREACH_NORM = torch.ops.aten._foreach_norm.Scalar
UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
backward_pass = torch._C._current_graph_task_id  # -1 outside any
mode_count = torch._C._len_torch_dispatch_stack  # without those whose handlers are running
is_any_autocast_on = torch._C._is_any_autocast_enabled
in_functorch_transform = torch._C._are_functorch_transforms_active


class InterceptedOps(TorchDispatchMode):
    """Under this, `handler(op, args, kwargs)` gives the result of each ATen op."""

    def __init__(self, handler: OpHandler) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import Dynamo, which takes a second

    @never_traced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(op, args, kwargs or {})


class _AllOps(InterceptedOps):
    supports_higher_order_operators = True  # such as `torch.cond`, which a mode refuses by default


def intercepting_all_ops(handler: OpHandler) -> contextlib.AbstractContextManager[object]:
    """Autograd hands the mode on to a backward pass, which then needs no second one."""
    is_active = isinstance(_get_current_dispatch_mode(), _AllOps)
    return contextlib.nullcontext() if is_active else _AllOps(handler)


def is_only_mode() -> bool:
    """Whether an op would go to the mode of `intercepting_all_ops`, and to no other."""
    return mode_count() == 1 and type(torch._C._get_dispatch_stack_at(0)) is _AllOps


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
