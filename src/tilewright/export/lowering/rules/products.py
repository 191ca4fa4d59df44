"""Matrix products and convolutions. Most go to `tw.matmul`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.export.lowering import nodes, parts
from tilewright.export.lowering.nodes import Coordinates, Node, NoKernel, cast
from tilewright.export.lowering.rules.pointwise import broadcast, compute, copy
from tilewright.export.lowering.rules.reductions import accumulator, reduce
from tilewright.export.lowering.tensors import Element, Tensors
from tilewright.launch import dense_strides
from tilewright.matmul.exported import record_matmul
from tilewright.matmul.kernels.variant import Extras
from tilewright.matmul.operands import FLOATS, Options
from tilewright.symbolic import expr
from tilewright.symbolic.expr import Value, is_static
from tilewright.symbolic.program import View
from tilewright.symbolic.tensor import traced
from tilewright.symbolic.torch import views
from tilewright.symbolic.torch.mode import Recording

_MAX_SHALLOW = 8  # a sum of so few products is written out


def _product(tensors: Tensors, out: View, a: View, b: View, bias: View | None = None) -> None:
    depth, dtype = a.shape[-1], accumulator(a.dtype)
    if a.dtype not in FLOATS or nodes.greatest(depth) <= _MAX_SHALLOW:
        left, right = tensors.read(a), tensors.read(b)

        def term(at: Coordinates, inner: Node) -> Node:
            pair = left([*at[:-1], inner]), right([*at[:-2], inner, at[-1]])
            return compute("mul", *(cast(each, dtype) for each in pair))

        total = reduce(tensors, "sum", out.shape, depth, term, dtype)
    elif _is_one_of_several_skinny(tensors, a, b):
        total = _dot(tensors, out.shape, _operand(tensors, a), _operand(tensors, b))
    else:
        is_fused = bias is not None and bias.shape == out.shape[-1:]
        extras = Extras(tensors.in_memory(bias) if bias and is_fused else None)
        if bias is None or is_fused:
            return _matmul(tensors, out, a, b, extras)
        _matmul(tensors, product := tensors.temporary(out.shape, dtype), a, b, extras)
        total = tensors.read(product)
    added = bias and broadcast(tensors, bias, dtype)
    tensors.write(out, lambda at: compute("add", total(at), added(at)) if added else total(at))


def _is_one_of_several_skinny(tensors: Tensors, a: View, b: View) -> bool:
    """As when decoding, where a launch takes as long as reading a projection's weights.

    Those of one input then share a launch, which also computes what follows from them.
    """
    is_skinny = len(a.shape) == 2 and nodes.greatest(a.shape[0]) <= parts.DOT_ROWS
    is_plain = is_static(*b.shape) and b.shape[1] > 1 and 0 not in b.strides
    return is_skinny and is_plain and a.buffer in tensors.shared_operands


def _dot(tensors: Tensors, shape: Sequence[Value], a: View, b: View) -> Element:
    left, right = tensors.read(a), tensors.read(b)
    inner = [nodes.axis(side, a.shape[-1]) for side in ("left", "right")]

    def make(at: Coordinates, owner: parts.Owner) -> Node:
        pair = left([at[0], inner[0]]), right([inner[1], at[1]])
        return nodes.node("dot", torch.float32, *pair, owner)

    return tensors.reduced(shape, torch.float32, make)


def _operand(tensors: Tensors, matrix: View) -> View:
    """Its source if it is a copy, unless that is slower to multiply."""
    if tensors.is_stored(matrix):
        return matrix
    found = tensors.as_view(tensors.read(matrix), matrix.shape, matrix.dtype)
    if found and 1 in found.strides[-2:]:
        pairs = zip(found.dims, matrix.strides, strict=True)
        return found.with_dims([(size, own if size == 1 else step) for (size, step), own in pairs])
    return tensors.stored(matrix)


def _matmul(tensors: Tensors, out: View, a: View, b: View, extras: Extras) -> None:
    a, b = _operand(tensors, a), _operand(tensors, b)
    is_direct = out.is_row_major and tensors.is_free(out)
    result = out if is_direct else tensors.temporary(out.shape, out.dtype)

    def record() -> None:
        with Recording():
            given = Extras(*(each and traced(each) for each in extras))
            options = Options(out_dtype=out.dtype)
            record_matmul(traced(a), traced(b), given, options, (), traced(result))

    kind = "matmul", *(each is None for each in extras)
    tensors.external(record, [a, b, *extras], [result], kind)
    if not is_direct:
        copy(tensors, out, result)


def _reshaped(tensors: Tensors, view: View, shape: Sequence[Value]) -> View:
    if (found := views.restrided(view, shape)) is not None:
        return found
    dense = tensors.computed(view.shape, view.dtype, tensors.read(view))
    return View(dense.buffer, dense.dtype, tuple(shape), dense_strides(shape))


def _batched(tensors: Tensors, out: View, input: View, other: View, bias: Any = None) -> None:
    """With a single matrix on the right, all rows are one product."""
    if len(other.shape) == 2:
        rows = expr.mul(*input.shape[:-1])
        out, input = (_reshaped(tensors, each, (rows, each.shape[-1])) for each in (out, input))
        return _product(tensors, out, input, other, bias)
    batch = out.shape[:-2]
    whole = [views.expand(each, (*batch, *each.shape[-2:])) for each in (out, input, other)]
    out, a, b = (_reshaped(tensors, each, (expr.mul(*batch), *each.shape[-2:])) for each in whole)
    return _product(tensors, out, a, b)


def _linear(tensors: Tensors, out: View, input: View, weight: View, bias: Any = None) -> None:
    _batched(tensors, out, input, views.transpose(weight, 0, 1), bias)


def _addmm(
    tensors: Tensors, out: View, bias: View, a: View, b: View, *, beta: Any = 1, alpha: Any = 1
) -> None:
    if alpha == 1 and beta in (0, 1):
        return _product(tensors, out, a, b, bias if beta == 1 else None)
    if not is_static(beta):  # where it is 0, torch does not read the bias
        raise NoKernel("`beta` varies")
    dtype = accumulator(out.dtype)
    _product(tensors, product := tensors.temporary(out.shape, dtype), a, b)
    terms = [(tensors.read(product), alpha), (broadcast(tensors, bias, dtype), beta)]

    def element(at: Coordinates) -> Node:
        scaled = [compute("mul", own(at), nodes.number(factor, dtype)) for own, factor in terms]
        return scaled[0] if beta == 0 else compute("add", *scaled)

    tensors.write(out, element)


def _grouped(tensors: Tensors, out: View, a: View, b: View, offs: Any = None, **rest: Any) -> None:
    if offs is None or (len(a.shape), len(b.shape)) != (2, 3) or rest.get("bias") is not None:
        raise NoKernel("its kernel takes rows in groups, a matrix for each, and no bias")
    ends = tensors.read(offs)

    def count(at: Coordinates) -> Node:
        before, is_inside = nodes.bounded(nodes.shifted(at[0], -1), offs.shape[0])
        start = nodes.where(is_inside, ends([before]), nodes.number(0, offs.dtype))
        return compute("sub", ends(at), start)

    counts = tensors.stored(tensors.computed(offs.shape, torch.int32, count))
    _matmul(tensors, out, a, b, Extras(rows_per_expert=counts))


def _convolution(
    tensors: Tensors,
    out: View,
    source: View,
    weight: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    """A filter over one channel is a sum, and one over all channels a matrix product."""
    (filters, *window), rank = weight.shape, len(out.shape) - 2
    depth, dtype = expr.mul(*window), accumulator(out.dtype)
    stride, padding, dilation = (
        list(each) * (rank // len(each)) for each in (stride, padding, dilation)
    )
    if transposed or not is_static(*weight.shape, *stride, *padding, *dilation, groups):
        raise NoKernel("it is transposed, or its window varies")
    pixel, factor = tensors.read(source), tensors.read(weight)

    def tap(at: Coordinates, inner: Node) -> Node:
        channel, *offsets = nodes.unraveled(inner, window)
        group = nodes.divided(at[1], filters // groups)[0]
        place, conditions = [at[0], nodes.index([(group, window[0]), (channel, 1)])], []
        for n, offset in enumerate(offsets):
            position = nodes.index([(at[2 + n], stride[n]), (offset, dilation[n])], -padding[n])
            position, is_inside = nodes.bounded(position, source.shape[2 + n])
            place.append(position)
            conditions.append(is_inside)
        value = pixel(place)
        for is_inside in conditions:
            value = nodes.where(is_inside, value, nodes.number(0, source.dtype))
        return value

    def term(at: Coordinates, inner: Node) -> Node:
        own = factor([at[1], *nodes.unraveled(inner, window)])
        return compute("mul", cast(tap(at, inner), dtype), cast(own, dtype))

    if window[0] == 1 and groups > 1:
        total = reduce(tensors, "sum", out.shape, depth, term, dtype)
        added = bias and broadcast(tensors, bias, dtype)
        return tensors.write(
            out, lambda at: compute("add", total(at), added(at[1:2])) if added else total(at)
        )
    is_patchwise = all(size <= step for size, step in zip(window[1:], stride, strict=True))
    if groups > 1 or not (is_patchwise or rank == 1):
        raise NoKernel("its windows overlap, and gathering them would multiply its memory")
    places = out.shape[0], *out.shape[2:]
    patches = tensors.computed(
        (*places, depth), out.dtype, lambda at: tap([at[0], nodes.fixed(0), *at[1:-1]], at[-1])
    )
    matrix = tensors.computed(
        (filters, depth), out.dtype, lambda at: factor([at[0], *nodes.unraveled(at[1], window)])
    )
    product, rows = tensors.temporary((*places, filters), out.dtype), math.prod(places)
    flat = [
        each.with_dims([(rows, each.shape[-1]), (each.shape[-1], 1)]) for each in (product, patches)
    ]
    _product(tensors, flat[0], flat[1], views.transpose(matrix, 0, 1), bias)
    copy(tensors, out, views.permute(product, [0, rank + 1, *range(1, rank + 1)]))


RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("mm", "bmm"), lambda tensors, out, a, b: _product(tensors, out, a, b)),
    **dict.fromkeys(("addmm", "baddbmm"), _addmm),
    "plain_linear": _linear,
    "plain_matmul": _batched,
    "grouped_mm": _grouped,
    "convolution": _convolution,
}
