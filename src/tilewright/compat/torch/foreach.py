"""Finds the op of a call such as `torch._foreach_add_(xs, 1)`, without torch's dispatcher.

On its way to a dispatch mode a list is copied and searched several times, which takes longer than
to defer the op.
"""

import functools
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewright.compat.torch.dispatch import in_functorch_transform, is_only_mode

_KINDS = {
    **dict.fromkeys((int, float), "number"),
    **dict.fromkeys((torch.Tensor, torch.nn.Parameter), "Tensor"),
}


def functions() -> list[Any]:
    found = (value for name, value in vars(torch).items() if name.startswith("_foreach_"))
    return [each for each in found if type(each) is BuiltinFunctionType]


def op_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """None unless the call would reach our mode as it is, with nothing else to see it."""
    if (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or in_functorch_transform()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or not is_only_mode()
    ):
        return None
    kinds = map(_kind_of, (*args, *kwargs.values()))
    return _overload(function.__name__, tuple(kwargs), *kinds)


def _kind_of(value: Any) -> str | None:
    """As a schema spells it. Only torch can tell whether a lone tensor is taken for a number."""
    if type(value) in (list, tuple):
        return f"List[{_KINDS.get(type(value[0]))}]" if value else None
    return "number" if type(value) in (int, float) else None


@functools.lru_cache(maxsize=1024)
def _overload(name: str, keywords: tuple[str, ...], *kinds: str | None) -> Any:
    packet, positional = getattr(torch.ops.aten, name, None), len(kinds) - len(keywords)

    def takes_them(op: Any) -> bool:
        declared = {each.name: each for each in op._schema.arguments}
        names = [
            *[n for n, each in declared.items() if not each.kwarg_only][:positional],
            *keywords,
        ]
        found = {n: str(declared[n].type) for n in names if n in declared}
        rest = (each for n, each in declared.items() if n not in found)
        return tuple(found.values()) == kinds and all(each.has_default_value() for each in rest)

    ops = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    fitting = list(filter(takes_them, ops))
    return fitting[0] if len(fitting) == 1 else None
