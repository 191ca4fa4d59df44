"""The rule for PTX's `cvt`."""

import math
from dataclasses import dataclass

from tilewright.cpu.code import Reg
from tilewright.cpu.lower import formats
from tilewright.cpu.lower.builder import Builder
from tilewright.cpu.lower.ptx import floats
from tilewright.cpu.lower.ptx.registers import Kind
from tilewright.cpu.lower.ptx.step import Step, StepRule
from tilewright.ir.types import BF16, F16, F32, F64, I8, I16, I32, I64, Number, integer

_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_LARGEST = {
    "f16": 65504.0,
    "bf16": float.fromhex("0x1.fep127"),
    "tf32": float.fromhex("0x1.ffcp127"),
}
_DROPPED_BITS = {F16: 13, BF16: 16}


@dataclass(frozen=True)
class _Conversion:
    to: Kind
    source: Kind
    mode: str
    limit: str  # `sat` or `relu`
    finite: bool
    flushes: bool


def _limits(kind: Kind) -> tuple[int, int]:
    most = 2 ** (kind.element.bits - kind.signed) - 1
    return -most - 1 if kind.signed else 0, most


def _saturate(b: Builder, value: Reg, source: Kind, to: Kind) -> Reg:
    (low, high), (least, most) = _limits(to), _limits(source)
    value = b.resize(value, I64, source.signed)
    if least < low:
        value = b.lanewise("max", value, low)
    if most > high:
        value = b.lanewise("min" if source.signed else "umin", value, high)
    return b.resize(value, to.element)


def _round_whole(b: Builder, value: Reg, mode: str) -> Reg:
    wide = value if value.element == F64 else b.cast_float(value, F32)
    return b.lanewise("__nv_" + _TO_WHOLE[mode] + ("f" if wide.element == F32 else ""), wide)


def _float_to_integer(b: Builder, value: Reg, how: _Conversion) -> Reg:
    to, whole = how.to, _round_whole(b, value, how.mode)
    if to.element.bits < 32:
        return _saturate(b, b.to_integer(whole, I32), Kind("s32", I32), to)
    return b.to_integer(whole, to.element, to.signed)


def _integer_to_float(b: Builder, value: Reg, how: _Conversion) -> Reg:
    wide = b.resize(value, I64, how.source.signed)
    stem = "__nv_ll2" if how.source.signed else "__nv_ull2"
    mode = floats.DIRECTED.get(how.mode, "rn")
    if how.to.element == F32:
        return b.lanewise(f"{stem}float_{mode}", wide, to=F32)
    return b.lanewise(f"{stem}double_{mode}", wide, to=F64)


def _narrow(b: Builder, value: Reg, to: Number, mode: str) -> Reg:
    if to.bits > value.number.bits or mode not in floats.DIRECTED:
        return b.cast_float(value, to)
    inner = b.cast_float(value, to, toward_zero=True)
    if mode == "rz":
        return inner
    outer = b.bitcast(b.lanewise("add", b.bitcast(inner, integer(to.bits)), 1), to)
    pair = b.cast_float(inner, F64), b.cast_float(value, F64)
    falls_short = b.lanewise("flt", *(pair if mode == "rp" else reversed(pair)))
    return b.lanewise("select", falls_short, outer, inner)


def _to_float(b: Builder, value: Reg, how: _Conversion) -> Reg:
    to, value = how.to, floats.clamp(b, value, how.limit)
    if to.name in formats.MINIFLOATS:
        return formats.MINIFLOATS[to.name].encode(b, b.cast_float(value, F32))
    if to.name == "ue8m0":
        return formats.encode_e8m0(b, b.cast_float(value, F32), how.mode == "rp", how.finite)
    if how.mode in _TO_WHOLE:
        value = _round_whole(b, value, how.mode)
    if to.name == "tf32":
        value = formats.to_tf32(b, value, how.mode)
    value = _narrow(b, value, to.element, how.mode)
    if how.finite and to.name in _LARGEST:  # eight-bit floats always saturate
        largest = _LARGEST[to.name]
        value = b.lanewise("fmin_nan", b.lanewise("fmax_nan", value, -largest), largest)
    return floats.flush(b, value) if how.flushes and to.element == F32 else value


def _convert(step: Step, value: Reg, how: _Conversion) -> Reg:
    b, to, source = step.b, how.to, how.source
    to_float = to.element.is_float or to.is_code
    if not value.number.is_float:
        if to_float:
            return _to_float(b, _integer_to_float(b, value, how), how)
        if how.limit:
            return _saturate(b, value, source, to)
        return b.resize(value, to.element, source.signed)
    if how.flushes and value.element == F32:
        value = floats.flush(b, value)
    if to_float:
        return _to_float(b, value, how)
    return _float_to_integer(b, value, how) if how.mode in _TO_WHOLE else step.refuse()


def _sources(step: Step, operand: str, kind: Kind) -> list[Reg]:
    b = step.b
    if not kind.is_code:
        return step.elements(operand, kind)
    word = b.resize(step.read(operand, I16), I32)
    codes = [b.lanewise("ushr", word, i * kind.element.bits) for i in range(kind.count)]
    if kind.name == "ue8m0":
        return [formats.decode_e8m0(b, b.resize(code, I8)) for code in codes]
    return [formats.MINIFLOATS[kind.name].decode(b, code) for code in codes]


def _add_noise(b: Builder, value: Reg, noise: Reg, to: Number) -> Reg:
    """Stochastic rounding adds random bits to those that it then drops."""
    noise = b.lanewise("and", b.resize(noise, I32), (1 << _DROPPED_BITS[to]) - 1)
    noisy = b.bitcast(b.lanewise("add", b.bitcast(value, I32), noise), F32)
    finite = b.lanewise("flt", b.lanewise("fabs", value), math.inf)
    return b.lanewise("select", finite, noisy, value)


def _cvt(step: Step) -> None:
    if len(step.kinds) != 2:
        step.refuse()
    b, (to, source) = step.b, step.kinds
    mode = step.take("rn", "rna", "rs", *floats.DIRECTED, *_TO_WHOLE)
    count = to.count // source.count
    target, *operands = step.operands(1 + count + (mode == "rs"))
    # Of two sources, the first goes into the upper half.
    values = [x for operand in reversed(operands[:count]) for x in _sources(step, operand, source)]
    if mode == "rs":
        if to.element not in _DROPPED_BITS or source.element != F32:
            step.refuse()
        noises = step.elements(operands[-1], Kind("b16", I16, count))
        values = [_add_noise(b, *pair, to.element) for pair in zip(values, noises, strict=True)]
        mode = "rz"
    limit, finite, flushes = step.take("sat", "relu"), step.take("satfinite"), step.take("ftz")
    how = _Conversion(to, source, mode, limit, bool(finite), bool(flushes))
    results = [_convert(step, value, how) for value in values]
    if to.is_code:
        if to.count != 2:
            step.refuse()
        word = b.lanewise("or", results[0], b.lanewise("shl", results[1], to.element.bits))
        results = [b.resize(word, integer(to.bits))]
    step.write(target, results, to.signed)


RULES: dict[str, StepRule] = {"cvt": _cvt}
