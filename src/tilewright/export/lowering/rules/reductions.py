"""Sums, extremes and what is made of them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.export.lowering import kernels, nodes, parts, tiles
from tilewright.export.lowering.launches import launch
from tilewright.export.lowering.nodes import Coordinates, Node, cast, wide
from tilewright.export.lowering.rules.pointwise import compute
from tilewright.export.lowering.source import COMBINE
from tilewright.export.lowering.tensors import Element, Tensors
from tilewright.symbolic import expr
from tilewright.symbolic.expr import Value, apply, is_static
from tilewright.symbolic.program import View
from tilewright.symbolic.recorder import current
from tilewright.symbolic.triton.binding import Typed

Term = Callable[[Coordinates, Node], Node]  # of a place in the result, and one along the reduction

_MAX_UNROLLED = 8
_LINES, _STRIDED_LINES, _LINES_ON_CPU = 2048, 16384, 128  # so many keep it busy


def reduce(
    tensors: Tensors,
    kind: str,
    shape: Sequence[Value],
    length: Value,
    term: Term,
    dtype: Any,
    is_strided: bool = False,
) -> Element:
    """The maximum and the minimum pass over NaN. A strided line's neighbours are other lines."""
    identity = parts.identity_of(kind, dtype)

    def unrolled(at: Coordinates) -> Node:
        terms = [cast(term(at, nodes.fixed(n)), dtype) for n in range(length)] or [identity]
        return functools.reduce(functools.partial(nodes.formula, COMBINE[kind]), terms)

    def piece(at: Coordinates, inner: Node) -> Node:
        position, is_inside = nodes.bounded(nodes.index([(at[0], chunk), (inner, 1)]), length)
        return nodes.where(is_inside, cast(term(at[1:], position), dtype), identity)

    if is_static(length) and length <= _MAX_UNROLLED:
        return tensors.read(tensors.computed(shape, dtype, unrolled))
    if (splits := _splits(expr.mul(*shape), length, is_strided)) == 1:
        return looped(tensors, kind, shape, length, term, dtype)
    chunk = 16 * tiles.blocks(length, 16 * splits)
    pieces = looped(tensors, kind, (splits, *shape), chunk, piece, dtype)
    return looped(tensors, kind, shape, splits, lambda at, n: pieces([n, *at]), dtype)


def _splits(rows: Value, length: Value, is_strided: bool) -> int:
    """Into how many pieces to cut each line, so that enough loads are in flight."""
    on_gpu, longest = current().setting.specializes, nodes.greatest(length)
    if is_strided and on_gpu and longest >= 1024 and nodes.greatest(rows) <= _STRIDED_LINES:
        most = _STRIDED_LINES // tiles.block_for(rows, _STRIDED_LINES) * 4
        return tiles.block_for(tiles.blocks(length, 128), min(most, _LINES))
    if not parts.starves(rows, length):
        return 1
    most = _LINES // tiles.block_for(rows, _LINES) if on_gpu else _LINES_ON_CPU
    return tiles.block_for(tiles.blocks(length, 1024), most)


def looped(
    tensors: Tensors, kind: str, shape: Sequence[Value], length: Value, term: Term, dtype: Any
) -> Element:
    def make(at: Coordinates, owner: parts.Owner) -> Node:
        axis = nodes.node("axis", None, (owner, *at), length)
        value = cast(term(at, nodes.index([(axis, 1)])), dtype)
        return nodes.node("reduce", dtype, kind, axis, value, owner)

    return tensors.reduced(shape, dtype, make)


class Lines:
    """A tensor as the lines along some of its axes. With none given, all of it is one line."""

    def __init__(self, tensors: Tensors, source: View, dim: Any) -> None:
        self.tensors, self.dtype, rank = tensors, source.dtype, len(source.shape)
        listed = [dim] if isinstance(dim, int) else dim or range(rank)
        self._inner = sorted({each % rank for each in listed}) if rank else []
        self._outer = [each for each in range(rank) if each not in self._inner]
        self.shape = [source.shape[each] for each in self._outer]
        self._lengths = [source.shape[each] for each in self._inner]
        self.length: Value = expr.mul(*self._lengths)
        self._element = tensors.read(source)
        self._is_strided = any(source.dims[n][1] == 1 != source.shape[n] for n in self._outer)

    def joined(self, at: Coordinates, position: Node) -> list[Node]:
        own = (*at, *nodes.unraveled(position, self._lengths))
        return [each for _, each in sorted(zip(self._outer + self._inner, own, strict=True))]

    def element(self, at: Coordinates, position: Node) -> Node:
        return self._element(self.joined(at, position))

    def line_of(self, at: Coordinates) -> Coordinates:
        """Of a result's coordinates, with or without the reduced axes."""
        return at if len(at) == len(self._outer) else [at[each] for each in self._outer]

    def position_in(self, at: Coordinates) -> Node:
        """Along a single axis."""
        return at[self._inner[0]] if self._inner else nodes.fixed(0)

    def reduce(self, kind: str, dtype: torch.dtype, term: Term | None = None) -> Element:
        given = self.shape, self.length, term or self.element, dtype, self._is_strided
        return reduce(self.tensors, kind, *given)

    def write(self, out: View, element: Element) -> None:
        self.tensors.write(out, lambda at: element(self.line_of(at)))

    def as_rows(self, term: Term) -> View:
        """Dense and in memory, for a kernel of its own."""

        def element(at: Coordinates) -> Node:
            return term(at[:-1], at[-1])

        shape = *self.shape, self.length
        dtype = element(nodes.axes_of(shape)).dtype
        assert dtype is not None
        if (found := self.tensors.as_view(element, shape, dtype)) and found.is_row_major:
            return found
        return self.tensors.stored(self.tensors.computed(shape, dtype, element))

    def rows_for(self, out: View, dtype: torch.dtype) -> View:
        """Where such a kernel writes a result, which has one line for each of these."""
        is_last = self._inner == [len(self._outer)]
        if is_last and out.dtype == dtype and out.is_row_major and self.tensors.is_free(out):
            return out
        length = expr.mul(*(out.shape[each] for each in self._inner))
        return self.tensors.temporary((*self.shape, length), dtype)

    def deliver(self, out: View, rows: View) -> None:
        if rows is not out:
            element = self.tensors.read(rows)
            self.tensors.write(out, lambda at: element([*self.line_of(at), self.position_in(at)]))

    def mean(self, dtype: torch.dtype, term: Term | None = None, fewer: Any = 0) -> Element:
        total = self.reduce("sum", dtype, term)
        count = compute("sub", nodes.number(self.length, dtype), nodes.number(fewer, dtype))
        count = compute("maximum", count, nodes.number(0, dtype)) if fewer != 0 else count
        return lambda at: compute("div", total(at), count)

    def extreme(self, kind: str) -> Element:
        """NaN if the line has one."""
        message = f"`{kind}` is taken of no elements"
        self.tensors.launches.require(apply("lt", 0, self.length), message)
        found = self.reduce(kind, dtype := accumulator(self.dtype))
        if not dtype.is_floating_point:
            return found
        flaws = self.reduce("max", torch.int32, lambda *place: is_nan(self.element(*place)))
        nan = nodes.number(math.nan, dtype)
        return lambda at: nodes.where(cast(flaws(at), torch.bool), nan, found(at))

    def first(self, kind: str, wanted: Element) -> Element:
        """Where each line first has that extreme. One pass finds it, if 64 bits hold both."""
        dtype = accumulator(self.dtype)

        def ranked(at: Coordinates, position: Node) -> Node:
            pair = cast(self.element(at, position), dtype), nodes.position_of(position)
            return nodes.formula(f"ranked({{0}}, {{1}}, {kind == 'max'}, True)", *pair)

        if dtype.itemsize == 4 and nodes.greatest(self.length) < 2**32:
            best = self.reduce("max", torch.int64, ranked)
            return lambda at: nodes.formula("~{0} & 0xFFFFFFFF", best(at))

        def term(at: Coordinates, position: Node) -> Node:
            value = cast(self.element(at, position), dtype)
            is_it = nodes.test("({0} == {1}) | ({0} != {0})", value, wanted(at))
            last = nodes.number(self.length - 1, torch.int64)
            return nodes.where(is_it, nodes.position_of(position), last)

        return self.reduce("min", torch.int64, term)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return wide(dtype) if dtype.is_floating_point or dtype.itemsize >= 4 else torch.int32


def is_nan(value: Node) -> Node:
    return nodes.test("{0} != {0}", cast(value, accumulator(value.dtype)))


def _total(kind: str) -> Callable[..., None]:
    def rule(
        tensors: Tensors, out: View, source: View, dim: Any = None, *keepdim: Any, **types: Any
    ) -> None:
        lines, dtype = Lines(tensors, source, dim), accumulator(out.dtype)

        def term(at: Coordinates, position: Node) -> Node:
            return cast(lines.element(at, position), out.dtype)

        lines.write(
            out, lines.mean(dtype, term) if kind == "mean" else lines.reduce(kind, dtype, term)
        )

    return rule


def _truth(kind: str) -> Callable[..., None]:
    def rule(tensors: Tensors, out: View, source: View, dim: Any = None, *keepdim: Any) -> None:
        if dim == []:
            raise nodes.NoKernel("it reduces no axis")
        lines = Lines(tensors, source, dim)

        def term(at: Coordinates, position: Node) -> Node:
            value = cast(lines.element(at, position), torch.bool)
            return value if kind == "any" else nodes.test("{0} == 0", value)

        found = lines.reduce("max", torch.int32, term)
        lines.write(
            out, lambda at: nodes.test("{0} > 0" if kind == "any" else "{0} <= 0", found(at))
        )

    return rule


def _extreme(kind: str, gives_place: bool = False) -> Callable[..., None]:
    def rule(tensors: Tensors, out: Any, source: View, dim: Any = None, *keepdim: Any) -> None:
        lines = Lines(tensors, source, dim)
        value = lines.extreme(kind)
        if isinstance(out, tuple):
            place = lines.first(kind, value)
            lines.write(out[0], value)
            lines.write(out[1], place)
        else:
            lines.write(out, lines.first(kind, value) if gives_place else value)

    return rule


def _variance(
    tensors: Tensors,
    out: Any,
    source: View,
    dim: Any = None,
    correction: Any = 1,
    keepdim: bool = False,
) -> None:
    lines, dtype = Lines(tensors, source, dim), wide(source.dtype)
    mean = lines.mean(dtype)

    def square(at: Coordinates, position: Node) -> Node:
        gap = compute("sub", cast(lines.element(at, position), dtype), mean(at))
        return compute("mul", gap, gap)

    variance = lines.mean(dtype, square, 1 if correction in (None, True) else correction or 0)
    for view, element in zip(
        out if isinstance(out, tuple) else [out], (variance, mean), strict=False
    ):
        lines.write(view, element)


def _softmax(form: str) -> Callable[..., None]:
    def rule(tensors: Tensors, out: View, source: View, dim: int, *widens: Any) -> None:
        lines, dtype = Lines(tensors, source, dim), wide(out.dtype)
        peak = lines.reduce("max", dtype)

        def lowered(at: Coordinates, position: Node) -> Node:
            return compute("sub", cast(lines.element(at, position), dtype), peak(at))

        total = lines.reduce("sum", dtype, lambda *place: compute("exp", lowered(*place)))

        def element(at: Coordinates) -> Node:
            value = lowered(line := lines.line_of(at), lines.position_in(at))
            if form == "log":
                return compute("sub", value, compute("log", total(line)))
            share = compute("div", compute("exp", value), total(line))
            is_empty = form == "safe" and nodes.test("{0} == float('-inf')", peak(line))
            return nodes.where(is_empty, nodes.number(0, dtype), share)

        tensors.write(out, element)

    return rule


def _running(is_product: bool) -> Callable[..., None]:
    def rule(tensors: Tensors, out: View, source: View, dim: int, dtype: Any = None) -> None:
        lines, exact = Lines(tensors, source, dim), accumulator(out.dtype)

        def term(at: Coordinates, position: Node) -> Node:
            value = cast(lines.element(at, position), out.dtype)
            return value.args[0] if value.op == "cast" and _widens(value) else value

        terms, totals = lines.as_rows(term), lines.rows_for(out, exact)
        unit = 16 if nodes.exact_quotient(lines.length, 16) is not None else 1
        units = Typed("i64", apply("floordiv", lines.length, unit))
        given = totals, terms, units, unit, int(is_product), tiles.block_for(lines.length, 1024)
        record = functools.partial(launch, kernels.running_total, expr.mul(*lines.shape), given, {})
        tensors.external(record, [terms], [totals])
        lines.deliver(out, totals)

    return rule


def _widens(conversion: Node) -> bool:
    """Exactly, and as a kernel's own `to` does."""
    return conversion.dtype == torch.float32 == wide(conversion.args[0].dtype)


def _histogram(
    tensors: Tensors, out: View, source: View, bins: int = 100, min: Any = 0, max: Any = 0
) -> None:
    if not is_static(min, max) or min == max:
        raise nodes.NoKernel("its range follows from the values")
    lines = Lines(tensors, source, None)
    dtype = wide(source.dtype) if source.dtype.is_floating_point else torch.float64
    low, high, count = (nodes.number(each, dtype) for each in (min, max, bins))

    def term(at: Coordinates, position: Node) -> Node:
        value = cast(lines.element((), position), dtype)
        scaled = nodes.formula("divide(({0} - {1}) * {3}, {2} - {1})", value, low, high, count)
        own = cast(nodes.position_of(at[0]), dtype)
        code = "(tl.minimum(tl.floor({0}), {1} - 1) == {2}) & ({3} >= {4}) & ({3} <= {5})"
        return nodes.test(code, scaled, count, own, value, low, high)

    tensors.write(out, reduce(tensors, "sum", out.shape, lines.length, term, torch.int64))


RULES: dict[str, Callable[..., None]] = {
    **{kind: _total(kind) for kind in ("sum", "prod", "mean")},
    **{kind: _truth(kind) for kind in ("any", "all")},
    **{prefix + kind: _extreme(kind) for kind in ("max", "min") for prefix in ("", "a")},
    **{f"arg{kind}": _extreme(kind, gives_place=True) for kind in ("max", "min")},
    **{"var": _variance, "var_mean": _variance, "histc": _histogram},
    **{
        "_softmax": _softmax(""),
        "_log_softmax": _softmax("log"),
        "_safe_softmax": _softmax("safe"),
    },
    **{"cumsum": _running(is_product=False), "cumprod": _running(is_product=True)},
}
