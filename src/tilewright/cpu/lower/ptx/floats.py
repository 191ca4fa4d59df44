"""Rules for PTX's float arithmetic. Its approximate functions are computed in full here."""

import functools
import math
from collections.abc import Callable

from tilewright.cpu.code import Reg
from tilewright.cpu.lower.builder import Builder
from tilewright.cpu.lower.ptx.step import Step, StepRule
from tilewright.ir.types import F16, F32, F64, integer

# libdevice's name for each of PTX's directed roundings.
DIRECTED = {"rz": "rz", "rm": "rd", "rp": "ru"}

# The engine's name for each instruction, and the number of its sources.
_ARITHMETIC = {
    **{name: ("f" + name, 2) for name in ("add", "sub", "mul", "div")},
    **{name: (name, 1) for name in ("sqrt", "rsqrt", "sin", "cos", "tanh")},
    **dict.fromkeys(("fma", "mad"), ("fma", 3)),
    "ex2": ("exp2", 1),
    "lg2": ("log2", 1),
    "rcp": ("fdiv", 1),
    "abs": ("fabs", 1),
    "neg": ("fneg", 1),
}
_ROUNDABLE = frozenset({"add", "sub", "mul", "div", "rcp", "sqrt", "fma", "mad"})
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}


def _least_normal(value: Reg) -> float:
    return 2.0 ** {F16: -14, F64: -1022}.get(value.number, -126)


def flush(b: Builder, value: Reg) -> Reg:
    """`.ftz`: a subnormal becomes a zero of its sign."""
    tiny = b.lanewise("flt", b.lanewise("fabs", value), _least_normal(value))
    return b.lanewise("select", tiny, _with_sign(b, b.like(value, 0), _sign(b, value)), value)


def _sign(b: Builder, value: Reg) -> Reg:
    return b.lanewise("lt", b.bitcast(value, integer(value.number.bits)), 0)


def _with_sign(b: Builder, value: Reg, negative: Reg) -> Reg:
    size = b.lanewise("fabs", value)
    return b.lanewise("select", negative, b.lanewise("fneg", size), size)


def clamp(b: Builder, value: Reg, modifier: str) -> Reg:
    """Applies `.sat`, which takes a NaN to zero, or `.relu`, which keeps it."""
    if modifier == "sat":
        return b.lanewise("fmin", b.lanewise("fmax", value, 0), 1)
    return b.lanewise("select", b.lanewise("fle", value, 0), 0, value) if modifier else value


def _each(step: Step, arity: int, compute: Callable[..., Reg]) -> None:
    b, (target, *sources) = step.b, step.operands(1 + arity)
    flushes, limit = step.take("ftz"), step.take("sat", "relu")
    results = []
    for values in zip(*(step.elements(source, step.kind) for source in sources), strict=True):
        result = flush(b, compute(*(flush(b, x) for x in values))) if flushes else compute(*values)
        results.append(clamp(b, result, limit))
    step.write(target, results)


def _arithmetic(step: Step) -> None:
    b, element, (name, arity) = step.b, step.kind.element, _ARITHMETIC[step.name]
    mode = step.take("rn", "approx", "full", *DIRECTED)
    if mode in DIRECTED:
        if element.bits < 32 or step.name not in _ROUNDABLE:
            step.refuse()
        single = element == F32
        stem = "fma" + "f" * single if name == "fma" else "df"[single] + name.removeprefix("f")
        name = f"__nv_{stem}_{DIRECTED[mode]}"

    def compute(*values: Reg) -> Reg:
        if name == "fma" and element.bits < 32:  # float32 would round twice
            return b.cast_float(b.lanewise(name, *(b.cast_float(x, F64) for x in values)), element)
        return b.lanewise(name, 1, *values) if step.name == "rcp" else b.lanewise(name, *values)

    _each(step, arity, compute)


def _extreme(step: Step) -> None:
    b, name = step.b, "f" + step.name + ("_nan" if step.take("NaN") else "")
    by_size, xor_sign = step.take("abs"), step.take("xorsign")

    def compute(*values: Reg) -> Reg:
        sizes = [b.lanewise("fabs", x) for x in values] if by_size else values
        result = functools.reduce(functools.partial(b.lanewise, name), sizes)
        if not xor_sign:
            return result
        negative = b.lanewise("xor", *(_sign(b, x) for x in values))
        return _with_sign(b, result, b.lanewise("and", negative, b.lanewise("feq", result, result)))

    _each(step, 3 if len(step.instruction.operands) == 4 and not xor_sign else 2, compute)


def _copy_sign(step: Step) -> None:
    _each(step, 2, lambda sign, size: _with_sign(step.b, size, _sign(step.b, sign)))


def _classify(step: Step) -> None:
    b, (target, source) = step.b, step.operands(2)
    size = b.lanewise("fabs", step.read(source, step.kind.element))
    tests: dict[str, tuple[str, Reg | float]] = {
        "finite": ("flt", math.inf),
        "infinite": ("feq", math.inf),
        "number": ("feq", size),
        "notanumber": ("fne", size),
    }
    name, other = tests[step.take(*tests) or step.refuse()]
    step.write(target, [b.lanewise(name, size, other)])


def _test(b: Builder, test: str, left: Reg, right: Reg) -> Reg:
    match test:
        case "eq" | "lt" | "le":
            return b.lanewise("f" + test, left, right)
        case "gt" | "ge":
            return b.lanewise("fl" + test[1], right, left)
        case "ne":
            return b.lanewise("or", _test(b, "lt", left, right), _test(b, "gt", left, right))
        case "num":
            return b.lanewise("or", _test(b, "le", left, right), _test(b, "gt", left, right))
    # The rest are true of a NaN.
    return b.lanewise("xor", _test(b, _OPPOSITES.get(test, "num"), left, right), 1)


def compare(step: Step, lefts: list[Reg], rights: list[Reg]) -> list[Reg]:
    """The test of a `setp` or a `set` on floats, for each element."""
    b, test = step.b, step.take(*_OPPOSITES, *_OPPOSITES.values(), "num", "nan") or step.refuse()
    if step.take("ftz"):
        lefts, rights = ([flush(b, x) for x in side] for side in (lefts, rights))
    return [_test(b, test, *pair) for pair in zip(lefts, rights, strict=True)]


RULES: dict[str, StepRule] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("min", "max"), _extreme),
    "copysign": _copy_sign,
    "testp": _classify,
}
