"""What a torch op's schema says of its arguments."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

_SHAPES_ALONE = ("empty", "new_empty", "new_zeros", "new_ones", "new_full", "sym_", "_unsafe_view")


@dataclass(frozen=True)
class Schema:
    name: str  # with its namespace: "aten::add_"
    arguments: tuple[str, ...]
    written: frozenset[str]
    resized: frozenset[str]  # may be given another shape, or a larger storage
    aliases: bool  # its result is, or is a view of, an argument
    touches_data: bool
    trusted: bool  # it touches only its arguments' elements, and leaves their layouts alone


@functools.cache
def schema_of(op: Any) -> Schema:
    if not isinstance(op, torch._ops.OpOverload):
        return Schema(op.name(), (), frozenset(), frozenset(), False, True, trusted=False)
    schema = op._schema
    name = schema.name.partition("::")[2]
    written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    reshapes = torch.Tag.inplace_view in op.tags or name.startswith(("resize", "set_"))
    trusted = op.namespace == "aten" and not reshapes
    blind = trusted and not written and _looks_only_at_shapes(op, name)
    if "_norm" in name:  # their schemas do not own up to it
        written |= {"running_mean", "running_var"}
    return Schema(
        schema.name,
        arguments=tuple(argument.name for argument in schema.arguments),
        written=frozenset(written),
        resized=frozenset(argument.name for argument in schema.arguments if argument.is_out),
        aliases=any(result.alias_info for result in schema.returns),
        touches_data=not blind and op.namespace != "profiler",
        trusted=trusted,
    )


def _looks_only_at_shapes(op: Any, name: str) -> bool:
    if op.is_view:  # a composite one, such as `reshape`, may copy
        return not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return name.startswith(_SHAPES_ALONE) or name.endswith("_like")
