"""Recognises a pointwise torch op, or a `_foreach_` op, that can be deferred and fused."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright.compat.fast.layouts import PLAIN, have_same_layout, is_dense
from tilewright.compat.torch.schemas import schema_of
from tilewright.fuse.pointwise.calibrate import Kind, Kinds, Match, calibrate
from tilewright.fuse.pointwise.chain import BLOCK, ELEMENT_TYPES
from tilewright.fuse.pointwise.formulas import OPERANDS, RULES, Rule, operands_of
from tilewright.fuse.work import MAX_PROGRAMS

_NUMBER = Kind("number")
# Arguments that are no operands, and the values with which an op can be fused.
_SETTINGS = {
    "non_blocking": (False, True),
    "memory_format": (torch.preserve_format,),
    "approximate": ("none",),
    "layout": (torch.strided,),
    "pin_memory": (False,),
    "dtype": tuple(ELEMENT_TYPES),
    "rounding_mode": (),
    "device": (),
}

_matches: dict[Hashable, dict[Kinds, Match] | None] = {}


@dataclass(frozen=True)
class Shape:
    """How an op takes its arguments."""

    name: str
    rule: str
    in_place: bool
    listed: bool  # a `_foreach_` op
    arguments: tuple[str, ...]
    operands: tuple[str, ...]


Items = list[tuple[Match, list[Any]]]  # with the operands, in which a scalar is a float


@functools.cache
def shape_of(op: Any) -> Shape | None:
    schema = schema_of(op)
    name = schema.name.removeprefix("aten::")
    base = name.removeprefix("_foreach_").removesuffix("_")
    if (base not in RULES and base != "pow") or schema.resized:
        return None
    operands = tuple(argument for argument in schema.arguments if argument not in _SETTINGS)
    if base == "pow":  # its exponent must be 2
        base, operands = "square", operands[:1]
    listed = name.startswith("_foreach_")
    return Shape(name, base, name.endswith("_"), listed, schema.arguments, operands)


def recognise(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: int
) -> Items | str | None:
    """None if the op is not of this kind, and the reason if it is but cannot be fused.

    The `device` is -1 where an export with no GPU lets the CPU stand in for one.
    """
    shape = shape_of(op)
    if shape is None:
        return None
    given = dict(zip(shape.arguments, args, strict=False), **kwargs)
    first = given[shape.operands[0]]
    like = first[0] if isinstance(first, list | tuple) and first else first
    if not isinstance(like, Tensor) or like.get_device() != device or torch.version.hip:
        return None
    for name, value in given.items():
        allowed = (like.device,) if name == "device" else _SETTINGS.get(name)
        if allowed is not None and value is not None and value not in allowed:
            return None if name == "device" else f"it has {name}={value}"
    exponent, operands = given.get("exponent", 2), shape.operands
    if type(exponent) not in (int, float) or exponent != 2:
        return "only a square can be fused"

    columns = [given.get(name) for name in operands]
    count = len(first) if shape.listed else 1
    if any(isinstance(column, list | tuple) and len(column) != count for column in columns):
        return "its lists differ in length"
    rows = list(
        zip(*(c if isinstance(c, list | tuple) else [c] * count for c in columns), strict=True)
    )
    kinds: list[Any] = [_kinds(row, device) for row in rows]
    if None in kinds:
        return "its operands are not dense tensors of one shape, all floats of at most 32 bits"

    def run(samples: list[list[Any]]) -> Sequence[Tensor]:
        probe = dict(given)
        for name, column in zip(operands, zip(*samples, strict=True), strict=True):
            if name in given:
                probe[name] = list(column) if isinstance(given[name], list | tuple) else column[0]
        positional = [probe.pop(name) for name in shape.arguments[: len(args)]]
        result = op(*positional, **probe)
        results = [row[0] for row in samples] if shape.in_place else result
        return results if shape.listed or shape.in_place else [results]

    rule = RULES[shape.rule]
    matches = _calibrated((op, given.get("dtype"), device), rule, kinds, run, device)
    if not matches:
        return "no formula is known to give torch's bits"
    return [
        (matches[kind], _operands(row, rule, matches[kind].formula))
        for kind, row in zip(kinds, rows, strict=True)
    ]


def _calibrated(
    key: Hashable, rule: Rule, kinds: list[Any], run: Any, device: int
) -> dict[Kinds, Match] | None:
    # The kinds are tried together, since torch rounds otherwise if a list is not uniform.
    distinct = tuple(dict.fromkeys(kinds))
    if (key, distinct) not in _matches:
        if device >= 0 and torch.cuda.is_current_stream_capturing():
            return None
        found = calibrate(rule, distinct, run, device)
        fits = found and all(match.dtype in ELEMENT_TYPES for match in found)
        _matches[key, distinct] = dict(zip(distinct, found or (), strict=True)) if fits else None
    return _matches[key, distinct]


def _kinds(row: Sequence[Any], device: int) -> Kinds | None:
    first = row[0]
    if not is_plain(first, device) or not is_dense(first) or first.numel() > MAX_PROGRAMS * BLOCK:
        return None
    kinds: list[Kind | None] = [Kind("lanes", first.dtype)]
    for value in row[1:]:
        if value is None or type(value) in (int, float, bool):
            kinds.append(None if value is None else _NUMBER)
        elif device >= 0 and _is_cpu_scalar(value):
            kinds.append(Kind("cpu", value.dtype if value.is_floating_point() else torch.float64))
        elif not is_plain(value, device):
            return None
        elif have_same_layout(value, first):
            kinds.append(Kind("lanes", value.dtype))
        elif not value.dim():
            kinds.append(Kind("one", value.dtype))
        else:
            return None
    return tuple(kinds)


def _is_cpu_scalar(value: Any) -> bool:
    return type(value) in PLAIN and value.is_cpu and not value.dim() and not value.is_complex()


def is_plain(value: Any, device: int) -> bool:
    return (
        type(value) in PLAIN
        and value.dtype in ELEMENT_TYPES
        and value.get_device() == device
        and value.layout == torch.strided
        and not value.is_neg()
        and not value.is_nested
        and (value.data_ptr() or not value.numel())  # autograd's zero tensors have no memory
    )


def _operands(row: Sequence[Any], rule: Rule, formula: str) -> list[Any]:
    """The first is always given, as the result is made like it."""
    used = operands_of(formula)
    operands = [row[0]]
    for at, name in enumerate(OPERANDS[1:], 1):
        value = row[at] if at < len(row) else None
        if name not in used:
            operands.append(None)
        elif isinstance(value, Tensor) and value.device == row[0].device:
            operands.append(value)
        else:
            operands.append(float(rule.defaults[name] if value is None else value))
    return operands
