"""TTIR's pure ops in numpy. Every float narrower than 64 bits is held as a float32."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.ir.nodes import FloatBits, Op
from tilewright.ir.types import Number, Pointer, Type, element_of, shape_of, size_bytes

Lanes = Any  # an array, or one of numpy's scalars


class OracleGap(Exception):
    """The oracle cannot judge this launch."""


def held_as(type_: Type) -> np.dtype:
    element = element_of(type_)
    if isinstance(element, Pointer):
        return np.dtype("i8")
    if not isinstance(element, Number) or element.name.startswith("f8"):
        raise OracleGap("descriptors or fp8")
    if element.is_float:
        return np.dtype("f8" if element.bits == 64 else "f4")
    return np.dtype("?" if element.bits == 1 else f"i{element.bits // 8}")


def to_bits(lanes: Lanes, element: Type) -> Lanes:
    """The lanes as memory holds them."""
    lanes = np.asarray(lanes, held_as(element))
    match getattr(element, "name", None):
        case "f16":
            return lanes.astype("f2").view("u2")
        case "bf16":
            wide = lanes.view("u4")
            rounded = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16
            return np.where(np.isnan(lanes), 0x7FC0, rounded).astype("u2")
    return lanes.view(f"u{lanes.itemsize}")


def from_bits(bits: Lanes, element: Type) -> Lanes:
    bits = np.asarray(bits).astype(f"u{size_bytes(element)}")
    match getattr(element, "name", None):
        case "f16":
            return bits.view("f2").astype("f4")
        case "bf16":
            return np.asarray(bits.astype("u4") << 16).view("f4")
        case "i1":
            return bits != 0
    return bits.view(held_as(element))


def converted(lanes: Lanes, type_: Type) -> Lanes:
    element = element_of(type_)
    if getattr(element, "name", None) in ("f16", "bf16"):
        return from_bits(to_bits(lanes, element), element)
    return np.asarray(lanes).astype(held_as(element), copy=False)


def _unsigned(lanes: Lanes) -> Lanes:
    return np.asarray(lanes).view(f"u{lanes.itemsize}")


def _on_unsigned(function: Callable[..., Lanes]) -> Callable[..., Lanes]:
    return lambda *operands: function(*map(_unsigned, operands))


_COMPARISONS = [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal]
_ORDERED = [None, np.equal, np.greater, np.greater_equal, np.less, np.less_equal, np.not_equal]

_ELEMENTWISE: dict[str, Callable[..., Lanes]] = {
    **dict.fromkeys(("addi", "addf"), np.add),
    **dict.fromkeys(("subi", "subf"), np.subtract),
    **dict.fromkeys(("muli", "mulf"), np.multiply),
    **dict.fromkeys(("divf", "precise_divf", "divide"), np.divide),
    **dict.fromkeys(("remsi", "remf"), np.fmod),
    **dict.fromkeys(("minsi", "minimumf"), np.minimum),
    **dict.fromkeys(("maxsi", "maximumf"), np.maximum),
    **dict.fromkeys(("absi", "absf"), np.abs),
    **dict.fromkeys(("sqrt", "precise_sqrt"), np.sqrt),
    **dict.fromkeys(("extf", "truncf", "sitofp", "fptosi", "extsi"), np.asarray),
    **dict.fromkeys(("extui", "uitofp"), _unsigned),
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log1p", "expm1")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh", "floor", "ceil")},
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "divui": _on_unsigned(np.floor_divide),
    "remui": _on_unsigned(np.remainder),
    "shrui": _on_unsigned(np.right_shift),
    "shrsi": np.right_shift,
    "shli": np.left_shift,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "negf": np.negative,
    "minnumf": np.fmin,
    "maxnumf": np.fmax,
    "clampf": np.clip,
    "pow": np.power,
    "select": np.where,
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
}


def evaluate(op: Op, operands: list[Lanes]) -> Lanes:
    """The one result of an op that has no region and touches no memory."""
    type_ = op.results[0].type
    return converted(_compute(op, operands, type_), type_)


def _compute(op: Op, operands: list[Lanes], type_: Type) -> Lanes:
    name, shape, element = op.name.partition(".")[2], shape_of(type_), element_of(type_)
    if name == "extern_elementwise":
        name = op.attrs["symbol"].removeprefix("__nv_").removeprefix("fast_")
        name = name if name in _ELEMENTWISE else name.removesuffix("f")
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*operands)
    match name:
        case "constant":
            value = op.attrs["value"]
            if isinstance(value, FloatBits):
                value = from_bits(value.bits, value.type)
            return np.broadcast_to(converted(value, type_), shape)
        case "poison":
            return np.zeros(shape)
        case "make_range":
            return np.arange(op.attrs["start"], op.attrs["end"])
        case "splat" | "broadcast":
            return np.broadcast_to(operands[0], shape)
        case "expand_dims" | "reshape" | "unsplat":
            return np.reshape(operands[0], shape)
        case "trans":
            return operands[0].transpose(op.attrs["order"])
        case "join":
            return np.stack(operands, -1)
        case "trunci":
            return operands[0] & 1 if held_as(type_).kind == "b" else operands[0]
        case "addptr":
            assert isinstance(element, Pointer)
            return operands[0] + operands[1].astype("i8") * size_bytes(element.pointee)
        case "bitcast":
            return from_bits(to_bits(operands[0], element_of(op.operands[0].type)), element)
        case "dot":
            a, b, total = operands
            return total + a.astype(total.dtype) @ b.astype(total.dtype)
        case "cmpi":
            predicate = op.attrs["predicate"]
            if predicate >= len(_COMPARISONS):
                return _COMPARISONS[predicate - 4](*map(_unsigned, operands))
            return _COMPARISONS[predicate](*operands)
        case "cmpf" if op.attrs["predicate"] % 7:
            unordered = np.isnan(operands[0]) | np.isnan(operands[1])
            predicate = op.attrs["predicate"]
            return np.where(unordered, predicate > 7, _ORDERED[predicate % 7](*operands))
    raise OracleGap(name)
