"""Numbers that are known only when an exported function is called.

A value is a Python number or an `Expr`. Integer sums and products are kept as polynomials, so two
sizes that are equal by algebra are equal as values. Floats are never rearranged.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tilewright.support.errors import UnsupportedError

_MAX_TEXT = 50_000


@dataclass(frozen=True)
class Expr:
    text: str  # spells out the whole tree, so it alone decides equality
    op: str = field(compare=False, repr=False)
    args: tuple[Any, ...] = field(compare=False, repr=False)
    kind: type = field(compare=False, repr=False)  # int, float or bool

    def __hash__(self) -> int:
        return hash(self.text)

    def __bool__(self) -> bool:
        raise TypeError(f"{self.text} has no truth value before the call")

    def __add__(self, other: Any) -> Any:
        return add(self, other)

    def __sub__(self, other: Any) -> Any:
        return sub(self, other)

    def __rsub__(self, other: Any) -> Any:
        return sub(other, self)

    def __mul__(self, other: Any) -> Any:
        return mul(self, other)

    __radd__, __rmul__ = __add__, __mul__  # all are for integers


@dataclass(frozen=True, eq=False)
class Symbol(Expr):
    """An argument or a size, a number read from a tensor, or the address of a buffer."""

    origin: Literal["argument", "data", "address"] = "argument"
    low: float = -math.inf
    high: float = math.inf
    multiple: int = 1
    is_stride: bool = False
    is_property: bool = False  # of an argument, which only a caller in Python can tell


Value = Any  # bool | int | float | Expr
_Terms = dict[tuple[Expr, ...], int]


def symbol(name: str, kind: type, **properties: Any) -> Symbol:
    return Symbol(name, "symbol", (), kind, **properties)


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 0 else 0


def _shift_left(n: int, places: int) -> int:
    if places > 64:
        raise OverflowError("the shift does not fit 64 bits")
    return n << places


def _apart(*ranges: int) -> bool:
    """Of (address, bytes, is written) in a row: whether no written range overlaps another."""
    end = written_end = -math.inf
    for start, size, is_written in sorted(zip(*[iter(ranges)] * 3, strict=True)):
        if size > 0:
            if start < (end if is_written else written_end):
                return False
            end = max(end, start + size)
            written_end = max(written_end, start + size) if is_written else written_end
    return True


# What each op computes, and the kind of its result. None is the kind of its last argument.
OPS: dict[str, tuple[Callable[..., Any], type | None]] = {
    "add": (lambda *terms: sum(terms), int),
    "mul": (lambda *factors: math.prod(factors), int),
    "floordiv": (operator.floordiv, int),
    "mod": (operator.mod, int),
    "min": (min, int),
    "max": (max, int),
    "next_power_of_2": (_next_power_of_2, int),
    "bit_length": (int.bit_length, int),
    "bit_and": (operator.and_, int),
    "bit_or": (operator.or_, int),
    "bit_xor": (operator.xor, int),
    "shift_left": (_shift_left, int),
    "shift_right": (operator.rshift, int),
    "round_up": (math.ceil, int),
    "round_down": (math.floor, int),
    "round_even": (round, int),
    "round_in": (math.trunc, int),
    "real": (float, float),
    "fadd": (operator.add, float),
    "fsub": (operator.sub, float),
    "fmul": (operator.mul, float),
    "divide": (operator.truediv, float),
    "power": (math.pow, float),
    **{f"real_{name}": (getattr(math, name), float) for name in ("sqrt", "log", "log2", "exp")},
    "magnitude": (math.fabs, float),
    "eq": (operator.eq, bool),
    "ne": (operator.ne, bool),
    "lt": (operator.lt, bool),
    "le": (operator.le, bool),
    "fits32": (lambda n: -(2**31) <= n < 2**31, bool),
    "apart": (_apart, bool),
    "not": (operator.not_, bool),
    "all": (lambda *conditions: all(conditions), bool),
    "any": (lambda *conditions: any(conditions), bool),
    "select": (lambda condition, a, b: a if condition else b, None),
}


def kind_of(value: Value) -> type:
    return value.kind if isinstance(value, Expr) else type(value)


def is_static(*values: Value) -> bool:
    for value in values:  # noqa: SIM110 (a generator would slow all of capture down)
        if isinstance(value, Expr):
            return False
    return True


def apply(op: str, *args: Value) -> Value:
    """`op` of these values, as simple as algebra alone can make it."""
    if is_static(*args):
        return OPS[op][0](*args)
    simpler = _RULES[op](*args) if op in _RULES else None
    return _node(op, *args) if simpler is None else simpler


def _node(op: str, *args: Value) -> Expr:
    text = f"{op}({','.join(arg.text if isinstance(arg, Expr) else repr(arg) for arg in args)})"
    if len(text) > _MAX_TEXT:
        raise UnsupportedError(
            "a number is computed from sizes in too many steps to be exported: "
            "compute it in a kernel, or keep those sizes static"
        )
    return Expr(text, op, args, OPS[op][1] or kind_of(args[-1]))


def add(*values: Value) -> Value:
    return apply("add", *values)


def mul(*values: Value) -> Value:
    return apply("mul", *values)


def sub(a: Value, b: Value) -> Value:
    return add(a, mul(-1, b))


def all_of(conditions: Iterable[Value]) -> Value:
    return apply("all", *conditions)


def negate(condition: Value) -> Value:
    return apply("not", condition)


def divides(divisor: int, value: Value) -> Value:
    return apply("eq", apply("mod", value, divisor), 0)


def terms(value: Value) -> _Terms:
    """An integer as a polynomial: the coefficient of each product of factors."""
    if not isinstance(value, Expr):
        return {(): int(value)} if value else {}
    if value.op == "add":
        return {key: factor for term in value.args for key, factor in terms(term).items()}
    if value.op == "mul":
        return {value.args[1:]: value.args[0]}
    return {(value,): 1}


def _polynomial(polynomial: _Terms) -> Value:
    parts = [
        (key[0] if factor == 1 and len(key) == 1 else _node("mul", factor, *key)) if key else factor
        for key, factor in sorted(polynomial.items(), key=_term_order)
        if factor
    ]
    return _node("add", *parts) if len(parts) > 1 else next(iter(parts), 0)


def _term_order(term: tuple[tuple[Expr, ...], int]) -> tuple[bool, bool, list[str]]:
    return not term[0], term[1] < 0, [factor.text for factor in term[0]]


def _add(*values: Value) -> Value:
    if len(values := tuple(each for each in values if isinstance(each, Expr) or each)) == 1:
        return values[0]
    total: _Terms = {}
    for value in values:
        for key, factor in terms(value).items():
            total[key] = total.get(key, 0) + factor
    return _polynomial(total)


def _mul(*values: Value) -> Value:
    if len(values := tuple(each for each in values if isinstance(each, Expr) or each != 1)) == 1:
        return values[0]
    if any(not isinstance(each, Expr) and not each for each in values):
        return 0
    total: _Terms = {(): 1}
    for value in values:
        before, total = total, {}
        for left, left_factor in before.items():
            for right, right_factor in terms(value).items():
                key = tuple(sorted(left + right, key=lambda factor: factor.text))
                total[key] = total.get(key, 0) + left_factor * right_factor
    return _polynomial(total)


def _floordiv(a: Value, b: Value) -> Value | None:
    if is_static(b) and b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if len(divisor := terms(b)) > 1:
        first = _polynomial(dict([next(iter(divisor.items()))]))
        guesses = (_floordiv(_polynomial({key: n}), first) for key, n in terms(a).items())
        return next((each for each in guesses if each is not None and mul(each, b) == a), None)
    ((factors, scale),) = divisor.items()
    quotient: _Terms = {}
    for key, factor in terms(a).items():
        rest = list(key)
        if factor % scale or any(key.count(each) < factors.count(each) for each in factors):
            return None
        for each in factors:
            rest.remove(each)
        quotient[tuple(rest)] = factor // scale
    return _polynomial(quotient)


def _mod(a: Value, b: Value) -> Value | None:
    if _floordiv(a, b) is not None:
        return 0
    if not is_static(b):
        return None
    rest = _polynomial(
        {
            key: factor
            for key, factor in terms(a).items()
            if factor * math.prod(getattr(each, "multiple", 1) for each in key) % b
        }
    )
    return rest % b if is_static(rest) else _node("mod", rest, b)


def _comparison(op: str) -> Callable[[Value, Value], Value | None]:
    def rule(a: Value, b: Value) -> Value | None:
        if float in (kind_of(a), kind_of(b)):
            return None
        if is_static(difference := sub(a, b)):
            return OPS[op][0](difference, 0)
        return _node(op, b, a) if op in ("eq", "ne") and is_static(a) else None

    return rule


def _not(condition: Expr) -> Value | None:
    match condition.op, condition.args:
        case "not", (inner,):
            return inner
        case "eq" | "ne", args:
            return _node("ne" if condition.op == "eq" else "eq", *args)
        case "lt" | "le", (a, b) if float not in (kind_of(a), kind_of(b)):
            return _node("le" if condition.op == "lt" else "lt", b, a)
    return None


def _connective(op: str, neutral: bool) -> Callable[..., Value]:
    def rule(*conditions: Value) -> Value:
        if any(is_static(each) and bool(each) != neutral for each in conditions):
            return not neutral
        nested = [each for each in conditions if not is_static(each)]
        parts = dict.fromkeys(
            p for each in nested for p in (each.args if each.op == op else [each])
        )
        return _node(op, *parts) if len(parts) > 1 else next(iter(parts))

    return rule


def _select(condition: Value, a: Value, b: Value) -> Value | None:
    if is_static(condition):
        return a if condition else b
    return a if a == b else None


def _round_up(value: Expr) -> Value | None:
    """`math.ceil(math.log2(n))` is how some find a block's size."""
    if value.op == "real_log2" and value.args[0].op == "real":
        return apply("bit_length", sub(value.args[0].args[0], 1))
    return None


_RULES: dict[str, Callable[..., Value | None]] = {
    "add": _add,
    "mul": _mul,
    "floordiv": _floordiv,
    "mod": _mod,
    "min": lambda a, b: a if a == b else None,
    "max": lambda a, b: a if a == b else None,
    **{op: _comparison(op) for op in ("eq", "ne", "lt", "le")},
    "round_up": _round_up,
    "round_in": lambda value: value.args[0] if value.op == "real" else None,
    "not": _not,
    "all": _connective("all", True),
    "any": _connective("any", False),
    "select": _select,
}


def parts_of(value: Value) -> Iterator[Expr]:
    """`value` and every expression inside it."""
    if isinstance(value, Expr):
        yield value
        for arg in value.args:
            yield from parts_of(arg)


def symbols_of(*values: Value) -> list[Symbol]:
    found = (part for value in values for part in parts_of(value) if isinstance(part, Symbol))
    return list(dict.fromkeys(found))


def depends_on_data(*values: Value) -> bool:
    return any(each.origin == "data" for each in symbols_of(*values))


def substitute(value: Value, replacements: Mapping[Any, Value]) -> Value:
    if not isinstance(value, Expr) or not replacements:
        return value
    if value in replacements:
        return replacements[value]
    args = tuple(substitute(arg, replacements) for arg in value.args)
    return value if args == value.args else apply(value.op, *args)


def evaluate(value: Value, assignment: Mapping[Any, Any]) -> Any:
    """Raises KeyError for a symbol that `assignment` lacks, and whatever Python would raise."""
    if not issubclass(type(value), Expr):
        return value
    if value.op == "symbol":
        return assignment[value]
    if value.op == "select":
        condition, a, b = value.args
        return evaluate(a if evaluate(condition, assignment) else b, assignment)
    if value.op in ("all", "any"):
        results = (evaluate(arg, assignment) for arg in value.args)
        return all(results) if value.op == "all" else any(results)
    return OPS[value.op][0](*[evaluate(arg, assignment) for arg in value.args])
