"""Sorts and selects by counting the elements that come before each. Ties keep their order.

That work grows with the square of a line's length, so a long line is first sorted in chunks.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.export.lowering import kernels, nodes, tiles
from tilewright.export.lowering.launches import launch
from tilewright.export.lowering.nodes import Coordinates, Node, cast, formula
from tilewright.export.lowering.rules.reductions import Lines, accumulator, looped
from tilewright.export.lowering.tensors import Element, Tensors
from tilewright.symbolic import expr
from tilewright.symbolic.expr import Value, apply, is_static
from tilewright.symbolic.program import View
from tilewright.symbolic.triton.binding import Typed

_CHUNK = 1024
_MAX_COUNTED, _MAX_SELECTED = 4096, 16
_IS_LESS = "(({0} < {1}) | (({0} == {0}) & ({1} != {1})))"  # NaN is the greatest
_IS_TIE = "(({0} == {1}) | (({0} != {0}) & ({1} != {1})))"


@dataclass(frozen=True)
class _Candidates:
    """Lines along the last axis, with where each element came from."""

    tensors: Tensors
    values: View  # in memory
    places: View
    falls: bool

    @property
    def length(self) -> Value:
        return self.values.shape[-1]

    def _precedes(self, other: Node, at: Coordinates) -> Node:
        dtype, value = accumulator(self.values.dtype), self.tensors.read(self.values)
        pair = [cast(value(each), dtype) for each in ([*at[:-1], other], at)]
        positions = map(nodes.position_of, (other, at[-1]))
        code = f"{_IS_LESS} | {_IS_TIE} & ({{2}} < {{3}})"
        return nodes.test(code, *pair[:: -1 if self.falls else 1], *positions)

    def first_of_each(self, chunk: int | None, wanted: Value) -> "_Candidates":
        """So many of each chunk, in order. With no `chunk`, the whole line is one."""

        def chunk_of(at: Coordinates) -> Node:
            return nodes.divided(at[-1], chunk)[0] if chunk else nodes.fixed(0)

        def precedes(at: Coordinates, inner: Node) -> Node:
            position = nodes.index([(chunk_of(at), chunk or 0), (inner, 1)])
            other, is_inside = nodes.bounded(position, self.length)
            return nodes.where(is_inside, self._precedes(other, at), nodes.number(0, torch.bool))

        span, count = self.length, wanted
        if chunk:
            span, rest = apply("min", chunk, span), apply("mod", span, chunk)
            count = apply("floordiv", self.length, chunk) * wanted + apply("min", rest, wanted)
        count = self.length if wanted == chunk else count
        return self._arranged(span, precedes, wanted, count, chunk_of)

    def merged(self, wanted: Value) -> "_Candidates":
        """Of sorted chunks. A binary search counts what comes first in each of them."""
        length = nodes.number(self.length, torch.int64)

        def count_in(at: Coordinates, chunk: Node) -> Node:
            start = end = nodes.position_of(nodes.index([(chunk, _CHUNK)]))
            limit = formula(f"tl.minimum({{0}} + {_CHUNK}, {{1}})", start, length)
            for step in (1 << n for n in reversed(range(_CHUNK.bit_length()))):
                further = formula(f"tl.minimum({{0}} + {step}, {{1}})", end, limit)
                last = nodes.indirect(formula("{0} - 1", further), self.length, wraps=False)
                end = nodes.where(self._precedes(last, at), further, end)
            return formula("{0} - {1}", end, start)

        chunks = tiles.blocks(self.length, _CHUNK)
        return self._arranged(chunks, count_in, wanted, wanted, lambda at: nodes.fixed(0))

    def _arranged(
        self, terms: Value, term: Any, wanted: Value, count: Value, group_of: Element
    ) -> "_Candidates":
        """The sum of an element's terms is its rank in its group, of which `wanted` are kept."""
        tensors, shape = self.tensors, self.values.shape
        rank = looped(tensors, "sum", shape, terms, term, torch.int32)
        rank = tensors.read(tensors.stored(tensors.computed(shape, torch.int32, rank)))

        def scattered(element: Element, at: Coordinates) -> tuple[Coordinates, Node, Node]:
            is_kept = nodes.test("{0} < {1}", rank(at), nodes.number(wanted, torch.int32))
            slot = nodes.indirect(rank(at), self.length, wraps=False)
            position = nodes.index([(group_of(at), wanted), (slot, 1)])
            return [*at[:-1], position], element(at), is_kept

        def moved(source: View) -> View:
            to = tensors.temporary((*shape[:-1], count), source.dtype)
            tensors.scatter(to, shape, functools.partial(scattered, tensors.read(source)))
            return to

        return _Candidates(tensors, moved(self.values), moved(self.places), self.falls)


def _select(tensors: Tensors, out: tuple[View, View], source: View, dim: int, falls: bool) -> None:
    lines = Lines(tensors, source, dim)
    wanted, shape = out[0].shape[dim] if source.shape else 1, (*lines.shape, lines.length)
    is_short = is_static(lines.length, wanted) and lines.length <= _MAX_COUNTED
    if is_short and wanted <= _MAX_SELECTED and accumulator(source.dtype).itemsize == 4:
        return _select_few(lines, out, wanted, falls)
    values = tensors.computed(shape, source.dtype, lambda at: lines.element(at[:-1], at[-1]))
    places = tensors.computed(shape, torch.int64, lambda at: nodes.position_of(at[-1]))
    found = _Candidates(tensors, tensors.in_memory(values), places, falls)
    while is_static(found.length, wanted) and found.length > _CHUNK >= 4 * wanted:
        found = found.first_of_each(_CHUNK, wanted)
    if nodes.greatest(found.length) > _MAX_COUNTED:
        found = found.first_of_each(_CHUNK, _CHUNK).merged(wanted)
    else:
        found = found.first_of_each(None, wanted)
    lines.deliver(out[0], found.values)
    lines.deliver(out[1], found.places)


def _select_few(lines: Lines, out: tuple[View, View], wanted: int, falls: bool) -> None:
    """As a router does, in one launch."""
    source, rows = lines.as_rows(lines.element), expr.mul(*lines.shape)
    results = [lines.rows_for(each, each.dtype) for each in out]
    width = tiles.block_for(lines.length, _MAX_COUNTED)
    height = tiles.block_for(rows, max(1, 1024 // width))
    sizes = lines.length, wanted, bool(falls), height, width, tiles.block_for(wanted, width)
    given = *results, source, Typed("i64", rows), *sizes
    record = functools.partial(launch, kernels.select_first, tiles.blocks(rows, height), given, {})
    lines.tensors.external(record, [source], results)
    for to, own in zip(out, results, strict=True):
        lines.deliver(to, own)


def _sort(
    tensors: Tensors,
    out: tuple[View, View],
    source: View,
    dim: int = -1,
    descending: bool = False,
    stable: Any = None,
) -> None:
    _select(tensors, out, source, dim, descending)


def _topk(
    tensors: Tensors,
    out: tuple[View, View],
    source: View,
    k: Value,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> None:
    _select(tensors, out, source, dim, largest)


RULES: dict[str, Callable[..., None]] = {"sort": _sort, "topk": _topk}
